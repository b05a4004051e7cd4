"""Normalizations. Where a graph uses the statistics as well, torch's decompositions give them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.registry import aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import HALF_TYPES, Tensor, axis_mask
from trtcompile.target.quirks import Quirk

#: Up to this many elements, two means are faster than TensorRT's kernel for a group norm.
_SMALL_GROUP_NORM = 1 << 20


@converter(aten.layer_norm)
def layer_norm(
    x: Tensor,
    shape: Sequence[Dim],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    mixed = any(given is not None and given.dtype != x.dtype for given in (weight, bias))
    y = (x.precise() if mixed else x).with_rank(len(shape) + 1)
    pays = x.net.target.has(Quirk.SLOW_STRIDED_REDUCTIONS)
    if y.ndim > len(shape) + 2 and x.net.takes("layer_norm.rank", "flattened", by_default=pays):
        y = y.reshape((math.prod(y.shape[: -len(shape)]), *shape))
    scale, shift = (
        x.net.tensor(default if given is None else given, y.dtype).expand(shape).with_rank(y.ndim)
        for given, default in ((weight, 1), (bias, 0))
    )
    axes = axis_mask(range(y.ndim - len(shape), y.ndim))
    y = x.net.layer("normalization_v2", y, scale, shift, axes, epsilon=eps, shape=y.shape)
    return y.to(x.dtype).reshape(x.shape)


@converter(aten.rms_norm)
def rms_norm(
    x: Tensor, shape: Sequence[Dim], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    y = x.precise()
    eps = torch.finfo(y.dtype).eps if eps is None else eps
    y = y * _rsqrt((y * y).reduce("AVG", range(-len(shape), 0), keepdim=True) + eps)
    return (y if weight is None else y * weight.precise()).to(x.dtype)


@converter(aten.group_norm)
def group_norm(
    x: Tensor,
    groups: Dim,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    net, channels = x.net, x.shape[1]
    # The layer finds the variance in one pass, which only half precision can afford.
    is_plain = all(y is None or y.dtype == x.dtype for y in (weight, bias))
    has_layer = is_plain and x.dtype in HALF_TYPES and x.ndim == 4 and isinstance(channels, int)
    is_small = always_at_most(x.numel(), _SMALL_GROUP_NORM)
    pays = not is_small and net.target.has(Quirk.SLOW_STRIDED_REDUCTIONS)
    if net.target.has(Quirk.CHANNELS_FIRST_GROUP_NORM):
        pays = pays and net.recorder.has_layer("convolution_nd")
    if has_layer and groups != 1 and net.takes("group_norm", "layer", by_default=pays):
        scale, shift = (
            net.tensor(default if given is None else given, x.dtype).expand([channels]).along(1, 4)
            for given, default in ((weight, 1), (bias, 0))
        )
        settings: Any = {"epsilon": eps, "num_groups": int(groups), "shape": x.shape}
        return net.layer("normalization_v2", x, scale, shift, axis_mask([2, 3]), **settings)
    grouped = x.reshape((x.shape[0], groups, channels // groups * math.prod(x.shape[2:])))
    return _affine(_standardized(grouped, [2], eps).reshape(x.shape), weight, bias).to(x.dtype)


@converter(aten.batch_norm)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
    across_batch: bool = True,
) -> Tensor:
    if mean is None or variance is None:
        axes = [*[0] * across_batch, *range(2, x.ndim)]
        return _affine(_standardized(x, axes, eps), weight, bias).to(x.dtype)
    if training:
        raise Unsupported("it updates its running statistics")
    scale = _rsqrt(variance.precise() + eps)
    scale = scale if weight is None else scale * weight.precise()
    centered = x.precise() - mean.precise().along(1, x.ndim)
    return _affine(centered, scale, bias).to(x.dtype)


@converter(aten.instance_norm)
def instance_norm(*args: Any) -> Tensor:
    return batch_norm(*args, across_batch=False)


@converter(aten.native_layer_norm)
def native_layer_norm(*args: Any) -> list[Tensor]:
    return [layer_norm(*args)]


@converter(aten._fused_rms_norm)
def fused_rms_norm(*args: Any) -> list[Tensor]:
    return [rms_norm(*args)]


@converter(aten.native_group_norm)
def native_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    *_, groups, eps = rest
    return [group_norm(x, groups, weight, bias, eps)]


@converter(aten.native_batch_norm, aten._native_batch_norm_legit.default, aten.cudnn_batch_norm)
def native_batch_norm(*args: Any) -> list[Tensor]:
    return [batch_norm(*args)]


@converter(aten._native_batch_norm_legit_no_training, aten._batch_norm_no_update)
def batch_norm_no_training(*args: Any) -> list[Tensor]:
    x, weight, bias, mean, variance, momentum, eps = args
    return [batch_norm(x, weight, bias, mean, variance, False, momentum, eps)]


def _standardized(x: Tensor, axes: Sequence[int], eps: float) -> Tensor:
    """In float32, with a mean of 0 and a variance of 1 over these axes."""
    x = x.precise()
    centered = x - x.reduce("AVG", axes, keepdim=True)
    return centered * _rsqrt((centered * centered).reduce("AVG", axes, keepdim=True) + eps)


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Scales and shifts each channel."""
    x = x if scale is None else x * scale.precise().along(1, x.ndim)
    return x if shift is None else x + shift.precise().along(1, x.ndim)


def _rsqrt(x: Tensor) -> Tensor:
    return x.unary("SQRT").unary("RECIP")
