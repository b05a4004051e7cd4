"""A strided convolution of few channels, as one of stride 1 over blocks of pixels.

Tensor cores are nearly idle on three channels: ResNet-50's first layer took 30% of its time.
"""

from collections.abc import Sequence

import torch.nn.functional as F

from trtcompile.converters.padding import constant_pad
from trtcompile.network.size import Dim, ceil_div
from trtcompile.network.tensor import Tensor
from trtcompile.target.quirks import Quirk


def is_taken(
    x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> bool:
    is_plain = x.ndim == weight.ndim == 4 and groups == 1 and max(dilation) == 1
    if not is_plain or weight.value is None or not isinstance(x.shape[1], int):
        return False
    if not 1 < stride[0] == stride[1] <= min(weight.value.shape[2:]):
        return False
    pays = 1 <= x.shape[1] <= 4 and x.net.target.has(Quirk.SLOW_STEM)
    return x.net.takes("convolution.stem", "space_to_depth", by_default=pays)


def rearranged(
    x: Tensor, weight: Tensor, step: int, before: Sequence[int], shape: Sequence[Dim]
) -> tuple[Tensor, Tensor]:
    """The padded image and the kernel, with each step x step block of pixels as channels."""
    assert weight.value is not None
    batch, channels, *extents = x.shape
    taps = [int(ceil_div(size, step)) for size in weight.shape[2:]]
    rows, columns = (size + count - 1 for size, count in zip(shape[2:], taps, strict=True))
    x = constant_pad(
        x,
        [
            before[1],
            columns * step - extents[1] - before[1],
            before[0],
            rows * step - extents[0] - before[0],
        ],
        0,
    )
    blocks = x.reshape((batch, channels, rows, step, columns, step)).permute((0, 1, 3, 5, 2, 4))
    blocks = blocks.reshape((batch, channels * step * step, rows, columns))
    height, width = weight.value.shape[2:]
    kernel = F.pad(weight.value, (0, taps[1] * step - width, 0, taps[0] * step - height))
    kernel = F.pixel_unshuffle(kernel, step)
    spare = (0, 0, 0, 0, 0, -kernel.shape[1] % 8)  # the fast kernels read 8 channels at a time
    return constant_pad(blocks, spare), x.net.constant(F.pad(kernel, spare))
