"""What the code around a model reads from it besides calling it, such as `config` and `dtype`."""

import inspect
from typing import Any

import torch
from torch import nn

from trtcompile.torch_internals import pytree

#: Of a model's properties only these are read, since others may log, allocate or fail.
_PROPERTIES = ("config",)


def plain_attributes(model: nn.Module) -> dict[str, Any]:
    """None of them holds a weight, so the original can be freed."""
    inherited = set(dir(nn.Module())) | {"__dict__", "__weakref__"}
    found = {}
    for name in (name for name in dir(model) if name not in inherited and name[0] != "_"):
        stored = inspect.getattr_static(model, name, model)
        if name in _PROPERTIES or isinstance(stored, classmethod | staticmethod):
            stored = getattr(model, name, model)
        elif hasattr(stored, "__get__") or callable(stored):
            continue
        if not any(isinstance(x, nn.Module | torch.Tensor) for x in pytree.tree_leaves(stored)):
            found[name] = stored
    if floats := [x.dtype for x in model.parameters() if x.is_floating_point()]:
        found["dtype"] = floats[0]
    return found
