"""What is known of an FX node's value.

A graph has no owning module until the program is written. So each `get_attr` node carries its own
value, as one of `constant`, `buffer` and `subgraph`.
"""

import operator
from typing import Any, Generic, TypeVar

import torch
from torch import fx

from trtcompile.torch_internals import OpOverload, pytree, schema

Value = TypeVar("Value")


class Fact(Generic[Value]):
    """A typed entry of `node.meta`. Call it with any argument of an op to read it."""

    def __init__(self, name: str) -> None:
        self._key = f"trtcompile.{name}"

    def __call__(self, argument: Any) -> Value | None:
        return argument.meta.get(self._key) if isinstance(argument, fx.Node) else None

    def __getitem__(self, node: Any) -> Value:
        return node.meta[self._key]

    def __setitem__(self, node: fx.Node, value: Value) -> None:
        node.meta[self._key] = value

    def pop(self, node: fx.Node) -> Value:
        return node.meta.pop(self._key)


#: The value of a tensor that never changes.
constant = Fact[torch.Tensor]("constant")
#: For a constant of a refittable model, the name and the value of the weight in which it lies.
weight = Fact[tuple[str, torch.Tensor]]("weight")
#: The first value of a buffer that calls change.
buffer = Fact[torch.Tensor]("buffer")
#: The branch or loop body that a higher-order operator takes, or another attribute of the model.
subgraph = Fact[Any]("subgraph")
#: Why the shape of the node's result cannot be computed from those of the model's inputs.
unknown_shape = Fact[str]("unknown_shape")
#: Whether the call only changes the type of a value that enters or leaves the engines.
at_boundary = Fact[bool]("at_boundary")


def attribute(node: fx.Node) -> Any:
    """The value of a `get_attr` node, of whichever kind."""
    return next((x for x in (constant(node), buffer(node), subgraph(node)) if x is not None), None)


def is_state(node: fx.Node) -> bool:
    """Whether this is a buffer that calls change."""
    return buffer(node) is not None


def state_names(graph: fx.Graph) -> list[str]:
    return [str(node.target) for node in graph.nodes if is_state(node)]


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def traced(argument: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def tensors(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that a node produces."""
    return [x for x in pytree.tree_leaves(traced(node)) if isinstance(x, torch.Tensor)]


def is_int(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt)


def is_mask(index: Any) -> bool:
    """Whether this index selects by truth values."""
    return getattr(traced(index), "dtype", None) in (torch.bool, torch.uint8)


def input_shapes(graph: fx.Graph) -> list[Any]:
    """The traced shape of each placeholder. An int's shape is its value."""
    values = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
    return [getattr(value, "shape", (value,)) for value in values]


def variable_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if constant(source) is None]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included."""
    if not isinstance(node.target, OpOverload):
        return {}
    named = {argument.name: argument.default_value for argument in schema(node.target).arguments}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def used_outputs(node: fx.Node) -> frozenset[Any]:
    """Which results of an op with several are read."""
    return frozenset(user.args[1] for user in node.users if user.target is operator.getitem)


def types(node: fx.Node) -> str:
    """As in `float16[s0, 768]`."""
    return ", ".join(f"{x.dtype}{list(x.shape)}".removeprefix("torch.") for x in tensors(node))
