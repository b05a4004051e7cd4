"""Ops that combine the elements along axes."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.library import trt
from trtcompile.network.tensor import Tensor

Dims = Sequence[int] | None


@converter(aten.sum.default, aten.sum.dim_IntList)
def sum_(
    x: Tensor, dims: Dims = None, keepdim: bool = False, *, out: Result, dtype: Any = None
) -> Tensor:
    return x.to(out.dtype).precise().reduce("SUM", dims or range(x.ndim), keepdim).to(out.dtype)


@converter(aten.mean.default, aten.mean.dim)
def mean(
    x: Tensor, dims: Dims = None, keepdim: bool = False, *, out: Result, dtype: Any = None
) -> Tensor:
    return x.to(out.dtype).precise().reduce("AVG", dims or range(x.ndim), keepdim).to(out.dtype)


@converter(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, out: Result, dtype: Any = None) -> Tensor:
    x = x.to(out.dtype).precise().with_rank(1)
    axis = x.net.tensor(x.axis(dim), torch.int32)
    sums = x.net.layer("cumulative", x, axis, trt.CumulativeOperation.SUM, False, False)
    return sums.to(out.dtype).reshape(out.shape)


@converter(aten.softmax.int, aten._softmax)
def softmax(x: Tensor, dim: int, *_: Any, out: Result) -> Tensor:
    return x.to(out.dtype).softmax(dim)
