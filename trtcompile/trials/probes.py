"""Chooses the shapes and makes up the values at which an engine is compared with PyTorch."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.checks import Call, Fill
from trtcompile.artifact.ops import low_bit_embedding
from trtcompile.compiler.job import Job
from trtcompile.graph import facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.network.network import Network
from trtcompile.partition.split import Stage
from trtcompile.profiles.input import Range, profile_label
from trtcompile.profiles.points import shape_at
from trtcompile.profiles.symbols import Point, evaluate
from trtcompile.torch_internals import FakeTensor
from trtcompile.trials import interpreter
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.indices import CheckedIndices
from trtcompile.trials.interpreter import Step, run_nodes
from trtcompile.trials.jitter import Jitter, is_float

log = logging.getLogger(__name__)

BETWEEN, BUCKET = "a size within", "a bucket of"
#: Stands for the sizes at which some axes are 1 and others are not, where kernels differ most.
EDGES = "edges"
#: The largest tensor that a probe may make: on a GPU for its memory, and on a CPU for its time.
_MAX_BYTES = {"cuda": 1 << 30, "cpu": 4 << 20}
_NOISE, _POSITIVE = Fill("uniform", -1.75, 1.75), Fill("uniform", 0.125, 1)
_UNINITIALIZED = kinds.packets("empty empty_like empty_strided empty_permuted new_empty")
_KEEP_VALUES = kinds.packets("to _to_copy view reshape flatten squeeze unsqueeze slice expand")


@dataclass(frozen=True)
class Probe:
    """One made-up call of a stage."""

    job: Job
    stage: Stage
    #: "the min of", "the opt of", "the max of", `BETWEEN` or `BUCKET`.
    where: str
    point: Point
    call: Call
    #: The seed of the first input. A saved check always draws from 0.
    seed: int = 0

    def __str__(self) -> str:
        given = zip(self.stage.inputs, self.call.shapes, strict=False)
        shapes = ", ".join(f"{node.name} {shape}" for node, shape in given)
        return (
            f"{self.where} {profile_label(self.job.table.names, self.call.profile)}, with {shapes}"
        )

    def operands(self, part: Stage) -> list[torch.Tensor]:
        """The inputs of the stage, or of a part of it, as PyTorch computes them."""
        each = zip(self.stage.inputs, self.call.fills, self.call.shapes, strict=False)
        given = {
            node: fill.make(node.meta["val"].dtype, shape, seed, self.job.device)
            for seed, (node, fill, shape) in enumerate(each, self.seed)
        }
        needed = self.stage.upstream(part.inputs)
        return [x.contiguous() for x in self._run(needed, given, part.inputs)]

    def sizes(self, net: Network) -> list[int]:
        return [evaluate(size, self.point) for size in net.size_inputs]

    def baseline(self, part: Stage) -> Baseline:
        """Raises what PyTorch raises, if it cannot run these ops on these inputs."""
        outputs = part.outputs

        def run(jitter: Jitter) -> list[Any]:
            shaken = (jitter.shaken(x) if is_float(x) else x for x in self.operands(part))
            given = dict(zip(part.inputs, shaken, strict=True))
            return self._run(part.calls, given, outputs, jitter)

        given = dict(zip(part.inputs, self.operands(part), strict=True))
        plain = self._run(part.calls, given, outputs)
        for node, x in zip(outputs, plain, strict=True):
            if x.shape != shape_at(node.meta["val"], self.job.symbols, self.point):
                raise ValueError(f"{node.name} is not shaped as it was traced")
        return Baseline(plain, run, self.job.target.precision, self.job.device)

    def _run(
        self,
        calls: Sequence[fx.Node],
        given: Any,
        results: Sequence[fx.Node],
        step: Step = interpreter.call,
    ) -> list[Any]:
        def initializing(node: fx.Node, args: Any, kwargs: Any) -> Any:
            result = step(node, args, kwargs)
            return result.zero_() if kinds.packet(node.target) in _UNINITIALIZED else result

        with CheckedIndices():
            return run_nodes(calls, given, results, self.job.symbols, self.point, initializing)


def probes(job: Job, stage: Stage, net: Network, wanted: Sequence[str]) -> Iterator[Probe]:
    """One for each wanted place of each profile. `with_baseline` chooses its values."""
    for profile in range(len(job.table.names)):
        for where, point in _points(job, stage, profile, wanted):
            shapes = [shape_at(node.meta["val"], job.symbols, point) for node in stage.inputs]
            shapes += [(evaluate(size, point),) for size in net.size_inputs]
            yield Probe(job, stage, where, point, Call(profile, tuple(shapes), ()))


def ways_to_fill(job: Job, stage: Stage, net: Network) -> list[tuple[Fill, ...]]:
    candidates = [fills(job, node) for node in stage.inputs] + [[_NOISE]] * len(net.size_inputs)
    return list(attempts(candidates))


def with_baseline(probe: Probe, ways: Sequence[tuple[Fill, ...]]) -> tuple[Probe, Baseline] | None:
    """In the first way that tells something, or else the first that PyTorch takes at all."""
    found = None
    for way in ways:
        probe = replace(probe, call=probe.call._replace(fills=way))
        try:
            baseline = probe.baseline(probe.stage)
        except Exception as error:  # the model's own, of any kind, or a lack of memory
            log.debug("PyTorch cannot run %s: %s", probe, error)
            continue
        if baseline.is_informative:
            return probe, baseline
        found = found or (probe, baseline)
    return found


def attempts(candidates: Sequence[Sequence[Fill]]) -> Iterator[tuple[Fill, ...]]:
    """Every input's first way to be made up, then every input's second, and so on."""
    for attempt in range(max(map(len, candidates), default=1)):
        yield tuple(each[min(attempt, len(each) - 1)] for each in candidates)


def made_up_inputs(job: Job, point: Point) -> Iterator[list[Any]]:
    """The flat inputs of the whole model, in each way that they can be made up."""
    specs, shapes = job.table.inputs, job.symbols.shapes(point)
    nodes = zip(specs, job.graph.find_nodes(op="placeholder"), strict=True)
    for tried in attempts([fills(job, node) if spec.dtype else [_NOISE] for spec, node in nodes]):
        each = enumerate(zip(tried, specs, shapes, strict=True))
        yield [fill.make(spec.dtype, shape, seed, job.device) for seed, (fill, spec, shape) in each]


def _points(
    job: Job, stage: Stage, profile: int, wanted: Sequence[str]
) -> Iterator[tuple[str, Point]]:
    symbols, seen = job.symbols, []
    fakes = {facts.types(n): facts.tensors(n) for n in (*stage.inputs, *stage.calls)}
    lowest = symbols.corner(profile, "min")

    def is_too_large(point: Point) -> bool:
        sizes = (
            math.prod(shape_at(x, symbols, point)) * x.itemsize for xs in fakes.values() for x in xs
        )
        return point != lowest and max(sizes) > _MAX_BYTES[job.device.type]

    def is_allowed(point: Point) -> bool:
        return job.table.accepts(symbols.shapes(point), profile)

    for point in (x for i, x in job.fixed_points if i == profile and job.ladders[i]):
        if not is_too_large(point):
            seen.append(point)
            yield BUCKET, point
    for where, point in (place for which in wanted for place in _places(job, profile, which)):
        while is_too_large(point):
            where, point = BETWEEN, {s: (size + lowest[s]) // 2 for s, size in point.items()}
        # A condition may ask for a multiple of something, so look a little further down.
        nearby = ({s: max(n - n % step, lowest[s]) for s, n in point.items()} for step in _STEPS)
        allowed = next(filter(is_allowed, (symbols.snapped(profile, point), *nearby)), None)
        if allowed is not None and allowed not in seen:
            seen.append(allowed)
            yield where if allowed == point else BETWEEN, allowed


_STEPS = (1, 2, 4, 8, 16, 32, 64)


def _places(job: Job, profile: int, which: str) -> Iterator[tuple[str, Point]]:
    ranges = {symbol: each[profile] for symbol, each in job.symbols.ranges.items()}
    if which == BETWEEN:
        yield BETWEEN, {symbol: _between(sizes) for symbol, sizes in ranges.items()}
    elif which != EDGES:
        yield f"the {which} of", job.symbols.corner(profile, which)
    elif not job.ladders[profile]:
        varying = [symbol for symbol, sizes in ranges.items() if sizes.min < sizes.max]
        usual = {symbol: max(sizes.opt, min(2, sizes.max)) for symbol, sizes in ranges.items()}
        for group in (varying[:1], varying[1:]):
            if varying[1:] and (ones := {symbol: 1 for symbol in group if ranges[symbol].min <= 1}):
                yield BETWEEN, usual | ones


def _between(sizes: Range) -> int:
    """An odd size that is no corner, if there is one: kernels treat their last tile apart."""
    low, high = (sizes.min, sizes.opt) if sizes.opt - sizes.min > 2 else (sizes.opt, sizes.max)
    return min((low + high) // 2 | 1, high)


def fills(job: Job, node: fx.Node) -> list[Fill]:
    """Ways to make up this input, the most telling first."""
    example = facts.buffer(node) if facts.is_state(node) else job.examples.get(node.name)
    is_real = isinstance(example, torch.Tensor) and not isinstance(example, FakeTensor)
    values = example.flatten().double() if is_real and example is not None else torch.zeros(0)
    values = values[values.isfinite()]
    low, high = (values.min().item(), values.max().item()) if len(values) else (0, 0)
    # An example of all zeros or ones is likely a stand-in, but a single number is meant.
    is_meant = low < high or len(values) == 1
    if node.meta["val"].is_floating_point():
        if not is_meant:
            return [_NOISE, _POSITIVE]
        mean, spread = values.mean().item(), 1.75 * values.std(correction=0).item()
        return [Fill("uniform", max(low, mean - spread), min(high, mean + spread)), _POSITIVE]
    like_example = Fill("integers", int(low), int(high))
    usual = [Fill("padded"), Fill("counting"), Fill("integers", 1, 1), like_example]
    if rows := _embedding_rows(node):
        return [Fill("integers", 0, rows - 1)] * 2 + usual[2:]
    is_mask = node.meta["val"].dtype == torch.bool or (low, high) == (0, 1)
    return [like_example, *usual[1:]] if is_meant and not (is_mask and low < high) else usual


def _embedding_rows(node: fx.Node) -> int | None:
    """The length of the shortest table in which these values are looked up, if there is one."""
    found = []
    for user in node.users:
        if user.target in (aten.embedding.default, low_bit_embedding) and user.args[1] is node:
            found.append(facts.traced(user.args[0]).shape[0])
        elif kinds.packet(user.target) in _KEEP_VALUES:
            found.append(_embedding_rows(user))
    return min((rows for rows in found if isinstance(rows, int)), default=None)
