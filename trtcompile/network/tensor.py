"""`Tensor`: a value in a network, with torch's operators, promotion and broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Union

import torch

from trtcompile.errors import Unsupported
from trtcompile.graph import provenance
from trtcompile.network.size import Dim, Size
from trtcompile.target.library import (
    DTYPES,
    trt,
    trt_dtype,
)
from trtcompile.target.quirks import Quirk

if TYPE_CHECKING:
    from trtcompile.network.network import Network

Scalar = bool | int | float | Size
Operand = Union["Tensor", Scalar]

HALF_TYPES = (torch.float16, torch.bfloat16)

_COMPARISONS = ("EQUAL", "GREATER", "LESS")
_TAKE_BOOL = ("AND", "OR", "XOR", "EQUAL")


def _operator(name: str, reflected: bool = False) -> Any:
    def apply(self: Tensor, other: Operand) -> Tensor:
        return binary(name, other, self) if reflected else binary(name, self, other)

    return apply


class Tensor:
    """Knows its type and its symbolic shape. A method adds layers, or folds a constant."""

    def __init__(
        self,
        net: Network,
        handle: Any,
        dtype: torch.dtype,
        shape: Sequence[Dim],
        value: torch.Tensor | None = None,
    ) -> None:
        self.net, self.dtype, self.shape = net, dtype, tuple(shape)
        #: The contents, if this is a constant.
        self.value = value
        self._handle = handle

    @property
    def trt(self) -> Any:
        """The `ITensor`."""
        if self._handle is None:
            self._handle = self.net.layer("constant", self.shape, self.value).trt
        return self._handle

    @property
    def is_pending(self) -> bool:
        """Whether this is a constant that no layer has used, and so has no layer yet."""
        return self._handle is None

    def number(self) -> float | None:
        """The value of a 0-d constant that no refit can change."""
        if self.value is None or self.ndim or provenance.sources(self.value):
            return None
        return self.value.item()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> Dim:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        """`dim` counted from the front."""
        return dim % max(self.ndim, 1)

    def __repr__(self) -> str:
        return f"Tensor({self.dtype}, {self.shape})"

    def __bool__(self) -> bool:
        raise TypeError("a network's tensor has no value yet; use `where` or `is None`")

    # Types

    def to(self, dtype: torch.dtype) -> Tensor:
        if dtype == self.dtype:
            return self
        if self.value is not None:
            return self.net.constant(self.value.to(dtype))
        if dtype not in DTYPES:
            raise Unsupported(f"TensorRT has no {dtype}")
        if dtype == torch.bool:  # TensorRT does not say what its cast makes of 0.5 or NaN
            return self != 0
        if torch.float8_e4m3fn in (dtype, self.dtype):
            return self.net.cast_fp8(self, dtype)
        return self.net.layer("cast", self, trt_dtype(dtype), shape=self.shape)

    def floating(self) -> Tensor:
        """As torch promotes the argument of a function such as `exp`."""
        return self if self.dtype.is_floating_point else self.to(torch.float32)

    def precise(self) -> Tensor:
        """In the type that eager computes in: float32 for the half types."""
        return self.to(torch.float32) if self.dtype in HALF_TYPES else self

    # Arithmetic

    def unary(self, name: str) -> Tensor:
        return self.net.layer("unary", self, getattr(trt.UnaryOperation, name), shape=self.shape)

    def activation(self, name: str, **parameters: float) -> Tensor:
        kind = getattr(trt.ActivationType, name)
        return self.net.layer("activation", self, kind, shape=self.shape, **parameters)

    def binary(self, name: str, other: Operand) -> Tensor:
        return binary(name, self, other)

    __add__, __radd__ = _operator("SUM"), _operator("SUM", True)
    __sub__, __rsub__ = _operator("SUB"), _operator("SUB", True)
    __mul__, __rmul__ = _operator("PROD"), _operator("PROD", True)
    __pow__, __rpow__ = _operator("POW"), _operator("POW", True)
    __and__, __or__, __xor__ = _operator("AND"), _operator("OR"), _operator("XOR")
    __lt__, __gt__ = _operator("LESS"), _operator("GREATER")
    __eq__ = _operator("EQUAL")

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    def __le__(self, other: Operand) -> Tensor:
        return (self < other) | (self == other)  # not ~(a > b), which NaN would satisfy

    def __ge__(self, other: Operand) -> Tensor:
        return (self > other) | (self == other)

    def __truediv__(self, other: Operand) -> Tensor:
        return divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return divide(other, self)

    def __neg__(self) -> Tensor:
        return self.unary("NEG")

    def __abs__(self) -> Tensor:
        return self.unary("ABS")

    def isnan(self) -> Tensor:
        return self.unary("ISNAN") if self.dtype.is_floating_point else self._never()

    def isinf(self) -> Tensor:
        return self.unary("ISINF") if self.dtype.is_floating_point else self._never()

    def _never(self) -> Tensor:
        return self.net.tensor(False, torch.bool).expand(self.shape)

    def __invert__(self) -> Tensor:
        return self.unary("NOT")

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.matmul(other)

    def matmul(
        self, other: Tensor, *, transpose: bool = False, in_attention: bool = False
    ) -> Tensor:
        """Of two tensors of rank 2 or more; `transpose` swaps the last two axes of `other`."""
        return self.net.matmul(self, other, transpose, in_attention)

    def reduce(self, name: str, dims: Iterable[int], keepdim: bool = False) -> Tensor:
        axes = {self.axis(dim) for dim in dims}
        if not self.ndim or not axes:
            return self
        kept = [1 if i in axes else n for i, n in enumerate(self.shape) if keepdim or i not in axes]
        if 0 in self.shape:
            limits = (torch.finfo if self.dtype.is_floating_point else torch.iinfo)(self.dtype)
            neutral = {"SUM": 0, "PROD": 1, "AVG": math.nan, "MAX": limits.min, "MIN": limits.max}
            return self.net.tensor(neutral[name], self.dtype).expand(kept)
        kind = getattr(trt.ReduceOperation, name)
        if not self.net.target.has(Quirk.MULTI_AXIS_REDUCTION):
            return self.net.layer("reduce", self, kind, axis_mask(axes), keepdim, shape=kept)
        x = self
        for axis in sorted(axes, reverse=True):
            shape = (*x.shape[:axis], *[1] * keepdim, *x.shape[axis + 1 :])
            x = self.net.layer("reduce", x, kind, axis_mask([axis]), keepdim, shape=shape)
        return x

    def softmax(self, dim: int) -> Tensor:
        x = self.with_rank(1)
        if x.shape[dim] == 1 and self.net.target.has(Quirk.SOFTMAX_OF_ONE):
            return self - self + 1  # NaN for an infinity, as in eager
        result = self.net.layer("softmax", x, axes=axis_mask([x.axis(dim)]), shape=x.shape)
        return result.reshape(self.shape)

    # Movement

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """To a shape given in full, without -1."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.value is not None and _fixed(shape):
            return self.net.constant(self.value.reshape(shape))  # type: ignore[arg-type]
        target: dict[str, Any] = (
            {"reshape_dims": shape}
            if _fixed(shape)
            else {"inputs": {1: self.net.shape_tensor(shape)}}
        )
        return self.net.layer("shuffle", self, zero_is_placeholder=False, shape=shape, **target)

    def with_rank(self, rank: int) -> Tensor:
        """With leading axes of size 1 up to this rank."""
        return self.reshape((1,) * (rank - self.ndim) + self.shape)

    def unsqueeze(self, dim: int) -> Tensor:
        axis = dim % (self.ndim + 1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def along(self, dim: int, rank: int) -> Tensor:
        """A vector laid along one axis, so that it broadcasts over the others."""
        return self.reshape(replace([1] * rank, dim % rank, self.shape[0]))

    def permute(self, dims: Sequence[int]) -> Tensor:
        order = [self.axis(dim) for dim in dims]
        if order == sorted(order):
            return self
        if self.value is not None:
            return self.net.constant(self.value.permute(order))
        shape = [self.shape[axis] for axis in order]
        moved = [axis for axis in order if self.shape[axis] != 1]
        is_reshape = moved == sorted(moved) and self.net.target.has(Quirk.UNIT_AXIS_TRANSPOSE)
        if is_reshape and (self.dtype == torch.float32 or self._is_batched_product()):
            return self.reshape(shape)
        return self.net.layer("shuffle", self, first_transpose=order, shape=shape)

    def _is_batched_product(self) -> bool:
        kind, operands = self.net.recorder.producer(self)
        return kind == "matrix_multiply" and len(operands[0].shape) > 2

    def transpose(self, first: int, second: int) -> Tensor:
        return self.permute(self.swapped_axes(first, second))

    def swapped_axes(self, first: int, second: int) -> list[int]:
        a, b = self.axis(first), self.axis(second)
        return [b if i == a else a if i == b else i for i in range(self.ndim)]

    def slice(
        self,
        starts: Sequence[Dim],
        shape: Sequence[Dim],
        steps: Sequence[Dim],
        mode: str = "STRICT_BOUNDS",
        fill: Tensor | None = None,
    ) -> Tensor:
        """Element i of each axis is `starts + i * steps`; `mode` says what lies outside."""
        vectors = (starts, shape, steps)
        inputs = {i: self.net.shape_tensor(v) for i, v in enumerate(vectors, 1) if not _fixed(v)}
        fixed = [v if _fixed(v) else [1] * self.ndim for v in vectors]
        inputs |= {} if fill is None else {4: fill}
        sampling = getattr(trt.SampleMode, mode)
        return self.net.layer("slice", self, *fixed, inputs=inputs, mode=sampling, shape=shape)

    def narrow(self, dim: int, start: Dim, length: Dim, step: Dim = 1) -> Tensor:
        axis = self.axis(dim)
        if (start, length, step) == (0, self.shape[axis], 1):
            return self
        return self.slice(
            replace([0] * self.ndim, axis, start),
            replace(self.shape, axis, length),
            replace([1] * self.ndim, axis, step),
        )

    def expand(self, shape: Sequence[Dim]) -> Tensor:
        x = self.with_rank(len(shape))
        if x.shape == tuple(shape):
            return x
        return x.slice([0] * x.ndim, shape, [int(size != 1) for size in x.shape])

    def gather(self, dim: int, index: Tensor) -> Tensor:
        """Replaces an axis by those of `index`, whose values are not negative."""
        axis = self.axis(dim)
        shape = (*self.shape[:axis], *index.shape, *self.shape[axis + 1 :])
        return self.net.layer("gather", self, index, axis, shape=shape)


def result_type(*operands: Operand) -> torch.dtype:
    """Torch's promotion: tensors with axes count most, then 0-d tensors, then numbers."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    stand_ins: list[Any] = [
        1 if isinstance(x, Size) else x for x in operands if not isinstance(x, Tensor)
    ]
    for has_axes in (False, True):
        if dtypes := [x.dtype for x in tensors if bool(x.ndim) == has_axes]:
            dtype = functools.reduce(torch.promote_types, dtypes)
            stand_ins.append(torch.empty((0,) * has_axes, dtype=dtype, device="meta"))
    first, *rest = reversed(stand_ins)
    dtype = torch.result_type(first, first)
    for other in rest:
        dtype = torch.result_type(torch.empty(0, dtype=dtype, device="meta"), other)
    return dtype


def network_of(*operands: Operand) -> Network:
    return next(x.net for x in operands if isinstance(x, Tensor))


def align(*tensors: Tensor) -> list[Tensor]:
    """At equal rank, which is all that TensorRT needs in order to broadcast."""
    rank = max(x.ndim for x in tensors)
    return [x.with_rank(rank) for x in tensors]


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*padded, strict=True))


def binary(name: str, a: Operand, b: Operand) -> Tensor:
    """One of TensorRT's `ElementWiseOperation`s, on operands promoted and broadcast as in torch."""
    net, dtype = network_of(a, b), result_type(a, b)
    working = dtype
    if dtype == torch.bool and name not in _TAKE_BOOL:
        working = torch.int32
    elif dtype in HALF_TYPES and name not in _COMPARISONS:
        # Eager does not round a number to the tensor's type, where 1e-8 is 0 and 1e5 infinite.
        working = dtype if _fits(a, dtype) and _fits(b, dtype) else torch.float32
    x, y = align(net.tensor(a, working), net.tensor(b, working))
    kind = getattr(trt.ElementWiseOperation, name)
    result = net.layer("elementwise", x, y, kind, shape=broadcast(x.shape, y.shape))
    return result if name in _COMPARISONS else result.to(dtype)


def divide(a: Operand, b: Operand) -> Tensor:
    if not result_type(a, b).is_floating_point:
        net = network_of(a, b)
        a, b = net.tensor(a, torch.float32), net.tensor(b, torch.float32)
    return binary("DIV", a, b)


def where(condition: Tensor, a: Operand, b: Operand) -> Tensor:
    net, dtype = condition.net, result_type(a, b)
    operands = align(condition.to(torch.bool), net.tensor(a, dtype), net.tensor(b, dtype))
    shape = broadcast(*(x.shape for x in operands))
    first, second = (x.value for x in operands[1:])
    is_fragile = dtype == torch.bool and net.target.has(Quirk.SCALAR_LOGIC)
    if is_fragile and first is not None and second is not None and first.cpu().equal(second.cpu()):
        return operands[1].expand(shape)
    return net.layer("select", *operands, shape=shape)


def concat(parts: Sequence[Tensor], dim: int) -> Tensor:
    first, axis = parts[0], parts[0].axis(dim)
    if len(parts) == 1:
        return first
    if len(known := [part.value for part in parts if part.value is not None]) == len(parts):
        return first.net.constant(torch.cat([value.to(known[0].device) for value in known], axis))
    shape = replace(first.shape, axis, sum(part.shape[axis] for part in parts))
    return first.net.layer("concatenation", parts, axis=axis, shape=shape)


def iota(net: Network, length: Dim) -> Tensor:
    """0, 1, ... as int64."""
    if isinstance(length, int):
        return net.constant(torch.arange(length, device="cpu"))
    return computed_iota(net, length, torch.int64)


def computed_iota(net: Network, length: Dim, dtype: torch.dtype) -> Tensor:
    """A layer, even if the length is fixed."""
    start, step = net.tensor(0, dtype), net.tensor(1, dtype).reshape((1,))
    inputs = {0: net.shape_tensor([length]), 1: start, 2: step}
    linspace = trt.FillOperation.LINSPACE
    return net.layer("fill", (1,), linspace, trt_dtype(dtype), inputs=inputs, shape=(length,))


def replace(values: Sequence[Dim], axis: int, value: Dim) -> tuple[Dim, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def axis_mask(axes: Iterable[int]) -> int:
    return sum(1 << axis for axis in axes)


def _fixed(sizes: Sequence[Dim]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _fits(operand: Operand, dtype: torch.dtype) -> bool:
    if isinstance(operand, Tensor):
        return operand.dtype == dtype or operand.ndim > 0
    return (
        not isinstance(operand, Size)
        and torch.tensor(float(operand), dtype=dtype, device="cpu").item() == operand
    )
