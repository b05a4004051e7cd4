"""Adds, replaces and removes nodes, and gives each new one its fake value and origin."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from trtcompile.graph.facts import constant, tensors, traced, used_outputs
from trtcompile.graph.kinds import aten, has_effects
from trtcompile.torch_internals import RNNS, enable_python_dispatcher, rnn_results

_ORIGIN_KEYS = ("stack_trace", "nn_module_stack")

#: Engine outputs, new nodes and other devices' kernels may have other strides than the trace saw.
ANY_STRIDES: dict[Any, Any] = dict.fromkeys(
    (aten.view.default, aten._unsafe_view.default), aten.reshape.default
)


def substitute(node: fx.Node, value: Any) -> None:
    """Puts a value that is not a node wherever `node` is used."""
    for user in list(node.users):
        both: Any = fx.node.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = both


def replace(node: fx.Node, new: Any) -> bool:
    """Puts a node or a number in place of `node`, or a sequence in place of its several results.

    Returns False, and changes nothing, if a result is used that the sequence lacks.
    """
    if isinstance(new, tuple | list):
        if any(index >= len(new) or new[index] is None for index in used_outputs(node)):
            return False
        for item in list(node.users):
            replace(item, new[item.args[1]])  # type: ignore[index]
    else:
        substitute(node, new)
    node.graph.erase_node(node)
    return True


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
    target = ANY_STRIDES.get(target, target)
    with before.graph.inserting_before(before):
        node = add_call(before.graph, target, args, kwargs)
    with retracing(before):
        infer = rnn_results if target in RNNS else target
        node.meta["val"] = infer(*traced(args), **traced(kwargs))
    inherit_origin(node, before)
    return node


@contextlib.contextmanager
def retracing(node: fx.Node) -> Iterator[None]:
    """For a variant of a traced call, whose questions about sizes were settled for the original."""
    sizes = (mode := fake_mode(node)).shape_env
    with (
        mode,
        enable_python_dispatcher(),
        sizes.suppress_guards(),
        sizes.ignore_fresh_unbacked_symbols(),
    ):
        yield


def inherit_origin(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _ORIGIN_KEYS if key in source.meta})


def fake_mode(node: fx.Node) -> Any:
    nearest_first = itertools.chain([node], node.all_input_nodes, node.graph.nodes)
    return next(x for n in nearest_first for x in tensors(n)).fake_mode  # type: ignore[attr-defined]
