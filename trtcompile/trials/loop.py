"""Compiles a job, tries each engine, and compiles again with a repair until all of them pass."""

import dataclasses

import torch

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.report import Repair
from trtcompile.caller import warn
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.pipeline import StageFailure, compile_graph
from trtcompile.errors import Mismatch, TrtCompileError
from trtcompile.graph import origins
from trtcompile.trials.blame import Suspect
from trtcompile.trials.checking import Fault, checked_engine
from trtcompile.trials.padding import check_padding
from trtcompile.trials.repair import describe, repair
from trtcompile.trials.tuning.search import tuned
from trtcompile.trials.verdicts import Verdict

#: After this many repairs, a stage that still fails goes to PyTorch whole.
_MAX_REPAIRS = 16


class _Repaired(Exception):
    """The cache knows that a draft fails, and what to do about it."""


def compile_and_check(job: Job, choices: Choices) -> Artifact:
    check_padding(job := job.with_followers_tied())
    repairs: list[Repair] = []
    passed: dict[tuple[str, str], EngineArtifact] = {}  # for the rounds after a repair

    def engine_for(draft: Draft) -> EngineArtifact:
        if draft.key is None:
            return _tried(draft)
        if (key := (draft.name, draft.key)) not in passed:
            passed[key] = _tried(draft)
        return passed[key]

    while True:
        try:
            artifact = compile_graph(job, choices, engine_for)
            break
        except _Repaired as known:
            change, made = known.args
        except StageFailure as failure:
            change, made = _mend(job, choices, failure, give_up=len(repairs) >= _MAX_REPAIRS)
        choices |= change
        repairs.append(made)
    if job.options.tune and not job.options.dryrun:
        artifact = tuned(job, artifact, _faultless)
    if repairs:
        listed = "".join(f"\n- {made}" for made in repairs)
        message = f"trtcompile repaired {len(repairs)} fault(s) in this model's engines:{listed}"
        warn(message)
    report = dataclasses.replace(artifact.report, repairs=tuple(repairs))
    return dataclasses.replace(artifact, report=report)


def _tried(draft: Draft) -> EngineArtifact:
    verdict = Verdict(draft)
    if known := verdict.repair():
        raise _Repaired(*known)
    engine = draft.build()
    if draft.job.options.verify is False:
        return engine
    if (checked := verdict.passed(engine)) is None:
        try:
            checked = checked_engine(draft.job, draft.stage, draft.net, engine)
        except torch.OutOfMemoryError:
            message = f"{draft.name} is not checked, because the GPU lacks the memory to load it."
            warn(message)
            return engine
        verdict.note_pass(checked)
    return checked


def _faultless(draft: Draft) -> EngineArtifact:
    try:
        return _tried(draft)
    except _Repaired as known:
        raise TrtCompileError(known.args[1].problem) from None


def _mend(
    job: Job, choices: Choices, failure: StageFailure, give_up: bool
) -> tuple[Choices, Repair]:
    stage, cause = failure.stage, failure.__cause__
    suspect = Suspect(job, stage, cause.calls if isinstance(cause, Fault) else ())
    problem = str(cause) if isinstance(cause, Fault) else f"it does not build: {cause}"
    if job.options.verify and isinstance(cause, Fault):
        ops = suspect.smallest_part(choices)
        blamed = "The first node that differs is" if len(ops) == 1 else "It takes these together:"
        raise Mismatch(
            f"An engine is faulty: {problem}.\n{blamed} {describe(ops)}.\nWithout verify=True that "
            f"is repaired. Or set torch_executed_ops={{{origins.op_name(ops[-1])!r}}}."
        ) from None
    if give_up:
        if job.options.require_full_compilation:
            raise TrtCompileError(f"{_MAX_REPAIRS} repairs did not mend an engine: {problem}")
        names = (node.name for node in stage.ops)
        change = Choices(in_torch=dict.fromkeys(names, "its engine resisted every repair"))
        return change, Repair(describe(stage.ops), problem, "all of them run in PyTorch")
    change, made = repair(suspect, choices, problem)
    if failure.draft:
        Verdict(failure.draft).note_repair(change, made)
    return change, made
