"""The table from operators to converters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.network.network import Network
from trtcompile.network.size import Dim, Size
from trtcompile.network.tensor import HALF_TYPES, Tensor
from trtcompile.torch_internals import OpOverload, OpOverloadPacket, schema

aten, prims = torch.ops.aten, torch.ops.prims

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[OpOverload, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Result:
    """What tracing found an op's first result to be. A converter asks for it by taking `out`."""

    net: Network
    dtype: torch.dtype
    shape: tuple[Dim, ...]
    #: Whether a view reads it, as where a projection is taken apart into heads.
    is_viewed: bool = False

    @property
    def precise_dtype(self) -> torch.dtype:
        """The type that eager computes this result in."""
        return torch.float32 if self.dtype in HALF_TYPES else self.dtype


def converter(*ops: OpOverload | OpOverloadPacket) -> Callable[[Converter], Converter]:
    """Registers a function as the converter of these operators, in place of any before it.

    The function takes the operator's arguments, with network tensors for tensors, and returns its
    results. It raises `Unsupported` for arguments with which it could not match eager.
    """
    overloads = [overload for op in ops for overload in _overloads(op)]

    def register(function: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(overloads, function))
        return function

    return register


def elementwise(
    *ops: OpOverload | OpOverloadPacket, precise: bool = True
) -> Callable[[Converter], Converter]:
    """Registers a formula whose positional arguments, numbers too, arrive as tensors of one type.

    That is the result's type, or with `precise` the one that eager computes it in.
    """

    def register(formula: Converter) -> Converter:
        def convert(*args: Any, out: Result, **kwargs: Any) -> Tensor:
            dtype = out.precise_dtype if precise else out.dtype
            is_operand = Tensor | Size | int | float
            operands = (out.net.tensor(x, dtype) if isinstance(x, is_operand) else x for x in args)
            return formula(*operands, **kwargs).to(out.dtype)

        converter(*ops)(convert)
        return formula

    return register


def _overloads(op: Any) -> list[OpOverload]:
    if isinstance(op, OpOverload):
        return [op]
    if not isinstance(op, OpOverloadPacket):
        raise TrtCompileError(
            f"converter() takes operators such as torch.ops.aten.add.Tensor, not {op!r}."
        )
    every = (getattr(op, name) for name in op.overloads())
    return [overload for overload in every if _is_functional(schema(overload))]


def _is_functional(declared: torch.FunctionSchema) -> bool:
    """Leaves out the `out=` variants, and TorchScript's overloads for plain numbers and lists."""
    gives_tensors = any(_holds_tensors(result.type) for result in declared.returns)
    return gives_tensors and not declared.is_mutable


def _holds_tensors(kind: Any) -> bool:
    return isinstance(kind, torch.TensorType) or any(map(_holds_tensors, kind.containedTypes()))
