"""Computes at compile time what depends on weights alone."""

import operator

import torch
from torch import fx
from torch.utils import _pytree as pytree

from trtcompile.lowering import nodes
from trtcompile.profiles.symbols import SYMBOLIC

#: A result may be larger than its operands up to this size; past it, computing beats storing.
_FREE_BYTES = 1 << 20


def fold_constants(graph: fx.Graph, keep: nodes.Predicate = lambda node: False) -> None:
    for node in nodes.calls(graph):
        if keep(node) or not _is_foldable(node):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), nodes.constant)
        with torch.no_grad():
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        if isinstance(result, torch.Tensor):
            node.replace_all_uses_with(nodes.insert_constant(node, result))
        else:
            for item in list(node.users):
                item.replace_all_uses_with(nodes.insert_constant(item, result[item.args[1]]))
                graph.erase_node(item)
        sources = node.all_input_nodes
        graph.erase_node(node)
        for source in sources:
            if not source.users:  # free each intermediate at once; they are as large as weights
                del source.meta["constant"]
                graph.erase_node(source)


def _is_foldable(node: fx.Node) -> bool:
    if node._erased or not nodes.is_core(node) or nodes.has_effects(node):
        return False
    operands = [nodes.constant(source) for source in node.all_input_nodes]
    results = pytree.tree_leaves(node.meta.get("val"))
    if any(x is None for x in operands) or not all(isinstance(x, torch.Tensor) for x in results):
        return False
    if not isinstance(node.meta["val"], torch.Tensor) and any(
        user.target is not operator.getitem for user in node.users
    ):
        return False
    sizes = pytree.tree_leaves((node.args, node.kwargs, [tuple(x.shape) for x in results]))
    if any(isinstance(size, SYMBOLIC) for size in sizes):
        return False
    stored = sum(x.nbytes for x in operands if x is not None)
    return sum(x.numel() * x.element_size() for x in results) <= max(stored, _FREE_BYTES)
