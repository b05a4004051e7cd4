"""Ops that resample an image: interpolation to another size, and sampling at given points."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.converters.indexing import gather
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.shape import select
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, agree, ceil_div, larger
from trtcompile.network.tensor import Tensor, iota, where
from trtcompile.target.library import (
    trt,
)
from trtcompile.target.quirks import Quirk


class _Axis(NamedTuple):
    number: int
    old: Dim
    new: Dim
    #: The scale factor, if the caller gave one. It then places the pixels, not `new / old`.
    factor: float | None

    def step(self, x: Tensor, align_corners: bool = False) -> Tensor:
        """The distance between two output pixels, measured in input pixels."""
        old, new = (
            (self.old - 1, larger(self.new - 1, 1)) if align_corners else (self.old, self.new)
        )
        if self.factor and not align_corners:
            return x.net.tensor(1 / self.factor, torch.float32)
        if isinstance(old, int) and isinstance(new, int):
            return x.net.tensor(old / new, torch.float32)
        return x.net.tensor(old, torch.float32) / new

    def pixels(self, x: Tensor) -> Tensor:
        return iota(x.net, self.new).to(torch.float32)


def _axes(x: Tensor, scales: Sequence[Any], out: Result) -> list[_Axis]:
    """The spatial axes. The factors come as one list, or as one argument for each axis."""
    factors = scales[0] if scales and isinstance(scales[0], Sequence) else scales
    if any(isinstance(factor, Tensor) for factor in factors):
        raise Unsupported("the scale factor varies")
    axes = itertools.zip_longest(range(2, x.ndim), x.shape[2:], out.shape[2:], factors)
    return [_Axis(*axis) for axis in axes]


def _resized(x: Tensor, scales: Sequence[Any], out: Result) -> list[_Axis]:
    """Except in bicubic mode, eager copies an axis that keeps its length, whatever its factor."""
    return [axis for axis in _axes(x, scales, out) if axis.old != axis.new]


@converter(aten.upsample_nearest1d, aten.upsample_nearest2d, aten.upsample_nearest3d)
def nearest(x: Tensor, size: Any, *scales: Any, out: Result, offset: float = 0.0) -> Tensor:
    axes = _resized(x, scales, out)
    # At other ratios, the last bit of a coordinate can decide which pixel is read.
    doubles = all(any(agree(a.new, a.old * times) for times in (2, 4, 8)) for a in axes)
    if axes and doubles and x.dtype.is_floating_point:
        return x.net.layer(
            "resize",
            x,
            inputs={1: x.net.shape_tensor(out.shape)},
            resize_mode=trt.InterpolationMode.NEAREST,
            coordinate_transformation=trt.ResizeCoordinateTransformation.ASYMMETRIC,
            nearest_rounding=trt.ResizeRoundMode.FLOOR,
            shape=out.shape,
        )
    for axis in axes:
        at = ((axis.pixels(x) + offset) * axis.step(x)).unary("FLOOR").to(torch.int64)
        x = x.gather(axis.number, at.binary("MIN", axis.old - 1))
    return x


@converter(aten._upsample_nearest_exact1d, aten._upsample_nearest_exact2d)
@converter(aten._upsample_nearest_exact3d)
def nearest_exact(*args: Any, out: Result) -> Tensor:
    return nearest(*args, out=out, offset=0.5)


@converter(aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d)
def linear(x: Tensor, size: Any, align_corners: bool, *scales: Any, out: Result) -> Tensor:
    axes = _resized(x, scales, out)
    if x.net.target.has(Quirk.LINEAR_RESIZE) or any(axis.factor for axis in axes):
        return _interpolate(x, axes, align_corners, 1, _triangle)
    mapping = "ALIGN_CORNERS" if align_corners else "HALF_PIXEL"
    return x.net.layer(
        "resize",
        _in_float32(x),
        inputs={1: x.net.shape_tensor(out.shape)},
        resize_mode=trt.InterpolationMode.LINEAR,
        coordinate_transformation=getattr(trt.ResizeCoordinateTransformation, mapping),
        shape=out.shape,
    ).to(x.dtype)


@converter(aten.upsample_bicubic2d)
def bicubic(x: Tensor, size: Any, align_corners: bool, *scales: Any, out: Result) -> Tensor:
    return _interpolate(x, _axes(x, scales, out), align_corners, 2, lambda d: _cubic(d, -0.75))


@converter(aten._upsample_bilinear2d_aa)
def bilinear_aa(x: Tensor, size: Any, align_corners: bool, *scales: Any, out: Result) -> Tensor:
    return _antialias(x, _resized(x, scales, out), align_corners, 1, _triangle)


@converter(aten._upsample_bicubic2d_aa)
def bicubic_aa(x: Tensor, size: Any, align_corners: bool, *scales: Any, out: Result) -> Tensor:
    return _antialias(x, _resized(x, scales, out), align_corners, 2, lambda d: _cubic(d, -0.5))


#: The weight of a pixel, given its distance.
Kernel = Callable[[Tensor], Tensor]


def _triangle(distance: Tensor) -> Tensor:
    return (1 - distance).binary("MAX", 0)


def _cubic(d: Tensor, a: float) -> Tensor:
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return where(d < 1, near, where(d < 2, far, 0))


def _interpolate(
    x: Tensor, axes: Sequence[_Axis], align_corners: bool, radius: int, kernel: Kernel
) -> Tensor:
    y = _in_float32(x)
    for axis in axes:
        half = 0.0 if align_corners else 0.5
        at = ((axis.pixels(x) + half) * axis.step(x, align_corners) - half).unsqueeze(1)
        taps = at.unary("FLOOR") + (iota(x.net, 2 * radius) + (1 - radius))
        y = _blend(y, axis, taps, kernel(abs(at - taps)))
    return y.to(x.dtype)


def _antialias(
    x: Tensor, axes: Sequence[_Axis], align_corners: bool, radius: int, kernel: Kernel
) -> Tensor:
    """Stretches the kernel as far as the image shrinks, and leaves out the pixels outside."""
    y = _in_float32(x)
    for axis in axes:
        step = axis.step(x, align_corners) * (axis.new != 1 or not align_corners)
        stretch = step.binary("MAX", 1)
        at = ((axis.pixels(x) + 0.5) * step - 0.5).unsqueeze(1)
        count = 2 * radius * ceil_div(axis.old, larger(axis.new - 1, 1))
        taps = (at - stretch * radius).unary("FLOOR") + (iota(x.net, count) + 1)
        weights = kernel(abs(at - taps) / stretch)
        weights = where((taps > -1) & (taps < axis.old), weights, 0)
        y = _blend(y, axis, taps, weights / weights.reduce("SUM", [1], keepdim=True))
    return y.to(x.dtype)


def _blend(x: Tensor, axis: _Axis, taps: Tensor, weights: Tensor) -> Tensor:
    """`taps` and `weights` have a row for each output pixel. Taps outside read the border."""
    positions = taps.to(torch.int64).binary("MAX", 0).binary("MIN", axis.old - 1)
    weights = weights.reshape((*weights.shape, *[1] * (x.ndim - axis.number - 1)))
    return (x.gather(axis.number, positions) * weights).reduce("SUM", [axis.number + 1])


def _in_float32(x: Tensor) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("eager interpolates integers in fixed-point arithmetic")
    return x.precise()


_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


@converter(aten.grid_sampler, aten.grid_sampler_2d, aten.grid_sampler_3d)
def grid_sample(
    x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool, *, out: Result
) -> Tensor:
    image, grid = x.precise(), grid.precise()
    if x.ndim == 4 and mode == _BILINEAR and padding != _REFLECTION:
        return x.net.layer(
            "grid_sample",
            image,
            grid,
            interpolation_mode=trt.InterpolationMode.LINEAR,
            sample_mode=trt.SampleMode.FILL if padding == _ZEROS else trt.SampleMode.CLAMP,
            align_corners=align_corners,
            shape=out.shape,
        ).to(x.dtype)
    batch, channels, *sizes = x.shape
    count = math.prod(grid.shape[1:-1])
    points = grid.reshape((batch, 1, count, 1, len(sizes)))
    positions, weights = x.net.tensor(0, torch.int64), x.net.tensor(1, torch.float32)
    for axis, size in enumerate(sizes):
        at = select(points, -1, -1 - axis) + 1
        at = at / 2 * (size - 1) if align_corners else (at * size - 1) / 2
        taps, shares = _grid_taps(at, size, mode, padding, align_corners)
        shares = where((taps > -1) & (taps < size), shares, 0)
        taps = where(shares == 0, 0, taps).to(torch.int64)
        # Pairs each tap so far with each tap of this axis.
        positions = positions.unsqueeze(-1) * size + taps.unsqueeze(-2)
        weights = weights.unsqueeze(-1) * shares.unsqueeze(-2)
        shape = (batch, 1, count, math.prod(positions.shape[-2:]))
        positions, weights = positions.reshape(shape), weights.reshape(shape)
    total = count * weights.shape[-1]
    positions = positions.reshape((batch, 1, total)).expand((batch, channels, total))
    values = gather(image.reshape((batch, channels, math.prod(sizes))), 2, positions)
    values = values.reshape((batch, channels, *weights.shape[2:]))
    return (
        where(weights == 0, 0, values * weights).reduce("SUM", [-1]).to(x.dtype).reshape(out.shape)
    )


def _grid_taps(
    at: Tensor, size: Dim, mode: int, padding: int, align_corners: bool
) -> tuple[Tensor, Tensor]:
    """The pixels around each coordinate, along a last axis, and their weights."""

    def confined(at: Tensor) -> Tensor:
        if padding == _REFLECTION:
            edge, length = (0.0, larger(size - 1, 1)) if align_corners else (-0.5, size)
            rest = abs(at - edge)
            rest = rest - (rest / (2 * length)).unary("FLOOR") * (2 * length)
            at = rest.binary("MIN", at.net.tensor(2 * length, at.dtype) - rest) + edge
        return at if padding == _ZEROS else at.binary("MAX", 0).binary("MIN", size - 1)

    if mode == _BICUBIC:
        taps = at.unary("FLOOR") + (iota(at.net, 4) - 1)
        return confined(taps).unary("ROUND"), _cubic(abs(at - taps), -0.75)
    at = confined(at)
    if mode == _NEAREST:
        return at.unary("ROUND"), at.net.tensor(1, at.dtype)
    taps = at.unary("FLOOR") + iota(at.net, 2)
    return taps, _triangle(abs(at - taps))
