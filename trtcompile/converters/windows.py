"""Windows over the last axes of a tensor, as gathers, for what TensorRT's own layers cannot do."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.network.network import Network
from trtcompile.network.size import Dim, ceil_div
from trtcompile.network.tensor import Tensor, iota, where


class Windows(NamedTuple):
    """Both tensors have a row for each window and a column for each of its taps."""

    positions: Tensor
    #: False for the taps that fall on padding, or beyond the end of a short window.
    inside: Tensor
    #: The length of the axis.
    size: Dim

    def read(self, x: Tensor, outside: float) -> Tensor:
        """Replaces the last axis of `x` by one for the windows and one for their taps."""
        return where(self.inside, x.gather(-1, where(self.inside, self.positions, 0)), outside)


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    """Torch lets one number stand for every spatial axis."""
    values = [values] if isinstance(values, int) else list(values)
    return values * rank if len(values) == 1 else values


def lowest(dtype: torch.dtype) -> float:
    return -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def sliding(
    net: Network, size: Dim, count: Dim, kernel: int, stride: int, padding: int, dilation: int
) -> Windows:
    positions = (iota(net, count) * stride - padding).unsqueeze(1) + iota(net, kernel) * dilation
    return Windows(positions, (positions > -1) & (positions < size), size)


def adaptive(net: Network, size: Dim, count: Dim) -> Windows:
    """The bins that share an axis as evenly as they can, overlapping where they must."""
    edges = iota(net, count).unsqueeze(1) * size
    starts = edges.binary("FLOOR_DIV", count)
    ends = (edges + (size + count - 1)).binary("FLOOR_DIV", count)
    longest = size // count if size % count == 0 else ceil_div(size + count - 1, count)
    positions = starts + iota(net, longest)
    return Windows(positions, positions < ends, size)


def joined(axes: Sequence[Windows]) -> Windows:
    """The windows over several axes, as windows over those axes flattened."""

    def join(outer: Windows, inner: Windows) -> Windows:
        (rows, taps), (inner_rows, inner_taps) = outer.positions.shape, inner.positions.shape
        slow, fast = (rows, 1, taps, 1), (1, inner_rows, 1, inner_taps)
        positions = outer.positions.reshape(slow) * inner.size + inner.positions.reshape(fast)
        inside = outer.inside.reshape(slow) & inner.inside.reshape(fast)
        shape = (rows * inner_rows, taps * inner_taps)
        return Windows(positions.reshape(shape), inside.reshape(shape), outer.size * inner.size)

    return functools.reduce(join, axes)


@converter(aten.im2col)
def im2col(
    x: Tensor,
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
    *,
    out: Result,
) -> Tensor:
    geometry = zip(x.shape[-2:], kernel, stride, padding, dilation, strict=True)
    windows = joined(
        [
            sliding(x.net, size, (size + 2 * p - d * (k - 1) - 1) // s + 1, k, s, p, d)
            for size, k, s, p, d in geometry
        ]
    )
    patches = windows.read(x.reshape((*x.shape[:-2], windows.size)), False)
    return patches.transpose(-1, -2).reshape(out.shape)
