"""Decides whether two results of the same computation differ by more than rounding."""

from typing import Any

import torch

from trtcompile.trials.jitter import distance, typical_size


def difference(actual: Any, expected: Any, ulps: float, unit: float = 0.0) -> str | None:
    """How the values differ, if they do.

    Floats may be `ulps` units in the last place apart, as `distance` measures it. `unit` is the
    precision of the coarsest step behind the values, where that is coarser than their own.
    """
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        same = type(actual) is type(expected) and actual == expected
        return None if same else f"{_describe(actual)} instead of {_describe(expected)}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{_describe(actual)} instead of {_describe(expected)}"
    if not (error := distance(actual, expected)):
        return None
    if not (expected.is_floating_point() or expected.is_complex()):
        return f"other values in {error} of {expected.numel()} elements"
    # Long sums in float32 lose more units than half types, which accumulate in float32.
    if error <= ulps * max(torch.finfo(expected.dtype).eps, 2**-16, unit):
        return None
    return f"a relative error of {error:.3g} among values of about {typical_size(expected):.3g}"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return repr(value)
