"""Adds, replaces and removes nodes, and gives each new one its fake value and origin."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from trtcompile.graph.facts import constant, tensors, traced
from trtcompile.graph.kinds import has_effects
from trtcompile.torch_internals import enable_python_dispatcher

_ORIGIN_KEYS = ("stack_trace", "nn_module_stack")


def substitute(node: fx.Node, value: Any) -> None:
    """Puts a value that is not a node wherever `node` is used."""
    for user in list(node.users):
        both: Any = fx.node.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = both


def remove_dead(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(
        lambda node: node.op in ("placeholder", "output") or has_effects(node)
    )


def insert_constant(before: fx.Node, value: torch.Tensor) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("get_attr", "constant", name=f"{before.name}_constant")
    node.target = node.name
    fake = fake_mode(before).from_tensor(value, static_shapes=True)
    node.meta["val"], constant[node] = fake, value
    return node


def add_call(graph: fx.Graph, target: Any, args: Any, kwargs: Any) -> fx.Node:
    """Torch 2.14 warns of symbolic sizes among a new node's arguments, so they are set later."""
    node = graph.call_function(target)
    node.args, node.kwargs = args, kwargs
    return node


def insert_call(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call with the same origin in the user's code as `before`."""
    with before.graph.inserting_before(before):
        node = add_call(before.graph, target, args, kwargs)
    with retracing(before):
        node.meta["val"] = target(*traced(args), **traced(kwargs))
    inherit_origin(node, before)
    return node


@contextlib.contextmanager
def retracing(node: fx.Node) -> Iterator[None]:
    """For a variant of a traced call, whose questions about sizes were settled for the original."""
    with (mode := fake_mode(node)), mode.shape_env.suppress_guards(), enable_python_dispatcher():
        yield


def inherit_origin(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _ORIGIN_KEYS if key in source.meta})


def fake_mode(node: fx.Node) -> Any:
    return next(x for n in (node, *node.all_input_nodes) for x in tensors(n)).fake_mode  # type: ignore[attr-defined]
