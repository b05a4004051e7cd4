"""Decides which runtime serves a model on a device, and holds what its engines share there."""

import functools
import threading
from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.options import Options
from trtcompile.runtime import cpp
from trtcompile.runtime.python import PythonExecutor
from trtcompile.runtime.reference import Evaluate, ReferenceExecutor
from trtcompile.runtime.spec import EngineSpec, Executor
from trtcompile.runtime.workspace import Workspace


class Placement:
    def __init__(self, device: torch.device, options: Options) -> None:
        if device.type not in ("cpu", "cuda"):
            raise TrtCompileError(f"Models run on a CUDA device or the CPU, not on {device}.")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.options = device, options
        self.runtime, self.reason = _choose(device, options.runtime)
        self.lock = threading.Lock()  # held while creating an executor

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.device, self.options)

    def executor(
        self, spec: EngineSpec, plan: bytes, kernels: bytes, evaluate: Evaluate | None
    ) -> Executor:
        if self.runtime == "reference":
            return ReferenceExecutor(spec, evaluate, self.device)
        create = cpp.executor if self.runtime == "cpp" else PythonExecutor
        return create(spec, plan, kernels, self.options, self._workspace)

    @functools.cached_property
    def _workspace(self) -> Any:
        return (cpp.workspace if self.runtime == "cpp" else Workspace)(self.device)


def _choose(device: torch.device, wanted: str) -> tuple[str, str]:
    """The runtime's name, and the reason for it."""
    if device.type == "cpu" and wanted in ("cpp", "python"):
        raise TrtCompileError(
            f"runtime={wanted!r} needs a GPU, but the model is on the CPU. "
            "Move it to a GPU, or use runtime='auto'."
        )
    if wanted == "cpp" and (obstacle := cpp.obstacle()):
        raise TrtCompileError(f"runtime='cpp' is unusable: {obstacle}. Use runtime='python'.")
    if wanted != "auto":
        return wanted, "as requested"
    if device.type == "cpu":
        return "reference", "the model is on the CPU"
    if obstacle := cpp.obstacle():
        return "python", obstacle
    return "cpp", "the fastest that is usable"
