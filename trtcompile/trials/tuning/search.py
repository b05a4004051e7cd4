"""Tries Inductor, each optimum alone and single changes, and then combines those that gain."""

import dataclasses
import functools
import gc
import itertools
import operator
import time
from collections.abc import Callable, Sequence

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.variants import Part, joined
from trtcompile.caller import warn
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.passes import lower
from trtcompile.graph import facts
from trtcompile.runtime.bars import Bars, shown
from trtcompile.runtime.kernels import affordable_workers
from trtcompile.runtime.memory import release_device_memory
from trtcompile.trials.tuning import building, candidates
from trtcompile.trials.tuning.bench import Bench, Timing
from trtcompile.trials.tuning.candidates import Candidate
from trtcompile.trials.tuning.results import Result, Results

#: Inductor compiles for one optimum after another, until only this share of the budget is left.
_LEFT_BY_INDUCTOR = 1 / 3


def tuned(job: Job, default: Artifact, checked: Callable[[Draft], EngineArtifact]) -> Artifact:
    """`checked` builds and checks an engine of a winner, and raises if that finds a fault."""
    if not can_time(job):
        warn("tune=True needs a GPU to time candidates on, so this is the default build.")
        return default
    results = Results(job, default.choices)
    has_ended = results.has_ended or _Search(job, default, results).run()
    if not has_ended and not (results.all[1:] and results.profiles):
        return default
    while True:
        winners = results.winners(_max_variants(job))
        artifacts = _kept(job, default, winners, checked)
        if len(artifacts) == len(winners):
            break
    results.save(has_ended)
    whole, *own = artifacts
    parts = [building.as_part(job, x, y.candidate) for x, y in zip(own, winners[1:], strict=True)]
    if parts:
        whole = joined(job.table, [*parts, Part(whole, tuple(range(len(job.table.names))))])
    report = dataclasses.replace(whole.report, tunings=results.tunings(winners))
    return dataclasses.replace(whole, report=report)


def can_time(job: Job) -> bool:
    return not job.runs_on_reference


