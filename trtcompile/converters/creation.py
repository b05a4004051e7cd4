"""Ops that make a tensor from nothing but sizes and numbers."""

from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter, prims
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Operand, Tensor, iota, where


def filled(out: Result, value: Operand) -> Tensor:
    return out.net.tensor(value, out.dtype).expand(out.shape)


@converter(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@converter(aten.empty, aten.empty_like, aten.new_empty)
@converter(aten.empty_strided, aten.new_empty_strided, aten.empty_permuted)
def zeros(*_: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, 0)


@converter(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, 1)


@converter(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill, prims.fill)
def full(*args: Any, out: Result, dtype: Any = None) -> Tensor:
    return filled(out, args[-1])


@converter(aten.arange)
def arange(*bounds: Operand, out: Result, dtype: Any = None) -> Tensor:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return _progression(start=start, step=step, out=out)


@converter(prims.iota)
def _progression(*_: Any, start: Operand, step: Operand, out: Result, dtype: Any = None) -> Tensor:
    is_real = out.dtype.is_floating_point
    if not is_real and any(isinstance(x, float | Tensor) for x in (start, step)):
        raise Unsupported("it counts integers in fractional steps")
    steps = iota(out.net, out.shape[0]).to(torch.float32 if is_real else torch.int64)
    steps = steps if isinstance(step, int) and step == 1 else steps * step
    return (steps if isinstance(start, int) and start == 0 else steps + start).to(out.dtype)


@converter(aten.linspace)
def linspace(start: Operand, end: Operand, count: Dim, *, out: Result, dtype: Any = None) -> Tensor:
    if not out.dtype.is_floating_point:
        raise Unsupported("eager truncates float64 steps to integers")
    first, last = (out.net.tensor(x, torch.float32) for x in (start, end))
    steps = iota(out.net, count).to(torch.float32)
    step = (last - first) / (count - 1)
    # Each half counts from its own end, so both ends are exact.
    points = where(steps < count // 2, first + step * steps, last - step * (count - 1 - steps))
    return where(steps == 0, first, points).to(out.dtype)


def _diagonals(out: Result) -> Tensor:
    """Column minus row, over the last two axes."""
    return iota(out.net, out.shape[-1]) - iota(out.net, out.shape[-2]).unsqueeze(1)


@converter(aten.eye)
def eye(*_: Any, out: Result, dtype: Any = None) -> Tensor:
    return (_diagonals(out) == 0).to(out.dtype)


@converter(aten.tril)
def tril(x: Tensor, diagonal: Dim = 0, *, out: Result) -> Tensor:
    return where(_diagonals(out) > diagonal, x.net.tensor(0, x.dtype), x)


@converter(aten.triu)
def triu(x: Tensor, diagonal: Dim = 0, *, out: Result) -> Tensor:
    return where(_diagonals(out) < diagonal, x.net.tensor(0, x.dtype), x)
