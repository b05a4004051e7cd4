"""Gives a Hugging Face language model a static KV cache in a form that can be exported."""

from typing import Any

import torch
from torch import nn

from trtcompile.errors import TrtCompileError


class StaticCacheLM(nn.Module):
    """Wraps an unmodified causal language model, and holds its keys and values as buffers.

    Export cannot take a cache object as an input, so each call builds one around the buffers.
    """

    def __init__(self, model: nn.Module, max_length: int, batch_size: int = 1) -> None:
        super().__init__()
        self.model = model
        self.max_length = max_length
        self.train(model.training)
        device = next(model.parameters()).device
        with torch.no_grad():
            token = torch.zeros(1, 1, dtype=torch.int64, device=device)
            cache = getattr(model(token, use_cache=True), "past_key_values", None)
        layers = getattr(cache, "layers", ())
        if not layers or any(getattr(layer, "keys", None) is None for layer in layers):
            raise TrtCompileError(
                f"{type(model).__name__} does not keep keys and values in every layer. "
                "StaticCacheLM takes a decoder-only transformer, from AutoModelForCausalLM."
            )
        self.layers = nn.ModuleList(nn.Module() for _ in layers)
        for ours, theirs in zip(self.layers, layers, strict=True):
            for name in ("keys", "values"):
                like = getattr(theirs, name)
                slots = like.new_zeros(batch_size, like.shape[1], max_length, like.shape[3])
                ours.register_buffer(name, slots, persistent=False)

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """The logits of the token after `input_ids`, which take the positions from `start` on.

        `start` is a 0-d int64 tensor; 0 begins a new sequence. The caller must see to it that
        `start + input_ids.shape[1] <= max_length`.
        """
        from transformers.cache_utils import Cache, StaticLayer

        layers: list[Any] = []
        for state in self.layers:
            layer: Any = StaticLayer(self.max_length)
            layers.append(layer)
            layer.keys, layer.values = state.keys, state.values
            layer.dtype, layer.device = layer.keys.dtype, layer.keys.device
            layer.cumulative_length, layer.is_initialized = start.clone(), True
        cache = Cache(layers=layers)
        output = self.model(input_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        return output.logits[:, -1]
