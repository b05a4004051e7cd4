"""Arithmetic, comparison and selection, element by element."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter, elementwise, prims
from trtcompile.errors import Unsupported
from trtcompile.network.tensor import Operand, Tensor, binary, divide, where

# These stay in half precision, where TensorRT fuses them into the layer before.


@converter(aten.add, prims.add)
def add(x: Operand, y: Operand, alpha: Operand = 1, *, out: Result) -> Tensor:
    return binary("SUM", x, _times(y, alpha, out)).to(out.dtype)


@converter(aten.sub, prims.sub)
def sub(x: Operand, y: Operand, alpha: Operand = 1, *, out: Result) -> Tensor:
    return binary("SUB", x, _times(y, alpha, out)).to(out.dtype)


@converter(aten.rsub)
def rsub(x: Operand, y: Operand, alpha: Operand = 1, *, out: Result) -> Tensor:
    return sub(y, x, alpha, out=out)


def _times(x: Operand, alpha: Operand, out: Result) -> Operand:
    if isinstance(alpha, int | float) and alpha == 1:
        return x
    return out.net.tensor(x, out.precise_dtype) * alpha


@converter(aten.mul, prims.mul)
def mul(x: Operand, y: Operand, *, out: Result) -> Tensor:
    return binary("PROD", x, y).to(out.dtype)


@converter(aten.div, aten.true_divide)
def div(x: Operand, y: Operand, *, rounding_mode: str | None = None, out: Result) -> Tensor:
    if rounding_mode is None:
        return divide(x, y).to(out.dtype)
    a, b = (out.net.tensor(operand, out.precise_dtype) for operand in (x, y))
    if rounding_mode == "floor":
        return floor_divide(a, b).to(out.dtype)
    # Eager rounds the quotient to the result's type before it truncates.
    return trunc(quotient(a, b).to(out.dtype))


converter(aten.neg, prims.neg)(operator.neg)
converter(aten.abs, prims.abs)(abs)


@converter(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type)
def cast(x: Tensor, *_: Any, out: Result, **__: Any) -> Tensor:
    return x.to(out.dtype)


# Rounding and division


def _rounding(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.unary(name) if x.dtype.is_floating_point else x


floor = converter(aten.floor, prims.floor)(_rounding("FLOOR"))
ceil = converter(aten.ceil, prims.ceil)(_rounding("CEIL"))
nearest = converter(aten.round.default, prims.round)(_rounding("ROUND"))


@converter(aten.trunc, prims.trunc)
def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), floor(x)) if x.dtype.is_floating_point else x


@elementwise(aten.round.decimals)
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return nearest(x * scale) / scale if decimals >= 0 else nearest(x / scale) * scale


@elementwise(prims.div)
def quotient(x: Tensor, y: Tensor) -> Tensor:
    """Of integers, rounded towards zero."""
    return binary("DIV", x, y)


@elementwise(aten.fmod, prims.fmod)
def fmod(x: Tensor, y: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        return x - quotient(x, y) * y
    if (divisor := y.number()) is None or not 2**-100 < abs(divisor) < math.inf:
        raise Unsupported("a floating-point remainder is exact only for a constant divisor")
    divisor = abs(divisor)
    mantissa, exponent = math.frexp(divisor)
    if mantissa == 0.5 and divisor >= 1:
        return x - trunc(x / divisor) * divisor
    # Long division, 11 bits at a time and by the divisor's halves, so that no product is rounded.
    rest, high = abs(x), math.floor(mantissa * 4096) / 4096
    for place in reversed(range(exponent, 129, 11)):
        digit = trunc(rest / math.ldexp(mantissa, place))
        rest = rest - digit * math.ldexp(high, place) - digit * math.ldexp(mantissa - high, place)
    rest = where(rest < 0, rest + divisor, where(rest < divisor, rest, rest - divisor))
    return where(x < 0, -rest, rest)


def _overshoots(rest: Tensor, y: Tensor) -> Tensor:
    """Whether the division that left `rest` was rounded up."""
    return (rest != 0) & ((rest < 0) ^ (y < 0))


@elementwise(aten.remainder, prims.remainder)
def remainder(x: Tensor, y: Tensor) -> Tensor:
    rest = fmod(x, y)
    return where(_overshoots(rest, y), rest + y, rest)


@elementwise(aten.floor_divide)
def floor_divide(x: Tensor, y: Tensor) -> Tensor:
    rest = fmod(x, y)
    return nearest(quotient(x - rest, y)) - _overshoots(rest, y).to(x.dtype)


# Signs and special values


@converter(aten.sign, aten.sgn, prims.sign)
def sign(x: Tensor) -> Tensor:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@converter(aten.signbit, prims.signbit)
def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x.precise() < 0) if x.dtype.is_floating_point else x < 0


@elementwise(aten.copysign)
def copysign(x: Tensor, y: Tensor) -> Tensor:
    return where(signbit(y), -abs(x), abs(x))


@converter(aten.isfinite, prims.isfinite)
def isfinite(x: Tensor) -> Tensor:
    return ~(x.isnan() | x.isinf())


converter(aten.isnan)(Tensor.isnan)
converter(aten.isinf)(Tensor.isinf)

# Comparison and selection

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    converter(getattr(aten, _name), getattr(prims, _name))(getattr(operator, _name))


@converter(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
@converter(prims.where)
def select(condition: Tensor, x: Operand, y: Operand, *, out: Result) -> Tensor:
    return where(condition, out.net.tensor(x, out.dtype), out.net.tensor(y, out.dtype))


@converter(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(mask, x.net.tensor(value, x.dtype), x)


@elementwise(aten.maximum, aten.max.other, aten.clamp_min, prims.maximum, precise=False)
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return _extreme(operator.lt, x, y)


@elementwise(aten.minimum, aten.min.other, aten.clamp_max, prims.minimum, precise=False)
def minimum(x: Tensor, y: Tensor) -> Tensor:
    return _extreme(operator.gt, x, y)


def _extreme(loses: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """TensorRT's MAX and MIN may drop a NaN, which torch's keep."""
    bound = y.number()
    may_be_nan = y.dtype.is_floating_point and (bound is None or math.isnan(bound))
    return where(loses(x, y) | y.isnan() if may_be_nan else loses(x, y), y, x)


@elementwise(aten.fmax, prims.fmax, precise=False)
def fmax(x: Tensor, y: Tensor) -> Tensor:
    return where((x < y) | x.isnan(), y, x)


@elementwise(aten.fmin, prims.fmin, precise=False)
def fmin(x: Tensor, y: Tensor) -> Tensor:
    return where((x > y) | x.isnan(), y, x)


@elementwise(aten.clamp, precise=False)
def clamp(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@elementwise(aten.lerp)
def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    step = end - start
    return where(abs(weight) < 0.5, start + weight * step, end - step * (1 - weight))


# Powers


@elementwise(aten.pow, prims.pow)
def power(x: Tensor, y: Tensor) -> Tensor:
    exponent, is_real = y.number(), x.dtype.is_floating_point
    if exponent == 0:
        return x.net.tensor(1, x.dtype).expand(x.shape)
    if exponent is not None and (exponent in (1, 2, 3, 4) if is_real else exponent > 0):
        return _by_squaring(x, int(exponent))
    if not is_real:
        raise Unsupported("an integer power is exact only for a constant exponent")
    if exponent in (0.5, -0.5, -1, -2):
        positive = x.unary("SQRT") if abs(exponent) == 0.5 else _by_squaring(x, int(-exponent))
        return positive if exponent > 0 else positive.unary("RECIP")
    return x**y


def _by_squaring(x: Tensor, exponent: int) -> Tensor:
    squares = [x]
    while exponent >> len(squares):
        squares.append(squares[-1] * squares[-1])
    return functools.reduce(operator.mul, (s for i, s in enumerate(squares) if exponent >> i & 1))
