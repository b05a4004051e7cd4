"""Normalizations."""

from collections.abc import Sequence
from typing import Any

from trtcompile.converters.registry import aten, converter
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
    scale, shift = (
        x.net.tensor(default if given is None else given, x.dtype).expand(shape).with_rank(x.ndim)
        for given, default in ((weight, 1), (bias, 0))
    )
    axes = axis_mask(range(x.ndim - len(shape), x.ndim))
    return x.net.layer("normalization_v2", x, scale, shift, axes, epsilon=eps, shape=x.shape)
