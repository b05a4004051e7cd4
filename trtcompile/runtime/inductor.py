"""Hands the PyTorch ops between a program's engines to Inductor, at their first call."""

import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from trtcompile import torch_internals
from trtcompile.artifact.program import engine_called
from trtcompile.torch_internals import pytree


class _Compiled(nn.Module):
    """Serves the shapes of its first call, with its weights frozen."""

    def __init__(self, ops: fx.GraphModule) -> None:
        super().__init__()
        self._ops = ops
        self._compiled: Any = None

    def forward(self, *values: Any) -> Any:
        inputs = [x.contiguous() if torch.is_tensor(x) else x for x in values]
        if self._compiled is None:
            with torch_internals.compile_lock, torch.inference_mode(False), torch.no_grad():
                examples = pytree.tree_map_only(torch.Tensor, torch.clone, inputs)
                self._compiled = torch_internals.inductor(self._ops, examples, {"freezing": True})
        return self._compiled(*inputs)


def with_inductor(code: fx.GraphModule) -> fx.GraphModule:
    """The same program, with one compiled module for each run of operators.

    The program must write to no input or buffer, since a module may be given a copy of one.
    """
    graph = copy.deepcopy(code.graph)
    held = {
        n.target: operator.attrgetter(str(n.target))(code) for n in graph.find_nodes(op="get_attr")
    }
    calls = [node for node in graph.nodes if node.op in ("call_function", "call_method")]
    grouped = itertools.groupby(calls, _belongs_to_engine)
    for number, run in enumerate([list(run) for is_engine, run in grouped if not is_engine]):
        held[f"inductor_{number}"] = _Compiled(_extract(run, held, f"inductor_{number}"))
    return fx.GraphModule(held, graph)


def _belongs_to_engine(node: fx.Node) -> bool:
    """Whether it picks an engine, runs one, or picks one of its results."""
    neighbours = (*node.users, *node.all_input_nodes) if node.target is operator.getitem else ()
    is_pick = any(engine_called(x) and (x in node.args or x.args[0] is node) for x in neighbours)
    return is_pick or engine_called(node) is not None


def _extract(nodes: Sequence[fx.Node], held: dict[Any, Any], name: str) -> fx.GraphModule:
    """Puts a call of `name` in place of the nodes, and returns them with their constants."""
    outer, inner, inside = nodes[0].graph, fx.Graph(), set(nodes)
    sources = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs = [node for node in sources if node.op != "get_attr"]
    copies = {node: inner.placeholder(node.name) for node in inputs}
    for node in (*(x for x in sources if x.op == "get_attr"), *nodes):
        copies[node] = inner.node_copy(node, copies.__getitem__)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    inner.output([copies[node] for node in results])
    with outer.inserting_before(nodes[-1].next):
        call = outer.create_node("call_module", name, tuple(inputs))
        for index, node in enumerate(results):
            node.replace_all_uses_with(outer.call_function(operator.getitem, (call, index)))
    for node in nodes:
        node.args, node.kwargs = (), {}
    for node in nodes:
        outer.erase_node(node)
    return fx.GraphModule(held, inner)
