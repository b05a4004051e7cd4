"""What the runtime must do to a program's outputs to make them eager's."""

import collections
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.layouts import Layout, order_of
from trtcompile.artifact.padding import Cut
from trtcompile.compiler.job import Job
from trtcompile.graph import aliasing, facts, kinds
from trtcompile.profiles.symbols import SYMBOLIC, evaluate


def cuts(job: Job) -> tuple[Cut, ...]:
    """The sizes of the model's outputs that follow an axis with buckets."""
    symbols, bucketed = job.symbols, {symbol for ladder in job.ladders for symbol in ladder}
    outputs: Any = job.graph.output_node().args[0]
    found = []
    for index, output in enumerate(outputs if bucketed else ()):
        value = output.meta["val"] if isinstance(output, fx.Node) else output
        for axis, size in enumerate(value.shape) if torch.is_tensor(value) else [(None, value)]:
            is_known = isinstance(size, SYMBOLIC) and symbols.knows(size)
            if is_known and symbols.expr(size).free_symbols & bucketed:
                found.append(Cut(index, axis, symbols.formula(symbols.expr(size))))
    return tuple(found)


def layouts(job: Job) -> tuple[Layout, ...]:
    """Of the outputs that share no memory. Those that do are views that PyTorch makes."""
    symbols, outputs = job.symbols, list[Any](job.graph.output_node().args[0])  # type: ignore[arg-type]
    largest = {symbol: max(r.max for r in ranges) for symbol, ranges in symbols.ranges.items()}
    owners = {i: [*aliasing.view_chain(x)][-1] for i, x in enumerate(outputs) if _is_dense(x)}
    sharers, found = collections.Counter(owners.values()), []
    for index, owner in owners.items():
        value = facts.traced(outputs[index])
        sizes = (*value.shape, *value.stride())
        is_fresh = owner.op == "call_function" and not kinds.is_write_back(owner)
        if not is_fresh or sharers[owner] > 1 or not all(map(symbols.knows, sizes)):
            continue
        known = [evaluate(symbols.expr(size), largest) for size in sizes]
        shape, strides = known[: value.ndim], job.strides.get(index, known[value.ndim :])
        long = [axis for axis in order_of(strides) if shape[axis] > 1]
        if long != sorted(long) and all(strides[axis] for axis in long):
            found.append(Layout(index, order_of(strides)))
    return tuple(found)


def _is_dense(output: Any) -> bool:
    value = output.meta.get("val") if isinstance(output, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.layout is torch.strided
