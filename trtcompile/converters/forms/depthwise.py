"""A depthwise convolution as a sum of shifted images, which TensorRT makes one pointwise kernel."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from trtcompile.converters.padding import constant_pad
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Tensor

_MAX_TAPS = 49


def is_taken(x: Tensor, weight: Tensor, groups: int) -> bool:
    if weight.value is None or groups == 1 or weight.shape[:2] != (groups, 1):
        return False
    is_small = x.ndim == weight.ndim and math.prod(weight.shape[2:]) <= _MAX_TAPS
    return is_small and x.net.takes("convolution.depthwise", "shifts", by_default=False)


def as_shifts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    dilation: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    shape: Sequence[Dim],
) -> Tensor:
    assert weight.value is not None
    margins = [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair]
    padded, terms = constant_pad(x, margins, 0).precise(), []
    for tap in itertools.product(*map(range, weight.value.shape[2:])):
        shifted = padded.slice([0, 0, *map(operator.mul, tap, dilation)], shape, [1, 1, *stride])
        factors = x.net.constant(weight.value.movedim((0, 1), (-1, -2))[tap][0].contiguous())
        terms.append(shifted * factors.precise().along(1, x.ndim))
    if bias is not None:
        terms.append(bias.precise().along(1, x.ndim))
    return functools.reduce(operator.add, terms).to(x.dtype)
