"""Expands one op into simpler ones, by tracing torch's decomposition of it."""

import logging
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import sympy
import torch
from torch import fx

from trtcompile.errors import Unsupported
from trtcompile.graph import editing, facts, kinds
from trtcompile.lowering.folding import fold_constants
from trtcompile.lowering.functional import make_functional
from trtcompile.profiles.symbols import SYMBOLIC, Symbols, excludes_only_0_or_1
from trtcompile.torch_internals import (
    FakeTensor,
    TorchDispatchMode,
    answering_guards,
    decomposition_table,
    enable_python_dispatcher,
    is_composite,
    pytree,
    unset_fake_temporarily,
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
    recorder = _Recorder(node)
    with mode, enable_python_dispatcher(), torch.no_grad(), _no_new_guards(mode.shape_env, symbols):
        operands = {source: recorder.declare(source) for source in node.all_input_nodes}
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
    recorder.graph.output(recorder.to_nodes(result))
    return recorder.graph


class _Recorder(TorchDispatchMode):
    """Appends each op to a graph. Sizes stay inline, so this is far lighter than `make_fx`."""

    def __init__(self, origin: fx.Node) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._origin = origin
        self._nodes: dict[int, fx.Node] = {}  # by id of the fake tensor, which its node keeps alive

    def declare(self, source: fx.Node) -> torch.Tensor:
        node = self.graph.create_node(
            "placeholder" if facts.constant(source) is None else "get_attr", source.name
        )
        if node.op == "get_attr":
            facts.constant[node] = facts.constant[source]
        # A fresh tensor, because two nodes may share one fake, and contiguous as in an engine.
        like = source.meta["val"]
        self._track(node, fake := torch.empty(like.shape, dtype=like.dtype, device=like.device))
        return fake

    def to_nodes(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._node, tree)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        leaves = pytree.tree_leaves(result)
        if any(isinstance(x, torch.Tensor) for x in leaves):
            self._track(
                editing.add_call(self.graph, op, *self.to_nodes((args, kwargs or {}))), result
            )
        elif torch.Tag.data_dependent_output in op.tags and isinstance(result, SYMBOLIC):
            raise Unsupported("the decomposition reads tensor data")
        return result

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes and not isinstance(tensor, FakeTensor):
            node = self.graph.create_node("get_attr", "literal")  # from torch.tensor(...)
            with unset_fake_temporarily():
                node.meta["val"] = editing.fake_mode(self._origin).from_tensor(tensor)
            facts.constant[node], self._nodes[id(tensor)] = tensor, node
        return self._nodes[id(tensor)]

    def _track(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        editing.inherit_origin(node, self._origin)
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)] = node
        elif value is not None:
            for index, item in enumerate(value):
                self._track(self.graph.call_function(operator.getitem, (node, index)), item)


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
