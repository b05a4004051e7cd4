"""Ops that return a tensor with some of its elements overwritten or updated."""

import math

import torch

from trtcompile.converters.indexing import Indices, Merged, bounded
from trtcompile.converters.padding import padded_to
from trtcompile.converters.registry import aten, converter
from trtcompile.converters.shape import diagonal_span, matrices_last, position, span
from trtcompile.converters.windows import lowest
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import (
    Operand,
    Scalar,
    Tensor,
    broadcast,
    concat,
    iota,
    replace,
    where,
)
from trtcompile.target.library import (
    trt,
)

#: TensorRT's scatter cannot accumulate, so each update is compared with each slot. Past this many
#: comparisons, PyTorch's atomic kernels are left to do it.
_MAX_COMPARISONS = 1 << 24

_REDUCTIONS = {
    "add": "SUM",
    "sum": "SUM",
    "mean": "SUM",
    "multiply": "PROD",
    "prod": "PROD",
    "amax": "MAX",
    "amin": "MIN",
}


def _overwrite(x: Tensor, axis: int, index: Tensor, updates: Tensor) -> Tensor:
    """Writes each update to the position on `axis` that `index` gives; `index` broadcasts."""
    if 0 in updates.shape:
        return x
    index, mode = index.expand(updates.shape), trt.ScatterMode.ELEMENT
    return x.net.layer("scatter", x, index, updates, mode, axis=axis, shape=x.shape)


