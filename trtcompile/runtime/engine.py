"""`Engine`: one TensorRT plan, with the same interface on every runtime."""

import dataclasses
import typing
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import profiler

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.errors import (
    Mismatch,
    ProfileError,
    TensorRTError,
    TrtCompileError,
    TrtCompileWarning,
)
from trtcompile.options import Verbosity
from trtcompile.profiles.examples import made_up
from trtcompile.profiles.input import profile_label
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO
from trtcompile.runtime.checking import check_engine
from trtcompile.runtime.executors.protocol import Executor
from trtcompile.runtime.memory import make_room_or_raise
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
        self._failures: dict[int, str] = {}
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
    def checked_on(self) -> str:
        return self._artifact.checked_on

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
        executor, profile = self._executor or self.executor(), self.profile_for(profile)
        if self._failures:
            self._refuse(self.profile_table.selector(self._placement.device)(inputs, profile))
        try:
            if not is_profiling():  # an idle record_function costs microseconds
                return executor.run(inputs, profile)
            with profiler.record_function(f"trtcompile::{self.spec.name}"):
                return executor.run(inputs, profile)
        except TensorRTError as error:
            make_room_or_raise(self._placement.device, error)
        return executor.run(inputs, profile)

    def profile_for(self, selected: int) -> int:
        """The profile that the model selected, unless this engine is pinned."""
        pin = PINS.get().get(self, self._pin)
        return selected if pin == AUTO else pin

    def check(self, again: bool = False) -> dict[int, str]:
        """Runs the checks that the engine carries, and stops serving the profiles that fail.

        Returns what is wrong with those. Unless `again`, a pass on this kind of GPU counts.
        """
        executor, placement = self.executor(), self._placement
        if placement.runtime != "reference":
            checked, self._failures = check_engine(
                self.artifact, placement.device, placement.options, again=again
            )
            executor.add_kernels(checked.kernels)
            self._artifact = dataclasses.replace(self._artifact, checked_on=checked.checked_on)
        return self._failures

    def warm_up(self) -> None:
        """Prepares each profile that passes its check. Raises afterwards if one does not."""
        executor, table, device = self.executor(), self.profile_table, self._placement.device
        if self._placement.runtime == "reference":
            return
        try:
            self.check()
        except torch.OutOfMemoryError:
            message = (
                f"{self.spec.name} is not checked: the GPU lacks the memory for a second copy."
            )
            warnings.warn(message, TrtCompileWarning, stacklevel=3)
        last_profile = executor.last_profile
        for profile in sorted(set(range(len(table.names))) - self._failures.keys()):
            inputs = made_up(table, table.corner(profile, "opt"), device)
            for _ in range(2):  # the second call captures the CUDA graph
                try:
                    executor.run(inputs, profile)
                except TensorRTError as error:
                    make_room_or_raise(device, error)
                    executor.run(inputs, profile)
        executor.last_profile = last_profile
        self._placement.cache_kernels(executor)
        for profile in self._failures:
            self._refuse(profile)

    def _refuse(self, profile: int) -> None:
        if problem := self._failures.get(profile):
            raise Mismatch(
                f"{self.spec.name} failed its check on this GPU, and does not serve "
                f"{profile_label(self.profile_table.names, profile)}: {problem}. "
                "Compile the model on this GPU, which repairs such faults."
            )

    def place(self, placement: Placement) -> None:
        self._placement = placement
        self._executor: Executor | None = None

    def executor(self) -> Executor:
        """The first call loads the plan onto the GPU."""
        with self._placement.lock:
            if self._executor is None:
                try:
                    executor = self._placement.executor(self._artifact)
                except TensorRTError as error:
                    make_room_or_raise(self._placement.device, error)
                    executor = self._placement.executor(self._artifact)
                executor.nvtx_verbosity = _code(self._nvtx_verbosity)
                self._executor = executor
            return self._executor


def _code(verbosity: Verbosity) -> int:
    return int(getattr(trt.ProfilingVerbosity, verbosity.upper()))
