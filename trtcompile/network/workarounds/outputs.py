"""Layers that must stand between a tensor and the engine's output."""

import torch

from trtcompile.network.tensor import HALF_TYPES, Tensor
from trtcompile.target.library import torch_dtype, trt
from trtcompile.target.quirks import Quirk


def ready_for_output(x: Tensor, name: str) -> Tensor:
    net = x.net
    if x.dtype == torch.uint8:  # only inputs and outputs may be that
        return net.layer("cast", net.layer("identity", x.to(torch.int32), metadata=name), trt.uint8)
    if x.dtype == torch.float32 and net.target.has(Quirk.WIDENED_OUTPUT) and _is_widened(x):
        x = net.layer("activation", x, trt.ActivationType.LEAKY_RELU, alpha=1.0)
    # The copy is free, unless the tensor is an input or another output, which need it.
    is_bound = x.trt.is_network_input or x.trt.is_network_output
    needs_copy = is_bound or net.target.has(Quirk.UNWRITTEN_OUTPUT)
    return net.layer("identity", x, metadata=name) if needs_copy else x


def _is_widened(x: Tensor) -> bool:
    """Whether the last layer that changed `x` was a cast from half precision."""
    for kind, operands in x.net.recorder.ancestors(x):
        if kind not in ("shuffle", "slice", "cast"):
            break
        if torch_dtype(operands[0].dtype) in HALF_TYPES:
            return True
    return False
