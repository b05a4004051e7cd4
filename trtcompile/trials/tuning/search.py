"""Tries single changes, then their combinations, and then builds for each optimum alone."""

import dataclasses
import functools
import gc
import itertools
import operator
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.variants import Part, joined
from trtcompile.caller import warn
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.passes import lower
from trtcompile.graph import facts
from trtcompile.runtime.bars import Bars, shown
from trtcompile.runtime.kernels import affordable_workers
from trtcompile.trials.tuning import building, candidates
from trtcompile.trials.tuning.bench import Bench, Timing
from trtcompile.trials.tuning.candidates import Candidate
from trtcompile.trials.tuning.results import Result, Results

#: The shares of the budget by which the single changes, and then their combinations, must end.
#: The rest is mostly for Inductor, which compiles for one optimum after another.
_SINGLE_SHARE, _COMBINED_SHARE = 1 / 3, 1 / 2


def tuned(job: Job, default: Artifact, checked: Callable[[Draft], EngineArtifact]) -> Artifact:
    """`checked` builds and checks an engine of a winner, and raises if that finds a fault."""
    if not can_time(job):
        warn("tune=True needs a GPU to time candidates on, so this is the default build.")
        return default
    results = Results(job, default.choices)
    is_complete = bool(results.all) or _Search(job, default, results).run()
    if not is_complete and not results.all[1:]:
        return default
    while True:
        winners = results.winners(_max_variants(job))
        artifacts = _kept(job, default, winners, checked)
        if len(artifacts) == len(winners):
            break
    if is_complete:
        results.save()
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
        self._start, self._default, self._results = time.monotonic(), default, results
        # The plans that lose would push others out of the cache.
        options = dataclasses.replace(job.options, cache=False, debug_dir=None)
        self._job = dataclasses.replace(job, options=options)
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
        job, base, results = self._job, self._default.choices, self._results
        self._bench = Bench(job, lower(job, base))
        results.all.append(Result(Candidate(), self._measure(Candidate(), self._default)))
        if not (profiles := results.profiles):
            return
        self._try(candidates.single_changes(job, base), _SINGLE_SHARE, bars)
        goals = [profiles, *([profile] for profile in profiles if _max_variants(job))]
        combined = [x for goal in goals for x in _combinations(results.gains(goal))]
        self._try(combined, _COMBINED_SHARE, bars)
        # Each profile gets its first candidate before any gets its second.
        by_rank = itertools.zip_longest(*map(self._for_one_shape, profiles))
        self._try([x for rank in by_rank for x in rank if x], 1, bars)

    def _for_one_shape(self, profile: int) -> list[Candidate]:
        job, base = self._job, self._default.choices
        is_static = not job.symbols.ranges
        if not is_static and not _max_variants(job):
            return []
        best = next((result.candidate for result in self._results.gains([profile])), Candidate())
        best = Candidate(best.description, best.choices)
        found = [] if is_static else [best | Candidate("built for this shape alone")]
        if not job.options.require_full_compilation and not self._default.state:
            found.append(candidates.all_in_inductor(job.at(profile, job.optima[profile]), base))
            if best.choices.in_torch or self._default.report.fallbacks:
                found.append(best | Candidate("the PyTorch ops in Inductor", uses_inductor=True))
        return [dataclasses.replace(x, only_for=None if is_static else profile) for x in found]

    def _try(self, wanted: Sequence[Candidate], share: float, bars: Bars) -> None:
        """Builds as many at once as the machine holds, and times them once all have ended."""
        job, results = self._job, self._results.all
        pending: list[Candidate] = []
        pending += (x for x in wanted if x not in (*pending, *(y.candidate for y in results)))
        budget, base = job.options.tuning_budget, self._default.choices
        deadline, end, width = self._start + share * budget, self._start + budget, _width(job)
        bars.report("start", "Tuning", len(pending))

        def outlines(group: list[Candidate]) -> Iterator[building.Outline | Exception]:
            for index, candidate in enumerate(group):
                if time.monotonic() > (deadline if index or results[1:] else end):
                    return
                yield building.outline(job, base, candidate)

        for first in range(0, len(pending), width):
            group = pending[first : first + width]
            # Until one candidate has been timed, the later steps have no use for their shares.
            limit = deadline if results[1:] else end
            built = building.built(outlines(group), building.rehearsed, width, job.device, limit)
            for candidate in group:
                artifact = built.pop(0) if built else None
                is_late = candidate.uses_inductor and time.monotonic() > limit
                if artifact is None or is_late:
                    self._was_cut_short = True
                else:
                    results.append(Result(candidate, self._measure(candidate, artifact)))
                bars.advance("Tuning")
        bars.report("finish", "Tuning", 0)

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
            if self._job.device.type == "cuda":
                torch.cuda.empty_cache()


def _combinations(gains: Sequence[Result]) -> list[Candidate]:
    """The best two changes together, the best four, and so on up to all."""
    counts = sorted({min(2**n, len(gains)) for n in range(1, len(gains))})
    return [functools.reduce(operator.or_, (x.candidate for x in gains[:n])) for n in counts]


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
