"""Matrix products."""

import math
from collections.abc import Callable

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.library import TRT_DTYPES
from trtcompile.network.size import always_at_most, larger, splits_at_one
from trtcompile.network.tensor import HALF_TYPES, Scalar, Tensor, concat, replace
from trtcompile.runtime import ops

Form = Callable[[Tensor], Tensor]

#: What one int8 level is worth before rescaling: small, so that float16 sums do not overflow.
_LEVEL = 2.0**-10
#: From this length on, a kernel to compute a row once costs less than it saves.
_LONG_ROW = 4096


def by_row_count(x: Tensor, one_row: Form, several_rows: Form) -> Tensor:
    """Gives a profile that fixes the rows, axis -2, at one a computation of its own.

    For one row, TensorRT-RTX 1.6 generates faster kernels from sums than its library has for
    products, and fuses the neighbouring ops into them. Both forms go into the network. In each
    profile one of them has no rows, and the builder drops it.
    """
    rows = x.shape[-2]
    if not splits_at_one(rows):
        return several_rows(x)
    if rows == 1:
        return one_row(x)
    few = larger(2 - rows, 0)
    parts = [one_row(x.narrow(-2, 0, few)), several_rows(x.narrow(-2, 0, rows - few))]
    return concat(parts, -2).reshape(replace(parts[0].shape, parts[0].ndim - 2, rows))


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    weight = weight.with_rank(2)

    def product(rows: Tensor) -> Tensor:
        return rows.matmul(weight, transpose=True)

    def sums(row: Tensor) -> Tensor:
        return _sums(
            _computed_once(row) if always_at_most(_LONG_ROW, row.shape[1]) else row, weight
        )

    if x.dtype not in HALF_TYPES:
        return _biased(product(_rows(x)), bias, out)
    return _biased(by_row_count(_rows(x), sums, product), bias, out)


@converter(ops.quantized_linear)
def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *, out: Result
) -> Tensor:
    """The levels are exact in any type, so the scale comes last and their conversion fuses."""
    net, x = x.net, _rows(x)
    levels = net.layer("constant", weight.shape, weight.value)

    def restored(dtype: torch.dtype) -> Tensor:
        return net.layer("dequantize", levels, net.tensor(_LEVEL, dtype), TRT_DTYPES[dtype])

    def sums(row: Tensor) -> Tensor:
        return _sums(_computed_once(row), restored(torch.float32))

    def product(rows: Tensor) -> Tensor:
        if splits_at_one(x.shape[0]):  # the other way round would store the levels again
            return restored(x.dtype).matmul(rows, transpose=True).transpose(0, 1)
        return rows.matmul(restored(x.dtype), transpose=True)

    rescaled = by_row_count(x, sums, product).precise() * (scale.precise() / _LEVEL)
    return _biased(rescaled.to(x.dtype), bias, out)


@converter(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, out: Result) -> Tensor:
    return (a.with_rank(2) @ (b.unsqueeze(1) if b.ndim == 1 else b)).reshape(out.shape)


@converter(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _rows(x: Tensor) -> Tensor:
    """At a rank above 2, TensorRT-RTX 1.6 stores a product's weights once for each profile."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _sums(row: Tensor, weight: Tensor) -> Tensor:
    return (row.unsqueeze(1) * weight).precise().reduce("SUM", [-1]).to(row.dtype)


def _computed_once(x: Tensor) -> Tensor:
    """Ends a kernel. The ops before a sum would else be repeated for each of its results."""
    return x.unsqueeze(-1).expand((*x.shape, 64)).reduce("MAX", [-1])  # fewer would be unrolled


def _biased(rows: Tensor, bias: Tensor | None, out: Result) -> Tensor:
    if bias is None or bias.ndim <= 1:
        return (rows if bias is None else rows + bias).reshape(out.shape)
    return rows.reshape(out.shape) + bias
