"""`Results`: what each candidate took, which ones that makes the winners, and the cache of it."""

import json
import math
from collections.abc import Iterable
from typing import NamedTuple

from trtcompile import __version__
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format import tables
from trtcompile.artifact.report import Tuning
from trtcompile.cache.store import Cache, gpu_name, key
from trtcompile.compiler.job import Job
from trtcompile.graph import facts
from trtcompile.profiles.input import profile_label
from trtcompile.trials.tuning.bench import Timing
from trtcompile.trials.tuning.candidates import Candidate

#: A smaller difference may be noise. A copy of the weights, or Inductor, must gain more.
_NOISE, _CLEAR_GAIN = 0.02, 0.03
#: These options decide which candidates are tried, and change none of them.
_LIMITS = ("tuning_budget", "max_variant_bytes", "require_full_compilation")


class Result(NamedTuple):
    candidate: Candidate
    #: By profile, a timing or why there is none.
    timings: dict[int, Timing | str]

    def time(self, profile: int) -> float:
        timing = self.timings.get(profile)
        return timing.microseconds if isinstance(timing, Timing) else math.inf


class Results:
    """The first is that of the default build. Searches that differ in `_LIMITS` share them."""

    def __init__(self, job: Job, base: Choices) -> None:
        self._job, self._cache = job, Cache.of(job.options)
        ops = [(node.format_node(), facts.types(node)) for node in job.graph.nodes]
        options = vars(job.options) | {"torch_executed_ops": sorted(job.options.torch_executed_ops)}
        self._limits = [options.pop(name) for name in _LIMITS]
        settings = options | {"cache_dir": None}, str(job.target), base
        self._name = key("tuning", ops, job.table, settings, gpu_name(), __version__)
        saved = self._cache and self._cache.get(self._name)
        self._ended, found = json.loads(saved or "[[], []]")
        self.all: list[Result] = []
        self._barred: list[Result] = []
        for result in map(_decode, found):
            is_barred = job.options.require_full_compilation and result.candidate.needs_pytorch
            (self._barred if is_barred else self.all).append(result)

    @property
    def has_ended(self) -> bool:
        """Whether a search with these values of `_LIMITS` has run to its end before."""
        return self._limits in self._ended

    def save(self, has_ended: bool) -> None:
        if has_ended and not self.has_ended:
            self._ended.append(self._limits)
        if self._cache:
            found = list(map(_encode, self.all + self._barred))
            self._cache.put(self._name, json.dumps([self._ended, found]).encode())

    @property
    def profiles(self) -> list[int]:
        return [p for p in self.all[0].timings if self.all[0].time(p) < math.inf]

    def gains(self, profiles: Iterable[int]) -> list[Result]:
        """Those for all profiles that beat the default on these and lose on none, best first."""
        profiles, default = list(profiles), self.all[0]

        def ratios(result: Result) -> list[float]:
            return [result.time(profile) / default.time(profile) for profile in profiles]

        def mean(result: Result) -> float:
            return math.prod(ratios(result)) ** (1 / len(profiles))

        found = [
            result
            for result in self.all
            if result.candidate.only_for is None
            and max(ratios(result), default=math.inf) <= 1 + _NOISE
            and mean(result) < 1 - (_CLEAR_GAIN if result.candidate.uses_inductor else _NOISE)
        ]
        return sorted(found, key=mean)

    def winners(self, max_variants: int) -> list[Result]:
        """The one that serves all calls, and then those that serve an optimum in its place."""
        main = next(iter(self.gains(self.profiles)), self.all[0])
        variants = []
        for profile in self.profiles:
            own = (result for result in self.all if result.candidate.only_for == profile)
            best = min(own, key=lambda result: result.time(profile), default=main)
            if (ratio := best.time(profile) / main.time(profile)) < 1 - _CLEAR_GAIN:
                variants.append((ratio, best))
        variants.sort(key=lambda entry: entry[0])
        own_builds = [result for _, result in variants[:max_variants]]
        # With every optimum taken, the main build serves only shapes at which nothing was timed.
        return [self.all[0] if len(own_builds) == len(self.profiles) else main, *own_builds]

    def tunings(self, winners: list[Result]) -> tuple[Tuning, ...]:
        found = []
        for profile in self.profiles:
            tried = [result for result in self.all if profile in result.timings]
            kept = next(x for x in reversed(winners) if x.candidate.only_for in (profile, None))
            timings = [(x.candidate.description, x.timings[profile]) for x in tried]
            rows = tuple((name, x if isinstance(x, str) else x.microseconds) for name, x in timings)
            timing = kept.timings[profile]
            assert isinstance(timing, Timing)
            label = profile_label(self._job.table.names, profile)
            found.append(Tuning(label, rows, tried.index(kept), timing.tensorrt_share))
        return tuple(found)


def _encode(result: Result) -> list[object]:
    choices = tables.encode_choices(result.candidate.choices)
    return [vars(result.candidate) | {"choices": choices}, list(result.timings.items())]


def _decode(data: list) -> Result:
    candidate, timings = data
    return Result(
        Candidate(**candidate | {"choices": tables.decode_choices(candidate["choices"])}),
        {profile: x if isinstance(x, str) else Timing(*x) for profile, x in timings},
    )
