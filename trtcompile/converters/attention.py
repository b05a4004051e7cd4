"""Scaled dot-product attention."""

import math

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.size import Dim
from trtcompile.network.tensor import HALF_TYPES, Tensor, broadcast, iota, where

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
    return (
        hasattr(query.net.definition, "add_attention")
        and query.dtype in HALF_TYPES
        and query.ndim == 4
        and query.shape[-1] in _FUSED_HEAD_SIZES
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and all(isinstance(x.shape[1], int) for x in (query, key))
        and query.shape[1] % key.shape[1] == 0
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    masking: dict[str, object] = {"decomposable": True}
    if mask is not None:
        masking["mask"] = mask.expand((*mask.shape[:2], query.shape[2], key.shape[2]))
    softmax = trt.AttentionNormalizationOp.SOFTMAX
    operands = (query * scale, key, value)
    return query.net.layer("attention", *operands, softmax, is_causal, shape=query.shape, **masking)


def _by_matmuls(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    heads, rows = broadcast(query.shape[-3:-2], key.shape[-3:-2])[0], query.shape[-2]

    def product(a: Tensor, b: Tensor, transpose: bool) -> Tensor:
        """The query heads that share a key head become more rows, so no key is repeated."""
        groups: Dim = b.shape[-3]
        if a.shape[-3] in (1, groups):
            return a.matmul(b, transpose=transpose)
        folded = a.reshape((*a.shape[:-3], groups, heads // groups * rows, a.shape[-1]))
        result = folded.matmul(b, transpose=transpose)
        return result.reshape((*result.shape[:-3], heads, rows, result.shape[-1]))

    scores = product(query * scale, key, transpose=True).precise()
    if is_causal:
        visible = ~(iota(query.net, rows).unsqueeze(1) < iota(query.net, key.shape[-2]))
        scores = where(visible, scores, -math.inf)
    if mask is None:
        return product(scores.softmax(-1).to(value.dtype), value, transpose=False)
    is_bool = mask.dtype == torch.bool
    scores = where(mask, scores, -math.inf) if is_bool else scores + mask.to(scores.dtype)
    # A query that may see no key gives zeros, where softmax alone would give NaN.
    visible = mask if is_bool else mask != -math.inf
    sees_any = visible.to(torch.int32).reduce("MAX", [-1], keepdim=True) > 0
    weights = where(sees_any, scores.softmax(-1), 0.0)
    return product(weights.to(value.dtype), value, transpose=False)
