"""Decides whether two results of the same computation differ by more than rounding."""

import math
from typing import Any

import torch

#: Long sums in float32 lose more units than half types, which accumulate in float32.
FLOAT32_PRECISION = 2**-16


def difference(actual: Any, expected: Any, ulps: float, unit: float = 0.0) -> str | None:
    """How the values differ, if they do.

    Floats may be `ulps` units in the last place apart, as `_distance` measures it. `unit` is the
    precision of the coarsest step behind the values, where that is coarser than their own.
    """
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        same = type(actual) is type(expected) and actual == expected
        return None if same else f"{_describe(actual)} instead of {_describe(expected)}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{_describe(actual)} instead of {_describe(expected)}"
    if not (error := _distance(actual, expected)):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return f"other values in {error} of {expected.numel()} elements"
    if error <= ulps * max(torch.finfo(expected.dtype).eps, FLOAT32_PRECISION, unit):
        return None
    return f"a relative error of {error:.3g} among values of about {typical_size(expected):.3g}"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return repr(value)


def _distance(actual: Any, expected: Any) -> float:
    """The largest relative error among floats, and the number of errors among integers.

    A small element is measured against the tensor's typical size, because the rounding error of a
    sum follows the size of its terms and not of the sum.
    """
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        comparable = type(actual) is type(expected) and isinstance(actual, int | float)
        return abs(actual - expected) if comparable else math.inf
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    actual = actual.to(expected.device)
    unequal = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not (expected.is_floating_point() or expected.is_complex()) or not unequal.any():
        return int(unequal.sum())
    wide = torch.promote_types(expected.dtype, torch.float32)
    ours, theirs = actual[unequal].to(wide), expected[unequal].to(wide)
    error = ((ours - theirs).abs() / theirs.abs().clamp_min(typical_size(expected))).max().item()
    return math.inf if math.isnan(error) else error


def typical_size(x: torch.Tensor) -> float:
    """About the largest magnitude in `x`, leaving out masked values and other outliers.

    It is read from the distinct magnitudes at 8 bits of precision. Masked positions may be most of
    a tensor, but they hold one or two of those.
    """
    magnitudes = x.to(torch.promote_types(x.dtype, torch.float32)).abs().nan_to_num(0, 0, 0)
    distinct = magnitudes.clamp_max(2.0**127).bfloat16().unique()
    return min(4 * distinct[(len(distinct) - 1) * 3 // 4].item(), distinct[-1].item())
