"""Turns the prompts in `calibration_calls` into the calls of the step that prefill them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.integrations.generation.decoder import Decoder
from trtcompile.integrations.generation.modules import Step
from trtcompile.integrations.generation.rows import Rows
from trtcompile.integrations.generation.shapes import StepShape
from trtcompile.integrations.model_facts import vocabulary_size
from trtcompile.torch_internals import pytree


def step_calls(prompts: Any, step: Step, shapes: Sequence[StepShape]) -> list[Any]:
    """Each prompt is token ids, as one row or several, or what a tokenizer returned."""
    model, calls = step.model, []
    if model.config.is_encoder_decoder:
        raise TrtCompileError("An encoder-decoder cannot take activation_dtype. Use weight_dtype.")

    def recording(*args: Any) -> torch.Tensor:
        calls.append(pytree.tree_map(torch.clone, args))
        return step(*args)

    if isinstance(prompts, torch.Tensor | Mapping):
        prompts = [prompts]
    for prompt in prompts or ():
        for tokens in _rows(prompt):
            rows = Rows(recording, shapes, step.layout(shapes), model.device)
            Decoder(rows, {}, vocabulary_size(model.config)).step([tokens[: rows.max_length]], None)
    if not calls:
        raise TrtCompileError(
            "activation_dtype takes its scales from real prompts. Pass "
            "calibration_calls=[tokenizer(text), ...]."
        )
    return calls


def _rows(prompt: Any) -> list[torch.Tensor]:
    """The token ids of each of its rows, without padding."""
    given = prompt if isinstance(prompt, Mapping) else {"input_ids": prompt}
    try:
        ids = torch.atleast_2d(torch.as_tensor(given["input_ids"]))
        mask = torch.as_tensor(given.get("attention_mask", torch.ones_like(ids))).view_as(ids)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise TrtCompileError(
            f"calibration_calls holds token ids or what a tokenizer returned, not {prompt!r:.60}."
        ) from error
    return [row[kept.bool()] for row, kept in zip(ids, mask, strict=True)]
