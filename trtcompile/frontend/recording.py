"""Records how a model calls its submodules, and declares their inputs from that."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from trtcompile.artifact import structure
from trtcompile.errors import TrtCompileError
from trtcompile.frontend.probing import CheckedAndQuick
from trtcompile.frontend.replica import disposable
from trtcompile.profiles.input import Input
from trtcompile.torch_internals import pytree

#: Positional and keyword arguments.
Call = tuple[tuple[Any, ...], dict[str, Any]]


class Recorded(NamedTuple):
    """A call of a submodule. Only its first call keeps the values of its tensors."""

    leaves: list[Any]
    spec: pytree.TreeSpec
    #: Whether it added to or replaced what is in a list, dict or object that it was given.
    edits_arguments: bool


def record(model: nn.Module, calls: Iterable[Call]) -> dict[str, list[Recorded]]:
    """By the name of each submodule that has parameters and is called. Changes nothing."""
    found: dict[str, list[Recorded]] = collections.defaultdict(list)
    entered: list[tuple[list[Any], Recorded]] = []

    def before(name: str, _: nn.Module, *call: Any) -> None:
        named, spec = structure.flatten(call)
        leaves = [leaf for _, leaf in named]
        keep = (lambda x: x.to("meta")) if name in found else torch.clone
        kept = [keep(x) if torch.is_tensor(x) else x for x in leaves]
        entered.append((leaves, Recorded(kept, spec, False)))

    def after(name: str, _: nn.Module, args: Any, kwargs: Any, __: Any) -> None:
        leaves, call = entered.pop()
        found[name].append(call._replace(edits_arguments=structure.differs((args, kwargs), leaves)))

    with disposable(model) as copied, torch.no_grad(), CheckedAndQuick():
        hooks = []
        for name, module in copied.named_modules():
            if name and next(module.parameters(), None) is not None:
                entering, leaving = functools.partial(before, name), functools.partial(after, name)
                hooks += [
                    module.register_forward_pre_hook(entering, prepend=True, with_kwargs=True),
                    module.register_forward_hook(leaving, with_kwargs=True),
                ]
        try:
            for args, kwargs in calls:
                copied(*args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()
    return dict(found)


def declared(calls: list[Recorded]) -> Call:
    """The `inputs` and `kwarg_inputs` that span these calls, tuned for the first."""
    if any(call.edits_arguments for call in calls):
        raise TrtCompileError("It edits a list, dict or object that it is given.")
    if any(call.spec != calls[0].spec for call in calls):
        raise TrtCompileError("Its calls differ in the arguments that they pass.")
    spans = map(_span, zip(*(call.leaves for call in calls), strict=True))
    return structure.assembler(calls[0].spec)(spans)


def outermost(names: Iterable[str], accepts: Callable[[str], bool]) -> list[str]:
    """The submodules that are accepted. Those within one that is accepted are not offered."""
    found: list[str] = []
    for name in sorted(names, key=lambda name: name.count(".")):
        if not any(name.startswith(f"{outer}.") for outer in found) and accepts(name):
            found.append(name)
    return found


def _span(values: tuple[Any, ...]) -> Any:
    kinds = {(x.dtype, x.ndim) if torch.is_tensor(x) else type(x) for x in values}
    if len(kinds) == 1 and torch.is_tensor(first := values[0]):
        axes = list(zip(*(x.shape for x in values), strict=True))
        low, high = tuple(map(min, axes)), tuple(map(max, axes))
        ranged = Input(min_shape=low, opt_shape=first.shape, max_shape=high, dtype=first.dtype)
        return first if low == high else ranged
    if len(kinds) == 1 and all(x is values[0] or (x == values[0]) is True for x in values):
        return values[0]
    if kinds == {int}:
        return range(min(values), max(values) + 1)
    raise TrtCompileError("An argument changes its type, its rank or its constant between calls.")
