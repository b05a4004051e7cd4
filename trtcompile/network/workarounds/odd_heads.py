"""Keeps TensorRT from fusing attention whose head size its fused kernel gets wrong."""

from trtcompile.network.size import Dim
from trtcompile.network.tensor import HALF_TYPES, Tensor
from trtcompile.network.workarounds.races import unfused
from trtcompile.target.quirks import Quirk


def is_odd(x: Tensor, head_size: Dim) -> bool:
    is_aligned = isinstance(head_size, int) and head_size % 8 == 0
    return x.dtype in HALF_TYPES and not is_aligned and x.net.target.has(Quirk.ODD_HEAD_SIZE)


def separated(weights: Tensor, values: Tensor) -> Tensor:
    """The left operand of a matmul, behind a fusion barrier if it comes from such a softmax."""
    if weights.value is not None or not is_odd(values, values.shape[-1]):
        return weights
    kind, _ = weights.net.recorder.producer(weights)
    return unfused(weights) if kind == "softmax" else weights