class _Search:
    """Adds to `results` until it has tried all, or the budget is spent."""

    def __init__(self, job: Job, default: Artifact, results: Results) -> None:
        self._default, self._results = default, results
        self._end = time.monotonic() + job.options.tuning_budget
        # The plans that lose would push others out of the cache.
        options = dataclasses.replace(job.options, cache=False, debug_dir=None)
        self._job = dataclasses.replace(job, options=options)
        self._may_use_inductor = not options.require_full_compilation and not default.state
        self._was_cut_short = False

    def run(self) -> bool:
        """Whether another run with these options would find no more."""
        try:
            with shown() as bars:
                self._search(bars)
        except KeyboardInterrupt:
            warn("Tuning was interrupted, so this is the fastest build that it had found.")
            return False
        if not self._results.profiles:
            problems = self._results.all[0].timings.values()
            cause = next(iter(problems), "it takes no made-up input")
            warn(f"The model cannot be timed ({cause}), so this is the default build.")
            return False
        if self._was_cut_short and len(self._results.all) == 1:
            warn(
                f"tuning_budget={self._job.options.tuning_budget} seconds is too small for one "
                "candidate, so this is the default build. Give it more."
            )
            return False
        return True

    def _search(self, bars: Bars) -> None:
        job, results = self._job, self._results
        self._bench = Bench(job, lower(job, self._default.choices))
        results.all[:1] = [Result(Candidate(), self._measure(Candidate(), self._default))]
        if not results.profiles:
            return
        self._rehearsals = building.Rehearsals(self._bench.kernels)
        optima = self._optima()
        for profile, only_for in optima.items() if self._may_use_inductor else ():
            if self._seconds_left() >= _LEFT_BY_INDUCTOR * job.options.tuning_budget:
                whole = candidates.all_in_inductor(job.at(profile, job.optima[profile]))
                self._try([dataclasses.replace(whole, only_for=only_for)], bars)
        alone = [candidates.alone(x) for x in optima.values() if x is not None]
        self._try([*alone, *candidates.single_changes(job, self._default.choices)], bars, later=1)
        shared = _combinations(results.gains(results.profiles))
        # Each profile gets its first candidate before any gets its second.
        by_rank = itertools.zip_longest(shared, *itertools.starmap(self._combined, optima.items()))
        self._try([x for rank in by_rank for x in rank if x], bars)

    def _optima(self) -> dict[int, int | None]:
        """By profile, the `only_for` of a build for its optimum: None if no shape varies."""
        if not self._job.symbols.ranges:
            return dict.fromkeys(self._results.profiles)
        return {x: x for x in self._results.profiles} if _max_variants(self._job) else {}

    def _combined(self, profile: int, only_for: int | None) -> list[Candidate]:
        gains = _combinations(self._results.gains([profile]))
        found = [] if only_for is None else [x | candidates.alone(profile) for x in gains]
        best = gains[0] if gains else Candidate()
        if self._may_use_inductor and (best.choices.in_torch or self._default.report.fallbacks):
            found.append(best | candidates.between_engines_in_inductor(only_for))
        return found

    def _try(self, wanted: Sequence[Candidate], bars: Bars, later: int = 0) -> None:
        """In rounds of as many as the machine holds. It leaves time for `later` more rounds."""
        results, width = self._results.all, _width(self._job)
        pending: list[Candidate] = []
        pending += (x for x in wanted if x not in (*pending, *(y.candidate for y in results)))
        bars.report("start", "Tuning", len(pending))
        last_round = 0.0
        for first in range(0, len(pending), width):
            if (left := self._seconds_left()) <= (1 + later) * last_round:
                self._was_cut_short = True
                break
            self._round(pending[first : first + width], width, bars)
            last_round = left - self._seconds_left()
        bars.report("finish", "Tuning", 0)

    def _round(self, group: Sequence[Candidate], width: int, bars: Bars) -> None:
        """Builds them side by side, and times them once all have ended."""
        job, base = self._job, self._default.choices
        outlines = (building.outline(job, base, x) for x in group if self._seconds_left() > 0)
        built = building.built(outlines, self._rehearsals.of, width, job.device, self._end)
        for candidate in group:
            artifact = built.pop(0) if built else None
            if artifact is None or (candidate.uses_inductor and self._seconds_left() <= 0):
                self._was_cut_short = True
            else:
                self._results.all.append(Result(candidate, self._measure(candidate, artifact)))
            bars.advance("Tuning")

    def _seconds_left(self) -> float:
        return self._end - time.monotonic()

    def _measure(
        self, candidate: Candidate, built: Artifact | BaseException
    ) -> dict[int, Timing | str]:
        try:
            if isinstance(built, BaseException):
                raise built
            return self._bench.measure(built, candidate.only_for)
        except Exception as error:  # TensorRT's, Inductor's or a lack of memory
            profiles = self._bench.profiles if candidate.only_for is None else [candidate.only_for]
            return dict.fromkeys(profiles, _problem(error))
        finally:
            gc.collect()
            release_device_memory(self._job.device)


def _combinations(gains: Sequence[Result]) -> list[Candidate]:
    """All the changes together, and so on down to the best four, the best two and the best."""
    changes = [x.candidate for x in gains if not x.candidate.uses_inductor]
    counts = sorted({min(2**n, len(changes)) for n in range(len(changes))}, reverse=True)
    return [functools.reduce(operator.or_, changes[:count]) for count in counts]


def _kept(
    job: Job, default: Artifact, winners: list[Result], checked: Callable[[Draft], EngineArtifact]
) -> list[Artifact]:
    """Leaves out each that fails a check, which also takes its timings away."""
    changed = [x for x in winners if x.candidate != Candidate()]
    # All tracing ends before the first check begins, since both use dispatch modes.
    outlines = [building.outline(job, default.choices, x.candidate) for x in changed]
    built = building.built(outlines, checked, _width(job), job.device)
    artifacts = [default] * (len(winners) - len(changed))
    for winner, artifact in zip(changed, built, strict=True):
        if isinstance(artifact, BaseException):
            winner.timings.update(dict.fromkeys(winner.timings, _problem(artifact)))
        elif artifact:
            artifacts.append(artifact)
    return artifacts


def _width(job: Job) -> int:
    return affordable_workers(job.device, _weight_bytes(job))


def _max_variants(job: Job) -> int:
    return job.options.max_variant_bytes // max(_weight_bytes(job), 1)


def _weight_bytes(job: Job) -> int:
    weights = map(facts.constant, job.graph.nodes)
    return sum(x.nbytes for x in weights if x is not None)


def _problem(error: BaseException) -> str:
    return str(error.__cause__ or error).strip().partition("\n")[0][:200] or type(error).__name__
