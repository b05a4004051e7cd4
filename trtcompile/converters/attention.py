"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.size import always_at_most, larger
from trtcompile.network.tensor import HALF_TYPES, Tensor, broadcast, iota, replace, where

#: The head sizes for which TensorRT-RTX 1.6 has fused kernels.
_FUSED_HEAD_SIZES = range(16, 257, 8)


@converter(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    out: Result,
) -> Tensor:
    if dropout_p:
        raise Unsupported("it is random")
    scale = 1 / math.sqrt(int(query.shape[-1])) if scale is None else scale
    rank = max(4, len(out.shape))
    query, key, value = (x.with_rank(rank) for x in (query, key, value))
    mask = None if mask is None else mask.with_rank(rank)
    if is_causal and mask is not None:
        raise Unsupported("it has both a mask and is_causal")
    form = _fused if _can_fuse(query, key, value, mask) else _by_matmuls
    return form(query, key, value, mask, is_causal, scale).reshape(out.shape)


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    heads, groups = query.shape[1], key.shape[1]
    return (
        hasattr(query.net.definition, "add_attention")
        and query.dtype in HALF_TYPES
        and query.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
        and query.shape[3] == value.shape[3]
        and query.shape[3] in _FUSED_HEAD_SIZES
        and isinstance(heads, int)
        and isinstance(groups, int)
        and groups == value.shape[1]
        and heads % groups == 0
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    """For one query row, TensorRT-RTX 1.6 picks a kernel that is slow and overflows in float16.

    So where there may be one row, the heads that share a key head become rows, or it is doubled.
    """
    shape, (batch, heads, rows, size), columns = query.shape, query.shape, key.shape[2]
    used = rows
    if not always_at_most(2, rows):
        if is_causal:
            mask, is_causal = _causal_mask(query, key).with_rank(4), False
        groups = key.shape[1]
        used = heads // groups * rows
        query = _at_least_two_rows(query.reshape((batch, groups, used, size)))
        if mask is not None:
            outer = (mask.shape[0], 1 if mask.shape[1] == 1 else groups)
            spread = mask.expand((outer[0], outer[1] * (heads // groups), rows, columns))
            mask = _at_least_two_rows(spread.reshape((*outer, used, columns)))
    settings: dict[str, Any] = {"decomposable": True}
    if mask is not None:
        settings["mask"] = mask.expand((*mask.shape[:2], query.shape[2], columns))
    softmax = trt.AttentionNormalizationOp.SOFTMAX
    operands = (query * scale, key, value.reshape(key.shape), softmax, is_causal)
    result = query.net.layer("attention", *operands, shape=query.shape, **settings)
    return result.narrow(2, 0, used).reshape(shape)


def _at_least_two_rows(x: Tensor) -> Tensor:
    shape = replace(x.shape, 2, larger(x.shape[2], 2))
    return x if shape == x.shape else x.slice([0] * 4, shape, [1] * 4, "CLAMP")


def _by_matmuls(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    heads, rows = broadcast(query.shape[-3:-2], key.shape[-3:-2])[0], query.shape[-2]

    def product(a: Tensor, b: Tensor, transpose: bool) -> Tensor:
        """The query heads that share a key head become more rows, so no key is repeated."""
        groups = b.shape[-3]
        if a.shape[-3] in (1, groups):
            return a.matmul(b, transpose=transpose)
        folded = a.reshape((*a.shape[:-3], groups, heads // groups * rows, a.shape[-1]))
        result = folded.matmul(b, transpose=transpose)
        return result.reshape((*result.shape[:-3], heads, rows, result.shape[-1]))

    scores = product(query.precise(), key.precise(), transpose=True) * scale
    if is_causal:
        scores = where(_causal_mask(query, key), scores, -math.inf)
    if mask is None:
        return product(scores.softmax(-1).to(value.dtype), value, transpose=False)
    is_bool = mask.dtype == torch.bool
    scores = where(mask, scores, -math.inf) if is_bool else scores + mask.to(scores.dtype)
    # A query that may see no key gives zeros, where softmax alone would give NaN.
    visible = mask if is_bool else mask != -math.inf
    sees_any = visible.to(torch.int32).reduce("MAX", [-1], keepdim=True) > 0
    weights = where(sees_any, scores.softmax(-1), 0.0)
    return product(weights.to(value.dtype), value, transpose=False)


def _causal_mask(query: Tensor, key: Tensor) -> Tensor:
    return ~(iota(query.net, query.shape[-2]).unsqueeze(1) < iota(query.net, key.shape[-2]))
