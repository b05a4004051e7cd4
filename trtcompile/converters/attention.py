"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.size import is_one_in_a_profile, larger
from trtcompile.network.tensor import Tensor, iota, where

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
    if is_causal and mask is not None:
        raise Unsupported("it has both a mask and is_causal")
    rank = max(4, len(out.shape))
    query = query * (1 / math.sqrt(int(query.shape[-1])) if scale is None else scale)
    query, key, value = (x.with_rank(rank) for x in (query, key, value))
    if is_causal:
        mask = ~(iota(out.net, query.shape[-2]).unsqueeze(1) < iota(out.net, key.shape[-2]))
    mask = None if mask is None else mask.with_rank(rank)
    if enable_gqa and query.shape[-3] != key.shape[-3]:
        query, mask = _heads_as_rows(query, key, value, mask)
    rows = query.shape[-2]
    if is_one_in_a_profile(rows) and query.dtype != torch.float32:
        # For a single row, TensorRT-RTX 1.6 picks a kernel five times slower.
        query, mask = _two_rows(query), None if mask is None else _two_rows(mask)
    form = _by_layer if _suits_layer(query, key, value, mask) else _by_products
    result = form(query, key, value, mask)
    if mask is not None and not is_causal:
        # A query that may see no key gives zeros, where softmax alone would give NaN.
        visible = mask if mask.dtype == torch.bool else mask != -math.inf
        result = where(visible.to(torch.int32).reduce("MAX", [-1], keepdim=True) > 0, result, 0)
    return result.narrow(-2, 0, rows).reshape(out.shape)


def _heads_as_rows(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The query heads that share a key head become more rows, so that no key is repeated."""
    groups = key.shape[-3]
    if value.shape[-3] != groups:
        raise Unsupported("keys and values have different numbers of heads")
    sharing, rows = query.shape[-3] // groups, query.shape[-2]
    query = query.reshape((*query.shape[:-3], groups, sharing * rows, query.shape[-1]))
    if mask is None or mask.shape[-3:-1] == (1, 1):
        return query, mask
    batch, kept, columns = mask.shape[:-3], 1 if mask.shape[-3] == 1 else groups, mask.shape[-1]
    spread = mask.expand((*batch, kept * sharing, rows, columns))
    return query, spread.reshape((*batch, kept, sharing * rows, columns))


def _two_rows(x: Tensor) -> Tensor:
    """At least two rows, by repeating a single one."""
    rows = iota(x.net, larger(x.shape[-2], 2))
    return x.gather(-2, rows.binary("MIN", x.shape[-2] - 1))


def _by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """In half precision, TensorRT makes one kernel of these steps."""
    scores = query.matmul(key, transpose=True)
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        scores = where(mask, scores, -math.inf) if is_bool else scores + mask
    return scores.softmax(-1).to(value.dtype) @ value


def _suits_layer(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """The attention layer sums float16 in float16, but keeps bfloat16 scores unrounded."""
    return (
        hasattr(query.net.definition, "add_attention")
        and query.dtype == torch.bfloat16
        and query.ndim == 4
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
        and isinstance(query.shape[1], int)
        and query.shape[3] == value.shape[3]
        and query.shape[3] in _FUSED_HEAD_SIZES
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


def _by_layer(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    settings: dict[str, Any] = {"decomposable": True}
    if mask is not None:
        settings["mask"] = mask.expand((*mask.shape[:2], query.shape[2], key.shape[2]))
    operands = (query, key, value.reshape(key.shape), trt.AttentionNormalizationOp.SOFTMAX, False)
    return query.net.layer("attention", *operands, shape=query.shape, **settings)
