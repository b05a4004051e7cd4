"""Makes TensorRT multiply and accumulate as precisely as eager does."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from trtcompile.library import IS_RTX, trt

if TYPE_CHECKING:
    from trtcompile.network.tensor import Tensor


def accumulated_in_float32(product: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """TensorRT sums float16 products in float16, unless it finds exactly these three casts."""
    wide = (x.net.layer("cast", x, trt.float32, shape=x.shape) for x in (a, b))
    return product(*wide).to(a.dtype)


def needs_splitting(x: Tensor, torch_setting: str) -> bool:
    """TensorRT-RTX 1.6 rounds float32 factors to TF32 even when its builder is told not to."""
    return IS_RTX and x.dtype == torch.float32 and torch_setting != "tf32"


def split_factors(a: Tensor, b: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Three pairs whose products in TF32, which holds 11 bits, add up to that of a and b to 20."""
    (a_high, _, a_low), (b_high, b_finite, b_low) = _split(a), _split(b)
    return [(a_low, b_finite), (_zero_where_infinite(a, a_high), b_low), (a_high, b_high)]


def _split(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The leading 8 bits, those without infinities, and the rest.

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
