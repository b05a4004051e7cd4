"""Where TensorRT-RTX's kernels round more, or less, than the network's types say."""

import collections
import dataclasses
from collections.abc import Callable
from contextvars import ContextVar

import torch
from torch import Tensor

from trtcompile.reference.steps import Step
from trtcompile.target.library import (
    library,
)
from trtcompile.target.quirks import Quirk

#: How many products a tensor core adds up before it rounds.
_BLOCK = 16
#: What TF32 lacks of float32.
_DROPPED_BITS = 13
_POINTWISE = ("CAST", "ELEMENTWISE", "SELECT")
#: Of the GPU that the evaluation in progress stands for.
HAS_TF32 = ContextVar("has_tf32", default=True)


def factor(x: Tensor, dtype: torch.dtype) -> Tensor:
    """As a product of this type reads it: float32 is rounded to TF32, whatever the flags say."""
    if dtype != torch.float32 or not HAS_TF32.get() or not Quirk.TF32_ROUNDING.affects(library()):
        return x
    half_step = 1 << _DROPPED_BITS - 1
    bits = (x.view(torch.int32) + half_step).bitwise_and_(-2 * half_step)
    return torch.where(x.isnan(), x, bits.view(torch.float32))


def summed(
    share: Callable[[slice], Tensor], length: int, dtype: torch.dtype, taps: int = 1
) -> Tensor:
    """Adds up the shares of a product's inner axis. In float16, so is the running sum."""
    if dtype != torch.float16 or not Quirk.FLOAT16_ACCUMULATION.affects(library()):
        return share(slice(None))
    step = max(round(_BLOCK / taps), 1)
    total = share(slice(step))
    for start in range(step, length, step):
        total = share(slice(start, start + step)).add_(total.half())
    return total


def widen_attention_scores(steps: list[Step], outputs: list[str]) -> None:
    """A product, a softmax and a product are one kernel, which holds its scores in float32."""
    readers = collections.defaultdict(list)
    for step in steps:
        for name in filter(lambda argument: isinstance(argument, str), step.arguments):
            readers[name].append(step)

    def path(first: Step) -> list[Step]:
        """From this step, through pointwise ones that alone read each result, to the next."""
        name = first.outputs[0].name
        if name in outputs or len(readers[name]) != 1:
            return [first]
        (reader,) = readers[name]
        return [first, *(path(reader) if reader.layer_type in _POINTWISE else [reader])]

    for product in (step for step in steps if step.layer_type == "MATRIX_MULTIPLY"):
        *scoring, softmax = path(product)
        if softmax.layer_type == "SOFTMAX" and path(softmax)[-1].layer_type == "MATRIX_MULTIPLY":
            for step in (step for step in scoring if step.outputs[0].dtype.is_floating_point):
                step.outputs[0] = dataclasses.replace(step.outputs[0], dtype=torch.float32)
                if "dtype" in step.attributes:
                    step.attributes["dtype"] = torch.float32
