"""Ops that read at positions given by tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Tensor, where
from trtcompile.target.library import (
    trt,
)

Indices = Sequence[Tensor | None]


def wrapped(index: Tensor, size: Dim) -> Tensor:
    """With negative positions counted from the end, which TensorRT leaves undefined."""
    index = index.to(torch.int64)
    if index.value is not None and bool((index.value >= 0).all()):
        return index
    return where(index < 0, index + size, index)


class Merged:
    """`x` with the axes that `x[indices]` indexes merged into one, which `positions` indexes."""

    def __init__(self, x: Tensor, indices: Indices) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype == torch.bool for index in given.values()):
            raise Unsupported("the number of elements that a mask selects depends on its data")
        first, *others = axes = list(given)
        self.positions = wrapped(given[first], x.shape[first])
        for axis in others:
            self.positions = self.positions * x.shape[axis] + wrapped(given[axis], x.shape[axis])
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
    return weight.gather(0, indices)


@converter(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor, *, out: Result) -> Tensor:
    return x.with_rank(1).gather(dim, index.with_rank(1)).reshape(out.shape)


@converter(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.reshape([x.numel()]).gather(0, wrapped(index, x.numel()))


@converter(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, positions = x.with_rank(1), index.with_rank(1)
    axis = x.axis(dim)
    for other, size in enumerate(positions.shape):
        x = x if other == axis else x.narrow(other, 0, size)
    mode = trt.GatherMode.ELEMENT
    picked = x.net.layer("gather_v2", x, positions, mode, axis=axis, shape=positions.shape)
    return picked.reshape(index.shape)
