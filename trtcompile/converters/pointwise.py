"""Ops that treat each element alone."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.tensor import Operand, Scalar, Tensor, binary, divide, where


@converter(aten.add.Tensor, aten.add.Scalar)
def add(x: Tensor, y: Operand, alpha: Scalar = 1) -> Tensor:
    return x + (y if alpha == 1 else y * alpha)


@converter(aten.sub.Tensor, aten.sub.Scalar)
def sub(x: Tensor, y: Operand, alpha: Scalar = 1) -> Tensor:
    return x - (y if alpha == 1 else y * alpha)


@converter(aten.div.Tensor, aten.div.Scalar)
def div(x: Operand, y: Operand) -> Tensor:
    return divide(x, y)


@converter(aten.pow.Tensor_Scalar)
def power(x: Tensor, exponent: Scalar) -> Tensor:
    if exponent in (2, 3) and isinstance(exponent, int):
        return x * x if exponent == 2 else x * x * x
    return x**exponent


@converter(aten.rsqrt)
def rsqrt(x: Tensor) -> Tensor:
    return x.floating().unary("SQRT").unary("RECIP")


@converter(aten.gelu)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.activation("GELU_TANH" if approximate == "tanh" else "GELU_ERF")


@converter(aten.silu)
def silu(x: Tensor) -> Tensor:
    return x * x.activation("SIGMOID")


@converter(aten.where.self)
def select(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    return where(condition, x, y)


@converter(aten.clamp.default)
def clamp(x: Tensor, low: Scalar | None = None, high: Scalar | None = None) -> Tensor:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


@converter(aten.to, aten._to_copy, aten.type_as)
def cast(x: Tensor, *_: Any, out: Result, **__: Any) -> Tensor:
    return x.to(out.dtype)


def _logical(name: str) -> Callable[[Tensor, Operand], Tensor]:
    def convert(x: Tensor, y: Operand) -> Tensor:
        if x.dtype != torch.bool:
            raise Unsupported("TensorRT has no bitwise operations on integers")
        return binary(name, x, y)

    return convert


def _unary(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.floating().unary(name)


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return lambda x: x.floating().activation(name)


for _name in ("mul", "eq", "ne", "lt", "le", "gt", "ge"):
    converter(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(getattr(operator, _name))
for _name in ("exp", "log", "sqrt", "sin", "cos", "erf"):
    converter(getattr(aten, _name))(_unary(_name.upper()))
for _name in ("sigmoid", "tanh"):
    converter(getattr(aten, _name))(_activation(_name.upper()))
for _name in ("and", "or", "xor"):
    converter(getattr(aten, f"bitwise_{_name}").Tensor)(_logical(_name.upper()))
converter(aten.relu)(lambda x: x.activation("RELU"))
converter(aten.neg)(operator.neg)
converter(aten.abs)(lambda x: x.unary("ABS"))
