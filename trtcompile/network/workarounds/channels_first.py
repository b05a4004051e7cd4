"""Keeps TensorRT from folding a transpose to channels first into the matmuls after attention."""

from collections.abc import Sequence

from trtcompile.network.tensor import HALF_TYPES, Tensor
from trtcompile.network.workarounds.races import POINTWISE, unfused
from trtcompile.target.quirks import Quirk


def permuted(x: Tensor, dims: Sequence[int]) -> Tensor:
    """`x.permute(dims)`. Any earlier softmax in the network is taken for attention."""
    moves_channels = x.ndim > 2 and [x.axis(dim) for dim in dims[:2]] == [0, x.ndim - 1]
    varies = not all(isinstance(size, int) for size in x.shape)
    is_risky = moves_channels and varies and x.dtype in HALF_TYPES and x.value is None
    if is_risky and x.net.target.has(Quirk.TRANSPOSE_AFTER_ATTENTION):
        recorder = x.net.recorder
        if "matrix_multiply" in recorder.sources(x, POINTWISE) and recorder.has_layer("softmax"):
            x = unfused(x)
    return x.permute(dims)
