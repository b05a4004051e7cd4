"""Checks that what tracing assumed about sizes holds throughout the profiles.

A trace is made at one shape. It records guards for most of what it assumes, but it takes for
granted that no size is 0 or 1. Where a profile breaks either kind, the trace is put to the test.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx

from trtcompile.errors import ProfileError
from trtcompile.frontend.guards import Guard
from trtcompile.graph import facts, kinds
from trtcompile.profiles.input import CORNERS, profile_label
from trtcompile.profiles.symbols import SYMBOLIC, Point, Symbols, evaluate, excludes_only_0_or_1
from trtcompile.profiles.table import Condition, ProfileTable
from trtcompile.target.target import Precision
from trtcompile.torch_internals import autocast_disabled, pytree
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.compare import FLOAT32_PRECISION, difference
from trtcompile.trials.indices import BadIndex, CheckedIndices
from trtcompile.trials.interpreter import Step, run_graph
from trtcompile.trials.jitter import is_float, precision_of
from trtcompile.trials.samples import samples

#: The trace runs the model's own kernels, but may pick another where an axis has size 1.
_ULPS = 4


#: A profile, and sizes within it.
Place = tuple[int, Point]


class _Differs(Exception):
    """The model runs, and the trace does something else."""


class _Fails(Exception):
    """The model itself does not run."""


@dataclass
class Assumptions:
    """Decides each guard from the profiles if it can, and else runs the trace beside the model."""

    graph: fx.Graph
    table: ProfileTable
    symbols: Symbols
    device: torch.device
    precision: Precision
    #: What the user gave for each input.
    declared: Sequence[Any]
    #: Runs the original model, if there is one, on flat inputs and leaves it unchanged.
    #: Returns its flat outputs, then the new values of the named buffers.
    eager: Callable[[Sequence[Any], Sequence[str]], list[Any]] | None
    #: Filled by `check`: the nodes whose results are, at some size, not shaped as traced.
    misshapen: dict[fx.Node, str] = field(default_factory=dict)
    _probed: dict[tuple[int, ...], Exception | None] = field(default_factory=dict)

    def check(self, guards: Sequence[Guard], strict: bool) -> list[Condition]:
        """Returns the guards that calls must be checked against.

        Under `strict`, a guard that excludes part of a profile is an error instead.
        """
        symbols, conditions = self.symbols, []
        doubts: dict[Any, list[Place]] = {}
        for guard in guards:
            if not symbols.knows(guard.expr) or symbols.decide(expr := symbols.expr(guard.expr)):
                continue
            failures = list(self._failures(expr))
            # Guards from torch's own shape inference rarely change the graph. Where one fails, run
            # the model and the trace and compare, instead of rejecting the profile.
            is_branch = guard.origin and not (self.eager and excludes_only_0_or_1(expr))
            if not failures or (is_branch and not strict):
                conditions.append(Condition(symbols.formula(expr), str(expr)))
            elif is_branch:
                raise self._error(*failures[0], f"the model needs {expr} (from {guard.origin})")
            else:
                doubts[expr] = [failures[0], failures[-1]]
        for symbol, size in itertools.product(symbols.ranges, (0, 1)):
            doubts.setdefault(sympy.Ne(symbol, size), []).extend(self._places_with(symbol, size))
        for expr, places in doubts.items():
            if not (refutation := self._refute(expr, places)):
                continue
            place, cause = refutation
            if strict:
                raise self._error(*place, f"{cause}; the trace needs {expr}") from cause.__cause__
            conditions.append(Condition(symbols.formula(expr), f"{expr}, or else {cause}"))
        return conditions

    def _failures(self, expr: Any) -> Iterator[Place]:
        for profile in range(len(self.table.names)):
            points = self.symbols.counterexamples(expr, profile)
            best = self.symbols.corner(profile, "opt")
            yield from self._within(profile, [best | point for point in points[:32] + points[-32:]])

    def _places_with(self, symbol: sympy.Symbol, size: int) -> Iterator[Place]:
        """The symbol at this size, with the others at each corner of each profile.

        Models often need sizes to be equal without tying them, so symbols that have the same
        ranges also go to that size together: all of them, and all but one.
        """
        ranges = self.symbols.ranges
        alike = [other for other in ranges if ranges[other] == ranges[symbol] and other != symbol]
        groups = [alike, [], *([t for t in alike if t != left] for left in alike)]
        for profile, which in itertools.product(range(len(self.table.names)), CORNERS):
            corner = self.symbols.corner(profile, which)
            points = [corner | dict.fromkeys([symbol, *group], size) for group in groups]
            yield from self._within(profile, points)

    def _within(self, profile: int, points: list[Point]) -> Iterator[Place]:
        return ((profile, p) for p in points if self.table.holds(self.symbols.shapes(p), profile))

    def _refute(self, expr: Any, places: list[Place]) -> tuple[Place, Exception] | None:
        """A place where the trace is not the model, or where the model does not run.

        At size 0 or 1 the model itself may reject some combinations of sizes. Accept that if one
        combination works. A wrong result is never accepted.
        """
        outcomes = [(place, self._probe(place[1])) for place in places]
        problems = [(place, problem) for place, problem in outcomes if problem]
        wrong = [pair for pair in problems if isinstance(pair[1], _Differs)]
        excused = excludes_only_0_or_1(expr) and len(problems) < len(places)
        return next(iter(wrong or (() if excused else problems)), None)

    def _probe(self, point: Point) -> Exception | None:
        if (key := tuple(point.values())) not in self._probed:
            shapes = self.symbols.shapes(point)
            both = (samples(self.table, shapes, self.declared, self.device) for _ in range(2))
            for inputs, same_inputs in zip(*both, strict=True):
                try:
                    self._compare(point, inputs, same_inputs)
                    self._probed[key] = None
                except (_Differs, _Fails) as problem:
                    self._probed[key] = problem
                    if isinstance(problem, _Fails) or isinstance(problem.__cause__, BadIndex):
                        continue  # other integers and masks may do
                break
        return self._probed[key]

    def _compare(self, point: Point, inputs: list[Any], same_inputs: list[Any]) -> None:
        precision = 0.0  # a float32 result is no more precise than the steps that led to it

        def observed(node: fx.Node, args: Any, kwargs: Any) -> Any:
            nonlocal precision
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            for x in filter(is_float, pytree.tree_leaves(result)):
                precision = max(precision, precision_of(node.target, x, self.precision))
            if not self._is_as_traced(node, result, point):
                self.misshapen[node] = f"a size is not as traced when {_describe(point)}"
            return result

        expected = None
        if self.eager:
            buffers = [str(node.target) for node in filter(facts.is_state, self.graph.nodes)]
            with self._trying("the model", _Fails):
                expected = [*self.eager(same_inputs, buffers), *same_inputs]
        actual = self._run_trace(point, inputs, observed)
        if expected is None:
            return
        if len(actual) != len(expected):
            raise _Differs("the model takes another branch, with other outputs")
        pairs = zip(actual, expected, strict=True)
        found = next(filter(None, (difference(*pair, _ULPS, precision) for pair in pairs)), None)
        if found and precision > FLOAT32_PRECISION:  # rounding adds up over many layers
            rerun = functools.partial(self._run_trace, point, inputs)
            found = Baseline(actual, rerun, self.precision, self.device, expected).violation(actual)
        if found:
            raise _Differs(f"the model takes another branch: the trace gives {found}")

    def _run_trace(self, point: Point, inputs: list[Any], step: Step) -> list[Any]:
        """The outputs, the buffers, and copies of the inputs as the run left them."""
        inputs, written = pytree.tree_map_only(torch.Tensor, torch.clone, inputs), {}

        def recorded(node: fx.Node, args: Any, kwargs: Any) -> Any:
            result = step(node, args, kwargs)
            if node.target is kinds.aten.copy_.default:
                written[node.args[0]] = result
            return result

        with self._trying("the trace", _Differs if self.eager else _Fails), autocast_disabled():
            outputs = run_graph(self.graph, inputs, self.symbols, point, recorded)
        return [*outputs, *(written[n] for n in filter(facts.is_state, self.graph.nodes)), *inputs]

    def _is_as_traced(self, node: fx.Node, result: Any, point: Point) -> bool:
        traced, symbols = _sizes(node.meta.get("val", result)), self.symbols
        return not all(map(symbols.knows, traced)) or _sizes(result) == [
            evaluate(symbols.expr(n), point) if isinstance(n, SYMBOLIC) else n for n in traced
        ]

    @contextmanager
    def _trying(self, what: str, failure: type[Exception]) -> Iterator[None]:
        """Also restores the random generators, so that both sides draw the same numbers."""
        gpus = [self.device] if self.device.type == "cuda" else []
        # Only if there is a need: other threads would draw the same numbers twice as well.
        draws = any(map(kinds.is_random, self.graph.nodes))
        try:
            with torch.random.fork_rng(gpus, enabled=draws), CheckedIndices():
                yield
        except Exception as error:
            raise failure(f"{what} fails ({error})") from error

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
