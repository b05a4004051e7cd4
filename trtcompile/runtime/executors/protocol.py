"""What every runtime does with an engine."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from trtcompile.artifact.padding import EnginePadding


class Executor(Protocol):
    """Runs one engine on one device. Calls may come from several threads."""

    #: The profile of the latest call.
    last_profile: int
    #: A value of TensorRT's ProfilingVerbosity, for calls from now on.
    nvtx_verbosity: int

    @property
    def replays(self) -> int:
        """How many calls have launched a CUDA graph."""

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        """Checks the inputs against `profile`, or selects one for AUTO, and runs the engine."""

    def replay_padded(
        self, inputs: Sequence[Any], profile: int, padding: EnginePadding
    ) -> list[torch.Tensor] | None:
        """Pads and cuts within the copies to and from the CUDA graph of the padded shapes.

        Where it cannot, as when there is no such graph, it runs nothing and returns None.
        """

    def take_leases(self, stream: int) -> object:
        """Hands over references to the execution contexts behind graphs captured on this stream.

        Keep the result as long as those graphs. If nobody takes them, the executor keeps them.
        """

    def kernels(self) -> bytes:
        """TensorRT-RTX's cache of the kernels compiled so far; empty if there is none."""

    def add_kernels(self, kernels: bytes) -> None:
        """Takes in what `kernels` gave for the same plan elsewhere."""
