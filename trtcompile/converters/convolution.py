"""Convolutions in one to three dimensions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.padding import padded_to
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.windows import per_axis
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Tensor, replace

Ints = Sequence[int]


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
    operands = ("convolution_nd", x, weight, bias, groups)
    if max(stride) == 1 or max(dilation) == 1:
        return _layer(*operands, stride, dilation, before, after, out.shape)
    # TensorRT-RTX 1.6 builds stride together with dilation, but lists it as a known issue.
    axes = zip(x.shape[-rank:], before, after, reach, strict=True)
    shape = (*out.shape[:-rank], *(size + a + b - total for size, a, b, total in axes))
    dense = _layer(*operands, [1] * rank, dilation, before, after, shape)
    return dense.slice([0] * x.ndim, out.shape, [1] * (x.ndim - rank) + stride)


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
    rank = weight.ndim - 2
    stride, before, extra, dilation = (
        per_axis(values, rank) for values in (stride, padding, output_padding, dilation)
    )
    if max(dilation) > 1:  # TensorRT-RTX 1.6 cannot build dilation together with stride
        weight = _dilated(weight, dilation)
    if x.dtype == torch.bfloat16:  # nor this type
        x = x.precise()
    # Output padding takes back what padding crops. TensorRT cannot go beyond that, so zeros do.
    after = [max(crop - more, 0) for crop, more in zip(before, extra, strict=True)]
    axes = zip(out.shape[-rank:], before, extra, strict=True)
    shape = (*out.shape[:-rank], *(size - max(more - crop, 0) for size, crop, more in axes))
    early, late = (bias, None) if shape == out.shape else (None, bias)
    y = _layer(
        "deconvolution_nd", x, weight, early, groups, stride, [1] * rank, before, after, shape
    )
    return _biased(padded_to(y, out.shape, 0), late, rank).to(out.dtype)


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
    fused = bias is not None and bias.value is not None and kernel.value is not None
    weights = [trt.Weights() if kernel.value is None else kernel.value]
    y = x.net.layer(
        kind,
        x,
        shape[-rank - 1],
        kernel.shape[2:],
        *weights,
        *([bias.to(x.dtype).value] if bias is not None and fused else []),
        inputs={1: kernel} if kernel.value is None else {},
        stride_nd=[*stride, *one],
        dilation_nd=[*dilation, *one],
        pre_padding=[*before, *zero],
        post_padding=[*after, *zero],
        num_groups=groups,
        shape=(x.shape[0], *shape[-rank - 1 :], *one),
    )
    return _biased(y.reshape(shape), None if fused else bias, rank)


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
