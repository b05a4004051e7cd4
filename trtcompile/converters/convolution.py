"""Convolutions in one to three dimensions, plain and transposed."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.forms import depthwise, space_to_depth
from trtcompile.converters.linear import linear
from trtcompile.converters.padding import padded_to
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.windows import per_axis
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import HALF_TYPES, Tensor, concat, replace
from trtcompile.network.workarounds import accumulation
from trtcompile.network.workarounds.races import unfused
from trtcompile.target.library import trt
from trtcompile.target.quirks import Quirk

Ints = Sequence[int]

#: The most output channels in a group that a transposed convolution is known to run with.
_SAFE_GROUP_OUTPUTS = 8
#: A float16 sum of more terms is divided, into this many parts at most.
_MAX_FLOAT16_TERMS, _MAX_PARTS = 4096, 8


@converter(aten.convolution, aten._convolution)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: Any,
    out: Result,
) -> Tensor:
    if transposed:
        settings = (stride, padding, output_padding, groups, dilation)
        return conv_transpose(x, weight, bias, *settings, out=out)
    return conv(x, weight, bias, stride, padding, dilation, groups, out=out)


@converter(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
    *,
    out: Result,
) -> Tensor:
    rank = weight.ndim - 2
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    reach = [step * (int(size) - 1) for size, step in zip(weight.shape[2:], dilation, strict=True)]
    if padding == "same":
        before, after = [total // 2 for total in reach], [(total + 1) // 2 for total in reach]
    else:
        before = after = per_axis(0 if isinstance(padding, str) else padding, rank)
    if not any((*before, *after)) and _is_linear(x, weight, groups):
        features = math.prod(weight.shape[1:])
        rows = x.reshape((*x.shape[: -rank - 1], features))
        return linear(rows, weight.reshape((weight.shape[0], features)), bias, out=out)
    if depthwise.is_taken(x, weight, groups):
        return depthwise.as_shifts(x, weight, bias, stride, dilation, before, after, out.shape)
    target, shape = x.net.target, out.shape
    dilation = [step if total else 1 for step, total in zip(dilation, reach, strict=True)]
    is_matmul = not max(reach) and max(stride) == groups == 1
    if not is_matmul and target.has(Quirk.ONE_PIXEL_KERNEL):
        after, shape = _with_spare_pixel(after, shape, stride)
    axes = list(zip(x.shape[-rank:], reach, dilation, strict=True))
    is_small = shape != out.shape or any(_can_be_below(n, span) for n, span, d in axes if d > 1)
    is_grouped = groups > 1 and weight.shape[1] != 1
    is_risky = is_small and is_grouped and target.has(Quirk.GROUPS_OF_SMALL_IMAGES)
    operands = "convolution_nd", x, weight, bias
    # The parts of a sum become groups, which are unsafe for a small image.
    if groups == 1 and not is_small and (parts := _parts_of_sum(x, weight)) > 1:
        layer = functools.partial(_layer_in_parts, *operands, parts)
    else:
        layer = functools.partial(_layer_for_each_group if is_risky else _layer, *operands, groups)
    steps = [1] * x.ndim
    if space_to_depth.is_taken(x, weight, stride, dilation, groups):
        blocks, kernel = space_to_depth.rearranged(x, weight, stride[0], before, shape)
        y = _layer("convolution_nd", blocks, kernel, bias, 1, (1, 1), (1, 1), (0, 0), (0, 0), shape)
    elif min(max(stride), max(dilation)) == 1 or not target.has(Quirk.STRIDED_DILATED_CONVOLUTION):
        y = layer(stride, dilation, before, after, shape)
    else:  # convolve with stride 1, and slice
        margins = zip(x.shape[-rank:], before, after, reach, strict=True)
        dense = (*shape[:-rank], *(size + a + b - span for size, a, b, span in margins))
        y, steps[-rank:] = layer([1] * rank, dilation, before, after, dense), stride
    return y if y.shape == out.shape else y.slice([0] * x.ndim, out.shape, steps)


def _is_linear(x: Tensor, weight: Tensor, groups: int) -> bool:
    """For a kernel that covers the whole image. Unlike a convolution, a matmul sums in float32."""
    if groups != 1 or x.shape[2 - weight.ndim :] != weight.shape[2:]:
        return False
    pays = x.dtype in HALF_TYPES and x.net.target.has(Quirk.SLOW_ONE_PIXEL_CONVOLUTION)
    return x.net.takes("convolution.one_pixel", "linear", by_default=pays)


def _parts_of_sum(x: Tensor, weight: Tensor) -> int:
    """Into how many parts to divide the input channels, each a multiple of 8 for fast kernels.

    TensorRT sums a float16 convolution in float16, with an error that grows with the sum's length.
    """
    target = x.net.target
    if x.dtype != torch.float16 or weight.value is None or weight.value.shape[1] % 16:
        return 1
    _, channels, *window = weight.value.shape
    wanted = math.ceil(channels * math.prod(window) / _MAX_FLOAT16_TERMS)
    pays = wanted > 1 and not target.precision.float16_accumulation
    pays = pays and target.has(Quirk.FLOAT16_CONVOLUTION_SUMS)
    if not x.net.takes("convolution.sum", "parts", by_default=pays):
        return 1
    counts = [count for count in range(2, _MAX_PARTS + 1) if channels % (8 * count) == 0]
    return next((count for count in counts if count >= wanted), counts[-1])


def _can_be_below(size: Dim, limit: int) -> bool:
    """Whether the size varies, and not only from `limit` up."""
    return not (isinstance(size, int) or always_at_most(limit, size))


def _with_spare_pixel(
    after: Ints, shape: tuple[Dim, ...], stride: Ints
) -> tuple[list[int], tuple[Dim, ...]]:
    """The padding and the result's shape, with a pixel more on each axis that can shrink to one.

    TensorRT-RTX 1.6 compiles a kernel that is right for one pixel alone, and then reuses it.
    """
    rank = len(stride)
    spare = [_can_be_below(size, 2) for size in shape[-rank:]]
    after = [margin + step * more for margin, step, more in zip(after, stride, spare, strict=True)]
    return after, (*shape[:-rank], *map(operator.add, shape[-rank:], spare))


@converter(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
    *,
    out: Result,
) -> Tensor:
    rank, varies = weight.ndim - 2, not all(isinstance(size, int) for size in out.shape)
    is_wide = groups > 1 and not always_at_most(weight.shape[1], _SAFE_GROUP_OUTPUTS)
    stride, before, extra, dilation = (
        per_axis(values, rank) for values in (stride, padding, output_padding, dilation)
    )
    if max(dilation) > 1 and x.net.target.has(Quirk.STRIDED_DILATED_DECONVOLUTION):
        weight, dilation = _dilated(weight, dilation), [1] * rank
    if x.dtype == torch.bfloat16 and x.net.target.has(Quirk.BFLOAT16_DECONVOLUTION):
        x = x.precise()
    # Output padding takes back what padding crops. TensorRT cannot go beyond that, so zeros do.
    after = [max(crop - more, 0) for crop, more in zip(before, extra, strict=True)]
    axes = zip(out.shape[-rank:], before, extra, strict=True)
    shape = (*out.shape[:-rank], *(size - max(more - crop, 0) for size, crop, more in axes))
    is_risky = is_wide and varies and x.net.target.has(Quirk.GROUPED_DECONVOLUTION)
    layer = _layer_for_each_group if is_risky else _layer
    early, late = (bias, None) if shape == out.shape else (None, bias)
    y = layer("deconvolution_nd", x, weight, early, groups, stride, dilation, before, after, shape)
    return _biased(padded_to(y, out.shape, 0), late, rank).to(out.dtype)


def _layer_for_each_group(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *settings: Any
) -> Tensor:
    """Takes the arguments of `_layer`."""
    *window, shape = settings
    channels = len(shape) - weight.ndim + 1
    shape = replace(shape, channels, shape[channels] // groups)

    def layer(group: int) -> Tensor:
        def share(y: Tensor, axis: int) -> Tensor:
            if y.value is not None:
                return y.net.constant(y.value.chunk(groups, axis)[group])
            size = y.shape[axis] // groups
            return y.narrow(axis, group * size, size)

        operands = share(x, channels), share(weight, 0), None if bias is None else share(bias, 0)
        return _layer(kind, *operands, 1, *window, shape)  # type: ignore[call-arg]

    return concat([layer(group) for group in range(groups)], channels)


def _layer_in_parts(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, parts: int, *settings: Any
) -> Tensor:
    """Takes the arguments of `_layer`, with `parts` for its groups.

    Each group computes every output channel from its share of the input channels, and the groups'
    results are added in float32.
    """
    assert weight.value is not None
    *window, shape = settings
    axis = len(shape) - weight.ndim + 1
    kernel = x.net.constant(torch.cat(weight.value.chunk(parts, 1)))
    wide = replace(shape, axis, parts * shape[axis])
    y = _layer(kind, x, kernel, None, parts, *window, wide)  # type: ignore[call-arg]
    total = y.reshape((*shape[:axis], parts, *shape[axis:])).precise().reduce("SUM", [axis])
    return _biased(total, bias, weight.ndim - 2).to(x.dtype)


def _layer(
    kind: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    groups: int,
    stride: Ints,
    dilation: Ints,
    before: Ints,
    after: Ints,
    shape: Sequence[Dim],
) -> Tensor:
    if not x.dtype.is_floating_point:
        raise Unsupported("TensorRT convolves only floating-point tensors")
    if not all(
        isinstance(size, int) and size for size in (*weight.shape, x.shape[1 - weight.ndim])
    ):
        raise Unsupported("TensorRT needs a fixed number of channels and a fixed kernel size")
    rank = weight.ndim - 2
    one, zero = [1] * (rank == 1), [0] * (rank == 1)  # the layer has two or three spatial axes
    x = x.reshape((*[1] * (weight.ndim - x.ndim), *x.shape, *one))
    kernel = weight.to(x.dtype).reshape((*weight.shape, *one))
    x, kernel = _exact_factors(kind, x, kernel, groups)
    fused = bias is not None and bias.value is not None and kernel.value is not None
    y = x.net.layer(
        kind,
        x,
        shape[-rank - 1],
        kernel.shape[2:],
        trt.Weights() if kernel.value is None else kernel.value,
        *([bias.to(x.dtype).value] if bias is not None and fused else []),
        inputs={1: kernel} if kernel.value is None else {},
        stride_nd=[*stride, *one],
        dilation_nd=[*dilation, *one],
        pre_padding=[*before, *zero],
        post_padding=[*after, *zero],
        num_groups=groups,
        shape=(x.shape[0], *shape[-rank - 1 :], *one),
    )
    y, varies = y.reshape(shape), not all(isinstance(size, int) for size in shape)
    if kind == "deconvolution_nd" and varies and x.net.target.has(Quirk.FUSED_DECONVOLUTION):
        y = unfused(y)
    return _biased(y, None if fused else bias, rank)


def _exact_factors(kind: str, x: Tensor, kernel: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """With three times the channels, if a float32 layer would otherwise round them to TF32."""
    plain = kind == "convolution_nd"
    depthwise = plain and x.ndim == 4 and 1 < groups == x.shape[1] == kernel.shape[0]
    allows_tf32 = x.net.target.precision.tf32_convolution
    if depthwise or not accumulation.needs_splitting(x, allows_tf32):  # depthwise uses no TF32
        return x, kernel
    images, kernels = zip(*accumulation.split_factors(x, kernel), strict=True)
    joined = concat(kernels, 1) if plain else _join_groups(kernels, 0, groups)
    return _join_groups(images, 1, groups), joined


def _join_groups(parts: Sequence[Tensor], axis: int, groups: int) -> Tensor:
    """Concatenates channels, group by group."""
    if groups == 1:
        return concat(parts, axis)
    shape = parts[0].shape
    grouped = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    joined = concat([part.reshape(grouped) for part in parts], axis + 1)
    return joined.reshape(replace(shape, axis, shape[axis] * len(parts)))


def _biased(y: Tensor, bias: Tensor | None, rank: int) -> Tensor:
    return y if bias is None else y + bias.to(y.dtype).along(0, rank + 1)


def _dilated(weight: Tensor, dilation: Ints) -> Tensor:
    """The kernel with zeros between its taps."""
    for axis, step in enumerate(dilation, 2):
        size, spread = weight.shape[axis], weight.unsqueeze(axis + 1)
        spread = padded_to(spread, replace(spread.shape, axis + 1, step), 0)
        weight = spread.reshape(replace(weight.shape, axis, size * step))
        weight = weight.narrow(axis, 0, (size - 1) * step + 1)
    return weight
