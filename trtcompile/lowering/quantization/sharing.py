"""Keeps one copy of each quantized matrix in the plan: joins projections, and finds ties."""

import collections
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.low_bit import LowBit
from trtcompile.artifact.ops import low_bit_embedding, low_bit_linear
from trtcompile.graph import editing, facts, kinds, provenance
from trtcompile.lowering.projections import replace_by_slices
from trtcompile.lowering.quantization.reading import RESHAPES
from trtcompile.lowering.quantization.sites import identity, insert_linear, matrix_of


def share_matrices(graph: fx.Graph) -> None:
    """Gives equal matrices the same memory, and marks the matmuls that read an embedding table."""
    tables, linears = _calls(graph, low_bit_embedding), _calls(graph, low_bit_linear)
    seen: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
    for node in (*tables, *linears):
        holder = facts.arguments(node)["weight"]
        weight = facts.constant[holder]
        # A refit may part the matrices of different weights.
        sample = provenance.sources(weight) or str(weight[0, :64].tolist())
        alike = seen[weight.dtype, weight.shape, sample]
        same = (x for x in alike if x.view(torch.uint8).equal(weight.view(torch.uint8)))
        alike.append(next(same, weight))
        facts.constant[holder] = alike[-1]
    looked_up = {identity(matrix_of(node).weight) for node in tables}
    for node in linears:
        node.args = (*node.args[:-1], identity(matrix_of(node).weight) in looked_up)


def join_low_bit_projections(graph: fx.Graph) -> None:
    """As `join_projections` does for float weights."""
    linears = _calls(graph, low_bit_linear)
    uses = collections.Counter(identity(matrix_of(node).weight) for node in linears)
    families = collections.defaultdict(list)
    for node in linears:
        named, (weight, scale, offset) = facts.arguments(node), matrix_of(node)
        bias = facts.constant(named["bias"])
        has_plain_bias = named["bias"] is None or (
            bias is not None and bias.shape == (len(weight),)
        )
        if has_plain_bias and uses[identity(weight)] == 1 and not named["tied"]:
            layout = weight.dtype, scale.dtype, scale.shape[1], offset is None
            families[_same_value(named["x"]), layout, named["input_scale"]].append(node)
    for siblings in families.values():
        if siblings[1:]:
            replace_by_slices(siblings, _joined(siblings))
    editing.remove_dead(graph)


def _calls(graph: fx.Graph, op: Any) -> list[fx.Node]:
    return graph.find_nodes(op="call_function", target=op)


def _same_value(x: fx.Node) -> str:
    """Each of torchao's layers reshapes its input anew."""
    if kinds.packet(x.target) in RESHAPES and x.target is not kinds.aten.view.dtype:
        return f"{_same_value(x.all_input_nodes[0]).partition(' ')[0]} {facts.types(x)}"
    return x.name


def _joined(siblings: list[fx.Node]) -> fx.Node:
    first, named = siblings[0], facts.arguments(siblings[0])
    matrices = list(map(matrix_of, siblings))
    fields: Any = [None if x[0] is None else torch.cat(x) for x in zip(*matrices, strict=True)]
    biases = [facts.constant(facts.arguments(node)["bias"]) for node in siblings]
    bias = None
    if (like := next((x for x in biases if x is not None), None)) is not None:
        pairs = zip(biases, matrices, strict=True)
        parts = [like.new_zeros(len(matrix.weight)) if x is None else x for x, matrix in pairs]
        bias = editing.insert_constant(first, torch.cat(parts))
    return insert_linear(first, named["x"], LowBit(*fields), bias, named["input_scale"])
