"""Rewrites that make a graph cheaper to run. Each looks at one node and returns its replacement."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from trtcompile.lowering import nodes
from trtcompile.lowering.nodes import aten

Rewrite = Callable[[fx.Node], fx.Node | None]

_REWRITES: dict[Any, Rewrite] = {}


def rewrite(graph: fx.Graph, keep: Callable[[fx.Node], bool]) -> None:
    """Applies each rewrite, except around the nodes that `keep` reserves for PyTorch."""
    for node in nodes.calls(graph):
        rule = _REWRITES.get(node.target)
        if rule and not any(map(keep, (node, *node.all_input_nodes))) and (new := rule(node)):
            node.replace_all_uses_with(new)
            graph.erase_node(node)
    nodes.remove_dead(graph)


def _rewrites(*ops: Any) -> Callable[[Rewrite], Rewrite]:
    def register(rule: Rewrite) -> Rewrite:
        _REWRITES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_rewrites(aten.batch_norm.default)
def fold_batch_norm(node: fx.Node) -> fx.Node | None:
    norm = nodes.arguments(node)
    producer = norm["input"]
    convolutions = (aten.conv1d, aten.conv2d, aten.conv3d)
    if getattr(producer.target, "overloadpacket", None) not in convolutions:
        return None
    conv = nodes.arguments(producer)
    batched = conv["input"].meta["val"].ndim == conv["weight"].meta["val"].ndim
    operands = [conv["weight"], conv["bias"], norm["running_mean"], norm["running_var"]]
    operands += [norm["weight"], norm["bias"]]
    variable = any(x is not None and nodes.constant(x) is None for x in operands)
    if norm["training"] or variable or len(producer.users) > 1 or not batched:
        return None
    values: Any = [None if x is None else x.meta["constant"].float() for x in operands]
    folded = fuse_conv_bn_weights(*values[:4], norm["eps"], *values[4:])
    weight, bias = (x.detach().to(producer.meta["val"].dtype) for x in folded)
    if not torch.isfinite(weight).all() or not torch.isfinite(bias).all():
        return None
    weights = [nodes.insert_constant(producer, x) for x in (weight, bias)]
    producer.args, producer.kwargs = (conv["input"], *weights, *list(conv.values())[3:]), {}
    return producer
