"""Lowers the precision of a float32 graph's matmuls, convolutions and attention."""

import math
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.ops import low_bit_linear
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import OpOverload, pytree, schema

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
#: The results of these are moderate however large their operands are.
_BOUNDED = kinds.packets(
    "softmax _softmax _safe_softmax scaled_dot_product_attention sigmoid tanh hardtanh sin cos "
    "layer_norm native_layer_norm rms_norm group_norm zeros_like ones_like new_zeros new_ones"
)
#: A large number among the arguments of these does not end up in the result.
_LIMITING = kinds.packets("div clamp clamp_min clamp_max")
_PRODUCT_OF = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}


def mix_precision(graph: fx.Graph, half: torch.dtype, keep: kinds.Predicate) -> None:
    """Inputs, outputs and buffers keep their types."""
    narrow: dict[fx.Node, fx.Node] = {}  # for a cast back to float32, its operand
    casts: dict[fx.Node, fx.Node] = {}
    limit = torch.finfo(half).max
    _separate_addends(graph, limit, keep)
    large = _large_values(graph, limit)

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
        is_heavy, scales = packet in _HEAVY, []
        if node.target is low_bit_linear:  # with 8-bit inputs it has nothing to gain
            named = facts.arguments(node)
            is_heavy, scales = named["input_scale"] is None, [named["scale"], named["offset"]]
        if not (is_heavy or follows) or not _is_float32(node) or keep(node):
            continue
        mask = facts.arguments(node).get("attn_mask")
        if _has_large_argument(node, limit) or any(x in large for x in operands if x is not mask):
            continue
        if mask is not None and _is_float32(mask):
            # The usual "very negative" would become -inf, and a row of that attends to nothing.
            floored = editing.insert_call(node, aten.clamp.default, mask, -limit / 2)
            blocked = editing.insert_call(node, aten.eq.Scalar, mask, -torch.inf)
            node.replace_input_with(
                mask, editing.insert_call(node, aten.where.self, blocked, mask, floored)
            )
        halves = {x: x if x in scales else narrowed(x, node) for x in node.all_input_nodes}
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), halves.get)
        result = editing.insert_call(node, node.target, *args, **kwargs)
        widened = editing.insert_call(node, aten.to.dtype, result, torch.float32)
        editing.replace(node, widened)
        narrow[widened] = result
    editing.remove_dead(graph)


def _is_float32(node: fx.Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) == torch.float32


def _separate_addends(graph: fx.Graph, limit: float, keep: kinds.Predicate) -> None:
    """Splits `baddbmm(mask, q, k)` and `addmm` into a product and a sum, which keeps float32.

    An addend that is not a constant may be a mask, even one that the caller passes in.
    """
    for node in facts.calls(graph):
        if node.target not in _PRODUCT_OF or not _is_float32(node) or keep(node):
            continue
        addend, left, right, beta, alpha = facts.arguments(node).values()
        if not beta or (facts.constant(addend) is not None and not _is_large(addend, limit)):
            continue
        if beta != 1:
            addend = editing.insert_call(node, aten.mul.Tensor, addend, beta)
        if alpha != 1:  # first, because the unscaled product may overflow
            left = editing.insert_call(node, aten.mul.Tensor, left, alpha)
        product = editing.insert_call(node, _PRODUCT_OF[node.target], left, right)
        node.target, node.args, node.kwargs = aten.add.Tensor, (addend, product), {}


def _large_values(graph: fx.Graph, limit: float) -> set[fx.Node]:
    """The nodes that a finite number beyond `limit` may reach, such as the -1e9 of a mask."""
    large = set()
    for node in facts.calls(graph):
        packet = kinds.packet(node.target)
        if packet in _BOUNDED or not any(x.is_floating_point() for x in facts.tensors(node)):
            continue
        begins = packet not in _LIMITING and _has_large_argument(node, limit)
        if begins or any(x in large for x in node.all_input_nodes):
            large.add(node)
    return large


def _has_large_argument(node: fx.Node, limit: float) -> bool:
    if not isinstance(node.target, OpOverload):
        return False
    # An `int` in the schema is a size or an index, such as the open end of a slice.
    named = facts.arguments(node)
    values = [named[x.name] for x in schema(node.target).arguments if "int" not in str(x.type)]
    return any(_is_large(x, limit) for x in pytree.tree_leaves(values))


def _is_large(argument: Any, limit: float) -> bool:
    """Whether a number or a constant is finite, and would not be in the half type."""
    if (value := facts.constant(argument)) is not None and value.is_floating_point():
        return bool(value.numel() and value.nan_to_num(0, 0, 0).abs().max() > limit)
    return isinstance(argument, int | float) and limit < abs(argument) < math.inf
