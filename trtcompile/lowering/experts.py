"""Turns the grouped matmuls of a mixture of experts into `expert_linear`."""

import torch
from torch import fx

from trtcompile.artifact.ops import expert_linear
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten

#: transformers traces the second where torch's own does not take the type or the GPU.
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


def ungroup_products(graph: fx.Graph, keep: kinds.Predicate) -> bool:
    """Takes the form with rows sorted by group, a stack of weights, and each group's end."""
    changed = False
    for node in facts.calls(graph):
        if str(node.target) not in _GROUPED or keep(node):
            continue
        x, weights, ends, *others = facts.arguments(node).values()
        fake = x.meta["val"]
        if ends is None or any(others) or (fake.ndim, weights.meta["val"].ndim) != (2, 3):
            continue
        rows = editing.insert_call(node, aten.arange.default, fake.shape[0], device=fake.device)
        rows = editing.insert_call(node, aten.unsqueeze.default, rows, 1)
        passed = editing.insert_call(node, aten.ge.Tensor, rows, ends)
        experts = editing.insert_call(node, aten.sum.dim_IntList, passed, [1], dtype=torch.int64)
        weights = editing.insert_call(node, aten.transpose.int, weights, 1, 2)
        node.target, node.args, node.kwargs = expert_linear, (x, weights, experts), {}
        changed = True
    return changed
