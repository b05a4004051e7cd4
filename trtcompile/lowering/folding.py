"""Computes at compile time what depends on weights alone."""

import operator
from typing import Any

import torch
from torch import fx

from trtcompile.graph import editing, facts, kinds
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.torch_internals import is_erased, pytree

#: A result may be larger than its operands up to this size; past it, computing beats storing.
_FREE_BYTES = 1 << 20


def fold_constants(graph: fx.Graph, keep: kinds.Predicate = lambda node: False) -> None:
    for node in facts.calls(graph):
        if _is_true_assertion(node):
            graph.erase_node(node)
        if keep(node) or not _is_foldable(node):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), facts.constant)
        with torch.no_grad():
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        if isinstance(result, torch.Tensor):
            node.replace_all_uses_with(editing.insert_constant(node, result))
        else:
            for item in list(node.users):
                item.replace_all_uses_with(editing.insert_constant(item, result[item.args[1]]))
                graph.erase_node(item)
        sources = node.all_input_nodes
        graph.erase_node(node)
        for source in sources:
            if not source.users:  # free each intermediate at once; they are as large as weights
                facts.constant.pop(source)
                graph.erase_node(source)


def _is_true_assertion(node: fx.Node) -> bool:
    is_assertion = kinds.packet(node.target) is kinds.aten._assert_async
    return is_assertion and bool(facts.constant(node.args[0]))


def _is_foldable(node: fx.Node) -> bool:
    if is_erased(node) or not kinds.is_core(node) or kinds.has_effects(node):
        return False
    operands: list[Any] = [facts.constant(source) for source in node.all_input_nodes]
    results = pytree.tree_leaves(node.meta.get("val"))
    if any(x is None for x in operands) or not all(isinstance(x, torch.Tensor) for x in results):
        return False
    is_unpacked = all(user.target is operator.getitem for user in node.users)
    if not isinstance(node.meta["val"], torch.Tensor) and not is_unpacked:
        return False
    if any(x.layout is not torch.strided for x in (*operands, *results)):
        return False
    sizes = pytree.tree_leaves((node.args, node.kwargs, [tuple(x.shape) for x in results]))
    if any(isinstance(size, SYMBOLIC) for size in sizes):
        return False
    stored = sum(x.nbytes for x in operands)
    return sum(x.numel() * x.element_size() for x in results) <= max(stored, _FREE_BYTES)
