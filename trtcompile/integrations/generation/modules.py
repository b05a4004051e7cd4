"""The modules that are compiled: the step, and for an encoder-decoder the two that precede it."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from trtcompile.artifact.ops import update_rows
from trtcompile.integrations.generation.cache_view import CacheView, emptied, tensors_of
from trtcompile.integrations.generation.rows import SOURCE, SOURCE_MASK, Layout
from trtcompile.integrations.generation.shapes import StepShape
from trtcompile.integrations.model_facts import cache_argument

#: With a multiple of this many slots, and a head size that is a multiple of 8, every row starts at
#: an address that TensorRT accepts. The runtime would copy a misaligned cache on each call.
_SLOT_MULTIPLE = 16


class Step(nn.Module):
    """Appends tokens to each row of a cache, and returns the logits of the row's next token."""

    def __init__(self, model: Any, example: dict[str, torch.Tensor]) -> None:
        """`example` is a call of the model for one token, which shows what its cache holds."""
        super().__init__()
        self.model = model
        self._cache_name = cache_argument(model)
        self._accepted = set(inspect.signature(model.forward).parameters)
        output = model(**example, use_cache=True, return_dict=True)
        if not isinstance(cache := output.get(self._cache_name), Cache):
            raise NotImplementedError("it does not keep its state in a transformers Cache")
        own = getattr(cache, "self_attention_cache", cache)
        self._layers, self._held = emptied(own), dict(tensors_of(own))
        if model.config.is_encoder_decoder:
            self._held |= {SOURCE + x: y for x, y in tensors_of(cache.cross_attention_cache)}
            self.encoded = output.encoder_last_hidden_state.to("meta")
        self._held = {name: x.to("meta") for name, x in self._held.items()}
        self._reads_text = model.config.is_encoder_decoder and "input_ids" in example

    def layout(self, shapes: Sequence[StepShape]) -> Layout:
        """The cache that serves these shapes. An encoder's text may be as long as their span."""
        length, tokens = max(x.span for x in shapes), max(x.tokens for x in shapes)
        found: Layout = {SOURCE_MASK: ((length,), torch.bool)} if self._reads_text else {}
        for name, x in self._held.items():
            shape = list(x.shape[1:])
            if name.startswith(("keys", "values")):
                shape[1] = _rounded_up(length + tokens)
            elif name.startswith(SOURCE):
                shape[1] = _rounded_up(self._source_length(length) + 1)
            found[name] = tuple(shape), x.dtype
        return found

    def forward(
        self,
        input_ids: torch.Tensor,
        padding: torch.Tensor,
        filled: torch.Tensor,
        cache: dict[str, torch.Tensor],
    ) -> torch.Tensor:
        """docs/llm.md specifies the inputs."""
        tokens, span, device = input_ids.shape[1], filled.shape[1], input_ids.device
        padding, ends = padding.clamp(0, tokens), filled.sum(1)
        view = CacheView(self._layers, cache, padding, ends, tokens, span)
        prefix = "decoder_" if self.model.config.is_encoder_decoder else ""
        mask = torch.arange(span, device=device) >= span - ends[:, None]
        positions = torch.arange(tokens, device=device) + (ends[:, None] - tokens)
        optional = {f"{prefix}position_ids": positions.clamp(min=0), "logits_to_keep": 1}
        arguments = {name: x for name, x in optional.items() if name in self._accepted}
        arguments |= {f"{prefix}input_ids": input_ids, f"{prefix}attention_mask": mask.long()}
        arguments[self._cache_name], kept = view, {}
        if prefix:
            kept = _bound_in_place(cache)
            arguments |= self._source_arguments(view, cache | kept, span)
        output = self.model(**arguments, use_cache=True, return_dict=True)
        logits, results = output.logits[:, -1], view.results() | kept
        for name, value in results.items():
            cache[name].copy_(value)
        return logits

    def _source_length(self, span: int) -> int:
        return span if self._reads_text else self.encoded.shape[1]

    def _source_arguments(
        self, view: CacheView, cache: dict[str, Any], span: int
    ) -> dict[str, Any]:
        layers = [DynamicLayer() for name in cache if name.startswith(f"{SOURCE}keys")]
        length = self._source_length(span)
        for index, layer in enumerate(layers):
            layer.keys = cache[f"{SOURCE}keys_{index}"][:, :, :length]
            layer.values = cache[f"{SOURCE}values_{index}"][:, :, :length]
            layer.is_initialized = True
        keys = layers[0].keys  # with these given, the model reads only the encoder's shape
        hidden = keys.new_zeros(keys.shape[0], keys.shape[2], self.encoded.shape[2])
        return {
            self._cache_name: EncoderDecoderCache(view, Cache(layers=layers)),
            "encoder_outputs": BaseModelOutput(hidden),
            "attention_mask": cache[SOURCE_MASK][:, :span] if self._reads_text else None,
        }


def _rounded_up(slots: int) -> int:
    return slots + -slots % _SLOT_MULTIPLE


def _bound_in_place(cache: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Writes zeros to the last slot of the encoder's keys and values, which is a spare one.

    The runtime copies each input before it replays a CUDA graph, unless the engine updates it.
    """
    found = {}
    for name, x in cache.items():
        if name.startswith(SOURCE) and name != SOURCE_MASK:
            last = torch.full(x.shape[:1], x.shape[2] - 1, device=x.device)
            found[name] = update_rows(x, x.new_zeros(*x.shape[:2], 1, x.shape[3]), last)
    return found


class Encoder(nn.Module):
    """Gives the hidden states of text with its mask, or of audio features."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model  # whole, so that a refit finds the same names in every part

    def forward(self, source: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        encoder = self.model.get_encoder()
        return encoder(source, attention_mask=mask, return_dict=True).last_hidden_state


class Projections(nn.Module):
    """Gives cross-attention's keys and values. The rest of the decoder is traced, and is unused."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, hidden: torch.Tensor) -> dict[str, torch.Tensor]:
        output = self.model(
            encoder_outputs=BaseModelOutput(hidden),
            decoder_input_ids=hidden.new_zeros(hidden.shape[0], 1, dtype=torch.int64),
            use_cache=True,
            return_dict=True,
        )
        cache = output[cache_argument(self.model)].cross_attention_cache
        return {SOURCE + name: x for name, x in tensors_of(cache)}
