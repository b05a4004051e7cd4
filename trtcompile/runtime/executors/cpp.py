"""Glue between the engine protocol and the C++ runtime."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.padding import EnginePadding
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.table import AUTO, ProfileTable
from trtcompile.runtime.capture import unless_synchronizing
from trtcompile.runtime.executors.plan import refusal
from trtcompile.target.library import (
    library,
    trt_dtype,
)
from trtcompile.torch_internals import subclasses_disabled


@functools.cache
def _extension() -> Any:
    return importlib.import_module("trtcompile._native")


@functools.cache
def why_unusable() -> str | None:
    """Why the C++ runtime cannot be used, if it cannot."""
    if not library().is_rtx and library().release[0] != 11:
        return f"the C++ runtime does not know {library()}"
    try:
        # By its bare name, the loader finds the library that `library()` has just loaded.
        _extension().load_tensorrt(*() if library().is_rtx else ("libnvinfer.so.11",))
    except ModuleNotFoundError:
        return "the C++ extension was not built; install a C++17 compiler and then trtcompile again"
    except (ImportError, TensorRTError) as error:
        return f"the C++ extension did not load: {str(error).rstrip('.')}"
    return None


def workspace(device: torch.device) -> Any:
    return _extension().Workspace(device.index)


def native_table(table: ProfileTable) -> Any:
    """The extension's form of a table's ranges."""
    rows = [
        (
            spec.name,
            _dtype_code(spec.dtype),
            [([r.min for r in shape], [r.max for r in shape]) for shape in spec.ranges],
        )
        for spec in table.inputs
    ]
    return _extension().ProfileTable(len(table.names), rows)


def _dtype_code(dtype: torch.dtype | None) -> int:
    return int(trt_dtype(dtype)) if dtype else -1


@functools.cache
def _bits(value: float, dtype: torch.dtype) -> int:
    element = torch.full((1,), value, dtype=dtype, device="cpu")
    return int.from_bytes(element.view(torch.uint8).tolist(), "little")


class CppExecutor:
    """Hands calls to the extension. Python sees only the inputs that the extension turns down."""

    def __init__(self, engine: EngineArtifact, options: Options, workspace: Any) -> None:
        device = torch.device("cuda", workspace.device)
        self._spec = spec = engine.spec
        self._select = spec.table.selector(device)
        self.last_profile, budget = 0, options.weight_budget

        def allocator(dtype: torch.dtype) -> Any:
            # This has no keywords to parse, which makes it faster than torch.empty.
            return torch.empty(0, dtype=dtype, device=device).new_empty

        try:
            self._native = _extension().Executor(
                plan=bytes(engine.plan),
                workspace=workspace,
                name=spec.name,
                table=native_table(spec.table),
                outputs=[(out.name, _dtype_code(out.dtype), out.updates) for out in spec.outputs],
                fixed=spec.fixed,
                max_cuda_graphs=options.max_cuda_graphs if options.cuda_graphs else 0,
                specialize_kernels=options.specialize_kernels,
                kernels=engine.kernels,
                weight_budget=None if budget is None else int(budget),
                new_outputs=[allocator(out.dtype) for out in spec.outputs],
                new_bytes=allocator(torch.uint8),
                guard_capture=unless_synchronizing,
            )
        except _extension().PlanError as error:
            raise refusal(str(error), device) from None

    @property
    def nvtx_verbosity(self) -> int:
        return self._native.nvtx_verbosity

    @nvtx_verbosity.setter
    def nvtx_verbosity(self, verbosity: int) -> None:
        self._native.nvtx_verbosity = verbosity

    @property
    def replays(self) -> int:
        return self._native.replays

    def kernels(self) -> bytes:
        return self._native.kernels()

    def add_kernels(self, kernels: bytes) -> None:
        self._native.add_kernels(kernels)

    def take_leases(self, stream: int) -> object:
        return self._native.take_leases(stream)

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        outputs = self._native.run(inputs, profile)
        if outputs is None:
            outputs = self._run_on_copies(inputs, profile)
        self.last_profile = self._native.last_profile if profile == AUTO else profile
        return outputs

    def replay_padded(
        self, inputs: Sequence[Any], profile: int, padding: EnginePadding
    ) -> list[torch.Tensor] | None:
        specs = self._spec.table.inputs
        grown = [(i, shape, _bits(value, specs[i].dtype)) for i, shape, value in padding.grown]
        self.last_profile = profile
        return self._native.replay_padded(inputs, profile, grown, padding.cuts)

    def _run_on_copies(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        profile = self._select(inputs, profile)  # raises if the inputs are wrong, not just awkward
        dense = [_bindable(s.name, x) for s, x in zip(self._spec.table.inputs, inputs, strict=True)]
        outputs = self._native.run(dense, profile)
        for position, spec in enumerate(self._spec.outputs):
            if spec.updates is not None and outputs[position] is not inputs[spec.updates]:
                outputs[position] = inputs[spec.updates].detach().copy_(outputs[position])
        return outputs


def _bindable(name: str, value: Any) -> Any:
    is_bindable = _extension().is_bindable
    if is_bindable(value):
        return value
    with subclasses_disabled():  # so that a subclass's copy is a plain tensor
        copy = value.detach().clone(memory_format=torch.contiguous_format)
    if not is_bindable(copy):
        raise TrtCompileError(
            f"input {name!r} is a {type(value).__name__} with no memory of its own. "
            "Pass a plain tensor."
        )
    return copy
