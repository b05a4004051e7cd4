"""Runs a trace beside its model at given sizes, on made-up inputs."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from trtcompile.graph import facts, kinds
from trtcompile.profiles.symbols import SYMBOLIC, Point, Symbols, evaluate
from trtcompile.profiles.table import ProfileTable
from trtcompile.target.target import Precision
from trtcompile.torch_internals import autocast_disabled, pytree
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.compare import FLOAT32_PRECISION, difference
from trtcompile.trials.indices import BadIndex, CheckedIndices
from trtcompile.trials.interpreter import Step, run_graph
from trtcompile.trials.jitter import is_float, precision_of
from trtcompile.trials.samples import samples
from trtcompile.trials.verify import Eager

#: The trace runs the model's own kernels, but may pick another where an axis has size 1.
_ULPS = 4
_PRODUCTS = kinds.packets("mm addmm bmm baddbmm convolution")


class Differs(Exception):
    """The model runs, and the trace does something else."""


class Fails(Exception):
    """The model itself does not run."""


@dataclass
class Prober:
    """Runs a trace and its model at given sizes, and caches the outcome for each."""

    graph: fx.Graph
    table: ProfileTable
    symbols: Symbols
    device: torch.device
    precision: Precision
    #: What the user gave for each input.
    declared: Sequence[Any]
    #: The original model, unless only its `ExportedProgram` is left.
    eager: Eager | None
    #: The nodes whose results were not shaped as traced, each with a point at which that was so.
    misshapen: list[tuple[fx.Node, Point]] = field(default_factory=list)
    _outcomes: dict[Any, Exception | None] = field(default_factory=dict)

    def probe(self, point: Point, with_trace: bool = True) -> Exception | None:
        """`Fails`, `Differs`, or None if all is well."""
        if (key := (*point.values(), with_trace)) not in self._outcomes:
            self._outcomes[key] = self._outcome(point, with_trace)
        return self._outcomes[key]

    def _outcome(self, point: Point, with_trace: bool) -> Exception | None:
        # Two branches agree too easily on integers that are all 1, so those get a second try.
        has_integers = any(x.dtype and not x.dtype.is_floating_point for x in self.table.inputs)
        wanted = 2 if has_integers and with_trace and self.eager else 1
        passes, failure = 0, None
        for inputs in samples(self.table, self.symbols.shapes(point), self.declared, self.device):
            try:
                expected = self._run_model(inputs)
                if with_trace:
                    self._compare(point, inputs, expected)
            except (Differs, Fails) as problem:
                if isinstance(problem, Differs) and not isinstance(problem.__cause__, BadIndex):
                    return problem
                failure = problem  # other integers and masks may do
            else:
                passes += 1
                if passes == wanted:
                    break
        return None if passes else failure

    def _run_model(self, inputs: list[Any]) -> list[Any] | None:
        if not self.eager:
            return None
        inputs = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
        with self._trying("the model", Fails):
            return [*self.eager(inputs, facts.state_names(self.graph)), *inputs]

    def _compare(self, point: Point, inputs: list[Any], expected: list[Any] | None) -> None:
        precision = 0.0  # a float32 result is no more precise than the steps that led to it

        def observed(node: fx.Node, args: Any, kwargs: Any) -> Any:
            nonlocal precision
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            for x in filter(is_float, pytree.tree_leaves(result)):
                precision = max(precision, precision_of(node.target, x, self.precision))
            if not self._is_as_traced(node, result, point):
                self.misshapen.append((node, point))
            return result

        actual = self._run_trace(point, inputs, observed)
        if expected is None:
            return
        if len(actual) != len(expected):
            raise Differs("the model takes another branch, with other outputs")
        pairs = zip(actual, expected, strict=True)
        found = next(filter(None, (difference(*pair, _ULPS, precision) for pair in pairs)), None)
        if found and precision > FLOAT32_PRECISION:  # rounding adds up over many layers
            rerun = functools.partial(self._run_trace, point, inputs)
            found = Baseline(actual, rerun, self.precision, self.device, expected).violation(actual)
        if found:
            raise Differs(f"the model takes another branch: the trace gives {found}")

    def _run_trace(self, point: Point, inputs: list[Any], step: Step) -> list[Any]:
        """The outputs, the buffers, and copies of the inputs as the run left them."""
        inputs, written = pytree.tree_map_only(torch.Tensor, torch.clone, inputs), {}

        def recorded(node: fx.Node, args: Any, kwargs: Any) -> Any:
            result = step(node, args, kwargs)
            if node.target is kinds.aten.copy_.default:
                written[node.args[0]] = result
            return result

        with self._trying("the trace", Differs if self.eager else Fails), autocast_disabled():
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
        # Only for a random model, since restoring also repeats other threads' random numbers.
        draws = any(map(kinds.is_random, self.graph.nodes))
        try:
            with torch.random.fork_rng(gpus, enabled=draws), CheckedAndQuick():
                yield
        except Exception as error:
            summary = str(error).partition("\n")[0]
            raise failure(f"{what} fails ({summary})") from error


class CheckedAndQuick(CheckedIndices):
    """Multiplies half types in float32 on the CPU, where their own kernels are far slower."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kinds.packet(op) in _PRODUCTS and args[0].is_cpu and args[0].itemsize == 2:
            dtypes = {x.dtype for x in args if isinstance(x, torch.Tensor)}
            if dtypes < {torch.float16, torch.bfloat16} and "out" not in (kwargs or {}):
                widened = pytree.tree_map_only(torch.Tensor, torch.Tensor.float, args)
                return op(*widened, **(kwargs or {})).to(args[0].dtype)
        return super().__torch_dispatch__(op, types, args, kwargs)


def _sizes(value: Any) -> list[Any]:
    """The extents of each tensor, closed by -1, and each plain number."""
    leaves = [x for x in pytree.tree_leaves(value) if x is not None]
    return [n for x in leaves for n in ((*x.shape, -1) if isinstance(x, torch.Tensor) else (x,))]
