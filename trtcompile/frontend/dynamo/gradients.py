"""Tells whether a call of a Dynamo graph needs gradients, and what grad mode it leaves behind."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.frontend.dynamo.capture import is_written, results
from trtcompile.frontend.dynamo.weights import picker
from trtcompile.torch_internals import SET_GRAD_ENABLED

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class Gradients:
    """Engines compute no gradients, so a call that needs them must run in PyTorch."""

    def __init__(self, module: fx.GraphModule, values: Sequence[Any]) -> None:
        switches = module.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
        modes = [torch.is_grad_enabled(), *(bool(node.args[0]) for node in switches)]
        #: Whether any part of the graph runs with gradients enabled.
        self.enabled = any(modes)
        #: The mode that the graph ends in, if it starts in the other.
        self.mode_left = None if modes[-1] == modes[0] else modes[-1]

        fakes = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        computed = [x for x in results(module) if not any(x is fake for fake in fakes)]
        traced = any(x.grad_fn is not None for x in (*computed, *filter(is_written, fakes)))
        flags = {i: x.requires_grad for i, x in enumerate(values) if torch.is_tensor(x)}
        self._always = traced and not any(flags.values())
        # Dynamo's guards miss `requires_grad_()` on a parameter, so the trace cannot settle it.
        self._watched = picker([index for index, flag in flags.items() if traced or not flag])

    def needed(self, values: Sequence[Any]) -> bool:
        return self._always or any(map(_REQUIRES_GRAD, self._watched(values)))
