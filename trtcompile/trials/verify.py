"""`verify=True`: compares a compiled model with eager, and finds the op that makes them differ.

How far two right results may be apart depends on the model, so that is measured: the model runs
again with a rounding error added to each op's result.
"""

import contextlib
import dataclasses
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact
from trtcompile.artifact.program import Runnable
from trtcompile.compiler.engines import build_engine, convert
from trtcompile.compiler.job import Job
from trtcompile.compiler.pipeline import lower, partition
from trtcompile.errors import TrtCompileError, TrtCompileWarning
from trtcompile.graph import facts, kinds, origins
from trtcompile.graph.kinds import aten
from trtcompile.partition.split import Stage
from trtcompile.profiles.input import CORNERS, profile_label
from trtcompile.profiles.symbols import SYMBOLIC, Point, evaluate
from trtcompile.runtime.placement import Placement
from trtcompile.torch_internals import autocast_disabled, pytree
from trtcompile.trials.compare import difference
from trtcompile.trials.jitter import Jitter, distance, precision_of
from trtcompile.trials.samples import BadIndex, CheckedIndices, run_graph, samples

#: Units in the last place that an output may always be off by, and that one op may add.
_OUTPUT_ULPS, _OP_ULPS = 4, 8
_JITTERED_RUNS = 3
_STEPS = {aten.floor, aten.ceil, aten.round, aten.trunc, aten.sign, aten.floor_divide}
_STEPS |= {aten.remainder, aten.fmod, aten.frac}
_SORTS = {aten.sort, aten.topk}

#: From a model's flat inputs to its outputs, then the new values of its buffers.
Run = Callable[[list[Any]], list[Any]]


class Mismatch(TrtCompileError):
    """A compiled model does not compute what the original does."""


