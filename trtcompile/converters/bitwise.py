"""Logic on bools, and the bits of integers, which TensorRT reaches only through arithmetic."""

import operator
from collections.abc import Callable

import torch

from trtcompile.converters.pointwise import floor_divide, remainder
from trtcompile.converters.registry import aten, converter, elementwise, prims
from trtcompile.network.tensor import Tensor, broadcast, where
from trtcompile.target.quirks import Quirk


def _logical(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*(x.to(torch.bool) for x in operands))


def _both(x: Tensor, y: Tensor) -> Tensor:
    return operator.and_(*_without_scalars(x, y))


def _either(x: Tensor, y: Tensor) -> Tensor:
    return operator.or_(*_without_scalars(x, y))


def _without_scalars(*operands: Tensor) -> list[Tensor]:
    """Expands an operand of one element to the shape of the result.

    The builder simplifies `mask | True` and `mask & False` to their constant, and fails if it then
    has to broadcast that.
    """
    if not operands[0].net.target.has(Quirk.SCALAR_LOGIC):
        return list(operands)
    shape = broadcast(*(x.shape for x in operands))
    return [x.expand(shape) if x.numel() == 1 else x for x in operands]


converter(aten.logical_and)(_logical(_both))
converter(aten.logical_or)(_logical(_either))
converter(aten.logical_xor)(_logical(operator.xor))
converter(aten.logical_not)(_logical(operator.invert))


@converter(aten.bitwise_not, prims.bitwise_not)
def bitwise_not(x: Tensor) -> Tensor:
    return ~x if x.dtype == torch.bool else -1 - x


@elementwise(aten.bitwise_and, aten.__and__, prims.bitwise_and)
def bitwise_and(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return _both(x, y)
    mask = int(y.number() or 0)
    if 0 < mask < torch.iinfo(x.dtype).max and not mask & (mask + 1):
        return remainder(x, x.net.tensor(mask + 1, x.dtype))
    places = _powers_of_two(x).narrow(0, 0, torch.iinfo(x.dtype).bits - 1)
    two = x.net.tensor(2, x.dtype)
    a, b = (remainder(floor_divide(operand.unsqueeze(-1), places), two) for operand in (x, y))
    sign = _both(x < 0, y < 0).to(x.dtype) * torch.iinfo(x.dtype).min
    return (a * b * places).reduce("SUM", [-1]) + sign


@elementwise(aten.bitwise_or, aten.__or__, prims.bitwise_or)
def bitwise_or(x: Tensor, y: Tensor) -> Tensor:
    return _either(x, y) if x.dtype == torch.bool else x - bitwise_and(x, y) + y


@elementwise(aten.bitwise_xor, aten.__xor__, prims.bitwise_xor)
def bitwise_xor(x: Tensor, y: Tensor) -> Tensor:
    if x.dtype == torch.bool:
        return x ^ y
    both = bitwise_and(x, y)
    return (x - both) + (y - both)


@elementwise(aten.bitwise_left_shift, aten.__lshift__, prims.shift_left)
def shift_left(x: Tensor, count: Tensor) -> Tensor:
    fits = (count > -1) & (count < torch.iinfo(x.dtype).bits)
    return where(fits, x * _powers_of_two(x).gather(0, where(fits, count, 0)), 0)


@elementwise(aten.bitwise_right_shift, aten.__rshift__, prims.shift_right_arithmetic)
def shift_right(x: Tensor, count: Tensor) -> Tensor:
    fits = (count > -1) & (count < torch.iinfo(x.dtype).bits - 1)
    shifted = floor_divide(x, _powers_of_two(x).gather(0, where(fits, count, 0)))
    return where(fits, shifted, -(x < 0).to(x.dtype))


def _powers_of_two(like: Tensor) -> Tensor:
    """The value of each bit of its type."""
    bits = torch.arange(torch.iinfo(like.dtype).bits, dtype=like.dtype, device="cpu")
    return like.net.constant(1 << bits)
