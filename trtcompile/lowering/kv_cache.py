"""Removes copies of a KV cache: an engine writes it in place, and attention reads it directly."""

from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcompile.artifact.ops import rotate_rows, update_cache, update_rows
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten, is_write_back
from trtcompile.profiles.symbols import is_alike, shape_exprs

#: A cache is [batch, heads, slots, head size].
_SLOT_AXIS = 2


def update_caches_in_place(graph: fx.Graph, keep: kinds.Predicate) -> None:
    for write_back in filter(is_write_back, facts.calls(graph)):
        cache: Any = write_back.args[0]
        write: Any = write_back.args[1]
        # A second trace spells `cache.copy_(update_rows(...))` with one more copy.
        if _target(write) is aten.copy.default and _target(write.args[1]) is update_rows:
            write.replace_all_uses_with(write.args[1])
        if not _writes_slots(write, cache) or keep(write):
            continue
        named = facts.arguments(write)
        if write.target is aten.index_copy.default:
            new, offsets = named["source"], _offsets(named["index"])
        else:
            new, offsets = _assigned(named["src"]), _slice_offsets(named)
        # Nothing else may read the old contents, which would race with the write.
        readers = set(cache.users) - {write, write_back} - _unread_slice(named.get("src"), new)
        if offsets is None or readers or new is cache:
            continue
        fixed = sum(offset for offset in offsets if not isinstance(offset, fx.Node))
        terms = [offset for offset in offsets if isinstance(offset, fx.Node)]
        if not terms or not statically_known_true(fixed == 0):
            device = cache.meta["val"].device
            terms.append(
                editing.insert_call(
                    write, aten.full.default, [], fixed, dtype=torch.int64, device=device
                )
            )
        start = terms[0]
        for term in terms[1:]:
            start = editing.insert_call(write, aten.add.Tensor, start, term)
        write.target, write.args, write.kwargs = update_cache, (cache, new, start), {}
    editing.remove_dead(graph)


def rotate_masks_instead(graph: fx.Graph, keep: kinds.Predicate) -> None:
    """Attention ignores the order of its keys, so rotating them is rotating its mask backwards."""
    rotated: dict[tuple[fx.Node, fx.Node], fx.Node] = {}  # layers share their masks
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        named = facts.arguments(node)
        key, value, mask = named["key"], named["value"], named["attn_mask"]
        if keep(node) or named["is_causal"] or not key.target is value.target is rotate_rows:
            continue
        shifts, shape = key.args[1], shape_exprs(key.meta["val"])
        if not key.args[1:] == value.args[1:] == (shifts, _SLOT_AXIS) or len(shape) != 4:
            continue
        if mask is not None:
            sizes = shape_exprs(mask.meta["val"])
            if len(sizes) != 4 or (sizes[0], sizes[3]) != (shape[0], shape[_SLOT_AXIS]):
                continue
            if (mask, shifts) not in rotated:
                back = editing.insert_call(node, aten.neg.default, shifts)
                rotated[mask, shifts] = editing.insert_call(node, rotate_rows, mask, back, 3)
            node.replace_input_with(mask, rotated[mask, shifts])
        for operand in {key, value}:
            node.replace_input_with(operand, operand.args[0])
    editing.remove_dead(graph)


def _target(operand: Any) -> Any:
    return getattr(operand, "target", None)


def _writes_slots(write: Any, cache: fx.Node) -> bool:
    if _target(write) not in (aten.index_copy.default, aten.slice_scatter.default):
        return False
    named, fake = facts.arguments(write), cache.meta["val"]
    fixed = all(isinstance(size, int) for size in fake.shape[1:])
    is_cache = fake.ndim == 4 and fake.is_floating_point() and fixed
    return is_cache and named["self"] is cache and named["dim"] % 4 == _SLOT_AXIS


def _offsets(index: Any) -> list[Any] | None:
    """The terms of the first position, if the positions are certainly consecutive."""
    if not isinstance(index, fx.Node) or index.meta["val"].dtype != torch.int64:
        return None
    if (known := facts.constant(index)) is not None:
        consecutive = known.ndim == 1 and len(known) > 0 and bool((known.diff() == 1).all())
        return [int(known[0])] if consecutive else None
    if index.target in (aten.arange.default, aten.arange.start):
        start = facts.arguments(index).get("start", 0)
        return None if _is_number_node(start) else [start]
    if index.target is aten.add.Tensor and not index.kwargs:
        for run, offset in (index.args, index.args[::-1]):
            if (
                _is_single(offset)
                and not _is_number_node(offset)
                and (terms := _offsets(run)) is not None
            ):
                return [*terms, offset]
    return [index] if _is_single(index) else None


def _slice_offsets(named: dict[str, Any]) -> list[Any] | None:
    start = 0 if named["start"] is None else named["start"]
    slots = named["self"].meta["val"].shape[_SLOT_AXIS]
    if isinstance(start, fx.Node) or not statically_known_true(named["step"] == 1):
        return None
    if isinstance(start, int):
        return [max(start + slots, 0) if start < 0 else start]
    return [start] if start.node.expr.is_nonnegative else None


def _is_number_node(offset: Any) -> bool:
    return isinstance(offset, fx.Node) and not facts.tensors(offset)


def _is_single(offset: Any) -> bool:
    shape = getattr(facts.traced(offset), "shape", ())
    return len(shape) <= 1 and all(isinstance(size, int) and size == 1 for size in shape)


def _assigned(source: fx.Node) -> Any:
    """Slice assignment is traced as a copy into the old slice, which lends only its shape."""
    if source.target is aten.copy.default and len(source.users) == 1:
        return source.args[1] if is_alike(*facts.traced(source.args[:2])) else source
    return source


def _unread_slice(source: Any, new: fx.Node) -> set[fx.Node]:
    """The cache's old slice, if nothing reads it once `_assigned` has bypassed the copy."""
    old = source.args[0] if source not in (None, new) else None
    return {old} if old is not None and old is not new and len(old.users) == 1 else set()
