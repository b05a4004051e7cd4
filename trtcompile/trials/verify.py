"""`verify=True`: compares a whole compiled model with eager, once each engine has passed alone.

What this adds to the engines' own checks is the trace, the lowering and the program between them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.artifact import Artifact
from trtcompile.caller import warn
from trtcompile.compiler.job import Job
from trtcompile.compiler.passes import lower
from trtcompile.errors import Mismatch
from trtcompile.graph import facts, kinds, origins
from trtcompile.profiles.input import CORNERS, profile_label
from trtcompile.profiles.symbols import Point
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.torch_internals import autocast_disabled, pytree
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.indices import CheckedIndices
from trtcompile.trials.interpreter import Step, call, run_nodes
from trtcompile.trials.samples import samples

#: Runs the original model on flat inputs. Returns its flat outputs, then the named buffers.
Eager = Callable[[Sequence[Any], Sequence[str]], list[Any]]


class Verifier:
    """Each run gives the outputs, the buffers, and the inputs as the call left them."""

    def __init__(self, job: Job, artifact: Artifact, eager: Eager | None) -> None:
        self._job, self._artifact, self._eager = job, artifact, eager
        self._lowered = lower(job, artifact.choices)
        options = dataclasses.replace(
            job.options, auto_select_profiles=True, refuse_new_shapes=False
        )
        self._module = CompiledModule(artifact, Placement(job.device, options))

    def check(self) -> None:
        table, symbols = self._job.table, self._job.symbols
        for profile in range(len(table.names)):
            corners = {which: symbols.corner(profile, which) for which in CORNERS}
            for which, point in {tuple(p.values()): (w, p) for w, p in corners.items()}.values():
                shapes = zip(table.inputs, symbols.shapes(point), strict=True)
                given = ", ".join(f"{spec.name} {shape}" for spec, shape in shapes)
                where = f"the {which} of {profile_label(table.names, profile)}, with {given}"
                self._check_corner(profile, point, where)

    def _check_corner(self, profile: int, point: Point, where: str) -> None:
        job, failure = self._job, None
        examples = [job.examples.get(node.name) for node in job.graph.find_nodes(op="placeholder")]
        is_checked = False
        for inputs in samples(job.table, job.symbols.shapes(point), examples, job.device):
            try:
                job.table.selector(job.device)(inputs, profile)
                expected = self._run_original(inputs, point)
            except Exception as error:  # the model's own, of any kind
                failure = error
                continue
            self._compare(inputs, expected, profile, point, where)
            is_checked = True
        if not is_checked:
            message = f"verify skipped {where}: the model takes no made-up input there ({failure})."
            warn(message)

    def _compare(
        self, inputs: list[Any], expected: list[Any], profile: int, point: Point, where: str
    ) -> None:
        job, options = self._job, self._job.options
        lowered = self._run_graph(self._lowered, inputs, point)
        if len(lowered) != len(expected):
            raise Mismatch(f"At {where}, the model has other outputs than its trace.")
        if options.precision not in (None, torch.float32) or options.weight_dtype:
            # The user asked for other numbers than eager's, though not for infinite ones.
            if any(_is_finite(a) > _is_finite(b) for a, b in zip(expected, lowered, strict=True)):
                raise Mismatch(
                    f"At {where}, {self._first_overflow(inputs, point)} overflows in "
                    f"{options.precision}. Use precision=torch.bfloat16, or leave the option out."
                )
            expected = lowered
        baseline = Baseline(
            lowered,
            lambda jitter: self._run_graph(self._lowered, inputs, point, jitter),
            job.target.precision,
            job.device,
            expected,
        )
        if found := baseline.violation(self._run(lambda x: self._compiled(x, profile), inputs)):
            cause = "how the model was traced" if baseline.violation(lowered) else "in the engines"
            raise Mismatch(
                f"The compiled model differs from eager at {where}: it gives {found}.\n"
                f"Each engine passed on other inputs, and the cause is {cause}. "
                "debug_dir shows the graphs, and torch_executed_ops splits them."
            )

    def _first_overflow(self, inputs: list[Any], point: Point) -> str:
        found: list[fx.Node] = []

        def watching(node: fx.Node, args: Any, kwargs: Any) -> Any:
            result = call(node, args, kwargs)
            is_float = torch.is_tensor(result) and result.is_floating_point()
            if is_float and (result.isnan() | result.isposinf()).any():  # a mask holds -inf
                found.append(node)
            return result

        self._run_graph(self._lowered, inputs, point, watching)
        return origins.locate(found[0]) if found else "a result"

    def _run_original(self, inputs: list[Any], point: Point) -> list[Any]:
        if (eager := self._eager) is None:
            return self._run_graph(self._job.graph, inputs, point)
        with CheckedIndices():
            return self._run(lambda values: eager(values, self._artifact.program.state), inputs)

    def _run_graph(
        self, graph: fx.Graph, inputs: list[Any], point: Point, step: Step = call
    ) -> list[Any]:
        def run(values: list[Any]) -> list[Any]:
            buffers = {n.target: n for n in graph.find_nodes(op="get_attr") if facts.is_state(n)}
            given = dict(zip(graph.find_nodes(op="placeholder"), values, strict=True))
            given |= {node: facts.buffer[node].clone() for node in buffers.values()}
            outputs: Any = graph.output_node().args[0]
            results = [*outputs, *(buffers[name] for name in self._artifact.program.state)]
            with CheckedIndices(), autocast_disabled():
                return run_nodes(facts.calls(graph), given, results, self._job.symbols, point, step)

        return self._run(run, inputs)

    def _compiled(self, inputs: list[Any], profile: int) -> list[Any]:
        state = {name: x.clone() for name, x in self._artifact.state.items()}
        return [*self._module.run_flat(inputs, profile, state), *state.values()]

    def _run(self, run: Callable[[list[Any]], list[Any]], inputs: list[Any]) -> list[Any]:
        """On copies of the inputs. Every run draws the same random numbers."""
        device, copies = self._job.device, pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
        draws = any(map(kinds.is_random, self._job.graph.nodes))
        with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=draws):
            return [*run(copies), *copies]


def _is_finite(value: Any) -> bool:
    return not torch.is_tensor(value) or bool(value.isfinite().all())
