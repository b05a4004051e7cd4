"""Respells the calls for which torch infers a wrong type or size, so that they trace rightly."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from trtcompile.graph import kinds
from trtcompile.graph.kinds import aten

_OPS = {aten.masked_select, aten._unique2, aten.unique_dim, aten.unique_consecutive}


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


_SPELLINGS: dict[Any, Callable[..., Any]] = {}
for _owner in (torch, torch.Tensor):
    _SPELLINGS[_owner.masked_select] = _masked_select
    _SPELLINGS[_owner.unique] = functools.partial(_unique, torch.unique)
    _SPELLINGS[_owner.unique_consecutive] = functools.partial(_unique, torch.unique_consecutive)
