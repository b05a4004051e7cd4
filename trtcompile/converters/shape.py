"""Ops that rearrange, cut or join tensors without looking at their values."""

from collections.abc import Sequence
from typing import Any

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, larger, smaller
from trtcompile.network.tensor import Tensor, concat


@converter(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.lift_fresh_copy)
def identity(x: Tensor) -> Tensor:
    return x


@converter(aten.dropout)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if train and p:
        raise Unsupported("it is random")
    return x


@converter(aten.view.default, aten._unsafe_view, aten.reshape, aten.flatten, aten.unflatten)
@converter(aten.squeeze, aten.unsqueeze)
def reshape(x: Tensor, *_: Any, out: Result) -> Tensor:
    return x.reshape(out.shape)


@converter(aten.expand)
def expand(x: Tensor, *_: Any, out: Result, implicit: bool = False) -> Tensor:
    return x.expand(out.shape)


@converter(aten.permute)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.permute(dims)


@converter(aten.transpose.int, aten.t)
def transpose(x: Tensor, dim0: int = 0, dim1: int = -1) -> Tensor:
    return x.transpose(dim0, dim1)


@converter(aten.slice.Tensor)
def slice_(
    x: Tensor,
    dim: int = 0,
    start: Dim | None = None,
    end: Any = None,
    step: Dim = 1,
    *,
    out: Result,
) -> Tensor:
    size = x.shape[dim]
    start = 0 if start is None else start
    start = larger(start + size, 0) if start < 0 else smaller(start, size)
    return x.narrow(dim, start, out.shape[dim], step)


@converter(aten.select.int)
def select(x: Tensor, dim: int, index: Dim, *, out: Result) -> Tensor:
    return x.narrow(dim, index + x.shape[dim] if index < 0 else index, 1).reshape(out.shape)


@converter(aten.cat)
def cat(tensors: Sequence[Tensor], dim: int = 0, *, out: Result) -> Tensor:
    return concat([x.to(out.dtype) for x in tensors if 0 not in x.shape], dim)
