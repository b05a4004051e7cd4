"""Rules for the layers that read and write at indices given as data."""

import torch
from torch import Tensor

from trtcompile.reference.rules import along, bits, require, rule


@rule("GATHER", "IGatherLayer")
def gather(
    x: Tensor,
    indices: Tensor,
    *,
    mode: str,
    axis: int,
    num_elementwise_dims: int,
    declared: tuple[int, ...],
) -> Tensor:
    batch = num_elementwise_dims
    if mode == "ND":
        require(x.shape[:batch] == indices.shape[:batch], "the elementwise axes must be equal")
        where = [along(torch.arange(x.shape[i]), i, indices.ndim - 1) for i in range(batch)]
        for i, column in enumerate(indices.unbind(-1), batch):
            x, column = _zero_outside(x, column, i, declared)
            where.append(column)
        return x[tuple(where)]
    x, indices = _zero_outside(x, indices, axis, declared)
    if mode == "ELEMENT":
        return x.gather(axis, indices)
    if batch == 0:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return x.index_select(axis, indices.reshape(-1)).reshape(shape)
    picked = x.movedim(axis, 1)[along(torch.arange(len(x)), 0, indices.ndim), indices]
    return picked.movedim((*range(1, indices.ndim),), (*range(axis, axis + indices.ndim - 1),))


def _truncated(indices: Tensor) -> Tensor:
    """TensorRT's kernels read only the low 32 bits of an index."""
    return indices.int().long()


def _zero_outside(
    x: Tensor, indices: Tensor, axis: int, declared: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """Wraps negative indices, and points those out of range at an added slice of zeros."""
    indices, length = _truncated(indices), x.shape[axis]
    negative = indices < 0
    require(
        declared[axis] != -1 or not negative.any(),
        f"a negative index is undefined on axis {axis}, which is dynamic",
    )
    indices = indices + negative * length
    outside = (indices < 0) | (indices >= length)
    if outside.any():
        x = torch.cat([x, x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)
    return x, indices.masked_fill(outside, length)


@rule("SCATTER", "IScatterLayer")
def scatter(x: Tensor, indices: Tensor, updates: Tensor, *, mode: str, axis: int) -> Tensor:
    if mode == "ND":
        where = list(indices.long().unbind(-1))
        expected = (*indices.shape[:-1], *x.shape[len(where) :])
    else:
        where = [along(torch.arange(size), i, x.ndim) for i, size in enumerate(indices.shape)]
        indices = _truncated(indices)
        where[axis] = indices + (indices < 0) * x.shape[axis]
        expected = tuple(indices.shape)
    require(updates.shape == expected, f"the updates must have shape {list(expected)}")
    if mode == "ELEMENT":  # a write out of range is dropped
        lands = (where[axis] >= 0) & (where[axis] < x.shape[axis])
        where, updates = [index.expand(expected)[lands] for index in where], updates[lands]
    for i, index in enumerate(where):
        inside = (index >= 0) & (index < x.shape[i])
        require(inside.all(), f"an index outside 0..{x.shape[i] - 1} on axis {i} is undefined")
    result = x.index_put(tuple(where), updates)
    kept = result[tuple(where)]
    require(
        ((kept == updates) | (kept.isnan() & updates.isnan())).all(),
        "writing different values to one element is undefined",
    )
    return result


@rule("ONE_HOT", "IOneHotLayer")
def one_hot(indices: Tensor, values: Tensor, depth: Tensor, *, axis: int) -> Tensor:
    classes = along(torch.arange(int(depth)), axis, indices.ndim + 1)
    return torch.where(indices.unsqueeze(axis) == classes, values[1], values[0])


@rule("TOPK", "ITopKLayer")
def topk(
    x: Tensor, k: Tensor | int, *, op: str, axes: int, indices_type: str | None
) -> tuple[Tensor, Tensor]:
    (axis,), k = bits(axes), int(k)
    limit = min(x.shape[axis], 3840)
    require(0 <= k <= limit, f"k is {k}, but must be in 0..{limit}")
    values, indices = x.sort(dim=axis, descending=op == "MAX", stable=True)
    indices = indices.to(torch.int64 if indices_type == "INT64" else torch.int32)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)