def _accumulate(
    x: Tensor, axis: int, index: Tensor, updates: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """Like `_overwrite`, but combines all that meets in one slot. An invalid index meets none."""
    if 0 in updates.shape:
        return x
    if not always_at_most(x.numel() * updates.shape[axis], _MAX_COMPARISONS):
        raise Unsupported("TensorRT cannot accumulate so many updates efficiently")
    kind = _REDUCTIONS[reduce]
    own = x.precise() if x.dtype.is_floating_point else x.to(torch.int64)
    bottom = lowest(own.dtype)
    neutral = {"SUM": 0, "PROD": 1, "MAX": bottom, "MIN": -(bottom + 1)}[kind]
    hits = index.unsqueeze(axis) == iota(x.net, x.shape[axis]).along(axis, x.ndim + 1)
    counts = hits.to(torch.int32).reduce("SUM", [axis + 1])
    if not include_self:
        own = where(counts > 0, neutral, own)
    arrivals = where(hits, updates.to(own.dtype).unsqueeze(axis), neutral)
    result = own.binary(kind, arrivals.reduce(kind, [axis + 1]))
    if kind in ("MAX", "MIN") and own.dtype.is_floating_point:  # these may skip a NaN; sums do not
        own_nan, new_nan = (where(y.isnan(), y, 0) for y in (own, arrivals))
        result = result + own_nan + new_nan.reduce("SUM", [axis + 1])
    if reduce == "mean":
        counts = counts + 1 if include_self else counts.binary("MAX", 1)
        result = result.binary("DIV" if own.dtype.is_floating_point else "FLOOR_DIV", counts)
    return result.to(x.dtype)


@converter(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
@converter(aten.scatter_reduce.two)
def scatter(
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Tensor:
    if 0 in index.shape:
        return x
    target, index, axis = x.with_rank(1), index.with_rank(1), x.axis(dim)
    updates = x.net.tensor(source, x.dtype)
    for other, size in enumerate(index.shape if updates.ndim else ()):
        updates = updates.narrow(other, 0, size)
    updates = updates.expand(index.shape)
    if reduce is None:
        index = bounded((index, target.shape[axis]))
        return _overwrite(target, axis, index, updates).reshape(x.shape)
    shape = replace(target.shape, axis, index.shape[axis])
    index, updates = padded_to(index, shape, -1), padded_to(updates, shape, 0)
    return _accumulate(target, axis, index, updates, reduce, include_self).reshape(x.shape)


@converter(aten.scatter_add.default)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, "sum")


@converter(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    index = bounded((index, x.with_rank(1).shape[dim]))
    return _overwrite(*_by_slices(x, dim, index, source)).reshape(x.shape)


@converter(aten.index_reduce)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    return _accumulate(*_by_slices(x, dim, index, source), reduce, include_self).reshape(x.shape)


@converter(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    source = source if alpha == 1 else (source * alpha).to(x.dtype)
    return index_reduce(x, dim, index, source, "sum")


@converter(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    indices = [*[None] * x.axis(dim), index]
    return index_put(x.with_rank(1), indices, x.net.tensor(value, x.dtype)).reshape(x.shape)


def _by_slices(
    x: Tensor, dim: int, index: Tensor, source: Tensor
) -> tuple[Tensor, int, Tensor, Tensor]:
    x, axis = x.with_rank(1), x.axis(dim)
    shape = replace(x.shape, axis, index.numel())
    return (
        x,
        axis,
        index.reshape([index.numel()]).along(axis, x.ndim),
        source.to(x.dtype).reshape(shape),
    )


@converter(aten.index_put.default, aten._unsafe_index_put)
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool:
        return _put_under_mask(x, *given[0], values.to(x.dtype), accumulate)
    merged = Merged(x, indices)
    shape = (*merged.before, *merged.positions.shape, *merged.after)
    if 0 in shape:
        return x
    values = _without_leading_ones(values, len(shape)).expand(shape)
    operands = _by_slices(merged.x, merged.axis, merged.positions, values)
    return merged.restore(_accumulate(*operands, "sum") if accumulate else _overwrite(*operands))


def _put_under_mask(x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`x[..., mask] = values`: the nth selected slot reads the nth value, so no shape varies."""
    if 0 in values.shape:
        return x
    flat = x.reshape((*x.shape[:axis], mask.numel(), *x.shape[axis + mask.ndim :]))
    mask = mask.to(torch.bool).reshape([mask.numel()])
    values = _without_leading_ones(values, flat.ndim).with_rank(flat.ndim)
    if (count := values.shape[axis]) != 1:
        first_axis, running = x.net.tensor(0, torch.int32), trt.CumulativeOperation.SUM
        ones = mask.to(torch.int64)
        ranks = x.net.layer("cumulative", ones, first_axis, running, False, False, shape=ones.shape)
        values = values.gather(axis, (ranks.binary("MIN", count) - 1).binary("MAX", 0))
    values = flat + values if accumulate else values
    return where(mask.along(axis, flat.ndim), values, flat).reshape(x.shape)


def _without_leading_ones(x: Tensor, rank: int) -> Tensor:
    return x.reshape(x.shape[max(x.ndim - rank, 0) :])


@converter(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = broadcast(x.shape, mask.shape)
    values = source.reshape([source.numel()])
    return _put_under_mask(x.expand(shape), 0, mask.expand(shape), values, accumulate=False)


@converter(aten.put)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    flat = x.reshape([x.numel()])
    return index_put(flat, [index], source.reshape(index.shape), accumulate).reshape(x.shape)


@converter(aten.slice_scatter)
def slice_scatter(
    x: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
) -> Tensor:
    first, _ = span(x.shape[dim], start, end, step)
    return _splice(x, dim, first, step, source)


@converter(aten.select_scatter)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Dim) -> Tensor:
    return _splice(x, dim, position(index, x.shape[dim]), 1, source.unsqueeze(dim))


@converter(aten.diagonal_scatter)
def diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    order = matrices_last(x, dim1, dim2)
    x = x.permute(order)
    first, _, step = diagonal_span(x.shape[-2], x.shape[-1], offset)
    flat = _splice(x.reshape((*x.shape[:-2], math.prod(x.shape[-2:]))), -1, first, step, source)
    return flat.reshape(x.shape).permute([order.index(axis) for axis in range(x.ndim)])


def _splice(x: Tensor, dim: int, first: Dim, step: Dim, source: Tensor) -> Tensor:
    length = source.shape[dim]
    if step != 1:
        return _overwrite(*_by_slices(x, dim, iota(x.net, length) * step + first, source))
    after = first + length
    parts = (
        x.narrow(dim, 0, first),
        source.to(x.dtype),
        x.narrow(dim, after, x.shape[dim] - after),
    )
    return concat([part for part in parts if 0 not in part.shape], dim)
