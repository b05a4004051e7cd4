"""Builds a stage's engine, compares it with PyTorch, and gives it the checks that it will carry."""

import collections
import dataclasses
from collections.abc import Iterable, Sequence

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.checks import Check
from trtcompile.compiler.job import Job
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage
from trtcompile.runtime import cuda
from trtcompile.runtime.isolation import RemoteTrial, Trial, is_out_of_memory, isolated
from trtcompile.runtime.kernels import KernelFarm
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.jitter import can_tip
from trtcompile.trials.probes import BETWEEN, BUCKET, Probe, probes

#: Where each profile is compared with PyTorch, and those places that a saved file repeats.
_LIVE, _SAVED = ("opt", "min", BETWEEN, "max"), ("opt", BETWEEN)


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
    if not is_live(job):
        return dataclasses.replace(
            engine, checks=_checks(stage, [*probes(job, stage, net, _SAVED)])
        )
    with isolated(engine, job.device, job.options) as trial:
        # The first size that a context meets can spoil its kernels, so begin with the smallest.
        cases = sorted(
            probes(job, stage, net, _LIVE), key=lambda case: case[0].where != "the min of"
        )
        if job.device.type == "cuda":
            torch.cuda.empty_cache()  # for the worker, and to leave the process as it was
        # A kernel that was compiled for a large size can also fail at a small one.
        again = [case for case in cases if case[0].where == "the min of"] if cases[1:] else []
        calls = [*cases, *again]
        fixed = [engine.spec.if_fixed(probe.call.profile, probe.call.shapes) for probe, _ in calls]
        farm = KernelFarm(lambda: engine, job.device, job.options, trial.add_kernels)
        compare(trial, stage, net, (calls[index] for index in farm.assisting(fixed)))
        kernels = trial.kernels()
    is_complete = len({probe.call.profile for probe, _ in cases}) == len(job.table.names)
    machine = "the reference runtime" if job.runs_on_reference else cuda.describe(job.device)
    return dataclasses.replace(
        engine,
        kernels=kernels,
        checks=_checks(stage, cases),
        checked_on=machine if is_complete else "",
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


def _checks(stage: Stage, cases: Sequence[tuple[Probe, Baseline]]) -> tuple[Check, ...]:
    """Each bucket, and two more for a profile at most: each costs a compilation of kernels."""
    order, tips = ["the opt of", BETWEEN], any(map(can_tip, stage.ops))
    checks: list[Check] = []
    counts: collections.Counter[int] = collections.Counter()
    for probe, baseline in sorted(cases, key=lambda case: case[0].where not in order):
        counts[probe.call.profile] += probe.where != BUCKET
        if probe.where == BUCKET or counts[probe.call.profile] <= 2:
            checks.append(Check(probe.call, baseline.excerpts(tips)))
    return tuple(checks)
