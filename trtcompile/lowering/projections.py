"""Makes one linear layer of those that share an input, such as query, key and value."""

import torch
from torch import fx

from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import is_erased


def join_projections(graph: fx.Graph, keep: kinds.Predicate, float32_bias: bool) -> None:
    """With `float32_bias`, a half-precision bias is added in float32, as an op of its own."""
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        if is_erased(node):
            continue
        source = node.all_input_nodes[0]
        siblings = sorted(user for user in source.users if _is_projection_of(user, source, keep))
        if len(siblings) > 1:
            replace_by_slices(siblings, _joined_linear(source, siblings, float32_bias))
    editing.remove_dead(graph)


def _is_projection_of(node: fx.Node, source: fx.Node, keep: kinds.Predicate) -> bool:
    if node.target is not aten.linear.default or keep(node) or keep(source):
        return False
    named = facts.arguments(node)
    weight, bias = facts.constant(named["weight"]), facts.constant(named["bias"])
    if named["input"] is not source or weight is None or weight.ndim != 2:
        return False
    if len(named["weight"].users) > 1:  # joining would make a copy for each use
        return False
    return named["bias"] is None or (bias is not None and bias.shape == weight.shape[:1])


def replace_by_slices(siblings: list[fx.Node], joined: fx.Node) -> None:
    end = 0
    for sibling in siblings:
        start, end = end, end + sibling.meta["val"].shape[-1]
        part = editing.insert_call(sibling, aten.slice.Tensor, joined, -1, start, end)
        copy = editing.insert_call(
            sibling, aten.clone.default, part, memory_format=torch.contiguous_format
        )
        sibling.replace_all_uses_with(copy)
        sibling.graph.erase_node(sibling)


def _joined_linear(source: fx.Node, siblings: list[fx.Node], float32_bias: bool) -> fx.Node:
    first, parts = siblings[0], [facts.arguments(sibling) for sibling in siblings]
    weights = [facts.constant[part["weight"]] for part in parts]
    operands = [source, editing.insert_constant(first, torch.cat(weights))]
    if not any(part["bias"] for part in parts):
        return editing.insert_call(first, aten.linear.default, *operands)
    bias = torch.cat(
        [
            facts.constant[part["bias"]] if part["bias"] else rows.new_zeros(len(rows))
            for part, rows in zip(parts, weights, strict=True)
        ]
    )
    dtype = first.meta["val"].dtype
    if not float32_bias or dtype not in (torch.float16, torch.bfloat16):
        operands.append(editing.insert_constant(first, bias))
        return editing.insert_call(first, aten.linear.default, *operands)
    product = editing.insert_call(first, aten.linear.default, *operands)
    wide = editing.insert_constant(first, bias.float())
    total = editing.insert_call(first, aten.add.Tensor, product, wide)
    return editing.insert_call(first, aten.to.dtype, total, dtype)
