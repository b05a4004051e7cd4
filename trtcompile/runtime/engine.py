"""`Engine`: one TensorRT plan, with the same interface on every runtime."""

import contextlib
import contextvars
import dataclasses
import logging
import math
import threading
import typing
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import profiler

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.padding import EnginePadding
from trtcompile.caller import warn
from trtcompile.errors import (
    Mismatch,
    ProfileError,
    TensorRTError,
    TrtCompileError,
)
from trtcompile.options import Verbosity
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.input import profile_label
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO, ProfileTable, Shapes
from trtcompile.runtime.checking import check_engine
from trtcompile.runtime.executors.protocol import Executor
from trtcompile.runtime.isolation import Trial
from trtcompile.runtime.kernels import KernelFarm
from trtcompile.runtime.memory import make_room_or_raise
from trtcompile.runtime.placement import Placement
from trtcompile.target.library import trt
from trtcompile.torch_internals import is_profiling

log = logging.getLogger(__name__)

#: A second copy of an engine is loaded only if this many times its size is free on the GPU.
_ROOM = 4
_IDLE = contextlib.nullcontext()


class Engine(Profiled):
    """A TensorRT engine of a compiled model. It touches the GPU only when first used."""

    #: A second copy, which compiles the kernels of new shapes while this one serves.
    _spare: Trial | None
    _spare_lock: threading.Lock

    def __init__(
        self,
        artifact: EngineArtifact,
        placement: Placement,
        names: tuple[str | None, ...],
        profiles: tuple[int, ...],
        share: float,
    ) -> None:
        """`names` are those of the declared profiles, and `profiles` those that its table holds.

        Pins and the public members speak of the former. `run` takes an index into the latter.
        `share` is its part of the bytes of the model's plans.
        """
        super().__init__()
        self._artifact, self.spec, self._profiles = artifact, artifact.spec, profiles
        has_all = profiles == tuple(range(len(names)))
        self.profile_table = self.spec.table if has_all else ProfileTable(names, ())
        self._plan_bytes, self._share = len(artifact.plan), share
        #: What is wrong with each profile that has failed its check.
        self.failures: dict[int, str] = {}
        self._pin = AUTO if placement.options.auto_select_profiles else 0
        self._nvtx_verbosity = placement.options.profiling_verbosity
        self.place(placement)

    @property
    def plan(self) -> bytes:
        """The serialized TensorRT engine."""
        held = self._artifact
        return held.reread() if held.reread and not held.plan else held.plan

    @plan.setter
    def plan(self, plan: bytes) -> None:
        self._artifact = EngineArtifact(self.spec, plan, evaluate=self._artifact.evaluate)
        self._plan_bytes = len(plan)

    @property
    def artifact(self) -> EngineArtifact:
        """With the kernels that have been compiled so far."""
        kernels = (self._executor and self._executor.kernels()) or self._artifact.kernels
        return dataclasses.replace(self._artifact, plan=self.plan, kernels=kernels)

    @property
    def replays(self) -> int:
        return self._executor.replays if self._executor else 0

    @property
    def memory(self) -> dict[str, int]:
        """In bytes. A plan on the GPU takes about its own size, or its share of a budget."""
        is_on_gpu = self._executor is not None and self._placement.runtime != "reference"
        size, budget = self._plan_bytes, self._placement.options.weight_budget
        resident = size if budget is None else min(size, int(budget * self._share))
        streamed = size * (is_on_gpu and self._placement.options.stream_weights)
        return {
            "engines": resident * (is_on_gpu + bool(self._spare)),
            "scratch": self._spare.scratch_bytes if self._spare else 0,
            "host": len(self._artifact.plan) + len(self._artifact.kernels) + streamed,
        }

    @property
    def pin(self) -> int:
        """The declared profile that it is pinned to for this thread, or AUTO."""
        return PINS.get().get(self, self._pin)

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
        if self.pin != AUTO:
            return self.pin
        return self._profiles[self._executor.last_profile if self._executor else 0]

    @property
    def auto_select_profiles(self) -> bool:
        return self.pin == AUTO

    @auto_select_profiles.setter
    def auto_select_profiles(self, enabled: bool) -> None:
        self._pin = AUTO if enabled else self.active_profile_index

    # Torch-TensorRT's names. A module would take an assignment to them in silence.
    _auto_select_profiles = auto_select_profiles
    _active_profile_index = property(lambda self: self.active_profile_index, set_active_profile)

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
        names = ", ".join(spec.name for spec in self.spec.table.inputs)
        return f"inputs=({names}), profiles={len(self._profiles)}, bytes={self._plan_bytes}"

    def __getstate__(self) -> dict[str, Any]:
        artifact = dataclasses.replace(self._artifact, plan=self.plan, reread=None)
        loaded = dict.fromkeys(("_executor", "_spare", "_spare_lock"))
        return super().__getstate__() | loaded | {"_artifact": artifact}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.place(self._placement)

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        executor, profile = self._executor or self.executor(), self.profile_for(profile)
        if self.failures:
            self._refuse(self.spec.table.selector(self._placement.device)(inputs, profile))
        try:
            if not is_profiling():  # an idle record_function costs microseconds
                return executor.run(inputs, profile)
            with profiler.record_function(f"trtcompile::{self.spec.name}"):
                return executor.run(inputs, profile)
        except TensorRTError as error:
            make_room_or_raise(self._placement.device, error)
        return executor.run(inputs, profile)

    def replay_padded(
        self, inputs: Sequence[Any], profile: int, padding: EnginePadding
    ) -> list[torch.Tensor] | None:
        """As `Executor.replay_padded`. Whatever is unusual is left to `run`."""
        if not self._executor or self.failures or self.profile_for(profile) != profile:
            return None
        with profiler.record_function(f"trtcompile::{self.spec.name}") if is_profiling() else _IDLE:
            return self._executor.replay_padded(inputs, profile, padding)

    def profile_for(self, selected: int) -> int:
        """The profile that the model selected, unless this engine is pinned."""
        pin = PINS.get().get(self, self._pin)
        if pin == AUTO:
            return selected
        if pin not in self._profiles:
            label = profile_label(self.profile_table.names, pin)
            raise ProfileError(f"{self.spec.name} is pinned to {label}, which other engines serve.")
        return self._profiles.index(pin)

    def check(self, again: bool = False) -> dict[int, str]:
        """Runs the checks that the engine carries, and stops serving the profiles that fail.

        Returns what is wrong with those. Unless `again`, a pass on this kind of GPU counts.
        """
        executor, placement = self.executor(), self._placement
        if placement.runtime != "reference":
            checked, failures = check_engine(
                self.artifact, placement.device, placement.options, again=again
            )
            if checked.checks:  # a refit drops them, but mends nothing
                self.failures = failures
            executor.add_kernels(checked.kernels)
            self._artifact = dataclasses.replace(self._artifact, checked_on=checked.checked_on)
        return self.failures

    @property
    def optima(self) -> list[Shapes]:
        """Its fixed shapes, and the optimum of each profile that has none."""
        table = self.spec.table
        found = []
        for profile in range(len(table.names)):
            fixed = [shapes for shapes in self.spec.fixed if table.accepts(shapes, profile)]
            found += [Shapes(profile, x) for x in fixed or [tuple(table.corner(profile, "opt"))]]
        return found

    def check_once(self) -> None:
        """Raises if a profile fails its check. The other profiles go on serving."""
        try:
            self.check()
        except torch.OutOfMemoryError:
            message = (
                f"{self.spec.name} is not checked: the GPU lacks the memory for a second copy."
            )
            warn(message)
        for profile in self.failures:
            self._refuse(profile)

    def warm_up(self, calls: Sequence[Shapes], advance: Callable[[], None]) -> None:
        """Compiles the kernels of each call, and captures its graph."""
        executor, device = self.executor(), self._placement.device
        if self._placement.runtime == "reference":
            return
        # The largest comes first, since each graph keeps the scratch that it was captured with.
        calls = sorted(
            (call for call in calls if call.profile not in self.failures),
            key=lambda call: -sum(map(math.prod, call.shapes)),
        )
        farm = KernelFarm(
            lambda: self.artifact, device, self._placement.options, executor.add_kernels
        )
        for index in farm.assisting(calls):
            profile, shapes = calls[index]
            inputs = zeros(self.spec.table, shapes, device)
            for _ in range(2):  # the second call captures the CUDA graph
                try:
                    executor.run(inputs, profile)
                except TensorRTError as error:
                    make_room_or_raise(device, error)
                    executor.run(inputs, profile)
            advance()
        self._placement.cache_kernels(executor)

    def compile_aside(self, call: Shapes) -> None:
        """Compiles a new shape's kernels in a second copy of the engine, if the GPU has room.

        The engine itself would hold its lock meanwhile, and so stall every other thread's calls.
        """
        executor, placement = self.executor(), self._placement
        if placement.runtime == "reference" or placement.options.weight_budget is not None:
            return
        if torch.cuda.is_current_stream_capturing():
            return
        with self._spare_lock:
            try:
                if self._spare is None:
                    if torch.cuda.mem_get_info(placement.device)[0] < _ROOM * self._plan_bytes:
                        return
                    options = dataclasses.replace(placement.options, cuda_graphs=False)
                    self._spare = Trial(self.artifact, placement.device, options)
                self._spare.rehearse(call)
                executor.add_kernels(self._spare.kernels())
            except (TrtCompileError, torch.OutOfMemoryError) as error:
                log.info("%s compiles a new shape under its lock: %s", self.spec.name, error)
                self._spare = None

    def _refuse(self, profile: int) -> None:
        if problem := self.failures.get(profile):
            raise Mismatch(
                f"{self.spec.name} failed its check on this GPU, and does not serve "
                f"{profile_label(self.profile_table.names, self._profiles[profile])}: {problem}. "
                "Compile the model on this GPU, which repairs such faults."
            )

    def succeed(self, older: "Engine") -> None:
        """Takes over the settings of the engine that it replaces, and its failures."""
        self._pin = contextvars.Context().run(lambda: older.pin)  # not this thread's own
        self._nvtx_verbosity, self.failures = older.nvtx_verbosity, older.failures

    def place(self, placement: Placement) -> None:
        self._placement = placement
        self._executor: Executor | None = None
        self._spare, self._spare_lock = None, threading.Lock()

    def executor(self) -> Executor:
        """The first call loads the plan onto the GPU, and frees it if it can be read again."""
        with self._placement.lock:
            if self._executor is None:
                artifact = self.artifact
                try:
                    executor = self._placement.executor(artifact, self._share)
                except TensorRTError as error:
                    make_room_or_raise(self._placement.device, error)
                    executor = self._placement.executor(artifact, self._share)
                executor.nvtx_verbosity = _code(self._nvtx_verbosity)
                self._executor = executor
                if artifact.reread:
                    self._artifact = dataclasses.replace(artifact, plan=b"")
            return self._executor


def _code(verbosity: Verbosity) -> int:
    return int(getattr(trt.ProfilingVerbosity, verbosity.upper()))
