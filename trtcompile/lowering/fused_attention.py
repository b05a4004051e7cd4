"""Spells out torch's fused attention kernels in public ops, which the later passes know."""

import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcompile.graph import editing, facts, kinds, tracing
from trtcompile.graph.kinds import aten

_FLEX = torch.ops.higher_order.flex_attention
#: The `mask_type` of a mask of shape [batch, keys].
_KEY_PADDING = 1


def spell_out_attention(graph: fx.Graph, keep: kinds.Predicate) -> bool:
    changed = False
    for node in facts.calls(graph):
        definition = _DEFINITIONS.get(kinds.packet(node.target))
        if not (definition or node.target is _FLEX) or kinds.is_random(node):
            continue
        if kinds.involves(node, keep):
            continue
        if definition:
            results = tracing.insert_trace(node, definition, **facts.arguments(node))
        else:
            try:
                results = tracing.insert_trace(node, _flex, *node.args)
            except Exception:  # the user's own functions may do anything
                continue
        changed |= editing.replace(node, results)
    return changed


def _kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    scale: float | None,
    attn_bias: Tensor | None = None,
    attn_mask: Tensor | None = None,
    aligns_ends: bool = False,
    **_: Any,
) -> tuple[Tensor]:
    """With `aligns_ends`, causal masking pairs the last query with the last key."""
    mask = attn_mask if attn_bias is None else attn_bias
    rows, columns = query.shape[-2], key.shape[-2]
    is_shifted = aligns_ends and not statically_known_true(rows == columns)
    if is_causal and (is_shifted or mask is not None):
        last = torch.arange(rows, device=query.device) + (columns - rows if is_shifted else 0)
        visible = torch.arange(columns, device=query.device) <= last.unsqueeze(1)
        mask, is_causal = visible if mask is None else mask.where(visible, -math.inf), False
    grouped = not statically_known_true(query.shape[-3] == key.shape[-3])
    operands = query, key, value, mask, 0.0, is_causal
    return (F.scaled_dot_product_attention(*operands, scale=scale, enable_gqa=grouped),)


def _multi_head(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
    need_weights: bool = False,
    average_attn_weights: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (num_head, -1)).transpose(1, 2) for part in parts)
    visible = weights = None
    if mask is not None:  # the kernel hides a key for any value but 0, in a mask of floats too
        visible = mask.logical_not()
        if mask_type == _KEY_PADDING and mask.ndim == 2:
            visible = visible.unsqueeze(1).unsqueeze(1)
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        weights = (scores if visible is None else scores.where(visible, -math.inf)).softmax(-1)
        heads, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        heads = F.scaled_dot_product_attention(q, k, v, visible)
        if visible is not None:  # the kernel gives NaN for a query that may see no key
            heads = heads.where(visible.any(-1, keepdim=True), math.nan)
    return F.linear(heads.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def _encoder_layer(src: Tensor, num_heads: int, **named: Any) -> Tensor:
    layer = SimpleNamespace(**named)

    def attend(x: Tensor) -> Tensor:
        return _multi_head(x, x, x, num_heads, **named)[0]

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, layer.ffn_weight_1, layer.ffn_bias_1)
        # On a GPU the kernel leaves GELU to cuBLAS, which approximates it.
        x = F.gelu(x, approximate="tanh" if x.is_cuda else "none") if layer.use_gelu else x.relu()
        return F.linear(x, layer.ffn_weight_2, layer.ffn_bias_2)

    for block, weight, bias in (
        (attend, layer.norm_weight_1, layer.norm_bias_1),
        (feed_forward, layer.norm_weight_2, layer.norm_bias_2),
    ):
        norm = ([layer.embed_dim], weight, bias, layer.eps)
        if layer.norm_first:
            src = src + block(F.layer_norm(src, *norm))
        else:
            src = F.layer_norm(src + block(src), *norm)
    return src


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: Any,
    score_operands: tuple[Any, ...] = (),
    mask_operands: tuple[Any, ...] = (),
) -> tuple[Tensor]:
    """As in eager, the mask function decides alone, and the list of blocks is not read."""
    if not statically_known_true((group := query.shape[1] // key.shape[1]) == 1):
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    scores = (query * scale) @ key.transpose(-1, -2)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    positions = [torch.arange(size, device=query.device) for size in scores.shape]

    def at_each_position(function: Any, operands: tuple[Any, ...], *given: Tensor) -> Tensor:
        for axis in reversed(range(4)):
            mapped = [0 if other == axis else None for other in range(4)]
            function = torch.vmap(function, (*[0] * len(given), *mapped, *[None] * len(operands)))
        return function(*given, *positions, *operands)

    scores = at_each_position(score_mod.forward, score_operands, scores)
    scores = scores.where(at_each_position(block_mask[-1].forward, mask_operands), -math.inf)
    return (aten._safe_softmax(scores, -1).to(query.dtype) @ value,)


_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_cudnn_attention: _kernel,
    aten._scaled_dot_product_efficient_attention: _kernel,
    aten._scaled_dot_product_flash_attention: functools.partial(_kernel, aligns_ends=True),
    aten._scaled_dot_product_flash_attention_for_cpu: _kernel,
    aten._native_multi_head_attention: _multi_head,
    aten._transformer_encoder_layer_fwd: _encoder_layer,
}
