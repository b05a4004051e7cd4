"""Matmuls whose two operands are in 8 bits, so that the weights are read as they are stored."""

import torch

from trtcompile.network.tensor import Tensor, concat
from trtcompile.target.library import trt, trt_dtype
from trtcompile.target.quirks import Quirk

FP8 = torch.float8_e4m3fn
#: How many fp8 numbers add up to one of each type. Each holds four bits of it, so the remainder
#: after one is scaled up by 16 for the next.
_TERMS, _TERM_RATIO = {torch.bfloat16: 2, torch.float16: 3}, 16


def dequantized(steps: Tensor, scale: Tensor, **axis: int) -> Tensor:
    kind = trt_dtype(scale.dtype)
    return steps.net.layer("dequantize", steps, scale, kind, shape=steps.shape, **axis)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """From float32 to the nearest value of that type, and back."""
    net, one = x.net, x.net.tensor(1, torch.float32)
    if dtype == torch.int8 and net.target.has(Quirk.FUSED_QUANTIZATION):
        x = x.activation("CLIP", alpha=-128, beta=127)
    return dequantized(net.layer("quantize", x, one, trt_dtype(dtype), shape=x.shape), one)


def rounded_product(x: Tensor, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds the float32 rows to `dtype`, which is that of the stored weights."""
    net, forms = x.net, trt.MatrixOperation
    matrix = dequantized(stored, net.tensor(1, torch.float32))
    # The builder reads exactly this as an 8-bit matmul, which sums in 32 bits.
    operands = rounded(x, dtype), forms.NONE, matrix, forms.TRANSPOSE
    return net.layer("matrix_multiply", *operands, shape=(x.shape[0], matrix.shape[0]))


def product_in_terms(x: Tensor, stored: Tensor) -> Tensor:
    """Writes each half-precision row as a sum of fp8 rows, and multiplies all of those at once."""
    count, rows, y = _TERMS[x.dtype], x.shape[0], x.precise()
    largest = abs(y).reduce("MAX", [1], keepdim=True)
    # The floor keeps the step a normal float32 for a row of zeros.
    step = largest.binary("MAX", torch.finfo(torch.float32).tiny * 2**16) / torch.finfo(FP8).max
    terms = [y / step]
    while len(terms) < count:
        terms.append((terms[-1] - rounded(terms[-1], FP8)) * _TERM_RATIO)
    products = rounded_product(concat(terms, 0), stored, FP8)
    total = products.narrow(0, 0, rows)
    for index in range(1, count):
        total = total + products.narrow(0, index * rows, rows) * _TERM_RATIO**-index
    return total * step
