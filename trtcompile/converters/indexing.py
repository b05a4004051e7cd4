"""Ops that read or write at positions given by tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Tensor, where


def wrapped(index: Tensor, size: Dim) -> Tensor:
    """With negative positions counted from the end, which TensorRT leaves undefined."""
    index = index.to(torch.int64)
    if index.value is not None and bool((index.value >= 0).all()):
        return index
    return where(index < 0, index + size, index)


@converter(aten.embedding)
def embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    return weight.gather(0, indices)


@converter(aten.gather)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    x, positions = x.with_rank(1), index.with_rank(1)
    axis = x.axis(dim)
    for other, size in enumerate(positions.shape):
        x = x if other == axis else x.narrow(other, 0, size)
    mode = trt.GatherMode.ELEMENT
    picked = x.net.layer("gather_v2", x, positions, mode, axis=axis, shape=positions.shape)
    return picked.reshape(index.shape)


@converter(aten.index.Tensor)
def index(x: Tensor, indices: Sequence[Tensor | None], *, out: Result) -> Tensor:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("the index is a mask")
    axes = list(given)
    flat, size = wrapped(given[axes[0]], x.shape[axes[0]]), x.shape[axes[0]]
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + wrapped(given[axis], x.shape[axis])
        size = size * x.shape[axis]
    # Adjacent indexed axes keep their place in the result; scattered ones move to the front.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    rest = [axis for axis in range(x.ndim) if axis not in given]
    x = x.permute([*rest[:place], *axes, *rest[place:]])
    return x.reshape((*x.shape[:place], size, *x.shape[place + len(axes) :])).gather(place, flat)
