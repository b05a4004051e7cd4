"""Convolutions."""

from collections.abc import Sequence

from trtcompile.converters.registry import Result, aten, converter
from trtcompile.network.tensor import Tensor


@converter(aten.conv2d.default)
def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    *,
    out: Result,
) -> Tensor:
    weights = [weight.value] if bias is None else [weight.value, bias.value]
    y = x.net.layer(
        "convolution_nd",
        x.with_rank(4),
        weight.shape[0],
        weight.shape[2:],
        *weights,
        stride_nd=stride,
        padding_nd=padding,
        dilation_nd=dilation,
        num_groups=groups,
        shape=(1,) * (4 - x.ndim) + out.shape,
    )
    return y.reshape(out.shape)
