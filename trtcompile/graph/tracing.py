"""Adds to a graph the ops that a Python function calls."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trtcompile.errors import Unsupported
from trtcompile.graph import editing, facts
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.torch_internals import FakeTensor, TorchDispatchMode, pytree, unset_fake_temporarily


def insert_trace(before: fx.Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with a fake tensor for each node, and returns a node for each tensor.

    Composite ops such as `linear` stay whole, as they do in an exported graph.
    """
    recorder = Recorder(before.graph, before)

    def operand(node: fx.Node) -> Any:
        if not isinstance(fake := facts.traced(node), torch.Tensor):
            return facts.subgraph[node]
        return recorder.track(node, fake.detach())  # a new object: two nodes may share one fake

    with editing.retracing(before), before.graph.inserting_before(before):
        args, kwargs = pytree.tree_map_only(fx.Node, operand, (args, kwargs))
        # It is autograd that takes composite ops apart before a dispatch mode sees them.
        with torch.inference_mode(), recorder:
            return recorder.to_nodes(function(*args, **kwargs))


class Recorder(TorchDispatchMode):
    """Adds each op to a graph. Sizes stay inline, so this is far lighter than `make_fx`."""

    def __init__(self, graph: fx.Graph, origin: fx.Node) -> None:
        super().__init__()
        self._graph, self._origin = graph, origin
        #: By the id of a tensor, its node. Holding the tensor keeps the id from being reused.
        self._nodes: dict[int, tuple[fx.Node, torch.Tensor]] = {}

    def track(self, node: fx.Node, tensor: torch.Tensor) -> torch.Tensor:
        self._nodes[id(tensor)] = node, tensor
        return tensor

    def to_nodes(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self._node, tree)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op is aten.detach.default:  # follows each factory in inference mode
            self.track(self._node(args[0]), result)
        elif any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(result)):
            call = editing.add_call(self._graph, op, *self.to_nodes((args, kwargs or {})))
            self._record(call, result)
        elif torch.Tag.data_dependent_output in op.tags and isinstance(result, SYMBOLIC):
            raise Unsupported("the decomposition reads tensor data")
        return result

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes and not isinstance(tensor, FakeTensor):
            node = self._graph.create_node("get_attr", "literal")  # from torch.tensor(...)
            with unset_fake_temporarily():
                node.meta["val"] = editing.fake_mode(self._origin).from_tensor(tensor)
            facts.constant[node] = self.track(node, tensor)
        return self._nodes[id(tensor)][0]

    def _record(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        editing.inherit_origin(node, self._origin)
        if isinstance(value, torch.Tensor):
            self.track(node, value)
        elif value is not None:
            for index, item in enumerate(value):
                self._record(self._graph.call_function(operator.getitem, (node, index)), item)
