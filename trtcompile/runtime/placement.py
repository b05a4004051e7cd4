"""Decides which runtime serves a model on a device, and holds what its engines share there."""

import dataclasses
import functools
import threading
import weakref
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.cache.kernels import KernelEntry
from trtcompile.cache.store import Cache
from trtcompile.errors import TrtCompileError
from trtcompile.options import Options
from trtcompile.runtime import cuda
from trtcompile.runtime.executors import cpp
from trtcompile.runtime.executors.evaluating import ReferenceExecutor
from trtcompile.runtime.executors.protocol import Executor
from trtcompile.runtime.executors.python import PythonExecutor
from trtcompile.runtime.executors.workspace import Workspace
from trtcompile.runtime.memory import release_host_memory
from trtcompile.target.library import library


class Placement:
    """A device, a runtime and the options for running. It makes the executors of one model."""

    def __init__(self, device: torch.device, options: Options) -> None:
        if device.type not in ("cpu", "cuda"):
            raise TrtCompileError(f"Models run on a CUDA device or the CPU, not on {device}.")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.device, self.options = device, options
        self.runtime, self.reason = _choose(device, options.runtime)
        self.lock = threading.Lock()  # held while creating an executor
        self._entries: dict[Executor, KernelEntry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.device, self.options)

    def executor(self, engine: EngineArtifact, share: float = 1) -> Executor:
        """`share` is the engine's part of the model's weights, and so of their budget."""
        if self.runtime == "reference":
            return ReferenceExecutor(engine, self.device)
        create = cpp.CppExecutor if self.runtime == "cpp" else PythonExecutor
        options = self.options
        if options.weight_budget is not None:
            options = dataclasses.replace(options, weight_budget=int(options.weight_budget * share))
        executor: Executor = create(engine, options, self._workspace)
        cuda.leak_in_forks(executor)
        release_host_memory()  # that of the models before this one
        if not library().is_rtx or (cache := Cache.of(self.options)) is None:
            return executor
        machine = cuda.describe(self.device), self.options.specialize_kernels
        entry = KernelEntry(cache, engine, machine)
        executor.add_kernels(entry.read())
        self._entries[executor] = entry
        # Not tied to the engine: it may be collected while another holds the workspace's lock.
        # At exit finalizers run newest first, so this one precedes the executor's own.
        weakref.finalize(self, entry.update, executor.kernels)
        return executor

    def cache_kernels(self, executor: Executor) -> None:
        """Does now what otherwise waits until the model is freed or the process ends."""
        if executor in self._entries:
            self._entries[executor].update(executor.kernels)

    @property
    def scratch_bytes(self) -> int:
        return self._workspace.bytes if "_workspace" in vars(self) else 0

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
    if wanted == "cpp" and (problem := cpp.why_unusable()):
        raise TrtCompileError(f"runtime='cpp' is unusable: {problem}. Use runtime='python'.")
    if wanted != "auto":
        return wanted, "as requested"
    if device.type == "cpu":
        return "reference", "the model is on the CPU"
    if problem := cpp.why_unusable():
        return "python", problem
    if not library().is_rtx or library().release[:2] != (1, 6):
        return "python", f"the C++ runtime has not been tested with {library()}"
    return "cpp", "the fastest that is usable"
