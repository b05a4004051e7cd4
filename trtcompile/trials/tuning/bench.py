"""`Bench`: compares a candidate with PyTorch at each profile's optimum, and times it there."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact
from trtcompile.compiler.job import Job
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.symbols import Point
from trtcompile.profiles.table import Shapes
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.model_graphs import ModelGraphs
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.torch_internals import pytree
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.indices import CheckedIndices
from trtcompile.trials.interpreter import Step, call, run_graph
from trtcompile.trials.probes import made_up_inputs

#: A timing takes at least this many calls and this long, after those that capture a CUDA graph.
_MIN_CALLS, _MIN_SECONDS, _FIRST_CALLS = 7, 0.08, 3


class Timing(NamedTuple):
    microseconds: float
    #: How much of that is spent in engines.
    tensorrt_share: float


class _Case(NamedTuple):
    inputs: list[Any]
    #: None if the model's results are too unstable to compare. The engines' checks remain.
    baseline: Baseline | None


class Bench:
    """`graph` is the job's after lowering, so that it computes in the precision asked for."""

    def __init__(self, job: Job, graph: fx.Graph) -> None:
        self._job, self._graph = job, graph
        cases = {profile: self._case(point) for profile, point in job.optima.items()}
        self._cases = {profile: case for profile, case in cases.items() if case}
        #: Those at whose optimum PyTorch takes some made-up call.
        self.profiles = list(self._cases)
        #: The largest runtime cache among the engines of the default, which is measured first.
        self.kernels = b""

    def measure(self, artifact: Artifact, only_for: int | None) -> dict[int, Timing | str]:
        """By profile, a timing or what is wrong."""
        options = dataclasses.replace(
            artifact.options, auto_select_profiles=True, refuse_new_shapes=False
        )
        module = CompiledModule(artifact, Placement(artifact.device, options))
        pins = {p: p for p in self.profiles} if only_for is None else {only_for: 0}
        found = {p: _measure(module, artifact, self._cases[p], pin) for p, pin in pins.items()}
        compiled = (engine.executor().kernels() for engine in module.engines)
        self.kernels = self.kernels or max(compiled, key=len, default=b"")
        return found

    def _case(self, point: Point) -> _Case | None:
        job, found = self._job, None
        for inputs in made_up_inputs(job, point):

            def run(step: Step, inputs: list[Any] = inputs) -> list[Any]:
                with CheckedIndices():
                    return run_graph(self._graph, _copies(inputs), job.symbols, point, step)

            with contextlib.suppress(Exception):  # the model's own, of any kind
                baseline = Baseline(run(call), run, job.target.precision, job.device)
                if baseline.is_informative:
                    return _Case(inputs, baseline)
                found = found or _Case(inputs, None)
        return found


def median_microseconds(
    run: Callable[[], Any], reset: Callable[[], Any], device: torch.device
) -> float:
    """Of a call and a synchronization, as a server's request has them."""
    finish = torch.get_device_module(device).synchronize
    times: list[float] = []
    spent = 0.0
    while len(times) < _FIRST_CALLS + _MIN_CALLS or spent < _MIN_SECONDS:
        before = time.perf_counter()
        reset()
        finish(device)
        start = time.perf_counter()
        run()
        finish(device)
        times.append(time.perf_counter() - start)
        if len(times) > _FIRST_CALLS:
            spent += time.perf_counter() - before
    return statistics.median(times[_FIRST_CALLS:]) * 1e6


def _measure(module: CompiledModule, artifact: Artifact, case: _Case, pin: int) -> Timing | str:
    inputs, state = _copies(case.inputs), {name: x.clone() for name, x in artifact.state.items()}
    written = [(inputs[index], case.inputs[index]) for index in artifact.program.mutated_inputs]
    written += zip(state.values(), artifact.state.values(), strict=True)

    def reset() -> None:
        for current, first in written:
            current.copy_(first)

    def run() -> list[Any]:
        return module.run_flat(inputs, pin, state)

    total = median_microseconds(run, reset, artifact.device)
    reset()
    if case.baseline and (found := case.baseline.violation(run())):
        return f"it gives {found}"
    total = min(total, median_microseconds(run, reset, artifact.device))  # noise only ever adds
    runner = module.route(inputs, pin).destination.runner
    if runner.is_one_engine or not runner.engines:
        return Timing(total, float(runner.is_one_engine))
    calls: list[Callable[[], Any]] = []

    def note(engine: Engine, reached: Shapes) -> None:
        given = zeros(engine.spec.table, reached.shapes, artifact.device)
        calls.append(functools.partial(engine.run, given, pin))

    reset()
    runner.run_watched((*inputs, *(state[name] for name in artifact.program.state)), pin, note)

    def engines_alone(_: object = ()) -> list[Any]:
        for each in calls:
            each()
        return []

    timed: Callable[[], Any] = engines_alone
    if runner.graphs:  # as in the model, the engines must not pay for a launch each
        graphs = ModelGraphs(runner.engines, artifact.device, 1)
        timed = functools.partial(graphs.run, engines_alone, (), ())
    return Timing(total, min(median_microseconds(timed, reset, artifact.device) / total, 1.0))


def _copies(values: list[Any]) -> list[Any]:
    return pytree.tree_map_only(torch.Tensor, torch.clone, values)
