"""Matrix products."""

import math

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.rows import Pieces, as_sums, by_row_count, computed_once
from trtcompile.library import TRT_DTYPES
from trtcompile.network.size import always_at_most, splits_at_one
from trtcompile.network.tensor import HALF_TYPES, Scalar, Tensor
from trtcompile.runtime import ops

#: What one int8 level is worth before rescaling: small, so that float16 sums do not overflow.
_LEVEL = 2.0**-10
#: From this length on, a kernel to compute a row once costs less than it saves.
_LONG_ROW = 4096
#: Up to this many rows of at least this length, a product is faster in this many pieces.
_FEW_ROWS, _MIN_CUT_LENGTH, _PIECES = 512, 1536, 4


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    x, weight = _rows(x), weight.with_rank(2)
    pieces = _pieces(x, weight)
    weight = pieces.cut(weight)  # for both forms alike, or the plan would hold it twice

    def sums(row: Tensor) -> Tensor:
        row = computed_once(row) if always_at_most(_LONG_ROW, row.shape[1]) else row
        return pieces.total(as_sums(pieces.cut(row), weight)).to(x.dtype)

    def product(rows: Tensor) -> Tensor:
        return pieces.total(pieces.cut(rows).matmul(weight, transpose=True)).to(x.dtype)

    result = by_row_count(x, sums, product) if x.dtype in HALF_TYPES else product(x)
    return _biased(result, bias, out)


@converter(ops.quantized_linear)
def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *, out: Result
) -> Tensor:
    """The levels are exact in any type, so the scale comes last and their conversion fuses."""
    net, x = x.net, _rows(x)
    pieces = _pieces(x, weight)
    weight = pieces.cut(weight)
    levels = net.layer("constant", weight.shape, weight.value)

    def restored(dtype: torch.dtype) -> Tensor:
        return net.layer("dequantize", levels, net.tensor(_LEVEL, dtype), TRT_DTYPES[dtype])

    def sums(row: Tensor) -> Tensor:
        return pieces.total(as_sums(pieces.cut(computed_once(row)), restored(torch.float32)))

    def product(rows: Tensor) -> Tensor:
        if splits_at_one(x.shape[0]):  # the other way round would store the levels again
            parts = restored(x.dtype).matmul(pieces.cut(rows), transpose=True).transpose(-1, -2)
        else:
            parts = pieces.cut(rows).matmul(restored(x.dtype), transpose=True)
        return pieces.total(parts).precise()

    rescaled = by_row_count(x, sums, product) * (scale.precise() / _LEVEL)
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


def _pieces(x: Tensor, weight: Tensor) -> Pieces:
    """With few results, each a long sum, TensorRT-RTX 1.6 leaves most of the GPU idle."""
    rows, length = x.shape
    few = rows != 1 and always_at_most(rows, _FEW_ROWS) and always_at_most(weight.shape[0], length)
    pays = few and always_at_most(_MIN_CUT_LENGTH, length) and weight.value is not None
    return Pieces(x, _PIECES if pays else 1)


def _biased(rows: Tensor, bias: Tensor | None, out: Result) -> Tensor:
    if bias is None:
        return rows.reshape(out.shape)
    if bias.ndim > 1:
        return rows.reshape(out.shape) + bias
    # The sum is the same in float32, but TensorRT-RTX 1.6 then leaves it in the product's kernel
    # and copies less. With a varying number of rows it would instead stop fusing the activation.
    widened = rows.precise() if isinstance(rows.shape[0], int) else rows
    return (widened + bias.to(widened.dtype)).to(out.dtype).reshape(out.shape)
