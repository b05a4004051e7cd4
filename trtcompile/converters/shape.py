"""Ops that rearrange, cut or join tensors without looking at their values."""

from collections.abc import Sequence
from typing import Any

from trtcompile.converters.registry import Result, aten, converter, prims
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, ceil_div, larger, smaller
from trtcompile.network.tensor import Tensor, concat, iota, replace
from trtcompile.network.workarounds.channels_first import permuted


def position(index: Dim, size: Dim) -> Dim:
    """An index that may count from the end, counted from the front."""
    try:
        return index + size if index < 0 else index
    except Unsupported:  # its sign varies
        return index + size * smaller(larger(-index, 0), 1)


def span(size: Dim, start: Dim | None, end: Dim | None, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the length of `start:end:step`, clipped as in Python."""
    first, last = (
        default if bound is None else larger(smaller(position(bound, size), size), 0)
        for bound, default in ((start, 0), (end, size))
    )
    return first, ceil_div(larger(last - first, 0), step)


@converter(aten.alias, aten.alias_copy, aten.clone, aten.contiguous, aten.detach, aten.detach_copy)
@converter(aten.lift_fresh, aten.lift_fresh_copy, prims.clone, prims.view_of)
def identity(x: Tensor, *_: Any) -> Tensor:
    return x


@converter(aten.dropout, aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Unsupported("it is random")
    return x


@converter(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape)


@converter(aten.view.default, aten.view_copy.default, aten._unsafe_view, aten.view_as)
@converter(aten.reshape, aten.reshape_as, aten.flatten, aten.unflatten)
@converter(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy)
@converter(prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view)
def reshape(x: Tensor, *_: Any, out: Result) -> Tensor:
    return x.reshape(out.shape)


@converter(aten.expand, aten.expand_copy, aten.expand_as, aten.broadcast_to)
def expand(x: Tensor, *_: Any, out: Result, implicit: bool = False) -> Tensor:
    return x.expand(out.shape)


@converter(prims.broadcast_in_dim)
def broadcast_in_dim(x: Tensor, shape: Sequence[Dim], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@converter(aten.permute, aten.permute_copy, prims.transpose)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return permuted(x, dims)


@converter(aten.transpose.int, aten.transpose_copy, aten.t, aten.t_copy)
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return permuted(x, x.swapped_axes(dim0, dim1))


@converter(aten.slice.Tensor, aten.slice_copy)
def slice_(
    x: Tensor,
    dim: int = 0,
    start: Dim | None = None,
    end: Dim | None = None,
    step: Dim = 1,
    *,
    out: Result,
) -> Tensor:
    first, _ = span(x.shape[dim], start, end, step)
    return x.narrow(dim, first, out.shape[dim], step)


@converter(aten.narrow.default, aten.narrow_copy)
def narrow(x: Tensor, dim: int, start: Dim, length: Dim) -> Tensor:
    return x.narrow(dim, position(start, x.shape[dim]), length)


@converter(aten.select.int, aten.select_copy)
def select(x: Tensor, dim: int, index: Dim) -> Tensor:
    axis = x.axis(dim)
    return narrow(x, axis, index, 1).reshape(x.shape[:axis] + x.shape[axis + 1 :])


@converter(aten.unbind.int, aten.unbind_copy)
def unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@converter(aten.split_with_sizes, aten.split_with_sizes_copy, aten.split.sizes)
def split_with_sizes(x: Tensor, sizes: Sequence[Dim], dim: int = 0) -> list[Tensor]:
    return [x.narrow(dim, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


@converter(aten.split.Tensor, aten.split_copy)
def split(x: Tensor, size: Dim, dim: int = 0) -> list[Tensor]:
    return _pieces(x, dim, size, larger(ceil_div(x.shape[dim], larger(size, 1)), 1))


@converter(aten.chunk)
def chunk(x: Tensor, chunks: int, dim: int = 0) -> list[Tensor]:
    return _pieces(x, dim, ceil_div(x.shape[dim], chunks), chunks)


def _pieces(x: Tensor, dim: int, size: Dim, count: Dim) -> list[Tensor]:
    spans = (span(x.shape[dim], i * size, (i + 1) * size, 1) for i in range(count))
    return [x.narrow(dim, first, length) for first, length in spans]


@converter(aten.cat, aten.concat, aten.concatenate, prims.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Result) -> Tensor:
    return concat([x.to(out.dtype) for x in tensors if 0 not in x.shape], dim)


@converter(aten.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0, *, out: Result) -> Tensor:
    return concat([x.to(out.dtype).unsqueeze(dim) for x in tensors], dim)


@converter(aten.repeat)
def repeat(x: Tensor, repeats: Sequence[Dim]) -> Tensor:
    x = x.with_rank(len(repeats))
    for axis, count in enumerate(repeats):
        x = _repeated(x, axis, count, new_axis=axis)
    return x


@converter(aten.repeat_interleave.self_int)
def repeat_interleave(x: Tensor, repeats: Dim, dim: int | None = None, **_: Any) -> Tensor:
    x = x.reshape([x.numel()]) if dim is None else x.with_rank(1)
    axis = x.axis(dim or 0)
    return _repeated(x, axis, repeats, new_axis=axis + 1)


def _repeated(x: Tensor, axis: int, count: Dim, new_axis: int) -> Tensor:
    if count == 1:
        return x
    shape = replace(x.shape, axis, x.shape[axis] * count)
    x = x.unsqueeze(new_axis)
    return x.expand(replace(x.shape, new_axis, count)).reshape(shape)


@converter(aten.flip, prims.rev)
def flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {x.axis(dim) for dim in dims}
    starts = [larger(size - 1, 0) if axis in axes else 0 for axis, size in enumerate(x.shape)]
    steps = [-1 if axis in axes else 1 for axis in range(x.ndim)]
    return x.slice(starts, x.shape, steps) if x.ndim else x


@converter(aten.roll)
def roll(x: Tensor, shifts: Sequence[Dim], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return roll(x.reshape([x.numel()]), shifts, [0]).reshape(x.shape)
    shape = x.shape
    for shift, dim in zip(shifts, dims, strict=True):
        if (cut := -shift % larger(shape[dim], 1)) != 0:
            x = concat([x.narrow(dim, cut, shape[dim] - cut), x.narrow(dim, 0, cut)], dim)
    return x


def diagonal_span(rows: Dim, columns: Dim, offset: int) -> tuple[Dim, Dim, Dim]:
    """The first position, the length and the step of a diagonal in a flattened matrix."""
    row, column = max(-offset, 0), max(offset, 0)
    length = larger(smaller(rows - row, columns - column), 0)
    return smaller(row * columns + column, rows * columns), length, columns + 1


def matrices_last(x: Tensor, dim1: int, dim2: int) -> list[int]:
    """The order of axes that puts these two at the end."""
    pair = [x.axis(dim1), x.axis(dim2)]
    return [axis for axis in range(x.ndim) if axis not in pair] + pair


@converter(aten.diagonal.default, aten.diagonal_copy)
def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.permute(matrices_last(x, dim1, dim2))
    *batch, rows, columns = x.shape
    return x.reshape((*batch, rows * columns)).narrow(-1, *diagonal_span(rows, columns, offset))


@converter(aten.unfold, aten.unfold_copy)
def unfold(x: Tensor, dimension: int, size: Dim, step: Dim, *, out: Result) -> Tensor:
    if not x.ndim:
        return x.reshape(out.shape)
    axis = x.axis(dimension)
    windows = x.gather(axis, iota(x.net, out.shape[axis]).unsqueeze(1) * step + iota(x.net, size))
    return windows.permute([*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1])
