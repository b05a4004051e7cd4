"""Pooling, with fixed windows or adaptive ones."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch

from trtcompile.converters.forms import image_means
from trtcompile.converters.indexing import gather
from trtcompile.converters.padding import constant_pad, padded_to
from trtcompile.converters.pointwise import maximum
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.windows import Windows, adaptive, joined, lowest, per_axis, sliding
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, larger
from trtcompile.network.tensor import Tensor, iota, where
from trtcompile.target.library import (
    trt,
)
from trtcompile.target.quirks import Quirk

Ints = Sequence[int]

#: The largest window whose maximum is taken by comparing slices.
_FEW_TAPS = 9


class _Pool:
    """A sliding window over the last `rank` axes. `ceil_mode` shows only in the result's shape."""

    def __init__(
        self, rank: int, x: Tensor, out: Result, kernel: Ints, stride: Ints, padding: Ints
    ) -> None:
        self.shape = out.shape
        self.kernel, self.stride, self.padding = (
            per_axis(values, rank) for values in (kernel, stride or kernel, padding)
        )
        sizes = (x.shape[-rank:], out.shape[-rank:])
        #: For each axis: its size, the number of windows, and their length, stride and padding.
        self.axes = list(zip(*sizes, self.kernel, self.stride, self.padding, strict=True))
        #: How far the last window reaches beyond the padding.
        self.overhang = [larger((m - 1) * s + k - n - 2 * p, 0) for n, m, k, s, p in self.axes]

    def means(self, x: Tensor) -> Tensor:
        """Counts the padding."""
        return self.layer(x, "AVERAGE", 0, average_count_excludes_padding=False)

    def maxima(self, x: Tensor) -> Tensor:
        """TensorRT's layer skips a NaN. Comparing slices keeps it, at no cost in a small window."""
        pays = math.prod(self.kernel) <= _FEW_TAPS and x.net.target.has(Quirk.SLOW_NAN_SAFE_POOL)
        if not x.net.takes("max_pool", "slices", by_default=pays):
            # A mean of magnitudes is NaN only if one of them is.
            return where(self.means(abs(x)).isnan(), math.nan, self.layer(x, "MAX", -math.inf))
        margins = reversed(list(zip(self.padding, self.overhang, strict=True)))
        x = constant_pad(x, [n for pad, more in margins for n in (pad, pad + more)], -math.inf)
        for axis, (_, count, length, step, _) in enumerate(self.axes, -len(self.axes)):
            x = reduce(maximum, [x.narrow(axis, tap, count, step) for tap in range(length)])
        return x

    def layer(self, x: Tensor, kind: str, beyond: float, **attributes: Any) -> Tensor:
        """TensorRT's layer, whose own rounding up would keep a last window that torch drops."""
        rank = len(self.kernel)
        sizes = [size + more for size, more in zip(x.shape[-rank:], self.overhang, strict=True)]
        x = padded_to(x, (*x.shape[:-rank], *sizes), beyond).with_rank(rank + 2)
        one = [1] * (rank == 1)  # the layer has two or three spatial axes
        pooled = x.net.layer(
            "pooling_nd",
            x.reshape((*x.shape, *one)),
            getattr(trt.PoolingType, kind),
            self.kernel + one,
            stride_nd=self.stride + one,
            padding_nd=self.padding + [0] * len(one),
            shape=(*x.shape[:2], *self.shape[-rank:], *one),
            **attributes,
        )
        return pooled.reshape(self.shape)


def max_pool(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
    *,
    out: Result,
) -> Tensor:
    if set(dilation) == {1} and x.dtype.is_floating_point:
        return _Pool(rank, x, out, kernel, stride, padding).maxima(x)
    return max_pool_with_indices(rank, x, kernel, stride, padding, dilation, out=out)[0]


