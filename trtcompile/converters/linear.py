"""Matrix products."""

import math

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.library import TRT_DTYPES
from trtcompile.network.size import always_at_most, is_one_in_a_profile, larger
from trtcompile.network.tensor import Scalar, Tensor, concat
from trtcompile.runtime import ops

#: What one int8 level is worth before rescaling: small, so that float16 sums do not overflow.
_LEVEL = 2.0**-10


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    return _biased(_rows(x).matmul(weight.with_rank(2), transpose=True), bias, out)


def _rows(x: Tensor) -> Tensor:
    """At a rank above 2, TensorRT-RTX 1.6 stores a product's weights once for each profile."""
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _biased(rows: Tensor, bias: Tensor | None, out: Result) -> Tensor:
    if bias is None or bias.ndim <= 1:
        return (rows if bias is None else rows + bias).reshape(out.shape)
    return rows.reshape(out.shape) + bias


@converter(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, out: Result) -> Tensor:
    return (a.with_rank(2) @ (b.unsqueeze(1) if b.ndim == 1 else b)).reshape(out.shape)


@converter(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


@converter(ops.quantized_linear)
def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *, out: Result
) -> Tensor:
    """TensorRT-RTX 1.6 has no good int8 kernel for one row, but generates one from a sum.

    Both forms are in the network. In each profile one of them has no rows, and is dropped.
    """
    net, x = x.net, _rows(x)
    count = x.shape[0]
    apart = is_one_in_a_profile(count) and always_at_most(1, count)
    single = larger(2 - count, 0) if apart else 0
    # The levels are exact in any type, so the scale comes last and their conversion fuses.
    assert weight.value is not None
    levels = net.layer("constant", weight.shape[::-1], weight.value.t())

    def restored(dtype: torch.dtype) -> Tensor:
        return net.layer("dequantize", levels, net.tensor(_LEVEL, dtype), TRT_DTYPES[dtype])

    parts = []
    if single != 0:
        terms = x.narrow(0, 0, single).unsqueeze(2).precise() * restored(torch.float32)
        parts.append(terms.reduce("SUM", [1]).to(x.dtype))
    if single != count:
        parts.append(x.narrow(0, single, count - single) @ restored(x.dtype))
    assert scale.value is not None
    rescaled = concat(parts, 0).precise() * net.constant(scale.value.float() / _LEVEL)
    return _biased(rescaled.to(x.dtype).reshape((count, weight.shape[0])), bias, out)
