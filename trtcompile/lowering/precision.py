"""Lowers the precision of a float32 graph's heavy ops, and of linear weights."""

from typing import Any

import torch
from torch import fx

from trtcompile.artifact.ops import quantized_linear
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten

#: These run in the half type, accumulating in float32.
_HEAVY = kinds.packets(
    "linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention convolution "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
#: These run in the half type if all of their operands were computed in it. All other ops, such as
#: norms, softmax, reductions and exponentials, keep float32.
_FOLLOWING = kinds.packets(
    "alias clone contiguous dropout view _unsafe_view reshape flatten unflatten squeeze unsqueeze "
    "permute transpose t expand slice select cat stack pad add sub mul neg relu leaky_relu gelu "
    "silu sigmoid tanh hardtanh hardswish hardsigmoid max_pool1d max_pool2d max_pool3d"
)


def mix_precision(graph: fx.Graph, half: torch.dtype, keep: kinds.Predicate) -> None:
    """Inputs, outputs and buffers keep their types."""
    narrow: dict[fx.Node, fx.Node] = {}  # for a cast back to float32, its operand
    casts: dict[fx.Node, fx.Node] = {}
    limit = torch.finfo(half).max

    def narrowed(source: fx.Node, user: fx.Node) -> fx.Node:
        if not _is_float32(source):
            return source
        if source not in narrow and source not in casts:
            if (value := facts.constant(source)) is not None:
                casts[source] = editing.insert_constant(user, value.to(half))
            else:
                casts[source] = editing.insert_call(user, aten.to.dtype, source, half)
        return narrow.get(source) or casts[source]

    for node in facts.calls(graph):
        packet = kinds.packet(node.target)
        operands = list(filter(_is_float32, node.all_input_nodes))
        follows = packet in _FOLLOWING and operands and all(x in narrow for x in operands)
        if not (packet in _HEAVY or follows) or not _is_float32(node) or keep(node):
            continue
        if not all(_fits(x, limit) for x in facts.arguments(node).values()):
            continue
        if (mask := facts.arguments(node).get("attn_mask")) is not None and _is_float32(mask):
            # The usual "very negative" would become -inf, and a row of that attends to nothing.
            floored = editing.insert_call(node, aten.clamp.default, mask, -limit / 2)
            blocked = editing.insert_call(node, aten.eq.Scalar, mask, -torch.inf)
            node.replace_input_with(
                mask, editing.insert_call(node, aten.where.self, blocked, mask, floored)
            )
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: narrowed(x, node))  # noqa: B023
        result = editing.insert_call(node, node.target, *args, **kwargs)
        widened = editing.insert_call(node, aten.to.dtype, result, torch.float32)
        node.replace_all_uses_with(widened)
        narrow[widened] = result
    editing.remove_dead(graph)


def quantize_weights(graph: fx.Graph, keep: kinds.Predicate) -> None:
    """Rounds each linear weight to int8, with one scale for each output feature."""
    largest = torch.iinfo(torch.int8).max
    for node in graph.find_nodes(op="call_function", target=aten.linear.default):
        named = facts.arguments(node)
        weight = facts.constant(named["weight"])
        if weight is None or weight.ndim != 2 or not weight.numel() or keep(node):
            continue
        peak = weight.abs().amax(1).float()
        scale = (peak / largest).to(weight.dtype).clamp_min(torch.finfo(weight.dtype).tiny)
        steps = (weight.float() / scale.float()[:, None]).clamp_(-largest, largest)
        steps = steps.round_().to(torch.int8)
        stored = [editing.insert_constant(node, x) for x in (steps, scale)]
        node.target, node.args, node.kwargs = (
            quantized_linear,
            (named["input"], *stored, named["bias"]),
            {},
        )
    editing.remove_dead(graph)


def _is_float32(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _fits(argument: Any, limit: float) -> bool:
    """Whether the half type can hold a number or a constant."""
    if (value := facts.constant(argument)) is not None and value.is_floating_point():
        return not value.numel() or bool(value.nan_to_num(0, 0, 0).abs().max() <= limit)
    return not isinstance(argument, float) or abs(argument) <= limit
