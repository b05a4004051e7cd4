"""Reads and edits what `torch.export` made: programs, their nodes and their symbolic sizes."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx


def with_graph(program: Any, graph: fx.Graph) -> Any:
    """A copy of an `ExportedProgram` that has another graph with the same signature."""
    result = copy.copy(program)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    result._graph_module.meta.update(program.graph_module.meta)
    return result


def without_effect_tokens(program: Any) -> Any:
    """A second trace orders the ops with effects by tokens, which are inputs and outputs too."""
    from torch.export._remove_effect_tokens_pass import _remove_effect_tokens

    if not program.graph_signature.input_tokens:
        return program
    result = with_graph(program, copy.deepcopy(program.graph))
    result._graph_signature = copy.deepcopy(program.graph_signature)
    return _remove_effect_tokens(result)


def with_constants_as_buffers(program: Any) -> Any:
    """A copy of an `ExportedProgram`. A second trace refuses writes to a plain attribute."""
    from torch.export.graph_signature import InputKind

    result = copy.copy(program)
    result._graph_signature = signature = copy.deepcopy(program.graph_signature)
    for spec in signature.input_specs:
        if spec.kind is InputKind.CONSTANT_TENSOR:
            spec.kind, spec.persistent = InputKind.BUFFER, False
    return result


def saved_guards(program: Any) -> Sequence[str]:
    """The guards of a loaded `ExportedProgram`, as Python source over the arguments `L`."""
    return getattr(program, "_guards_code", ())


def is_vmap_step(node: fx.Node) -> bool:
    """Export keeps the entry to and exit from `vmap` as calls, which a second trace removes."""
    return getattr(node.target, "__module__", "") == "torch._functorch.predispatch"


def is_buffer_assignment(node: fx.Node) -> bool:
    """Whether export appended this write for `self.buffer = new`.

    It names such a node after the overload, and a `copy_` that it traced after the op alone.
    """
    return node.target is torch.ops.aten.copy_.default and node.name.startswith("copy__default")


def original_symbol(size: torch.SymInt) -> Any:
    """The size's expression as it was created, before any guard tied it to another or fixed it."""
    return size.node._expr


@contextlib.contextmanager
def answering_guards(shape_env: Any, answer: Callable[[Any], Any]) -> Iterator[None]:
    """Sends to `answer` each question about sizes that would add a guard to `shape_env`."""

    def evaluate(question: Any, *_: Any, **__: Any) -> Any:
        known = shape_env._maybe_evaluate_static(question)
        return answer(question) if known is None else known

    shape_env.evaluate_expr = shape_env.guard_or_defer_runtime_assert = evaluate
    try:
        yield
    finally:
        del shape_env.evaluate_expr, shape_env.guard_or_defer_runtime_assert
