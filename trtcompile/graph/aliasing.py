"""Which nodes share memory."""

import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from trtcompile.graph.editing import retracing
from trtcompile.graph.facts import arguments, tensors, traced
from trtcompile.graph.kinds import aten, is_core, is_random, is_write_back, mutates
from trtcompile.torch_internals import RNNS, is_composite, pytree, storage_id


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result may share."""
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return source if viewed(source) else None
    if shared := _sharing(node, tensors(node)):
        return shared
    # A program that was loaded or moved has lost its storages. A composite op's schema does not
    # tell whether it copies (reshape, dropout, einsum), so that one is run again.
    op: Any = node.target
    if not is_core(node) or mutates(node) or not tensors(node) or op in RNNS:
        return None
    if op is aten.dropout.default:  # torch 2.11 traces as a copy what eager returns untouched
        return None if is_random(node) and arguments(node)["p"] else node.all_input_nodes[0]
    if is_composite(op):
        with contextlib.suppress(Exception), retracing(node):
            return _sharing(node, pytree.tree_leaves(op(*traced(node.args), **traced(node.kwargs))))
    return node.all_input_nodes[0] if op.is_view else None


def _sharing(node: fx.Node, results: list[torch.Tensor]) -> fx.Node | None:
    """The input of the node that has the storage of one of these results."""

    def storages(values: list[torch.Tensor]) -> set[int]:
        return {storage_id(x) for x in values if x.layout is torch.strided}

    mine = storages(results)
    return next((n for n in node.all_input_nodes if mine & storages(tensors(n))), None)


def view_chain(node: fx.Node) -> Iterator[fx.Node]:
    """The node, what it views, and so on up to the owner of the memory."""
    link: fx.Node | None = node
    while link:
        yield link
        link = viewed(link)


def returned_views(graph: fx.Graph) -> Iterator[fx.Node]:
    """The views by which an output shares memory with an input, a buffer or another output."""
    chains = [list(view_chain(node)) for node in graph.output_node().all_input_nodes]
    sharers = collections.Counter(chain[-1] for chain in chains)
    for *views, owner in chains:
        if owner.op != "call_function" or is_write_back(owner) or sharers[owner] > 1:
            yield from views
