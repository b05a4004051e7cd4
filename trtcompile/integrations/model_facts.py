"""Reads from a transformers model what its classes and releases spell in different ways."""

import inspect
from typing import Any

from torch import nn


def cache_argument(model: nn.Module) -> str:
    """What the model and its output call the cache. A wrapper passes it on to a submodule."""
    for module in model.modules():
        accepted = inspect.signature(type(module).forward).parameters
        for name in ("cache", "cache_params", "past_key_values"):
            if name in accepted:
                return name
    return "past_key_values"


def vocabulary_size(config: Any) -> int:
    return config.get_text_config(decoder=True).vocab_size


def max_positions(config: Any) -> int | None:
    """The length of the longest sequence that the decoder takes, if it has a limit."""
    decoder = config.get_text_config(decoder=True)
    for name in ("max_position_embeddings", "max_target_positions"):
        if (positions := getattr(decoder, name, None)) and positions > 0:
            return positions
    return None
