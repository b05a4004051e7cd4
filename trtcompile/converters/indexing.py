"""Ops that read at positions given by tensors."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import Tensor, where
from trtcompile.target.library import (
    trt,
)

Indices = Sequence[Tensor | None]


def bounded(*axes: tuple[Tensor, Dim], wraps: bool = False) -> Tensor:
    """The flat positions that an index for each of these sizes selects.

    TensorRT truncates an index to 32 bits and counts a negative one from the end, so an invalid
    index could reach a valid row. Each such becomes the position just past the end, where a gather
    reads zeros and a scatter writes nothing. With `wraps`, -1 is valid and means the last row.
    """
    positions, conditions = None, []
    for given, size in axes:
        index, known = given.to(torch.int64), given.value
        if wraps and (known is None or bool((known < 0).any())):
            index = where(index < 0, index + size, index)
        if known is None or not _fits(known, size, wraps):
            conditions.append((index > -1) & (index < size))
        positions = index if positions is None else positions * size + index
    assert positions is not None
    if not conditions:
        return positions
    end = math.prod(size for _, size in axes)
    return where(functools.reduce(operator.and_, conditions), positions, end)


def _fits(index: torch.Tensor, size: Dim, wraps: bool) -> bool:
    if not index.numel():
        return True
    if isinstance(size, int):  # by the verdict alone, which a refit's other indices may share
        return bool(index.min().long() >= -size * wraps) and bool(index.max().long() < size)
    low, high = int(index.min()), int(index.max())
    return always_at_most(-low, size if wraps else 0) and always_at_most(high + 1, size)


class Merged:
    """`x` with the axes that `x[indices]` indexes merged into one, which `positions` indexes."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype == torch.bool for index in given.values()):
            raise Unsupported("the number of elements that a mask selects depends on its data")
        first, *_ = axes = list(given)
        self.positions = bounded(*((given[axis], x.shape[axis]) for axis in axes), wraps=True)
        # Adjacent indexed axes keep their place in the result; scattered ones move to the front.
        self.axis = first if axes[-1] - first < len(axes) else 0
        rest = [axis for axis in range(x.ndim) if axis not in given]
        self._order = [*rest[: self.axis], *axes, *rest[self.axis :]]
        self._shape = [x.shape[axis] for axis in self._order]
        self.before, self.after = self._shape[: self.axis], self._shape[self.axis + len(axes) :]
        size = math.prod(x.shape[axis] for axis in axes)
        self.x = x.permute(self._order).reshape((*self.before, size, *self.after))

    def restore(self, merged: Tensor) -> Tensor:
        inverse = [self._order.index(axis) for axis in range(len(self._order))]
        return merged.reshape(self._shape).permute(inverse)


@converter(aten.index.Tensor, aten._unsafe_index)
def index(x: Tensor, indices: Indices) -> Tensor:
    merged = Merged(x, indices)
    return merged.x.gather(merged.axis, merged.positions)


@converter(aten.embedding)
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return weight.gather(0, bounded((indices, weight.shape[0])))


@converter(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor, *, out: Result) -> Tensor:
    x = x.with_rank(1)
    return x.gather(dim, bounded((index.with_rank(1), x.shape[dim]))).reshape(out.shape)


@converter(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape([x.numel()]).gather(0, bounded((index, x.numel()), wraps=True))


@converter(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, axis = x.with_rank(1), x.axis(dim)
    positions = bounded((index.with_rank(1), x.shape[axis]))
    for other, size in enumerate(positions.shape):
        x = x if other == axis else x.narrow(other, 0, size)
    mode = trt.GatherMode.ELEMENT
    picked = x.net.layer("gather_v2", x, positions, mode, axis=axis, shape=positions.shape)
    return picked.reshape(index.shape)
