"""Runs an engine in the worker, where a crash or a fault on the GPU harms nothing."""

import contextlib
import dataclasses
import functools
import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.table import Shapes
from trtcompile.runtime import worker
from trtcompile.runtime.placement import Placement

log = logging.getLogger(__name__)


class Trial:
    """An engine that is loaded only to be checked."""

    def __init__(self, engine: EngineArtifact, device: torch.device, options: Options) -> None:
        self._table = engine.spec.table
        self._placement = Placement(device, dataclasses.replace(options, cache=False))
        self._executor = self._placement.executor(engine)

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        """Leaves the inputs as they are.

        On a GPU the result is that of a CUDA graph, after two calls on other values. A kernel that
        reads too early, or an output that is never written, then shows what those left behind.
        """
        device = self._placement.device
        bound = [x.to(device, copy=True) if torch.is_tensor(x) else x for x in inputs]
        if self._placement.runtime == "reference":
            return self._executor.run(bound, profile)
        tensors = [(x, x.clone()) for x in bound if torch.is_tensor(x)]
        for x, given in tensors:
            x.copy_(torch.cat(given.flatten().tensor_split([x.numel() // 2 | 1])[::-1]).view_as(x))
        for _ in range(2):
            self._executor.run(bound, profile)
        for x, given in tensors:
            x.copy_(given)
        outputs = self._executor.run(bound, profile)
        torch.cuda.current_stream(device).synchronize()
        return outputs

    def rehearse(self, call: Shapes) -> None:
        """Compiles the kernels for these shapes."""
        self._executor.run(zeros(self._table, call.shapes, self._placement.device), call.profile)

    def expect(self, call: Shapes) -> None:
        """Does nothing: in this process, kernels cannot compile while the caller goes on."""

    def kernels(self) -> bytes:
        return self._executor.kernels()

    def add_kernels(self, kernels: bytes) -> None:
        self._executor.add_kernels(kernels)

    @property
    def scratch_bytes(self) -> int:
        return self._placement.scratch_bytes


class RemoteTrial:
    """A `Trial` in the worker, which compiles the engine's kernels while this process goes on."""

    def __init__(
        self, process: worker.Worker, engine: EngineArtifact, device: torch.device, options: Options
    ) -> None:
        self._process, self._device = process, device
        portable = dataclasses.replace(engine, evaluate=None, reread=None, rebuild=None)
        process.submit(_load, portable, device, dataclasses.replace(options, cache_dir=None))

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        self._process.wait()
        return [x.to(self._device) for x in self._process.call(_ask, Trial.run, inputs, profile)]

    def rehearse(self, call: Shapes) -> None:
        self._process.call(_ask, Trial.rehearse, call)

    def expect(self, call: Shapes) -> None:
        """Starts to compile the kernels for these shapes, and returns."""
        self._process.submit(_rehearse_quietly, call)

    def kernels(self) -> bytes:
        return self._process.call(_ask, Trial.kernels)

    def add_kernels(self, kernels: bytes) -> None:
        self._process.call(_ask, Trial.add_kernels, kernels)


@contextlib.contextmanager
def isolated(
    engine: EngineArtifact, device: torch.device, options: Options
) -> Iterator[Trial | RemoteTrial]:
    """Yields the engine, loaded in the worker if it runs on a GPU and there can be a worker."""
    with contextlib.ExitStack() as stack:
        process = None
        if device.type == "cuda" and options.runtime != "reference":
            try:
                process = stack.enter_context(worker.borrowed())
            except worker.NoWorker as error:
                warn_unprotected(str(error))
        if process is None:
            yield Trial(engine, device, options)
            return
        try:
            yield RemoteTrial(process, engine, device, options)
        finally:
            try:
                process.call(_unload)
            except (TensorRTError, torch.OutOfMemoryError):  # its CUDA context may be spoilt
                process.stop()


def prepare_worker(device: torch.device, options: Options) -> None:
    if device.type == "cuda" and options.verify is not False:
        worker.prepare(_start_cuda, device)
    else:
        worker.prepare()


@functools.cache
def warn_unprotected(reason: str) -> None:
    log.warning("A crash in TensorRT would end this process, because %s.", reason)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch, the driver or TensorRT ran out of it. The last two tell only in words."""
    words = ("out of memory", "out_of_memory", "outofmemory", "memoryallocation")
    return isinstance(error, torch.OutOfMemoryError) or any(w in str(error).lower() for w in words)


# All that follows runs in the worker.

_trial: Any = None


def _start_cuda(device: torch.device) -> None:
    with contextlib.suppress(RuntimeError):  # the first trial will meet it again, and report it
        torch.cat([torch.zeros(2, device=device)] * 2)


def _load(engine: EngineArtifact, device: torch.device, options: Options) -> None:
    global _trial
    torch.cuda.set_device(device)
    _trial = Trial(engine, device, options)


def _ask(method: Callable[..., Any], *args: Any) -> Any:
    return method(_trial, *args)


def _rehearse_quietly(call: Shapes) -> None:
    """Drops errors: the checked call at these shapes follows, and reports them against itself."""
    with contextlib.suppress(TrtCompileError, torch.OutOfMemoryError):
        if _trial:
            _trial.rehearse(call)


def _unload() -> None:
    global _trial
    torch.cuda.synchronize()  # raises if the context is spoilt
    _trial = None
    gc.collect()
    torch.cuda.empty_cache()
