"""A mean over several axes, one axis at a time.

TensorRT-RTX gives each result of a reduction to one block of threads, so a few long means leave
most of the GPU idle. The means of the rows are many and short.
"""

from collections.abc import Sequence

from trtcompile.network.size import always_at_most
from trtcompile.network.tensor import Tensor


def is_by_axis(x: Tensor, axes: Sequence[int]) -> bool:
    is_possible = len(axes) > 1 and all(always_at_most(1, x.shape[axis]) for axis in axes)
    return is_possible and x.net.takes("mean", "by_axis", by_default=False)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Keeps the axes."""
    if is_by_axis(x, axes):
        *axes, last = sorted(map(x.axis, axes))
        x = x.reduce("AVG", [last], keepdim=True)
    return x.reduce("AVG", axes, keepdim=True)
