"""Decides which runtime serves a model on a device, and holds what its engines share there."""

import functools
import threading
import weakref
from typing import Any

import torch
from cuda.bindings import driver

from trtcompile.errors import TrtCompileError
from trtcompile.library import IS_RTX
from trtcompile.options import Options
from trtcompile.runtime import cpp, cuda
from trtcompile.runtime.python import PythonExecutor
from trtcompile.runtime.reference import Evaluate, ReferenceExecutor
from trtcompile.runtime.spec import EngineSpec, Executor
from trtcompile.runtime.workspace import Workspace
from trtcompile.storage.cache import Cache
from trtcompile.storage.kernels import KernelEntry


class Placement:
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

    def executor(
        self, spec: EngineSpec, plan: bytes, kernels: bytes, evaluate: Evaluate | None
    ) -> Executor:
        if self.runtime == "reference":
            return ReferenceExecutor(spec, evaluate, self.device)
        create = cpp.executor if self.runtime == "cpp" else PythonExecutor
        if not IS_RTX or (cache := Cache.of(self.options)) is None:
            return create(spec, plan, kernels, self.options, self._workspace)
        gpu = torch.cuda.get_device_name(self.device), cuda.check(driver.cuDriverGetVersion())
        entry = KernelEntry(cache, plan, (gpu, self.options.specialize_kernels))
        executor = create(spec, plan, entry.read() or kernels, self.options, self._workspace)
        self._entries[executor] = entry
        # Not tied to the engine: it may be collected while another holds the workspace's lock.
        # At exit finalizers run newest first, so this one precedes the executor's own.
        weakref.finalize(self, entry.update, executor)
        return executor

    def cache_kernels(self, executor: Executor) -> None:
        """Does now what otherwise waits until the model is freed or the process ends."""
        if executor in self._entries:
            self._entries[executor].update(executor)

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
