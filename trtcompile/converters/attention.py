"""Scaled dot-product attention."""

import math

import torch

from trtcompile.converters.forms.few_rows import SplitK, as_reduction, branched, by_row_count
from trtcompile.converters.forms.shared_heads import Groups, repeated
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.network import Network
from trtcompile.network.size import Dim, ranges
from trtcompile.network.tensor import HALF_TYPES, Tensor, computed_iota, replace, where
from trtcompile.network.workarounds.races import unfused
from trtcompile.target.quirks import Quirk

#: For a single query, the matmul with the values is split along the keys into this many parts.
_SPLIT_K_PARTS = 8
#: The builder can fail on a padding mask whose length varies and is at most this in a profile.
_SHORT_KEYS = 32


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
    keys, values = (repeated(x, query) if enable_gqa else x for x in (key, value))
    net, rows = out.net, query.shape[-2]
    is_grouped = keys is not key and key.shape[:-1] == value.shape[:-1]
    groups = Groups(query, key) if is_grouped else None
    grouping_pays = out.dtype in HALF_TYPES and net.target.has(Quirk.SLOW_SHARED_HEADS)
    if is_causal:
        mask = _causal(net, rows, key.shape[-2])

    def mask_for(queries: Tensor) -> Tensor | None:
        """In any profile one branch gets every query and the others none, so all start at row 0."""
        if mask is None:
            return None
        part = mask.with_rank(2)
        return part if part.shape[-2] != rows else part.narrow(-2, 0, queries.shape[-2])

    def by_reduction(row: Tensor) -> Tensor:
        scores = _masked(as_reduction(row.precise(), keys.precise()), mask_for(row))
        weights, count = scores.softmax(-1).to(out.dtype), row.shape[-2]
        weights = groups.join(weights) if groups else weights
        parts = SplitK("attention.split_k", weights, _SPLIT_K_PARTS)
        result = parts.total(parts.split(weights) @ parts.split(value if groups else values, -2))
        return result.to(out.dtype).reshape(replace(out.shape, len(out.shape) - 2, count))

    def fused(queries: Tensor, keys: Tensor, values: Tensor, part: Tensor | None) -> Tensor:
        """TensorRT fuses these layers. Unlike its attention layer, that kernel sums in float32."""
        scores = queries.matmul(keys, transpose=True, in_attention=True)
        fixes_one = any(sizes.opt == 1 for sizes in ranges(queries.shape[-2]))
        if is_causal and fixes_one and net.target.has(Quirk.ONE_CAUSAL_QUERY):
            scores = unfused(scores)
        if part is not None and part.dtype == torch.bool:
            pays = out.dtype in HALF_TYPES and net.target.has(Quirk.SLOW_BOOLEAN_MASKS)
            if net.takes("attention.mask", "added", by_default=pays):
                part = _additive(part, out.dtype, is_causal)
        return _masked(scores, part).softmax(-1).to(out.dtype).matmul(values, in_attention=True)

    def grouped(queries: Tensor) -> Tensor:
        assert groups
        part, count = mask_for(queries), queries.shape[-2]
        part = None if part is None else groups.join_mask(part, count)
        return groups.split(fused(groups.join(queries), key, value, part), count)

    def for_one(row: Tensor) -> Tensor:
        if not groups or is_causal:
            return by_reduction(row)
        pays = (many := groups.fill_the_gpu()) != 0 and grouping_pays
        if not net.takes("attention.one_query_heads", "grouped", by_default=pays):
            return by_reduction(row)
        if isinstance(many, int):
            return grouped(row)
        return branched(row, -2, row.shape[-2] * many, grouped, by_reduction)

    def for_several(queries: Tensor) -> Tensor:
        if groups and not is_causal:
            pays = grouping_pays and (mask is None or groups.has_small_mask())
            if net.takes("attention.heads", "grouped", by_default=pays):
                return grouped(queries)
        return fused(queries, keys, values, mask_for(queries))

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


def _additive(visible: Tensor, dtype: torch.dtype, is_causal: bool) -> Tensor:
    """A boolean mask as 0 and minus infinity, so that the builder skips the hidden blocks.

    The builder does not recognize a mask that ends in an "or", as `<=` does, so the mask is first
    compared with 0. A padding mask, which has one row, needs that only if it is short: layers that
    share it would then fail to build, with "Graph contains more than one op named".
    """
    is_short = any(keys.min < keys.max <= _SHORT_KEYS for keys in ranges(visible.shape[-1]))
    breaks_build = is_short and visible.net.target.has(Quirk.SHORT_PADDING_MASK)
    if not is_causal and (visible.shape[-2] != 1 or breaks_build):
        visible = visible.to(torch.int32) > 0
    return where(visible, visible.net.tensor(0, dtype), -math.inf)


def _masked(scores: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return scores
    return where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
