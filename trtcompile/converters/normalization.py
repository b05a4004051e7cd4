"""Normalizations. Where a graph uses the statistics as well, torch's decompositions give them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.converters.forms import long_means
from trtcompile.converters.registry import aten, converter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim
from trtcompile.network.tensor import Tensor, axis_mask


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
    grouped = x.reshape((x.shape[0], groups, x.shape[1] // groups * math.prod(x.shape[2:])))
    net = x.net
    if isinstance(groups, int) and net.takes("group_norm", "layer", by_default=False):
        scale, shift = (
            net.constant(torch.full((1, groups, 1), n, device="cpu")) for n in (1.0, 0.0)
        )
        y = net.layer(
            "normalization_v2", grouped.precise(), scale, shift, axis_mask([2]), epsilon=eps
        )
    elif long_means.is_by_axis(x, range(2, x.ndim)):
        rows = x.shape[1] // groups * math.prod(x.shape[2:-1])
        y = _standardized(x.reshape((x.shape[0], groups, rows, x.shape[-1])), [2, 3], eps)
    else:
        y = _standardized(grouped, [2], eps)
    return _affine(y.reshape(x.shape), weight, bias).to(x.dtype)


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
    centered = x - long_means.mean(x, axes)
    return centered * _rsqrt(long_means.mean(centered * centered, axes) + eps)


def _affine(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """Scales and shifts each channel."""
    x = x if scale is None else x * scale.precise().along(1, x.ndim)
    return x if shift is None else x + shift.precise().along(1, x.ndim)


def _rsqrt(x: Tensor) -> Tensor:
    return x.unary("SQRT").unary("RECIP")
