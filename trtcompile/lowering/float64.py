"""Computes float64 ops in float32, for the option `truncate_double`."""

import math
import operator
from typing import Any

import torch
from torch import fx

from trtcompile.graph import aliasing, editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import is_erased

#: The results of these depend on the bits or the layout of their operand.
_READING_MEMORY = kinds.packets("as_strided as_strided_copy as_strided_scatter frexp nextafter")
_LARGEST = torch.finfo(torch.float32).max


def truncate_doubles(graph: fx.Graph, keep: kinds.Predicate) -> bool:
    """Inputs, outputs and buffers keep their types, through casts that PyTorch runs."""
    narrow: dict[fx.Node, fx.Node] = {}  # for a float64 node, the same value in float32
    views, changed = set(aliasing.returned_views(graph)), False

    def cast(before: fx.Node, source: fx.Node, dtype: torch.dtype) -> fx.Node:
        node = editing.insert_call(before, aten.to.dtype, source, dtype)
        facts.at_boundary[node] = True
        return node

    def narrowed(x: Any, user: fx.Node) -> Any:
        if not isinstance(x, fx.Node) or not _is_double(x):
            return _narrow_argument(x)
        if x not in narrow and (value := facts.constant(x)) is not None:
            limited = value.clamp(-_LARGEST, _LARGEST).where(value.isfinite(), value)
            narrow[x] = editing.insert_constant(user, limited.float())
        elif x not in narrow:
            narrow[x] = cast(user, x, torch.float32)
        return narrow[x]

    def restore(old: fx.Node, new: fx.Node) -> None:
        if _is_double(old):
            narrow[wide := cast(old, new, torch.float64)] = new
            new = wide
        editing.replace(old, new)

    for node in facts.calls(graph):
        if is_erased(node) or node in views or not _can_truncate(node, keep):
            continue
        op, named = node.target, (node.args, node.kwargs)
        args, kwargs = fx.node.map_aggregate(named, lambda x: narrowed(x, node))  # noqa: B023
        new = editing.insert_call(node, op, *args, **kwargs)
        if _is_double(new):  # as `float_power` is, whatever its operands
            continue
        changed = True
        if isinstance(facts.traced(new), torch.Tensor):
            restore(node, new)
            continue
        for item in list(node.users):
            restore(item, editing.insert_call(item, operator.getitem, new, item.args[1]))
    editing.remove_dead(graph)
    return changed


def _is_double(node: fx.Node) -> bool:
    return any(x.dtype == torch.float64 for x in facts.tensors(node))


def _can_truncate(node: fx.Node, keep: kinds.Predicate) -> bool:
    involved = (node, *node.all_input_nodes)
    if not any(map(_is_double, involved)) or not kinds.is_core(node) or facts.at_boundary(node):
        return False
    reads_memory = kinds.packet(node.target) in _READING_MEMORY or node.target is aten.view.dtype
    is_complex = any(x.is_complex() for each in involved for x in facts.tensors(each))
    is_kept = keep(node) or any(map(facts.unknown_shape, involved)) or kinds.has_effects(node)
    return bool(facts.tensors(node)) and not (reads_memory or is_complex or is_kept)


def _narrow_argument(x: Any) -> Any:
    """A finite number stays finite, as the least float64 does where it serves as a mask."""
    if isinstance(x, float) and _LARGEST < abs(x) < math.inf:
        return math.copysign(_LARGEST, x)
    return torch.float32 if x is torch.float64 else x