def max_pool_with_indices(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
    *,
    out: Result,
) -> tuple[Tensor, Tensor]:
    pool, steps = _Pool(rank, x, out, kernel, stride, padding), per_axis(dilation, rank)
    axes = [sliding(x.net, *axis, step) for axis, step in zip(pool.axes, steps, strict=True)]
    values, positions = _maxima(x, axes, out)
    if set(steps) == {1} and x.dtype.is_floating_point:
        values = pool.maxima(x)  # with the indices unused, nothing else remains
    return values, positions


@converter(aten.adaptive_max_pool1d, aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(x: Tensor, counts: Sequence[Dim], *, out: Result) -> tuple[Tensor, Tensor]:
    return _maxima(x, _bins(x, counts), out)


def _maxima(x: Tensor, axes: Sequence[Windows], out: Result) -> tuple[Tensor, Tensor]:
    """The largest element of each window and its position: the last NaN, else the first of ties."""
    windows = joined(axes)
    flat = x.reshape((*x.shape[: -len(axes)], windows.size))
    taps = windows.read(flat, lowest(x.dtype))
    largest = (taps == taps.reduce("MAX", [-1], keepdim=True)) & windows.inside
    best = where(largest, windows.positions, windows.size - 1).reduce("MIN", [-1])
    if x.dtype.is_floating_point:
        nan = where(taps.isnan(), windows.positions, -1).reduce("MAX", [-1])
        best = where(nan < 0, best, nan)
    return gather(flat, -1, best).reshape(out.shape), best.reshape(out.shape)


def avg_pool(
    rank: int,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    out: Result,
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT averages only floating-point tensors")
    pool = _Pool(rank, x, out, kernel, stride, padding)
    is_whole = all(more == 0 for more in pool.overhang)
    skips_padding = is_whole and not count_include_pad and divisor_override is None
    if skips_padding and not x.net.target.has(Quirk.MERGED_AVERAGE_POOLS):
        return pool.layer(x, "AVERAGE", 0, average_count_excludes_padding=True)
    means = pool.means(x)
    if divisor_override is not None:
        return (means.precise() * (math.prod(pool.kernel) / divisor_override)).to(x.dtype)
    if is_whole and (count_include_pad or not any(pool.padding)):
        return means
    means = means.precise()
    for axis, (size, count, length, step, before) in enumerate(pool.axes, x.ndim - rank):
        starts = iota(x.net, count) * step - before
        counted = before if count_include_pad else 0
        divisors = (starts + length).binary("MIN", size + counted) - starts.binary("MAX", -counted)
        means = means * (length / divisors).along(axis, x.ndim)
    return means.to(x.dtype)


@converter(aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.adaptive_avg_pool3d)
@converter(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(x: Tensor, counts: Sequence[Dim], *, out: Result) -> Tensor:
    rank = len(counts)
    if out.shape == x.shape:
        return x
    if all(count == 1 for count in counts):
        if image_means.applies(x, range(-rank, 0)):
            return image_means.mean(x)
        return x.precise().reduce("AVG", range(-rank, 0), keepdim=True).to(x.dtype)
    bins = joined(_bins(x, counts))
    sums = bins.read(x.precise().reshape((*x.shape[:-rank], bins.size)), 0).reduce("SUM", [-1])
    return (sums / bins.inside.to(torch.float32).reduce("SUM", [-1])).to(x.dtype).reshape(out.shape)


def _bins(x: Tensor, counts: Sequence[Dim]) -> list[Windows]:
    return [adaptive(x.net, *axis) for axis in zip(x.shape[-len(counts) :], counts, strict=True)]


for _rank in (1, 2, 3):
    converter(getattr(aten, f"avg_pool{_rank}d"))(partial(avg_pool, _rank))
    converter(getattr(aten, f"max_pool{_rank}d"))(partial(max_pool, _rank))
    converter(getattr(aten, f"max_pool{_rank}d_with_indices"))(
        partial(max_pool_with_indices, _rank)
    )
