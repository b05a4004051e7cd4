"""Builds candidates: quickly, to be timed, or with every check, to be kept."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.variants import Part
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.outputs import cuts
from trtcompile.compiler.pipeline import compile_graph
from trtcompile.errors import TrtCompileError
from trtcompile.graph import facts
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec
from trtcompile.runtime.isolation import isolated
from trtcompile.trials.tuning.candidates import Candidate
from trtcompile.trials.tuning.threads import side_by_side


class Outline(NamedTuple):
    """A candidate that is compiled up to its networks. The artifact's engines have no plans."""

    artifact: Artifact
    drafts: list[Draft]


def outline(job: Job, base: Choices, candidate: Candidate) -> Outline | Exception:
    """It leaves the debug folder to the default build."""
    job = dataclasses.replace(job, options=dataclasses.replace(job.options, debug_dir=None))
    if (profile := candidate.only_for) is not None:
        job = job.at(profile, job.optima[profile])
    drafts: list[Draft] = []

    def postponed(draft: Draft) -> EngineArtifact:
        drafts.append(draft)
        return EngineArtifact(draft.spec, b"")

    try:
        artifact = compile_graph(job, base | candidate.choices, postponed)
    except Exception as error:  # a converter's, or a lack of memory
        return error
    if not candidate.uses_inductor:
        return Outline(artifact, drafts)
    if not artifact.program.capturable or artifact.program.state:
        return TrtCompileError("Inductor is given only ops that a CUDA graph can replay.")
    program = dataclasses.replace(artifact.program, uses_inductor=True)
    variant = dataclasses.replace(artifact.variants[0], program=program)
    return Outline(dataclasses.replace(artifact, variants=(variant,)), drafts)


def built(
    outlines: Iterable[Outline | Exception],
    engine_for: Callable[[Draft], EngineArtifact],
    width: int,
    device: torch.device,
    deadline: float = math.inf,
) -> list[Artifact | BaseException | None]:
    """None for each that is not ready in time. A candidate's many engines share the workers too."""
    begun: list[Outline | Exception] = []

    def tasks() -> Iterator[Callable[[], EngineArtifact]]:
        for each in outlines:
            begun.append(each)
            if isinstance(each, Outline):
                yield from (functools.partial(engine_for, draft) for draft in each.drafts)

    engines = iter(side_by_side(tasks(), width, device, deadline))
    return [
        _filled(x.artifact, [next(engines) for _ in x.drafts]) if isinstance(x, Outline) else x
        for x in begun
    ]


def _filled(
    artifact: Artifact, found: list[EngineArtifact | BaseException | None]
) -> Artifact | BaseException | None:
    engines = [x for x in found if isinstance(x, EngineArtifact)]
    if len(engines) < len(found):
        return next((x for x in found if isinstance(x, BaseException)), None)
    pairs = zip(artifact.report.engines, engines, strict=True)
    summaries = tuple(dataclasses.replace(x, plan_bytes=len(y.plan)) for x, y in pairs)
    report = dataclasses.replace(artifact.report, engines=summaries)
    return dataclasses.replace(artifact.with_engines(engines), report=report)


class Rehearsals:
    """Runs candidates' engines in workers, so that few of their kernels need compiling.

    Each starts with the runtime cache of the last engine that had the same ops, or with `first`.
    """

    def __init__(self, first: bytes) -> None:
        self._first = first
        self._kernels: dict[Hashable, bytes] = {}

    def of(self, draft: Draft) -> EngineArtifact:
        """The engine and its kernels, once it has run at each optimum without a crash."""
        engine, job, host = draft.build(), draft.job, torch.device("cpu")
        kind = tuple((node.target, facts.types(node)) for node in draft.stage.ops)
        engine = dataclasses.replace(engine, kernels=self._kernels.get(kind, self._first))
        with isolated(engine, job.device, job.options) as trial:
            for profile, point in job.optima.items():
                trial.run(zeros(engine.spec.table, draft.shapes_at(point), host), profile)
            self._kernels[kind] = kernels = trial.kernels()
        return dataclasses.replace(engine, kernels=kernels)


def as_part(job: Job, artifact: Artifact, candidate: Candidate) -> Part:
    """A build for one optimum, widened to the calls that are padded to that optimum's bucket."""
    profile, (variant,) = candidate.only_for, artifact.variants
    assert profile is not None

    def widened(declared: InputSpec, fixed: InputSpec) -> InputSpec:
        axes = list(fixed.ranges[0])
        for axis, sizes in declared.buckets_in(profile).items():
            size, least = axes[axis].max, declared.ranges[profile][axis].min
            axes[axis] = Range(max([least, *(n + 1 for n in sizes if n < size)]), size, size)
        return declared._replace(ranges=(tuple(axes),))

    inputs = tuple(map(widened, job.table.inputs, variant.table.inputs))
    table = dataclasses.replace(variant.table, inputs=inputs, conditions=job.table.conditions)
    variant = dataclasses.replace(variant, table=table, cuts=cuts(job))
    reason = f"One optimum has a copy of the weights to itself, for speed: {candidate.description}."
    return Part(dataclasses.replace(artifact, variants=(variant,)), (profile,), reason)
