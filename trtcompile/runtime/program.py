"""`Program`: the part of a compiled model that runs in PyTorch and calls the engines."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from trtcompile.runtime import ops  # noqa: F401  (registers operators that a program may call)


@dataclass(frozen=True)
class Program:
    #: `forward(engines, profile, *inputs, *state)` returns the flat list of outputs.
    code: fx.GraphModule
    #: The names, in the original model, of the buffers that calls change.
    state: tuple[str, ...]
    #: The indices of the inputs that calls write to.
    mutated_inputs: tuple[int, ...]
    #: Whether a CUDA graph of a whole call would do what the call does.
    capturable: bool

    @property
    def is_one_engine(self) -> bool:
        """Whether a call is one engine's, with no torch operator beside it."""
        targets = [node.target for node in self.code.graph.nodes]
        operators = any(isinstance(target, torch._ops.OperatorBase) for target in targets)
        return targets.count("_run") == 1 and not operators

    def move(self, source: torch.device, target: torch.device) -> None:
        """Rebinds the constants and the `device` arguments that are on `source`."""

        def rebind(argument: Any) -> Any:
            here = isinstance(argument, torch.device) and argument.type == source.type
            return target if here else argument

        for module in self.code.modules():
            for name, constant in module.named_buffers(recurse=False):
                setattr(module, name, constant.to(rebind(constant.device)))
            if isinstance(module, fx.GraphModule):
                for node in module.graph.nodes:
                    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), rebind)
                module.recompile()
