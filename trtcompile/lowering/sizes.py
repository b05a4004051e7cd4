"""Replaces the nodes that compute sizes by their symbolic values.

Ops then have no edges between them just for a size. Each engine and the PyTorch part recompute
the sizes that they need.
"""

import operator
from typing import Any

import torch
from torch import fx

from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import SYMBOLIC, Symbols
from trtcompile.torch_internals import pytree

DEPENDS_ON_DATA = "a size depends on tensor data"


def inline_sizes(graph: fx.Graph, symbols: Symbols) -> None:
    """Also sets `unknown_shape` on the nodes whose shapes are known only by running them."""
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if node.op == "output" or node.op == "get_attr":
            continue
        shapes = [size for x in facts.tensors(node) for size in x.shape]
        # If one result's size depends on data, the trace may be wrong about the op's others too.
        sibling = node.target is operator.getitem and facts.unknown_shape(node.all_input_nodes[0])
        if sibling or not all(map(symbols.knows, shapes + pytree.tree_leaves(value))):
            facts.unknown_shape[node] = DEPENDS_ON_DATA
        elif not facts.unknown_shape(node) and _is_size(node, value):
            editing.substitute(node, value)
    for node in graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
        if not isinstance(node.args[0], fx.Node) and node.args[0] is not False:
            graph.erase_node(node)  # a guard, checked against the profiles by now
    editing.remove_dead(graph)


def _is_size(node: fx.Node, value: Any) -> bool:
    reads_data = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
    return isinstance(value, (*SYMBOLIC, int, float)) and not (
        reads_data or kinds.has_effects(node)
    )
