"""Makes TensorRT multiply and accumulate as precisely as eager does."""

import torch

from trtcompile.errors import Unsupported
from trtcompile.network.tensor import Tensor, broadcast, concat
from trtcompile.target.library import trt
from trtcompile.target.quirks import Quirk
from trtcompile.target.target import TURING


def matmul(a: Tensor, b: Tensor, transpose: bool) -> Tensor:
    """Of floating-point operands of equal rank."""
    net = a.net
    if a.shape[-1] == 1:  # an outer product, which sums nothing
        return a * (b.transpose(-1, -2) if transpose else b)
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1 - transpose])
    plain = trt.MatrixOperation.NONE
    form = trt.MatrixOperation.TRANSPOSE if transpose else plain

    def layer(x: Tensor, y: Tensor) -> Tensor:
        return net.layer("matrix_multiply", x, plain, y, form, shape=shape)

    precision = net.target.precision
    needs_float32 = a.dtype == torch.float16 and not precision.float16_accumulation
    if needs_float32 and net.target.has(Quirk.FLOAT16_ACCUMULATION):
        # The builder reads exactly these three casts as a float16 matmul that sums in float32.
        wide = (net.layer("cast", x, trt.float32, shape=x.shape) for x in (a, b))
        return layer(*wide).to(a.dtype)
    if needs_splitting(a, precision.tf32_matmul):
        lefts, rights = zip(*split_factors(a, b), strict=True)
        if b.value is None:
            return layer(concat(lefts, -1), concat(rights, -1 if transpose else -2))
        first, second, main = map(layer, lefts, rights)  # two of the three share their weights
        return first + second + main
    return layer(a, b)


def needs_splitting(x: Tensor, allows_tf32: bool) -> bool:
    """Whether a matmul or convolution of `x` would be rounded to TF32 against the user's wish."""
    rounds = x.net.target.has(Quirk.TF32_ROUNDING) and x.net.target.may_have_tf32
    return x.dtype == torch.float32 and not allows_tf32 and rounds


def split_factors(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Three pairs of factors whose products add up to that of `a` and `b` (3xTF32).

    TF32 keeps 11 bits of each factor, and the sum is good to about 20.
    """
    if TURING in a.net.target.compute_capabilities:
        raise Unsupported(
            "exact float32 on later GPUs takes bfloat16, which Turing lacks; build for 7.5 alone"
        )
    (a_high, _, a_low), (b_high, b_finite, b_low) = _split(a), _split(b)
    return [(a_low, b_finite), (_zero_where_infinite(a, a_high), b_low), (a_high, b_high)]


def _split(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The leading 8 bits of `x`, the same with 0 for infinities, and the remaining bits.

    An infinity must enter one product only: times a low part of 0 it would give NaN.
    """
    high = x.to(torch.bfloat16).to(torch.float32)
    if x.value is not None and high.value is not None and high.value.isfinite().all():
        return high, high, x.net.constant(x.value - high.value)
    return high, _zero_where_infinite(high, high), _zero_where_infinite(x - high, high)


def _zero_where_infinite(x: Tensor, high: Tensor) -> Tensor:
    if high.value is not None and high.value.isfinite().all():
        return x
    zero = x.net.tensor(0, x.dtype).with_rank(x.ndim)
    return x.net.layer("select", high.isinf(), zero, x, shape=x.shape)
