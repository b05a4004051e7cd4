"""The inputs and outputs of a plan."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from trtcompile.profiles.table import InputSpec, ProfileTable


class OutputSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    #: The index of the input that the engine updates in place; that input is then the output.
    updates: int | None = None


@dataclass(frozen=True)
class EngineSpec:
    """A plan's bindings, by their names in the plan."""

    name: str
    table: ProfileTable
    outputs: tuple[OutputSpec, ...]


def int_input_shape(spec: InputSpec, value: int) -> tuple[int, int]:
    """An int input enters an engine as the length of an empty int64 tensor of this shape.

    TensorRT-RTX 1.6 copies a shape tensor to device memory that it soon frees. A CUDA graph would
    go on writing there, over whatever took its place, such as another engine's weights.
    """
    return value - min(0, *(axis.min for (axis,) in spec.ranges)), 0
