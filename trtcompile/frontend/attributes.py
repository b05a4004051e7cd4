"""Finds what a call stores in a model's plain attributes, which export would drop."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from trtcompile.profiles.symbols import is_alike


@dataclass
class Changes:
    """Attributes, by their paths."""

    numbers: set[str] = field(default_factory=set)
    #: Those that are given a tensor.
    tensors: set[str] = field(default_factory=set)
    #: Of those, the ones that held a tensor of the same type and shape. They can be buffers.
    alike: set[str] = field(default_factory=set)

    def watch(self, model: nn.Module) -> RemovableHandle:
        """Notes the changes at the end of a call, before export puts the old values back."""
        before = [(path, x, dict(vars(x))) for path, x in model.named_modules()]

        def compare(*_: Any) -> None:
            for path, module, held in before:
                for name, new in vars(module).items():
                    label, old = f"{path}.{name}".lstrip("."), held.get(name)
                    if type(old) in (int, float) and repr(new) != repr(old):
                        self.numbers.add(label)
                    elif new is not old and torch.is_tensor(new):
                        self.tensors.add(label)
                        if torch.is_tensor(old) and is_alike(old, new):
                            self.alike.add(label)

        return model.register_forward_hook(compare)


def make_buffer(model: nn.Module, path: str) -> None:
    owner, _, name = path.rpartition(".")
    module = model.get_submodule(owner)
    module.register_buffer(name, vars(module).pop(name), persistent=False)
