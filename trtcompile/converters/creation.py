"""Ops that make a tensor from nothing but sizes and numbers."""

from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.network.tensor import Scalar, Tensor, iota


def filled(out: Result, value: Scalar) -> Tensor:
    return out.net.tensor(value, out.dtype).expand(out.shape)


@converter(aten.zeros, aten.zeros_like, aten.new_zeros)
def zeros(*_: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, 0)


@converter(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, 1)


@converter(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)
def full(*args: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, args[-1])


@converter(aten.arange)
def arange(*bounds: Scalar, out: Result, dtype: Any = None) -> Tensor:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    steps = iota(out.net, out.shape[0]).to(
        torch.float32 if out.dtype.is_floating_point else torch.int64
    )
    steps = steps if step == 1 else steps * step
    return (steps if start == 0 else steps + start).to(out.dtype)
