"""What a runtime is given, and what it must do with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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


def carrier_shape(spec: InputSpec, value: int) -> tuple[int, int]:
    """An int input enters an engine as the length of an empty int64 tensor of this shape.

    TensorRT-RTX 1.6 copies a shape tensor to device memory that it soon frees. A CUDA graph would
    go on writing there, over whatever took its place, such as another engine's weights.
    """
    return value - min(0, *(axis.min for (axis,) in spec.ranges)), 0


class Executor(Protocol):
    """Runs one engine on one device. Calls may come from several threads."""

    #: The profile of the latest call.
    last_profile: int
    #: A value of TensorRT's ProfilingVerbosity, for calls from now on.
    nvtx_verbosity: int

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        """Checks the inputs against `profile`, or selects one for AUTO, and runs the engine."""

    def take_leases(self, stream: int) -> object:
        """Hands over what keeps the graphs valid that callers have captured on this stream.

        Leases that nobody takes last as long as the executor.
        """

    def kernels(self) -> bytes:
        """TensorRT-RTX's cache of the kernels compiled so far; empty if there is none."""
