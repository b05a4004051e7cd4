"""Pooling."""

from collections.abc import Sequence

from trtcompile.converters.registry import aten, converter
from trtcompile.errors import Unsupported
from trtcompile.library import trt
from trtcompile.network.tensor import Tensor


@converter(aten.max_pool2d)
def max_pool2d(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    ceil_mode: bool = False,
) -> Tensor:
    if ceil_mode or set(dilation) != {1}:
        raise Unsupported("it uses dilation or ceil_mode")
    kind = trt.PoolingType.MAX
    return x.net.layer(
        "pooling_nd", x, kind, kernel, stride_nd=stride or kernel, padding_nd=padding
    )


@converter(aten.adaptive_avg_pool2d)
def adaptive_avg_pool2d(x: Tensor, size: Sequence[int]) -> Tensor:
    if list(size) != [1, 1]:
        raise Unsupported("it has several bins")
    return x.precise().reduce("AVG", (-2, -1), keepdim=True).to(x.dtype)
