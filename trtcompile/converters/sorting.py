"""Ops that order the elements along an axis."""

import math
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import Tensor, axis_mask, iota, replace, where
from trtcompile.target.library import (
    trt,
)

_MAX_K = 3840


@converter(aten.topk)
def topk(x: Tensor, k: Dim, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Tensor, Tensor]:
    if not x.ndim:
        return x, x.net.tensor(0, torch.int64)
    if x.ndim == 1:  # TensorRT's top-k needs two axes
        values, index = topk(x.with_rank(2), k, -1, largest)
        return values.reshape([k]), index.reshape([k])
    if not always_at_most(k, _MAX_K):
        raise Unsupported(f"TensorRT orders {_MAX_K} elements at most")
    if not always_at_most(1, k):
        raise Unsupported("TensorRT's top-k cannot be empty")
    net, axis = x.net, x.axis(dim)
    keys = x.to(torch.int32) if x.dtype == torch.bool else x.precise()
    if x.dtype.is_floating_point:  # torch puts NaN above infinity; TensorRT gives it no place
        keys = where(keys == math.inf, torch.finfo(keys.dtype).max, keys)
        keys = where(x.isnan(), math.inf, keys)
    kind = trt.TopKOperation.MAX if largest else trt.TopKOperation.MIN
    fixed, inputs = (k, {}) if isinstance(k, int) else (1, {1: net.tensor(k, torch.int32)})
    found = net.layers("topk", keys, kind, fixed, axis_mask([axis]), inputs=inputs)[1]
    index = Tensor(net, found.trt, found.dtype, replace(x.shape, axis, k))
    values = net.layer("gather_v2", x, index, trt.GatherMode.ELEMENT, axis=axis, shape=index.shape)
    return values, index.to(torch.int64)


@converter(aten.sort.default, aten.sort.stable)
def sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    values, index = topk(x, x.with_rank(1).shape[dim], dim, descending)
    return values, _stable_order(values, index, dim) if stable and x.ndim else index


def _stable_order(values: Tensor, index: Tensor, dim: int) -> Tensor:
    """Sorts the indices within each run of equal values, which top-k leaves in any order."""
    net, length = values.net, values.shape[dim]
    previous = values.gather(dim, (iota(net, length) - 1).binary("MAX", 0))
    starts_run = (values != previous) & ~(values.isnan() & previous.isnan())
    axis, running = net.tensor(values.axis(dim), torch.int32), trt.CumulativeOperation.SUM
    starts = starts_run.to(torch.int32)
    runs = net.layer("cumulative", starts, axis, running, False, False, shape=values.shape)
    keys, _ = topk(runs * _MAX_K + index.to(torch.int32), length, dim, largest=False)
    return (keys - runs * _MAX_K).to(torch.int64)


@converter(aten.kthvalue.default)
def kthvalue(x: Tensor, k: Dim, dim: int = -1, *_: Any, out: Result) -> list[Tensor]:
    smallest = topk(x.with_rank(1), k, dim, largest=False)
    return [part.narrow(dim, k - 1, 1).reshape(out.shape) for part in smallest]
