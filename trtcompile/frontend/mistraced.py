"""Respells the calls that torch cannot trace, or for which it infers a wrong type or size."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from trtcompile.graph import kinds
from trtcompile.graph.kinds import aten

_OPS = {aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive}
_MASK_TYPES = (torch.bool, torch.uint8)


def may_be_mistraced(graph: fx.Graph) -> bool:
    return any(kinds.packet(node.target) in _OPS for node in graph.nodes)


class Respelled(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _SPELLINGS.get(func, func)(*args, **(kwargs or {}))


def _masked_select(input: torch.Tensor, mask: torch.Tensor, **out: Any) -> torch.Tensor:
    """Torch bounds the result's size by that of the input, before broadcasting."""
    return torch.masked_select(*torch.broadcast_tensors(input, mask), **out)


def _unique(unique: Callable[..., Any], x: torch.Tensor, dim: int | None, **flags: bool) -> Any:
    """Torch misplaces a negative `dim`, and torch 2.11 gives the indices the type of `x`."""
    results = unique(x, dim=dim if dim is None or dim >= 0 else dim + x.ndim, **flags)
    if isinstance(results, torch.Tensor):
        return results
    return results[0], *(indices.long() for indices in results[1:])


def _indexed(method: Callable[..., Any], x: torch.Tensor, index: Any, *value: Any) -> Any:
    """Torch 2.11 needs the value of a 0-d index, unless it is given to `select`."""
    if not any(map(_is_position, items := list(index) if isinstance(index, tuple) else [index])):
        return method(x, index, *value)
    for i in reversed([i for i, item in enumerate(items) if _is_position(item)]):
        position, before, after = items.pop(i), items[:i], items[i:]
        from_end = any(item is ... for item in before)
        axis = -1 - sum(map(_axes_taken, after)) if from_end else sum(map(_axes_taken, before))
        x = x.select(axis, position.item())
    return method(x, tuple(items), *value)


def _is_position(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and not item.ndim and item.dtype not in _MASK_TYPES


def _axes_taken(item: Any) -> int:
    if isinstance(item, torch.Tensor) and item.dtype in _MASK_TYPES:
        return item.ndim
    return int(item is not None and item is not ... and not isinstance(item, bool))


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    method: functools.partial(_indexed, method)
    for method in (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
}
for _owner in (torch, torch.Tensor):
    _SPELLINGS[_owner.masked_select] = _masked_select
    _SPELLINGS[_owner.unique] = functools.partial(_unique, torch.unique)
    _SPELLINGS[_owner.unique_consecutive] = functools.partial(_unique, torch.unique_consecutive)
