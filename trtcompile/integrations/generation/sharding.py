"""Restates the tensor parallelism of transformers as plain tensors and collectives, for export."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


def localize(model: nn.Module) -> None:
    """Changes the model, so pass a copy. Every rank must call it."""
    for name, module in model.named_modules():
        own = dict(module.named_parameters(recurse=False))
        if not any(hasattr(x, "placements") for x in own.values()):
            continue
        weight: Any = own.get("weight")
        is_known = type(module) is nn.Linear or isinstance(module, nn.Embedding)
        if not is_known or weight.device_mesh.ndim != 1 or not weight.placements[0].is_shard():
            raise NotImplementedError(f"{name} is sharded in another way than by rows or columns")
        group, axis = weight.device_mesh.get_group(), weight.placements[0].dim % 2
        if isinstance(module, nn.Embedding):  # whole on each rank, which spares a collective
            vars(module).pop("forward", None)
            module.weight = nn.Parameter(weight.full_tensor(), requires_grad=False)
            continue
        if weight.shape[axis] % group.size():
            raise NotImplementedError(f"{name} does not divide evenly among {group.size()} ranks")
        if axis == 1:
            forward = functools.partial(_summed, module, group)
        else:
            sample = weight.to_local().new_zeros(1, 1, weight.shape[1])
            gathers = module(sample).shape[-1] == weight.shape[0]
            forward = functools.partial(_columns, module, group if gathers else None)
        vars(module)["forward"] = forward
        for key, x in own.items():
            local = x.to_local() if hasattr(x, "to_local") else x
            setattr(module, key, nn.Parameter(local, requires_grad=False))


def _columns(module: nn.Linear, group: Any, x: torch.Tensor) -> torch.Tensor:
    """This rank's output features, or with a group those of all ranks."""
    part = F.linear(x, module.weight, module.bias)
    if group is None:
        return part
    parts = [torch.empty_like(part) for _ in range(group.size())]
    dist.all_gather(parts, part, group)
    return torch.cat(parts, -1)


def _summed(module: nn.Linear, group: Any, x: torch.Tensor) -> torch.Tensor:
    """Takes this rank's input features, or all of them."""
    if x.shape[-1] != (share := module.weight.shape[1]):
        x = x.narrow(-1, group.rank() * share, share)
    total = F.linear(x, module.weight)
    dist.all_reduce(total, group=group)
    return total if module.bias is None else total + module.bias
