"""`Engine`: one TensorRT plan, with the same interface on every runtime."""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import profiler

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.options import Verbosity
from trtcompile.profiles.examples import made_up
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO
from trtcompile.runtime.executors.protocol import Executor
from trtcompile.runtime.placement import Placement
from trtcompile.target.library import (
    trt,
)
from trtcompile.torch_internals import is_profiling


class Engine(Profiled):
    """A TensorRT engine of a compiled model. It touches the GPU only when first used."""

    def __init__(self, artifact: EngineArtifact, placement: Placement) -> None:
        super().__init__()
        self._artifact, self.spec = artifact, artifact.spec
        self.profile_table = artifact.spec.table
        self._pin = AUTO if placement.options.auto_select_profiles else 0
        self._nvtx_verbosity = placement.options.profiling_verbosity
        self.place(placement)

    @property
    def plan(self) -> bytes:
        """The serialized TensorRT engine."""
        return self._artifact.plan

    @plan.setter
    def plan(self, plan: bytes) -> None:
        self._artifact = EngineArtifact(self.spec, plan, evaluate=self._artifact.evaluate)

    @property
    def artifact(self) -> EngineArtifact:
        """With the kernels that have been compiled so far."""
        kernels = self._executor and self._executor.kernels()
        return dataclasses.replace(self._artifact, kernels=kernels) if kernels else self._artifact

    @property
    def num_optimization_profiles(self) -> int:
        return len(self.profile_table.names)

    def set_active_profile(self, index: int) -> None:
        """Pins this engine for all threads, until `auto_select_profiles` is set again."""
        if (pin := self.profile_table.index(index)) == AUTO:
            raise ProfileError("To select by shape, set auto_select_profiles = True.")
        self._pin = pin

    @property
    def active_profile_index(self) -> int:
        """The pinned profile, or else the one used last."""
        if (pin := PINS.get().get(self, self._pin)) != AUTO:
            return pin
        return self._executor.last_profile if self._executor else 0

    @property
    def auto_select_profiles(self) -> bool:
        return PINS.get().get(self, self._pin) == AUTO

    @auto_select_profiles.setter
    def auto_select_profiles(self, enabled: bool) -> None:
        self._pin = AUTO if enabled else self.active_profile_index

    @property
    def nvtx_verbosity(self) -> Verbosity:
        """How much TensorRT tells Nsight Systems, up to the `profiling_verbosity` of the build."""
        return self._nvtx_verbosity

    @nvtx_verbosity.setter
    def nvtx_verbosity(self, verbosity: Verbosity) -> None:
        levels, built = typing.get_args(Verbosity), self._placement.options.profiling_verbosity
        if verbosity not in (allowed := levels[: levels.index(built) + 1]):
            raise TrtCompileError(
                f"nvtx_verbosity must be {' or '.join(map(repr, allowed))} for an engine built "
                f"with profiling_verbosity={built!r}, not {verbosity!r}."
            )
        with self._placement.lock:
            self._nvtx_verbosity = verbosity
            if self._executor:
                self._executor.nvtx_verbosity = _code(verbosity)

    def forward(self, *inputs: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
        outputs = self.run(inputs, AUTO)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def extra_repr(self) -> str:
        names = ", ".join(spec.name for spec in self.profile_table.inputs)
        return f"inputs=({names}), profiles={len(self.profile_table.names)}, bytes={len(self.plan)}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_executor": None}

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        executor = self._executor or self.executor()
        if not is_profiling():  # an idle record_function costs microseconds
            return executor.run(inputs, self.profile_for(profile))
        with profiler.record_function(f"trtcompile::{self.spec.name}"):
            return executor.run(inputs, self.profile_for(profile))

    def profile_for(self, selected: int) -> int:
        """The profile that the model selected, unless this engine is pinned."""
        pin = PINS.get().get(self, self._pin)
        return selected if pin == AUTO else pin

    def warm_up(self) -> None:
        executor, table = self.executor(), self.profile_table
        if self._placement.runtime == "reference":
            return
        last_profile = executor.last_profile
        for profile in range(self.num_optimization_profiles):
            inputs = made_up(table, table.corner(profile, "opt"), self._placement.device)
            executor.run(inputs, profile)
            executor.run(inputs, profile)  # captures the CUDA graph
        executor.last_profile = last_profile
        self._placement.cache_kernels(executor)

    def place(self, placement: Placement) -> None:
        self._placement = placement
        self._executor: Executor | None = None

    def executor(self) -> Executor:
        """The first call loads the plan onto the GPU."""
        with self._placement.lock:
            if self._executor is None:
                executor = self._placement.executor(self._artifact)
                executor.nvtx_verbosity = _code(self._nvtx_verbosity)
                self._executor = executor
            return self._executor


def _code(verbosity: Verbosity) -> int:
    return int(getattr(trt.ProfilingVerbosity, verbosity.upper()))
