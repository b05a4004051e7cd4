"""Shows that padding to a bucket changes no result, by running the model with and without it."""

import itertools
from collections.abc import Iterator
from typing import Any

import sympy
import torch

from trtcompile.artifact.padding import Padding
from trtcompile.caller import warn
from trtcompile.compiler.job import Job
from trtcompile.compiler.outputs import cuts
from trtcompile.errors import HarmfulPadding
from trtcompile.graph import facts, kinds
from trtcompile.profiles.points import followed
from trtcompile.profiles.symbols import Point
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.indices import CheckedIndices
from trtcompile.trials.interpreter import Step, call, run_nodes
from trtcompile.trials.probes import made_up_inputs


def check_padding(job: Job) -> None:
    """Pads one axis at a time, and raises an error that names the first that matters."""
    shown: dict[sympy.Symbol, bool] = {}
    for symbol, small, large in _cases(job):
        shown[symbol] = _Comparison(job, symbol, small, large).passes() or shown.get(symbol, False)
    if unshown := [str(symbol) for symbol in shown if not shown[symbol]]:
        warn(
            f"Nothing shows that padding {' and '.join(unshown)} is harmless: the model gives no "
            "stable result on made-up inputs. Compare a padded call with eager yourself."
        )


def _cases(job: Job) -> Iterator[tuple[sympy.Symbol, Point, Point]]:
    """The most padding that the first two buckets and the last get. The other axes stay small."""
    for profile, ladder in enumerate(job.ladders):
        points = [point for index, point in job.fixed_points if index == profile]
        for symbol, sizes in ladder.items():
            found = []
            least = job.symbols.ranges[symbol][profile].min
            for below, size in itertools.pairwise([least - 1, *sizes]):
                # The smallest point with this bucket, but one with several rows if there is one.
                large = min(
                    (point for point in points if point[symbol] == size),
                    key=lambda point: (sum(n < 2 for n in point.values()), sum(point.values())),
                )
                padded = range(max(below + 1, 1), size)
                smaller = (followed(large | {symbol: n}, job.followers) for n in padded)
                valid = (x for x in smaller if job.table.accepts(job.symbols.shapes(x), profile))
                if small := next(valid, None):
                    found.append((symbol, small, large))
            yield from found[:2] + found[2:][-1:]


class _Comparison:
    def __init__(self, job: Job, symbol: sympy.Symbol, small: Point, large: Point) -> None:
        self._job, self._symbol, self._small, self._large = job, symbol, small, large
        self._placeholders = job.graph.find_nodes(op="placeholder")
        self._shapes = job.symbols.shapes(small)
        written = {node.args[0] for node in job.graph.nodes if kinds.is_write_back(node)}
        self._mutated = [i for i, node in enumerate(self._placeholders) if node in written]
        bucket = job.symbols.shapes(large)
        self._padding = Padding(job.table.inputs, self._shapes, bucket, cuts(job), self._mutated)

    def passes(self) -> bool:
        """False if no made-up input tells. Raises if the results differ."""
        job = self._job
        for tried in made_up_inputs(job, self._small):
            try:
                baseline = Baseline(
                    self._run(tried, call),
                    lambda jitter, tried=tried: self._run(tried, jitter),  # type: ignore[misc]
                    job.target.precision,
                    job.device,
                )
            except Exception:  # the model's own, of any kind
                continue
            if not baseline.is_informative:
                continue
            try:
                padded = self._run(tried, call, self._padding)
            except torch.OutOfMemoryError:
                return False
            except Exception as error:
                raise self._harm(f"the model fails: {error}") from error
            if found := baseline.violation(padded):
                raise self._harm(f"the model gives {found}")
            return True
        return False

    def _run(self, tried: list[Any], step: Step, padding: Padding | None = None) -> list[Any]:
        """The outputs, the buffers, and the inputs that the call wrote to."""
        job, graph = self._job, self._job.graph
        inputs = [x.clone() if index in self._mutated else x for index, x in enumerate(tried)]
        passed, point = (padding.pad(inputs), self._large) if padding else (inputs, self._small)
        state = {node: facts.buffer[node].clone() for node in graph.nodes if facts.is_state(node)}
        given = dict(zip(self._placeholders, passed, strict=True)) | state
        results: Any = graph.output_node().args[0]
        with CheckedIndices():
            outputs = run_nodes(facts.calls(graph), given, results, job.symbols, point, step)
        outputs = padding.cut(inputs, passed, outputs) if padding else outputs
        return [*outputs, *state.values(), *(inputs[index] for index in self._mutated)]

    def _harm(self, problem: str) -> HarmfulPadding:
        job, symbol = self._job, self._symbol
        triples = zip(job.table.inputs, self._shapes, job.symbols.shapes(self._large), strict=True)
        padded = [
            f"input {spec.name!r}, axis {axis}, with {spec.buckets.pad_value}"
            for spec, small, large in triples
            for axis in range(len(small))
            if spec.buckets and spec.dtype and small[axis] != large[axis]
        ]
        return HarmfulPadding(
            f"Padding {' and '.join(padded)} changes the results: from {self._small[symbol]} to "
            f"{self._large[symbol]}, {problem}. Give the model a mask that hides the padding, "
            "set the pad_value that it ignores, or leave out this axis's buckets."
        )
