"""Spells out `embedding_bag` as a lookup and a reduction."""

import math
from typing import Any

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcompile.graph import editing, facts, kinds, tracing
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import Symbols

_MEAN, _MAX = 1, 2
#: Where bags differ in size, each index is compared with each bag. Past this many comparisons,
#: PyTorch's kernel is left to do it.
_MAX_COMPARISONS = 1 << 24


def spell_out_bags(graph: fx.Graph, symbols: Symbols, keep: kinds.Predicate) -> bool:
    changed = False
    for node in facts.calls(graph):
        if kinds.packet(node.target) not in kinds.EMBEDDING_BAGS:
            continue
        if kinds.involves(node, keep):
            continue
        named, table = facts.arguments(node), facts.constant(node.args[0])
        size = _common_size(named)
        # A matmul would spread one NaN of the table over all bags.
        is_finite = table is not None and bool(torch.stack(table.aminmax()).isfinite().all())
        by_matmul = size is None and named["mode"] != _MAX and is_finite
        bags, features = facts.tensors(node)[0].shape
        work = bags * facts.traced(named["indices"]).numel() * (1 if by_matmul else features)
        if size is not None or symbols.decide(sympy.Le(symbols.expr(work), _MAX_COMPARISONS)):
            pooled = tracing.insert_trace(node, _pooled, size, by_matmul, **named)
            changed |= editing.replace(node, [pooled])
    return changed


def _common_size(named: dict[str, Any]) -> Any:
    """The size of every bag, if the offsets are evenly spaced, as they are for a 2-D input."""
    offsets, count = named["offsets"], facts.traced(named["indices"]).numel()
    if (known := facts.constant(offsets)) is not None and isinstance(count, int):
        bounds = known.tolist() if named["include_last_offset"] else [*known.tolist(), count]
        size = bounds[1] if bounds[1:] else 0
        is_even = size > 0 and bounds[-1] == count and bounds == [*range(0, count + 1, size)]
        return size if is_even else None
    if offsets.target is aten.arange.start_step and not named["include_last_offset"]:
        start, end, step = facts.traced(offsets.args)
        if all(map(statically_known_true, (start == 0, end == count, count % step == 0))):
            return step
    return None


def _pooled(
    size: Any,
    by_matmul: bool,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    shape = (1, -1) if size is None else (-1, size)
    indices = indices.reshape(shape)
    rows = F.embedding(indices, weight)
    factors = None if per_sample_weights is None else per_sample_weights.reshape(shape)
    members = None  # [bags, indices]: which of the rows count for each bag
    if size is None:
        positions = torch.arange(count := indices.shape[1], device=offsets.device)
        bounds = (
            offsets if include_last_offset else torch.cat([offsets, offsets.new_full([1], count)])
        )
        members = (bounds[:-1].unsqueeze(1) <= positions) & (positions < bounds[1:].unsqueeze(1))
    if padding_idx is not None and padding_idx >= 0:
        members = indices != padding_idx if members is None else members & (indices != padding_idx)
    if by_matmul and members is not None:
        shares = members.to(rows.dtype) if factors is None else factors.where(members, 0)
        total = shares @ rows.squeeze(0)
    else:
        rows = rows if factors is None else rows * factors.unsqueeze(-1)
        if members is None:
            return (torch.sum, torch.mean, torch.amax)[mode](rows, 1)
        rows = rows.where(members.unsqueeze(-1), -math.inf if mode == _MAX else 0)
        total = rows.amax(1) if mode == _MAX else rows.sum(1)
    counts = members.sum(1, keepdim=True)
    return (total / counts if mode == _MEAN else total).where(counts > 0, 0)
