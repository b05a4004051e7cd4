"""Rules for the layers at the boundary of a loop, and the step that runs a whole loop."""

import collections
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trtcompile.errors import TrtCompileError
from trtcompile.reference.rules import Rule, require, rule
from trtcompile.reference.steps import Step

Run = Callable[[Step, dict[str, Tensor]], None]


@rule("TRIP_LIMIT", "ITripLimitLayer")
def trip_limit(limit: Tensor, *, kind: str) -> int:
    require(kind == "COUNT", "only counted loops have reference values")
    return int(limit)


@rule("ITERATOR", "IIteratorLayer")
def iterator(x: Tensor, *, axis: int, reverse: bool) -> Sequence[Tensor]:
    return x.unbind(axis)[:: -1 if reverse else 1]


@rule("RECURRENCE", "IRecurrenceLayer")
def recurrence(first: Tensor, following: Tensor) -> Tensor:
    require(first.shape == following.shape, "a recurrence must keep its shape")
    return following


@rule("LOOP_OUTPUT", "ILoopOutputLayer")
def loop_output(rows: list[Tensor], length: Tensor, *, kind: str, axis: int) -> Tensor:
    require(len(rows) == length, "only an output as long as its loop has reference values")
    return torch.stack(rows[:: -1 if kind == "REVERSE" else 1], axis)


class _Loop:
    """Computes the outputs of a loop from the tensors that it reads from outside."""

    def __init__(self, steps: list[Step], run: Run) -> None:
        self._run, self._body = run, [step for step in steps if not step.loop]
        self._limits, self._iterators, self._recurrences, self._ends = (
            [step for step in steps if step.layer_type == kind]
            for kind in ("TRIP_LIMIT", "ITERATOR", "RECURRENCE", "LOOP_OUTPUT")
        )
        read = {name for step in steps for name in step.arguments if isinstance(name, str)}
        self._reads = sorted(read - {output.name for step in steps for output in step.outputs})

    def as_step(self, name: str) -> Step:
        whole = Rule(self, "ILoop", fp32=False, inputs=(), attributes=(), variadic=True)
        outputs = [step.outputs[0] for step in self._ends]
        return Step("LOOP", f"Loop '{name}'", whole, [*self._reads], {}, outputs)

    def __call__(self, *operands: Tensor) -> list[Tensor]:
        values = dict(zip(self._reads, operands, strict=True))

        def given(step: Step) -> Tensor:
            return values[step.arguments[0]]

        count = min(trip_limit(given(step), **step.attributes) for step in self._limits)
        rows = {s.outputs[0].name: iterator(given(s), **s.attributes) for s in self._iterators}
        values |= {step.outputs[0].name: given(step) for step in self._recurrences}
        history = []
        for index in range(count):
            values |= {name: each[index] for name, each in rows.items()}
            for step in self._body:
                self._run(step, values)
            history.append([given(step) for step in self._ends])
            values |= {
                step.outputs[0].name: recurrence(*(values[name] for name in step.arguments))
                for step in self._recurrences
            }
        return [
            given(step)
            if step.attributes["kind"] == "LAST_VALUE"
            else loop_output([x[i] for x in history], values[step.arguments[1]], **step.attributes)
            for i, step in enumerate(self._ends)
        ]


def fold_loops(steps: list[Step], run: Run) -> list[Step]:
    """Puts one step for each loop in place of its boundary layers and all that lie between."""
    inside: dict[str, str] = {}  # the loop of each tensor that changes from one trip to the next
    members: dict[str, list[Step]] = collections.defaultdict(list)
    order: list[Step | str] = []
    for step in steps:
        loops = {inside.get(name, "") for name in step.arguments if isinstance(name, str)}
        if not (loops := (loops | {step.loop}) - {""}):
            order.append(step)
            continue
        if len(loops) > 1:
            raise TrtCompileError("The reference runtime cannot nest loops. Run it on a GPU.")
        members[loop := loops.pop()].append(step)
        if step.layer_type != "LOOP_OUTPUT":
            inside |= {output.name: loop for output in step.outputs}
        elif loop not in order:
            order.append(loop)
    return [_Loop(members[x], run).as_step(x) if isinstance(x, str) else x for x in order]
