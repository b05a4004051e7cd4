"""`generate()` for Hugging Face models, on one engine that serves prefill and decode.

The other files import transformers, so they are loaded when one of these functions is called.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn


def compile_generator(
    model: nn.Module,
    *,
    max_batch_size: int = 1,
    max_length: int | None = None,
    shapes: Iterable[Sequence[int]] | None = None,
    **options: Any,
) -> Any:
    """Compiles an unmodified Hugging Face model, and returns one whose `generate()` runs engines.

    `max_batch_size` counts beams and returned sequences, and `max_length` the prompt and the new
    tokens. `shapes` replaces the default (rows, tokens, span) of the engine's profiles.
    `options` are those of `compile`.
    """
    from trtcompile.integrations.generation.building import build

    return build(model, max_batch_size, max_length, shapes, options)


def load_generator(
    folder: str | os.PathLike, *, device: str | int | torch.device | None = None, **options: Any
) -> Any:
    """Reads what a generator's `save_pretrained` wrote. It takes the arguments of `load`."""
    from trtcompile.integrations.generation.loading import read

    return read(folder, device, options)
