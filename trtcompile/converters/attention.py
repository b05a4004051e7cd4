"""Scaled dot-product attention."""

import math

import torch

from trtcompile.converters.forms.few_rows import SplitK, as_reduction, by_row_count
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.network import Network
from trtcompile.network.size import Dim, ranges
from trtcompile.network.tensor import HALF_TYPES, Tensor, computed_iota, replace, where
from trtcompile.network.workarounds.races import unfused
from trtcompile.target.quirks import Quirk

#: For a single query, the matmul with the values is split along the keys into this many parts.
_SPLIT_K_PARTS = 8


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
    query = query * (1 / math.sqrt(int(query.shape[-1])) if scale is None else scale)
    keys, values = (_repeated(x, query) if enable_gqa else x for x in (key, value))
    rows = query.shape[-2]
    if is_causal:
        mask = _causal(out.net, rows, key.shape[-2])

    def masked(scores: Tensor, adds: bool = False) -> Tensor:
        if mask is None:
            return scores
        # `by_row_count` builds a one-row and a many-row branch. In any profile one gets every
        # query and the other gets none, so both can slice the mask from row 0.
        part = mask.with_rank(2)
        part = part if part.shape[-2] != rows else part.narrow(-2, 0, scores.shape[-2])
        if mask.dtype != torch.bool:
            return scores + part
        if adds:
            return scores + where(part, out.net.tensor(0, scores.dtype), -math.inf)
        return where(part, scores, -math.inf)

    def for_one(row: Tensor) -> Tensor:
        weights = masked(as_reduction(row.precise(), keys.precise())).softmax(-1).to(out.dtype)
        *batch, count, length = weights.shape
        if values is not value:  # the heads that share values become rows of one product
            heads = value.shape[-3]
            weights = weights.reshape((*batch[:-1], heads, batch[-1] // heads * count, length))
        parts = SplitK("attention.split_k", weights, _SPLIT_K_PARTS)
        result = parts.total(parts.split(weights) @ parts.split(value, -2))
        return result.to(out.dtype).reshape(replace(out.shape, len(out.shape) - 2, count))

    def for_several(queries: Tensor) -> Tensor:
        """TensorRT fuses these layers. Unlike its attention layer, that kernel sums in float32."""
        scores = queries.matmul(keys, transpose=True, in_attention=True)
        fixes_one = any(sizes.opt == 1 for sizes in ranges(queries.shape[-2]))
        if is_causal and fixes_one and out.net.target.has(Quirk.ONE_CAUSAL_QUERY):
            scores = unfused(scores)
        pays = out.dtype in HALF_TYPES and out.net.target.has(Quirk.SLOW_BOOLEAN_MASKS)
        is_boolean = mask is not None and mask.dtype == torch.bool
        adds = is_boolean and out.net.takes("attention.mask", "added", by_default=pays)
        return masked(scores, adds).softmax(-1).to(out.dtype).matmul(values, in_attention=True)

    result = by_row_count("attention.one_query", query, for_one, for_several)
    if mask is not None and not is_causal:
        # A query that may see no key gives zeros, where softmax alone would give NaN.
        visible = mask if mask.dtype == torch.bool else mask != -math.inf
        result = where(visible.to(torch.int32).reduce("MAX", [-1], keepdim=True) > 0, result, 0)
    return result.reshape(out.shape)


def _causal(net: Network, queries: Dim, keys: Dim) -> Tensor:
    """The builder knows this pattern, and then neither stores a mask nor visits what it hides."""
    row, column = (computed_iota(net, count, torch.int32) for count in (queries, keys))
    return ~(row.unsqueeze(1) < column)


def _repeated(heads: Tensor, query: Tensor) -> Tensor:
    """Each head once for every query head that shares it. At fixed sizes this makes no copy."""
    if (count := query.shape[-3]) == heads.shape[-3]:
        return heads
    spread = heads.unsqueeze(-3)
    spread = spread.expand(replace(spread.shape, heads.ndim - 2, count // heads.shape[-3]))
    return spread.reshape(replace(heads.shape, heads.ndim - 3, count))
