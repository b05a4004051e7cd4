"""Tells whether a wrapper's logits differ from its model's by more than rounding."""

from collections.abc import Iterable

import torch

#: The relative error that rounding may cause, in units of the coarsest type's eps.
_ULPS = 16


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    finite = expected.isfinite()  # some models rule tokens out with -inf
    ours, theirs = actual[finite].double(), expected[finite].double()
    return (ours - theirs).norm() / theirs.norm().clamp(min=1e-30)


def rounding_bound(tensors: Iterable[torch.Tensor], least_eps: float) -> float:
    """For a model that computes in the types of these tensors. 8-bit types only store weights."""
    types = {x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1}
    return _ULPS * max([least_eps, *(torch.finfo(dtype).eps for dtype in types)])
