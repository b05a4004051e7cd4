"""Refuses by name each argument of `generate()` that the engines would not honour."""

from collections.abc import Mapping
from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.integrations.generation.decoder import Decoder, check_mask_shape

_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_OUTPUTS = ("output_attentions", "output_hidden_states")
_HONOURED = {"attention_mask", "logits_to_keep", "use_cache", "return_dict"}
_WITH_ENCODER = {"encoder_outputs", "decoder_attention_mask", "decoder_input_ids"}


def check_settings(config: Any, mode: Any) -> None:
    if mode.value not in _MODES:
        raise _refusal(mode.value)
    if config.guidance_scale not in (None, 1):
        raise _refusal("guidance_scale")
    for name in _OUTPUTS:
        if getattr(config, name):
            raise _refusal(name)


def check_arguments(arguments: Mapping[str, Any], decoder: Decoder) -> None:
    honoured = _HONOURED | _WITH_ENCODER if decoder.has_encoder else _HONOURED
    for name, value in arguments.items():
        if name not in honoured and value is not None and value is not False:
            raise _refusal(name)


def prompt_lengths(ids: Any, arguments: Mapping[str, Any], decoder: Decoder) -> list[int]:
    """Without their padding."""
    prefix = "decoder_" if decoder.has_encoder else ""
    if not torch.is_tensor(ids):
        raise TrtCompileError(f"The model needs {prefix}input_ids, as a tensor.")
    decoder.check_tokens(ids)
    decoder.check_batch(len(ids))
    if (mask := arguments.get(f"{prefix}attention_mask")) is None:
        return [ids.shape[1]] * len(ids)
    check_mask_shape(mask, ids)
    mask = mask.cpu() != 0
    if prefix and not mask.all():  # transformers counts such padding among the positions
        raise _refusal("padding in decoder_attention_mask")
    if not mask[:, -1].all() or (mask[:, :-1] & ~mask[:, 1:]).any():
        raise TrtCompileError(
            "attention_mask must hide only the start of a prompt, and not all of it. Set "
            "tokenizer.padding_side = 'left', and pass the tokenizer's attention_mask."
        )
    return mask.sum(1).tolist()


def _refusal(name: str) -> TrtCompileError:
    return TrtCompileError(
        f"A compiled generator does not support {name}. Leave it out, or use the original model."
    )
