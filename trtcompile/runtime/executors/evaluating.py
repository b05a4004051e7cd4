"""The reference runtime: evaluates an engine's network on the CPU, in place of running its plan."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.bindings import int_input_shape
from trtcompile.artifact.padding import EnginePadding
from trtcompile.errors import TrtCompileError


@functools.cache
def _say_once() -> None:
    logging.getLogger(__name__).warning(
        "trtcompile is evaluating engines with its CPU reference runtime, which checks results "
        "but is slow. Put the model and its inputs on a GPU to run the engines themselves."
    )


class ReferenceExecutor:
    """An `Executor` that selects profiles and checks inputs as the GPU runtimes do."""

    def __init__(self, engine: EngineArtifact, device: torch.device) -> None:
        spec, evaluate = engine.spec, engine.evaluate
        if evaluate is None:
            raise TrtCompileError(
                "This engine can run only on a GPU: the CPU reference runtime needs its network, "
                "which is kept only by compiling on the CPU or with runtime='reference'. "
                "Move the model to a GPU with .to('cuda')."
            )
        _say_once()
        self._spec, self._evaluate, self._device = spec, evaluate, device
        self._select = spec.table.selector(device)
        self.last_profile = self.replays = 0
        self.nvtx_verbosity = 0

    def kernels(self) -> bytes:
        return b""

    def add_kernels(self, kernels: bytes) -> None:
        pass

    def take_leases(self, stream: int) -> object:
        return None

    def replay_padded(self, inputs: Sequence[Any], profile: int, padding: EnginePadding) -> None:
        return None

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        self.last_profile = self._select(inputs, profile)
        named = {
            spec.name: x.cpu()
            if spec.dtype
            else torch.empty(int_input_shape(spec, x), dtype=torch.int64, device="cpu")
            for spec, x in zip(self._spec.table.inputs, inputs, strict=True)
        }
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            results = self._evaluate(named)
            return [
                result.to(self._device)
                if spec.updates is None
                else inputs[spec.updates].copy_(result)
                for spec, result in zip(self._spec.outputs, results, strict=True)
            ]
