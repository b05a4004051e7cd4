"""Rewrites that make a graph cheaper to run. Each looks at one node and returns its replacement."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import shape_exprs
from trtcompile.torch_internals import is_erased

Rewrite = Callable[[fx.Node], fx.Node | None]

_REWRITES: dict[Any, Rewrite] = {}


def rewrite(graph: fx.Graph, keep: kinds.Predicate) -> None:
    """Applies each rewrite, except around the nodes that `keep` reserves for PyTorch."""
    for node in facts.calls(graph):
        rule = _REWRITES.get(node.target)
        if not rule or is_erased(node) or kinds.involves(node, keep):
            continue
        if new := rule(node):
            editing.replace(node, new)
    editing.remove_dead(graph)


def _rewrites(*ops: Any) -> Callable[[Rewrite], Rewrite]:
    def register(rule: Rewrite) -> Rewrite:
        _REWRITES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_rewrites(aten.batch_norm.default)
def fold_batch_norm(node: fx.Node) -> fx.Node | None:
    norm = facts.arguments(node)
    producer = norm["input"]
    convolutions = (aten.conv1d, aten.conv2d, aten.conv3d)
    if kinds.packet(producer.target) not in convolutions:
        return None
    conv = facts.arguments(producer)
    batched = conv["input"].meta["val"].ndim == conv["weight"].meta["val"].ndim
    operands = [conv["weight"], conv["bias"], norm["running_mean"], norm["running_var"]]
    operands += [norm["weight"], norm["bias"]]
    variable = any(x is not None and facts.constant(x) is None for x in operands)
    if norm["training"] or variable or len(producer.users) > 1 or not batched:
        return None
    dtype = producer.meta["val"].dtype
    wide = torch.promote_types(dtype, torch.float32)
    values: Any = [None if x is None else facts.constant[x].to(wide) for x in operands]
    values.insert(4, norm["eps"])
    folded = fuse_conv_bn_weights(*values)
    weight, bias = (x.detach().to(dtype) for x in folded)
    if not torch.isfinite(weight).all() or not torch.isfinite(bias).all():
        return None
    weights = [editing.insert_constant(producer, x) for x in (weight, bias)]
    producer.args, producer.kwargs = (conv["input"], *weights, *list(conv.values())[3:]), {}
    return producer


@_rewrites(aten.scaled_dot_product_attention.default)
def simplify_attention(node: fx.Node) -> fx.Node | None:
    """Leaves to attention what it does itself: sharing key heads, and plain or causal masking."""
    named = facts.arguments(node)
    query, key, value, mask, dropout, is_causal, scale, grouped = named.values()
    shared = _unrepeated(key), _unrepeated(value)
    if shared[0] and shared[1] and _shape(shared[0])[1] == _shape(shared[1])[1]:
        heads = {_shape(x)[-3:-2] for x in (query, key, value)}
        # Grouped-query attention does not broadcast, as a single query head would need.
        if grouped or len(heads) == 1:
            key, value, grouped = *shared, True
    if not is_causal:
        mask = _narrowed(mask)
    if (known := _constant_mask(mask)) is not None and not is_causal:
        spans_both = shape_exprs(known)[-2:] == (_shape(query)[-2], _shape(key)[-2])
        if spans_both and known.equal(torch.ones_like(known).tril()):
            mask, is_causal = None, True
    if key is named["key"] and mask is named["attn_mask"]:
        return None
    operands = (query, key, value, mask, dropout, is_causal)
    return editing.insert_call(node, node.target, *operands, scale=scale, enable_gqa=grouped)


def _narrowed(mask: Any) -> Any:
    """The mask before it was repeated along the queries, or None if it hides nothing.

    With one row for all queries, attention takes half the time.
    """
    if mask is None or _always_holds(mask):
        return None
    inner = mask.args[0] if mask.target is aten.expand.default else mask
    if inner.target is aten.__and__.Tensor and any(map(_always_holds, inner.args)):
        inner = next(x for x in inner.args if not _always_holds(x))
    return inner if len(_shape(inner)) == 4 and _shape(inner)[3] == _shape(mask)[-1] else mask


def _always_holds(mask: Any) -> bool:
    """Whether this is `arange(n) >= 0`, as Hugging Face spells "any position", or is all ones."""
    test = _rearranged(mask)
    if not isinstance(test, fx.Node) or _dtype(test) != torch.bool:
        return False
    if (known := facts.constant(test)) is not None:
        return bool(known.all())
    if test.target is aten.__and__.Tensor:
        return all(map(_always_holds, test.args))
    if test.target is not aten.ge.Scalar or not _is_zero(test.args[1]):
        return test.target is aten.new_ones.default
    positions = _rearranged(test.args[0])
    return positions.target is aten.arange.default and _dtype(positions) == torch.int64


def _rearranged(node: Any) -> Any:
    """The node whose values this one repeats in another shape."""
    target = getattr(node, "target", None)
    adds_zero = target is aten.add.Tensor and _is_zero(node.args[1])
    is_cast = target is aten.to.dtype_layout and _dtype(node) == _dtype(node.args[0])
    if adds_zero or is_cast or target in (aten.expand.default, aten.unsqueeze.default):
        return _rearranged(node.args[0])
    return node


def _is_zero(argument: Any) -> bool:
    return isinstance(argument, int) and argument == 0


def _constant_mask(mask: Any) -> torch.Tensor | None:
    expanded = getattr(mask, "target", None) is aten.expand.default
    known = facts.constant(mask.args[0] if expanded else mask)
    return known if known is not None and known.dtype == torch.bool else None


def _unrepeated(heads: fx.Node) -> fx.Node | None:
    """What `heads` repeats along axis 1, by `repeat_interleave` or by way of `expand`."""
    source: Any = heads.args[0] if heads.args else None
    if heads.target is aten.repeat_interleave.self_int:
        is_along_heads = facts.arguments(heads)["dim"] in (1, -3) and len(_shape(source)) == 4
        return source if is_along_heads else None
    if heads.target not in (aten.reshape.default, aten.view.default, aten._unsafe_view.default):
        return None
    expanded: Any = _skip_no_ops(source)
    if expanded.target is not aten.expand.default:
        return None
    unsqueezed: Any = _skip_no_ops(expanded.args[0])
    if unsqueezed.target is not aten.unsqueeze.default or unsqueezed.args[1] != 2:
        return None
    original = _skip_no_ops(unsqueezed.args[0])
    before, between, after = _shape(original), _shape(expanded), _shape(heads)
    same = len(before) == 4 and before == between[:2] + between[3:]
    return original if same and (before[0], before[2:]) == (after[0], after[2:]) else None


def _skip_no_ops(node: Any) -> Any:
    no_ops = (aten.slice.Tensor, aten.alias.default, aten.clone.default, aten.contiguous.default)
    while node.target in no_ops and _shape(node) == _shape(node.args[0]):
        node = node.args[0]
    return node


def _shape(node: fx.Node) -> tuple[Any, ...]:
    return shape_exprs(node.meta["val"])


def _dtype(node: Any) -> torch.dtype:
    return node.meta["val"].dtype
