"""Roots, exponentials, logarithms, and the trigonometric and error functions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from trtcompile.converters.pointwise import copysign, maximum, minimum, signbit
from trtcompile.converters.registry import aten, converter, elementwise, prims
from trtcompile.network.tensor import Tensor, where


def _native(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.floating().unary(name)


for _name in ("exp", "log", "sqrt", "erf", "sin", "cos", "tan", "sinh", "cosh"):
    converter(getattr(aten, _name), getattr(prims, _name))(_native(_name.upper()))
for _name in ("asin", "acos", "atan", "asinh", "acosh", "atanh"):
    converter(getattr(aten, _name), getattr(prims, _name))(_native(_name.upper()))
converter(aten.reciprocal, prims.reciprocal)(_native("RECIP"))


@elementwise(aten.rsqrt, prims.rsqrt)
def rsqrt(x: Tensor) -> Tensor:
    return x.unary("SQRT").unary("RECIP")


@elementwise(aten.exp2, prims.exp2)
def exp2(x: Tensor) -> Tensor:
    return 2.0**x


@elementwise(aten.log2, prims.log2)
def log2(x: Tensor) -> Tensor:
    return _logarithm(x, 2.0)


@elementwise(aten.log10, prims.log10)
def log10(x: Tensor) -> Tensor:
    return _logarithm(x, 10.0)


def _logarithm(x: Tensor, base: float) -> Tensor:
    """Whole at the powers of the base, since models take its floor."""
    estimate = x.unary("LOG") / math.log(base)
    whole = estimate.unary("ROUND")
    return where(base**whole == x, whole, estimate)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    terms: list[Any] = [*reversed(coefficients)]
    return functools.reduce(lambda total, term: total * x + term, terms)


@elementwise(aten.expm1, prims.expm1)
def expm1(x: Tensor) -> Tensor:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 7)])
    return where(abs(x) < 0.25, series, x.unary("EXP") - 1)


@elementwise(aten.log1p, prims.log1p)
def log1p(x: Tensor) -> Tensor:
    s = x / (x + 2)  # log(1 + x) is 2 atanh(s)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7)])
    return where(abs(x) < 0.25, series, (x + 1).unary("LOG"))


@elementwise(aten.logaddexp)
def logaddexp(x: Tensor, y: Tensor) -> Tensor:
    gap = where(x == y, 0.0, abs(x - y))  # equal infinities have no difference
    return maximum(x, y) + log1p((-gap).unary("EXP"))


@elementwise(aten.erfc, prims.erfc)
def erfc(x: Tensor) -> Tensor:
    fraction = x  # Laplace's continued fraction, for the tail in which 1 - erf(x) cancels
    for n in range(16, 0, -1):
        fraction = x + (n / 2) / fraction
    tail = (-x * x).unary("EXP") / (fraction * math.sqrt(math.pi))
    return where(x > 1.75, tail, 1 - x.unary("ERF"))


@elementwise(aten.atan2, prims.atan2)
def atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = abs(y), abs(x)
    slope = where(rise == run, (rise > 0).to(y.dtype), rise / run)  # 0 / 0 and inf / inf
    angle = slope.unary("ATAN")
    return copysign(where(signbit(x), math.pi - angle, angle), y)


@elementwise(aten.hypot, prims.hypot)
def hypot(x: Tensor, y: Tensor) -> Tensor:
    long, short = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    ratio = where(long == 0, 0.0, short / long)  # the squares themselves could overflow
    return where(x.isinf() | y.isinf(), math.inf, long * (ratio * ratio + 1).unary("SQRT"))
