"""Builds a stage's engine, compares it with PyTorch, and gives it the checks that it will carry."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.checks import Check
from trtcompile.compiler.job import Job
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage
from trtcompile.profiles.table import Shapes
from trtcompile.runtime import cuda
from trtcompile.runtime.isolation import RemoteTrial, Trial, is_out_of_memory, isolated
from trtcompile.runtime.kernels import KernelFarm
from trtcompile.runtime.memory import release_device_memory
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.jitter import can_tip
from trtcompile.trials.probes import (
    BETWEEN,
    BUCKET,
    EDGES,
    Probe,
    probes,
    ways_to_fill,
    with_baseline,
)

#: Where each profile is compared with PyTorch, and those places that a saved file repeats.
_LIVE, _SAVED = ("opt", "min", BETWEEN, "max", EDGES), ("opt", BETWEEN)
_MIN, _MAX = "the min of", "the max of"
#: From this many ops on, compiling kernels takes longer than starting more workers to share it.
#: Each of those holds a copy of the plan, which therefore may have only this many bytes.
_SLOW_OPS, _MAX_SHARED_PLAN = 100, 512 << 20


class Fault(TrtCompileError):
    """An engine gives a wrong result, or does not run."""

    def __init__(self, problem: str, calls: Sequence[Probe]) -> None:
        super().__init__(problem)
        #: The calls that the engine was given. It failed in the last.
        self.calls = calls


def is_live(job: Job) -> bool:
    """Whether engines are run while they are compiled. The reference runtime does so if asked."""
    return bool(job.options.verify) or (job.options.verify is None and not job.runs_on_reference)


def checked_engine(job: Job, stage: Stage, net: Network, engine: EngineArtifact) -> EngineArtifact:
    """Raises a `Fault` if the engine fails, and `torch.OutOfMemoryError` if it cannot be tried."""
    ways, checks = ways_to_fill(job, stage, net), _Checks(stage)
    if not is_live(job):
        for probe in probes(job, stage, net, _SAVED):
            if case := with_baseline(probe, ways):
                checks.offer(*case)
        return dataclasses.replace(engine, checks=checks.kept)
    # The first size that a context meets can spoil its kernels, so begin with the smallest.
    # A kernel that was compiled for a large size can also fail at a small one, so end with it too.
    planned = list(probes(job, stage, net, _LIVE))
    smallest = [probe for probe in planned if probe.where == _MIN]
    others = [probe for probe in planned if probe.where != _MIN]
    with_minimum = {probe.call.profile for probe in smallest}
    # The smallest calls have so few values that one draw of them can hide a fault.
    redrawn = [dataclasses.replace(probe, seed=1000 * (i + 1)) for i, probe in enumerate(smallest)]
    calls = [*redrawn, *others, *smallest] if planned[1:] else planned
    fixed = [engine.spec.if_fixed(probe.call.profile, probe.call.shapes) for probe in calls]

    def cases(order: Iterable[int]) -> Iterator[tuple[Probe, Baseline]]:
        """One at a time, since each holds all of PyTorch's results, and those may be a KV cache."""
        for index in order:
            trial.expect(Shapes(calls[index].call.profile, calls[index].call.shapes))
            if case := with_baseline(calls[index], ways):
                release_device_memory(job.device)  # for the worker
                yield case
                # A minimum is offered at its second turn, and is cheaper to repeat than a maximum.
                is_costly = case[0].where == _MAX and case[0].call.profile in with_minimum
                if index >= len(calls) - len(planned) and not is_costly:
                    checks.offer(*case)

    with isolated(engine, job.device, job.options) as trial:
        farm = KernelFarm(lambda: engine, job.device, job.options, trial.add_kernels)
        is_slow = len(stage.ops) >= _SLOW_OPS and len(engine.plan) <= _MAX_SHARED_PLAN
        compare(trial, stage, net, cases(farm.assisting(fixed, is_slow)))
        kernels = trial.kernels()
    release_device_memory(job.device)  # which leaves the process as it was
    is_complete = len({check.call.profile for check in checks.kept}) == len(job.table.names)
    machine = "the reference runtime" if job.runs_on_reference else cuda.describe(job.device)
    return dataclasses.replace(
        engine, kernels=kernels, checks=checks.kept, checked_on=machine if is_complete else ""
    )


def compare(
    trial: Trial | RemoteTrial, part: Stage, net: Network, cases: Iterable[tuple[Probe, Baseline]]
) -> None:
    made = []
    for probe, baseline in cases:
        made.append(probe)
        try:
            outputs = trial.run([*probe.operands(part), *probe.sizes(net)], probe.call.profile)
        except TensorRTError as error:
            if is_out_of_memory(error):
                raise torch.OutOfMemoryError(str(error)) from None
            problem = f"it fails at {probe}: {error}"
        else:
            if not (found := baseline.violation(outputs)):
                continue
            problem = f"it differs from PyTorch at {probe}: it gives {found}"
        raise Fault(problem, made)


class _Checks:
    """Each bucket, and two more for a profile at most: each costs a compilation of kernels."""

    def __init__(self, stage: Stage) -> None:
        self.kept: tuple[Check, ...] = ()
        self._tips = any(map(can_tip, stage.ops))
        self._counts: collections.Counter[int] = collections.Counter()

    def offer(self, probe: Probe, baseline: Baseline) -> None:
        self._counts[probe.call.profile] += probe.where != BUCKET
        if probe.where == BUCKET or self._counts[probe.call.profile] <= 2:
            self.kept += (Check(probe.call, baseline.excerpts(self._tips)),)
