"""Running sums, products and extremes."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.transcendental import logaddexp
from trtcompile.network.size import always_at_most
from trtcompile.network.tensor import Tensor, iota, where
from trtcompile.target.library import (
    trt,
)


@converter(aten.cumsum.default)
def cumsum(x: Tensor, dim: int, *, out: Result, dtype: Any = None) -> Tensor:
    x = x.to(out.dtype).precise().with_rank(1)
    x = x.to(torch.int32) if x.dtype == torch.bool else x
    axis = x.net.tensor(x.axis(dim), torch.int32)
    sums = x.net.layer("cumulative", x, axis, trt.CumulativeOperation.SUM, False, False)
    return sums.to(out.dtype).reshape(out.shape)


def _doublings(x: Tensor, dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For distances 1, 2, 4 ...: the positions that far back, and where there is none."""
    positions, distance = iota(x.net, x.shape[dim]), 1
    while not always_at_most(x.shape[dim], distance):
        is_first = positions < distance
        yield where(is_first, positions, positions - distance), is_first.along(dim, x.ndim)
        distance *= 2


def _scan(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def convert(x: Tensor, dim: int, *, out: Result, dtype: Any = None) -> Tensor:
        x = x.to(out.dtype).precise().with_rank(1)
        for earlier, is_first in _doublings(x, dim):
            x = where(is_first, x, combine(x.gather(dim, earlier), x))
        return x.to(out.dtype).reshape(out.shape)

    return convert


def _running_best(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def convert(x: Tensor, dim: int, *, out: Result) -> tuple[Tensor, Tensor]:
        x = x.with_rank(1)
        index = iota(x.net, x.shape[dim]).along(dim, x.ndim).expand(x.shape)
        for earlier, _ in _doublings(x, dim):
            rival = x.gather(dim, earlier)
            wins = beats(rival, x) | (rival.isnan() & ~x.isnan())
            x, index = where(wins, rival, x), where(wins, index.gather(dim, earlier), index)
        return x.reshape(out.shape), index.reshape(out.shape)

    return convert


converter(aten.cumprod.default)(_scan(operator.mul))
converter(aten.logcumsumexp.default)(_scan(logaddexp))
converter(aten.cummax.default)(_running_best(operator.gt))
converter(aten.cummin.default)(_running_best(operator.lt))
