"""Expands one op into simpler ones, by tracing torch's decomposition of it."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import sympy
import torch
from torch import fx

from trtcompile.errors import Unsupported
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.tracing import Recorder
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.functional import make_functional
from trtcompile.profiles.expressions import excludes_only_0_or_1
from trtcompile.profiles.symbols import Symbols
from trtcompile.torch_internals import (
    TorchDispatchMode,
    answering_guards,
    decomposition_table,
    enable_python_dispatcher,
    is_composite,
    pytree,
)

log = logging.getLogger(__name__)

_UNSAFE_VIEW = kinds.aten._unsafe_view.default
_core_ops = facts.Fact[list[Any]]("core_ops")


def expansions(node: fx.Node, symbols: Symbols) -> Iterator[fx.Graph]:
    """Graphs that compute the same as `node` from its inputs that are not constants."""
    op: Any = node.target
    composite = op.decompose if is_composite(op) else None
    for decomposition in filter(None, (composite, decomposition_table.get(op))):
        try:
            graph = _trace(node, decomposition, symbols)
            functional = make_functional(graph)
        except Exception as error:  # decompositions refuse arguments with every kind of error
            log.debug("cannot decompose %s: %s", op, error)
            continue
        if functional:
            editing.remove_dead(graph)
            fold_constants(graph)
            yield graph


def core_ops(node: fx.Node) -> list[Any]:
    """The ops that a composite op stands for, as `convolution` for `conv2d`; else none.

    Views count only where they are all there is to it.
    """
    op: Any = node.target
    if not kinds.is_core(node) or not is_composite(op) or kinds.mutates(node):
        return []
    if _core_ops(node) is None:
        listener = _Listener()
        with suppress(Exception), editing.retracing(node), listener:
            op.decompose(*facts.traced(node.args), **facts.traced(node.kwargs))
        working = [x for x in listener.ops if not x.is_view and x is not _UNSAFE_VIEW]
        _core_ops[node] = working or listener.ops
    return _core_ops[node]


class _Listener(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "aten":
            self.ops.append(op)
        return op(*args, **(kwargs or {}))


def _trace(node: fx.Node, decomposition: Callable[..., Any], symbols: Symbols) -> fx.Graph:
    mode = editing.fake_mode(node)
    graph = fx.Graph()
    recorder = Recorder(graph, node)
    with mode, enable_python_dispatcher(), torch.no_grad(), _no_new_guards(mode.shape_env, symbols):
        operands = {source: _declare(graph, recorder, source) for source in node.all_input_nodes}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), operands.get)
        with recorder:
            result = decomposition(*args, **kwargs)
    if result is NotImplemented:
        raise Unsupported("the decomposition does not cover these arguments")
    if not isinstance(result, torch.Tensor):
        used = facts.used_outputs(node)
        result = [x if index in used else None for index, x in enumerate(result)]
    pairs = zip(pytree.tree_leaves(result), pytree.tree_leaves(node.meta["val"]), strict=False)
    if any(x is not None and (x.dtype, x.ndim) != (y.dtype, y.ndim) for x, y in pairs):
        raise Unsupported("the decomposition gives another result than the op")
    graph.output(recorder.to_nodes(result))
    return graph


def _declare(graph: fx.Graph, recorder: Recorder, source: fx.Node) -> torch.Tensor:
    value, like = facts.constant(source), source.meta["val"]
    node = graph.create_node("placeholder" if value is None else "get_attr", source.name)
    if value is not None:
        facts.constant[node] = value
    # A fresh tensor, because two nodes may share one fake, and contiguous as in an engine.
    node.meta["val"] = torch.empty(like.shape, dtype=like.dtype, device=like.device)
    return recorder.track(node, node.meta["val"])


def _no_new_guards(shape_env: Any, symbols: Symbols) -> AbstractContextManager[None]:
    """Answers questions about sizes from the profiles, so as not to narrow what the graph takes."""

    def answer(question: sympy.Basic) -> Any:
        if (ours := symbols.expr(question)).is_number:
            return ours
        if isinstance(ours, sympy.logic.boolalg.Boolean) and not ours.is_Symbol:
            if (verdict := symbols.decide(ours)) is not None:
                return sympy.true if verdict else sympy.false
            if excludes_only_0_or_1(~ours) or excludes_only_0_or_1(ours):
                # Such a branch is a shortcut for size 0 or 1, and the general path is right too.
                return sympy.sympify(excludes_only_0_or_1(ours))
        raise Unsupported(f"the decomposition depends on {ours}")

    return nullcontext() if shape_env is None else answering_guards(shape_env, answer)
