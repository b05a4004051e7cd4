"""Products and distances that are more than one matrix product."""

import math

from trtcompile.converters.registry import aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import always_at_most
from trtcompile.network.tensor import Tensor

#: Distances are computed from every difference, which TensorRT may choose to keep in memory.
_MAX_DIFFERENCES = 1 << 26


@converter(aten.bilinear)
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, rows, columns = weight.shape
    matrix = weight.reshape((outputs * rows, columns))
    halfway = b.with_rank(2).matmul(matrix, transpose=True).reshape((*b.shape[:-1], outputs, rows))
    y = (halfway.precise() * a.precise().unsqueeze(-2)).reduce("SUM", [-1]).to(a.dtype)
    return y if bias is None else y + bias


@converter(aten.cdist, aten._cdist_forward)
def cdist(a: Tensor, b: Tensor, p: float = 2.0, compute_mode: int | None = None) -> Tensor:
    gaps = abs(a.precise().unsqueeze(-2) - b.precise().unsqueeze(-3))
    if not always_at_most(gaps.numel(), _MAX_DIFFERENCES):
        raise Unsupported("the differences between all pairs could exhaust memory")
    if p == 0:
        distances = gaps.unary("SIGN").reduce("SUM", [-1])
    elif p == math.inf:
        distances = gaps.reduce("MAX", [-1]) if gaps.shape[-1] != 0 else gaps.reduce("SUM", [-1])
    elif p == 2:
        distances = (gaps * gaps).reduce("SUM", [-1]).unary("SQRT")
    else:
        distances = (gaps**p).reduce("SUM", [-1]) ** (1 / p)
    return distances.to(a.dtype)
