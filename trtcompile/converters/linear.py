"""Matrix products."""

import math

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.library import TRT_DTYPES
from trtcompile.network.tensor import Scalar, Tensor
from trtcompile.runtime import ops


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    # At a higher rank, TensorRT-RTX 1.6 stores the weights once for each profile.
    rows = x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))  # type: ignore[arg-type]
    y = rows.matmul(weight.with_rank(2), transpose=True)
    if bias is None or bias.ndim <= 1:
        return (y if bias is None else y + bias).reshape(out.shape)
    return y.reshape(out.shape) + bias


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
    levels = x.net.layer("constant", weight.shape, weight.value)
    restored = x.net.layer(
        "dequantize", levels, scale, TRT_DTYPES[x.dtype], axis=0, shape=weight.shape
    )
    return linear(x, restored, bias, out=out)
