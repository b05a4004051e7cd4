"""The mean of each channel of an image, as squeeze-and-excitation and classifiers take it.

Between convolutions the channels come last in memory, where a reduction reads with a long stride.
A pooling layer does not, but it gives each result to one thread, and so needs many of them.
"""

from collections.abc import Iterable

from trtcompile.converters.forms.few_rows import by_row_count
from trtcompile.network.size import always_at_most
from trtcompile.network.tensor import HALF_TYPES, Tensor
from trtcompile.target.library import trt
from trtcompile.target.quirks import Quirk

#: A pool pays for images of up to this many pixels, in a batch that can have this many means.
_MAX_PIXELS, _MIN_MEANS = 128 * 128, 512


def applies(x: Tensor, axes: Iterable[int]) -> bool:
    is_image = x.ndim == 4 and x.dtype in HALF_TYPES and {*map(x.axis, axes)} == {2, 3}
    pixels = x.shape[2] * x.shape[3] if is_image else 0
    return isinstance(pixels, int) and 1 < pixels <= _MAX_PIXELS


def mean(x: Tensor) -> Tensor:
    """Keeps the axes."""
    net, (batch, channels, *extents) = x.net, x.shape

    def reduced(images: Tensor) -> Tensor:
        rows = (images.shape[0], extents[0] * extents[1], channels)
        means = images.permute((0, 2, 3, 1)).reshape(rows).precise().reduce("AVG", [1])
        return means.to(x.dtype).reshape((images.shape[0], channels, 1, 1))

    def pooled(images: Tensor) -> Tensor:
        shape = (images.shape[0], channels, 1, 1)
        return net.layer("pooling_nd", images, trt.PoolingType.AVERAGE, extents, shape=shape)

    has_many = not always_at_most(batch * channels, _MIN_MEANS)
    pays = has_many and net.target.has(Quirk.SLOW_STRIDED_REDUCTIONS)
    if not net.takes("mean", "pool", by_default=pays):
        return reduced(x)
    return by_row_count("mean.one_image", x, reduced, pooled, axis=0)