@dataclass
class Verifier:
    """Runs an artifact at the corners of each profile."""

    job: Job
    artifact: Artifact
    #: As in `Assumptions`.
    declared: Sequence[Any]
    eager: Callable[[Sequence[Any], Sequence[str]], list[Any]] | None

    def __post_init__(self) -> None:
        self.symbols, self.traced = self.job.symbols, self.job.graph
        self.lowered = lower(self.job, self.artifact.choices)
        self.placement = Placement(self.job.device, self.job.options)
        self.executors = list(map(self.placement.executor, self.artifact.engines))

    def check(self) -> None:
        table, device = self.job.table, self.job.device
        for profile in range(len(table.names)):
            corners = {which: self.symbols.corner(profile, which) for which in CORNERS}
            for which, point in {tuple(p.values()): (w, p) for w, p in corners.items()}.values():
                shapes = self.symbols.shapes(point)
                given = ", ".join(
                    f"{x.name} {s}" for x, s in zip(table.inputs, shapes, strict=True)
                )
                where = f"the {which} of {profile_label(table.names, profile)}, with {given}"
                tries = samples(table, shapes, self.declared, device)
                self._check_corner(tries, profile, point, where)

    def _check_corner(
        self, tries: Iterator[list[Any]], profile: int, point: Point, where: str
    ) -> None:
        failure, checked = None, None
        for inputs in tries:
            if checked and not any(map(difference, inputs, checked, [0] * len(inputs))):
                return  # the tries differ only in their integers
            try:
                self.job.table.selector(self.job.device)(inputs, profile)
                with CheckedIndices():
                    expected = self._run(self._original(point), inputs)
            except Exception as error:  # the model's own, of any kind
                failure = error
                continue
            if checked is None or all(map(_is_finite, expected)):
                self._compare(inputs, expected, profile, point, where)
                checked = inputs
        if checked is None:
            _warn(f"verify skipped {where}: the model takes no made-up input there ({failure}).")

    def _compare(
        self, inputs: list[Any], expected: list[Any], profile: int, point: Point, where: str
    ) -> None:
        options, reference = self.job.options, self._original(point)
        lowered = self._graph(self.lowered, point)
        if options.precision not in (None, torch.float32) or options.weight_dtype:
            # The user asked for other numbers than eager's, though not for infinite ones.
            reference, exact = lowered, expected
            expected = self._run(reference, inputs)
            if any(
                _is_finite(a) and not _is_finite(b) for a, b in zip(exact, expected, strict=True)
            ):
                raise Mismatch(
                    f"At {where}, {self._first_overflow(inputs, point)} overflows in "
                    f"{options.precision}. Use precision=torch.bfloat16, or leave the option out."
                )
        engines = list(map(_Recorder, self.executors))
        actual = self._run(lambda values: self._compiled(engines, profile, values), inputs)
        if not (found := self._excess(actual, expected, reference, inputs)):
            return
        problem = f"The compiled model differs from eager at {where}: it gives {found}."
        stages = [
            x for x in partition(self.job, self.artifact.choices, self.lowered)[0] if x.in_engine
        ]
        for stage, engine in zip(stages, engines, strict=False):
            try:
                culprit = self._first_wrong_op(stage, engine.inputs, profile, point)
            except TrtCompileError as error:
                raise Mismatch(f"{problem}\nThe search for the cause failed. {error}") from error
            if culprit:
                node, how = culprit
                raise Mismatch(
                    f"{problem}\nThe first node that differs is {_describe(node)}. From the same "
                    f"operands as PyTorch it gives {how}.\nFix its converter, or keep it in "
                    f"PyTorch with torch_executed_ops={{{origins.op_name(node)!r}}}."
                )
        if not any(map(_is_step, facts.calls(self.lowered))):
            traced_well = not self._excess(self._run(lowered, inputs), expected, reference, inputs)
            cause = "how TensorRT fuses them" if traced_well else "how the model was traced"
            raise Mismatch(
                f"{problem}\nEach op is right by itself, so the cause is {cause}. "
                "debug_dir shows the graphs, and torch_executed_ops splits them."
            )
        _warn(
            f"{problem} Each op is right by itself, and the model makes discrete choices from "
            "floats, which ties or rounding can tip."
        )

    def _excess(
        self, actual: list[Any], expected: list[Any], reference: Run, inputs: list[Any]
    ) -> str | None:
        """How the first result differs that does so by more than rounding explains."""
        pairs = enumerate(zip(actual, expected, strict=True))
        suspects = {i: how for i, pair in pairs if (how := difference(*pair, _OUTPUT_ULPS))}
        for seed in range(_JITTERED_RUNS):
            if not suspects:
                break
            with contextlib.suppress(BadIndex):
                with CheckedIndices(), Jitter(seed, self.job.target.precision):
                    noisy = self._run(reference, inputs)
                for i in list(suspects):
                    allowed = 2 * distance(noisy[i], expected[i])
                    if distance(actual[i], expected[i]) <= allowed < math.inf:
                        del suspects[i]
        return next(iter(suspects.values()), None)

    def _first_wrong_op(
        self, stage: Stage, inputs: list[Any], profile: int, point: Point
    ) -> tuple[fx.Node, str] | None:
        """Builds the stage with every node as an output, and redoes each op on those values.

        So no op is blamed for an error that it was handed.
        """
        symbols, options = self.symbols, dataclasses.replace(self.job.options, cache=False)
        job = dataclasses.replace(self.job, options=options)
        exposed = [node for node in stage.calls if isinstance(node.meta["val"], torch.Tensor)]
        net = convert(job, self.artifact.choices, stage, exposed)
        engine = Placement(job.device, options).executor(build_engine(job, "verify", stage, net))
        values = dict(zip(stage.inputs, inputs, strict=False))
        sizes = [evaluate(size, point) for size in net.size_inputs]
        results = engine.run([*_copies(list(values.values())), *sizes], profile)
        computed = dict(zip(exposed, results, strict=True))

        def resolve(argument: Any) -> Any:
            if isinstance(argument, SYMBOLIC):
                return evaluate(symbols.expr(argument), point)
            if not isinstance(argument, fx.Node):
                return argument
            return values[argument] if argument in values else facts.constant(argument)

        for node in stage.calls:
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), resolve)
            with autocast_disabled():
                wanted = node.target(*args, **kwargs)  # type: ignore[operator]
            values[node] = computed.get(node, wanted)
            op: Any = node.args[0] if node.target is operator.getitem else node
            if (given := computed.get(node)) is None:
                continue
            if kinds.packet(op.target) in _SORTS and node.args[1] == 1:
                # Equal elements may come in any order, so compare what the indices point at.
                source, axis = (resolve(facts.arguments(op)[key]) for key in ("self", "dim"))
                if ((given >= 0) & (given < (source.shape or (1,))[axis])).all():
                    given, wanted = source.gather(axis, given), source.gather(axis, wanted)
            allowed = job.target.precision
            coarser = precision_of(op.target, wanted, allowed) / precision_of(None, wanted, allowed)
            if how := difference(given, wanted, _OP_ULPS * coarser):
                return op, how
        return None

    def _first_overflow(self, inputs: list[Any], point: Point) -> str:
        found: list[fx.Node] = []

        def observe(node: fx.Node, result: Any) -> None:
            # A mask holds -inf on purpose.
            if torch.is_tensor(result) and result.is_floating_point() and not found:
                found.extend([node] * bool((result.isnan() | result.isposinf()).any()))

        with autocast_disabled():
            run_graph(self.lowered, _copies(inputs), self.symbols, point, observe)
        return _describe(found[0]) if found else "a result"

    def _run(self, run: Run, inputs: list[Any]) -> list[Any]:
        """All that a call changes. Every call draws the same random numbers."""
        device, copies = self.job.device, _copies(inputs)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return [*run(copies), *copies]

    def _original(self, point: Point) -> Run:
        if (eager := self.eager) is None:
            return self._graph(self.traced, point)
        return lambda inputs: eager(inputs, self.artifact.program.state)

    def _graph(self, graph: fx.Graph, point: Point) -> Run:
        def run(inputs: list[Any]) -> list[Any]:
            state = {n.target: facts.buffer[n] for n in graph.nodes if facts.is_state(n)}

            def observe(node: fx.Node, result: Any) -> None:
                if node.target is aten.copy_.default and facts.is_state(node.all_input_nodes[0]):
                    state[node.all_input_nodes[0].target] = result

            with autocast_disabled():
                outputs = run_graph(graph, inputs, self.symbols, point, observe)
            return [*outputs, *(state[name] for name in self.artifact.program.state)]

        return run

    def _compiled(self, engines: Sequence[Any], profile: int, inputs: list[Any]) -> list[Any]:
        state = [x.clone() for x in self.artifact.state]
        with autocast_disabled():
            return [*self.artifact.program.run(engines, profile, (*inputs, *state)), *state]


class _Recorder:
    """A `Runnable` that keeps the inputs of its latest call."""

    def __init__(self, engine: Runnable) -> None:
        self._engine = engine
        self.inputs: list[Any] = []

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        self.inputs = _copies(list(inputs))
        return self._engine.run(inputs, profile)


def _copies(values: list[Any]) -> list[Any]:
    return pytree.tree_map_only(torch.Tensor, torch.clone, list(values))


def _is_finite(value: Any) -> bool:
    return not torch.is_tensor(value) or bool(value.isfinite().all())


def _is_step(node: fx.Node) -> bool:
    """Whether the smallest change of a float operand can change the result by much."""
    if not any(x.is_floating_point() for s in node.all_input_nodes for x in facts.tensors(s)):
        return False
    discrete = any(not x.is_floating_point() for x in facts.tensors(node))
    return discrete or kinds.packet(node.target) in _STEPS


def _describe(node: fx.Node) -> str:
    module = f" in module {path!r}" if (path := origins.module_path(node)) else ""
    return f"{node.name!r}{module}, {origins.describe(node)}"


def _warn(message: str) -> None:
    warnings.warn(message, TrtCompileWarning, stacklevel=2)
