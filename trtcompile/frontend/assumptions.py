"""Checks that what tracing assumed about sizes holds throughout the profiles.

A trace is made at one shape. It records guards for most of what it assumes, but it takes for
granted that no size is 0 or 1. Where a profile breaks either kind, the trace is put to the test.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch.utils import _pytree as pytree

from trtcompile.diagnostics.compare import difference
from trtcompile.errors import ProfileError
from trtcompile.frontend.program import Guard
from trtcompile.frontend.samples import BadIndex, CheckedIndices, run_graph, samples
from trtcompile.lowering import nodes
from trtcompile.profiles.input import profile_label
from trtcompile.profiles.symbols import SYMBOLIC, Point, Symbols, evaluate, excludes_only_thin
from trtcompile.profiles.table import Condition, ProfileTable

#: The trace runs the model's own kernels, but may pick another where an axis has size 1.
_ULPS = 4


class _Mismatch(Exception):
    pass


@dataclass
class Assumptions:
    graph: fx.Graph
    table: ProfileTable
    symbols: Symbols
    device: torch.device
    #: What the user gave for each input.
    declared: Sequence[Any]
    #: Runs the original model, if there is one, on flat inputs and leaves it unchanged.
    #: Returns its flat outputs, then the new values of the named buffers.
    eager: Callable[[Sequence[Any], Sequence[str]], list[Any]] | None

    def check(self, guards: Sequence[Guard], strict: bool) -> list[Condition]:
        """Returns the guards that calls must be checked against.

        Under `strict`, a guard that excludes part of a profile is an error instead.
        """
        symbols, conditions = self.symbols, []
        doubts = [(profile, point, None) for profile, point in self._thin_points()]
        for guard in guards:
            if not symbols.knows(guard.expr) or symbols.decide(expr := symbols.expr(guard.expr)):
                continue
            failures = list(self._failures(expr))
            # Torch asks many questions whose answers change nothing, so those get a test.
            is_branch = guard.origin and not (self.eager and excludes_only_thin(expr))
            if not failures or (is_branch and not strict):
                conditions.append(Condition(symbols.formula(expr), str(expr)))
            elif is_branch:
                raise self._error(*failures[0], f"the model needs {expr} (from {guard.origin})")
            else:
                doubts += [(*failure, expr) for failure in (failures[0], failures[-1])]
        for profile, point, expr in {tuple(doubt[1].values()): doubt for doubt in doubts}.values():
            try:
                self._probe(point, must_run=expr is not None)
            except _Mismatch as mismatch:
                if strict:
                    needs = "" if expr is None else f"; the trace needs {expr}"
                    raise self._error(profile, point, f"{mismatch}{needs}") from mismatch.__cause__
                elsewhere = sympy.Or(*(sympy.Ne(*pair) for pair in point.items()))
                holds = symbols.formula(elsewhere if expr is None else expr)
                conditions.append(Condition(holds, f"other sizes, since here {mismatch}"))
        return conditions

    def _failures(self, expr: Any) -> Iterator[tuple[int, Point]]:
        for profile in range(len(self.table.names)):
            points = self.symbols.counterexamples(expr, profile)
            best = self.symbols.corner(profile, "opt")
            yield from self._within(profile, [best | point for point in points[:32] + points[-32:]])

    def _thin_points(self) -> Iterator[tuple[int, Point]]:
        """Each size that can be 0 or 1 at that value, with the others at each corner."""
        for profile in range(len(self.table.names)):
            points = [
                self.symbols.corner(profile, which) | {symbol: size}
                for symbol, ranges in self.symbols.ranges.items()
                for size in (0, 1)
                if ranges[profile].min <= size <= ranges[profile].max
                for which in ("min", "opt", "max")
            ]
            yield from self._within(profile, points)

    def _within(self, profile: int, points: list[Point]) -> Iterator[tuple[int, Point]]:
        return ((profile, p) for p in points if self.table.holds(self.symbols.shapes(p), profile))

    def _probe(self, point: Point, must_run: bool) -> None:
        """Unless `must_run`, passes over sizes at which no input has valid indices.

        Those arise where a model indexes one input by the sizes of another without tying them.
        """
        shapes = self.symbols.shapes(point)
        ours, theirs = (samples(self.table, shapes, self.declared, self.device) for _ in range(2))
        for inputs, same_inputs in zip(ours, theirs, strict=True):
            try:
                return self._compare(point, inputs, same_inputs)
            except BadIndex as error:
                cause = error
        if must_run:
            raise _Mismatch(f"the model fails ({cause})")
        return None

    def _compare(self, point: Point, inputs: list[Any], same_inputs: list[Any]) -> None:
        symbols, state = self.symbols, list(filter(nodes.is_state, self.graph.nodes))
        written: dict[Any, torch.Tensor] = {}

        def check_sizes(node: fx.Node, result: Any) -> None:
            if node.target is nodes.aten.copy_.default:
                written[node.args[0]] = result
            traced = _sizes(node.meta.get("val", result))
            if all(map(symbols.knows, traced)) and _sizes(result) != [
                evaluate(symbols.expr(n), point) if isinstance(n, SYMBOLIC) else n for n in traced
            ]:
                node.meta["unsized"] = f"a size is not as traced when {_describe(point)}"

        expected = None
        if self.eager:
            with self._trying("the model"):
                expected = [*self.eager(same_inputs, [str(n.target) for n in state]), *same_inputs]
        with self._trying("the traced graph"), torch._C._DisableAutocast():
            outputs = run_graph(self.graph, inputs, symbols, point, check_sizes)
        actual = [*outputs, *(written[node] for node in state), *inputs]
        if expected is not None and len(actual) != len(expected):
            raise _Mismatch("the model takes another branch, with other outputs")
        for ours, theirs in zip(actual, expected or (), strict=False):
            if found := difference(ours, theirs, _ULPS):
                raise _Mismatch(f"the model takes another branch: the trace gives {found}")

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        """Also restores the random generators, so that both sides draw the same numbers."""
        gpus = [self.device] if self.device.type == "cuda" else []
        try:
            with torch.random.fork_rng(gpus), CheckedIndices():
                yield
        except BadIndex:
            raise
        except Exception as error:
            raise _Mismatch(f"{what} fails ({error})") from error

    def _error(self, profile: int, point: Point, problem: str) -> ProfileError:
        shapes = zip(self.table.inputs, self.symbols.shapes(point), strict=True)
        given = ", ".join(f"input {spec.name!r} {shape}" for spec, shape in shapes)
        return ProfileError(
            f"{profile_label(self.table.names, profile)} allows {_describe(point)} ({given}), but "
            f"there {problem}. Leave that size out of the profile, or compile it separately."
        )


def _sizes(value: Any) -> list[Any]:
    """The extents of each tensor, closed by -1, and each plain number."""
    leaves = [x for x in pytree.tree_leaves(value) if x is not None]
    return [n for x in leaves for n in ((*x.shape, -1) if isinstance(x, torch.Tensor) else (x,))]


def _describe(point: Point) -> str:
    return ", ".join(f"{symbol} = {size}" for symbol, size in point.items())
