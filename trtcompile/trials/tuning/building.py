"""Builds a candidate: quickly, to be timed, or with every check, to be kept."""

import dataclasses
from collections.abc import Callable

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.variants import Part
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.outputs import cuts
from trtcompile.compiler.pipeline import compile_graph
from trtcompile.errors import TrtCompileError
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec
from trtcompile.runtime.isolation import isolated
from trtcompile.trials.tuning.candidates import Candidate


def build(
    job: Job, base: Choices, candidate: Candidate, engine_for: Callable[[Draft], EngineArtifact]
) -> Artifact:
    if (profile := candidate.only_for) is not None:
        job = job.at(profile, job.optima[profile])
    artifact = compile_graph(job, base | candidate.choices, engine_for)
    if not candidate.uses_inductor:
        return artifact
    if not artifact.program.capturable or artifact.program.state:
        raise TrtCompileError("Inductor is given only ops that a CUDA graph can replay.")
    program = dataclasses.replace(artifact.program, uses_inductor=True)
    variant = dataclasses.replace(artifact.variants[0], program=program)
    return dataclasses.replace(artifact, variants=(variant,))


def rehearsed(draft: Draft) -> EngineArtifact:
    """It has run in a worker at each optimum, which compiled its kernels and crashed nothing."""
    engine, job = draft.build(), draft.job
    with isolated(engine, job.device, job.options) as trial:
        for profile, point in job.optima.items():
            trial.run(zeros(engine.spec.table, draft.shapes_at(point), job.device), profile)
        return dataclasses.replace(engine, kernels=trial.kernels())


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
