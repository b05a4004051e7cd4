"""Makes a copy of a model, on the same weights, whose forward has one trace for all requests."""

from typing import Any

import torch
from transformers.integrations.moe import ExpertsInterface
from transformers.utils.generic import is_flash_attention_requested

from trtcompile.artifact.ops import expert_linear
from trtcompile.frontend.replica import replica
from trtcompile.integrations.generation.sharding import localize

_EXPERTS = "trtcompile"


def copy_of(model: Any) -> Any:
    with replica(model) as copied:
        return copied.eval()


def adapted(model: Any, max_length: int) -> Any:
    model = copy_of(model)
    localize(model)
    if is_flash_attention_requested(model.config):
        model.set_attn_implementation("sdpa")
    if any(hasattr(module, "has_gate") for module in model.modules()):
        ExpertsInterface.register(_EXPERTS, _experts)
        model.set_experts_implementation(_EXPERTS)
    for module in model.modules():
        if hasattr(module, "rope_type"):
            _freeze_frequencies(module, max_length)
    return model


def _freeze_frequencies(rope: Any, max_length: int) -> None:
    """Two kinds of rotary embedding change their frequencies when a batch passes some length."""
    by_layer = isinstance(rope.rope_type, dict)
    for layer_type, kind in dict(rope.rope_type if by_layer else {None: rope.rope_type}).items():
        if kind == "longrope":
            given = rope.config.rope_parameters
            limit = (given[layer_type] if by_layer else given)["original_max_position_embeddings"]
        elif "dynamic" in kind:
            limit = rope.original_max_seq_len
        else:
            continue
        if max_length > limit:
            raise NotImplementedError(
                f"its rotary embedding ({kind}) changes beyond {limit} tokens, so max_length must "
                "not be greater"
            )
        prefix = f"{layer_type}_" if by_layer else ""
        setattr(rope, f"{prefix}inv_freq", getattr(rope, f"{prefix}original_inv_freq").clone())
        rope.rope_type = rope.rope_type | {layer_type: "default"} if by_layer else "default"


def _experts(
    self: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """The forward of transformers' experts, without the sort that limits its own to few tokens."""
    tokens, choices = top_k_index.shape
    experts = top_k_index.flatten()

    def project(x: torch.Tensor, name: str) -> torch.Tensor:
        weights = getattr(self, name)
        x = expert_linear(x, weights.mT if self.is_transposed else weights, experts)
        return x + getattr(self, f"{name}_bias")[experts] if self.has_bias else x

    x = hidden_states[:, None].expand(-1, choices, -1).flatten(0, 1)
    if self.has_gate:
        x = self._apply_gate(project(x, "gate_up_proj"))
    else:
        x = self.act_fn(project(x, "up_proj"))
    x = project(x, "down_proj")
    if getattr(self, "has_post_expert_norm", False):
        x = self._apply_post_expert_norm(x, experts)
    return (x.view(tokens, choices, -1) * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
