"""Lets torch's ops take uint8 and int8, which TensorRT can do little more than cast.

Their converters see int32 instead, and each result is wrapped back into the byte's range.
"""

from typing import Any

import torch

from trtcompile.errors import Unsupported
from trtcompile.graph import kinds
from trtcompile.network.size import Size
from trtcompile.network.tensor import Tensor, binary, result_type, where
from trtcompile.target.library import (
    trt_dtype,
)
from trtcompile.torch_internals import OpOverload, pytree

BYTE_TYPES = (torch.uint8, torch.int8)


class Bytes(Tensor):
    """Stays in int32 from op to op, and is cast only where a layer or an output needs bytes."""

    def __init__(self, wide: Tensor, dtype: torch.dtype) -> None:
        super().__init__(wide.net, None, dtype, wide.shape)
        self._wide = wide

    @property
    def trt(self) -> Any:
        if self._handle is None:
            self._handle = self.net.layer("cast", self._wide, trt_dtype(self.dtype)).trt
        return self._handle

    def to(self, dtype: torch.dtype) -> Tensor:
        return self if dtype == self.dtype else self._wide.to(dtype)


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.int32 if dtype in BYTE_TYPES else dtype


def widen(op: OpOverload, args: Any) -> Any:
    """The arguments of a call, with int32 for bytes."""
    leaves = pytree.tree_leaves(args)
    if not any(isinstance(x, Tensor) and x.dtype in BYTE_TYPES for x in leaves):
        return args
    if torch.Tag.pointwise in op.tags or op.overloadpacket is torch.ops.aten.floor_divide:
        _check_operands([x for x in leaves if isinstance(x, Tensor | Size | int | float)])
    for position in kinds.index_lists(op):
        if any(x is not None and x.dtype == torch.uint8 for x in args[position]):
            raise Unsupported("a uint8 index is a mask")
    return pytree.tree_map_only(Tensor, lambda x: x.to(widened(x.dtype)), args)


def _check_operands(operands: list[Any]) -> None:
    """Eager would wrap a wider operand around before it computes."""
    if (dtype := result_type(*operands)) in BYTE_TYPES:
        limits = torch.iinfo(dtype)
        for x in operands:
            if isinstance(x, Tensor) and x.dtype in (dtype, torch.bool):
                continue
            number = x.number() if isinstance(x, Tensor) else x
            if number is None or not limits.min <= number <= limits.max:
                raise Unsupported(f"an operand may not fit in {dtype}")


def narrow(op: OpOverload, wide: Tensor, dtype: torch.dtype) -> Tensor:
    """An int32 result as bytes."""
    if op.is_view and op.overloadpacket is not torch.ops.aten.to:  # it makes no new values
        return Bytes(wide, dtype)
    limits = torch.iinfo(dtype)
    rest = wide - binary("DIV", wide, 256) * 256
    return Bytes(
        where(rest < limits.min, rest + 256, where(rest > limits.max, rest - 256, rest)), dtype
    )
