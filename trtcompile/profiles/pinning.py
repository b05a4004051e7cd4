"""`optimization_profile`: pins a profile for the current thread or task."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree

from trtcompile.errors import ProfileError
from trtcompile.profiles.input import Input
from trtcompile.profiles.table import ProfileTable

#: The profile index, or AUTO, that each object is pinned to. Objects look themselves up per call.
#: What `torch.compile` returned is listed under its Dynamo context, which no other object shares.
PINS: ContextVar[Mapping[Any, int]] = ContextVar("trtcompile_pins", default=MappingProxyType({}))

#: The name of the function through which every call enters what `torch.compile` returned.
DYNAMO_ENTRY = "compile_wrapper"


class Profiled(nn.Module):
    """A module that `optimization_profile` can pin."""

    _table: ProfileTable


@contextmanager
def optimization_profile(module: Callable[..., Any], which: int | str) -> Iterator[None]:
    """Runs the compiled parts of `module` on one profile: a name, an index, or "auto".

    The pin holds for this thread or task alone, and ends with the block.
    """
    pins = {key: table.index(which) for key, table in _pinnable(module)}
    if not pins:
        raise ProfileError(
            f"This {type(module).__name__} holds nothing compiled by trtcompile. "
            "Pass what compile() returned, or a module that contains it."
        )
    token = PINS.set({**PINS.get(), **pins})
    try:
        yield
    finally:
        PINS.reset(token)


def _pinnable(root: Any) -> Iterator[tuple[Any, ProfileTable]]:
    if not isinstance(root, nn.Module):
        yield from _torch_compiled(root)
        return
    for part in root.modules():
        if isinstance(part, Profiled):
            yield part, part._table
        # torch.compile(module) sets the first, and module.compile() the second.
        for name in ("forward", "_compiled_call_impl"):
            if (function := part.__dict__.get(name)) is not None:
                yield from _torch_compiled(function)


def _torch_compiled(function: Any) -> Iterator[tuple[Any, ProfileTable]]:
    """The Dynamo context and the declared profiles, if `function` has trtcompile as its backend."""
    function = inspect.unwrap(function, stop=_is_dynamo_entry)
    if not _is_dynamo_entry(function):
        return
    context = function.__closure__[function.__code__.co_freevars.index("self")].cell_contents
    backend = context.callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    if getattr(backend, "compiler_name", None) == "trtcompile":
        leaves = pytree.tree_leaves(backend.kwargs.get("options"))
        names = (leaf._names for leaf in leaves if isinstance(leaf, Input) and leaf._names)
        yield context, ProfileTable(next(names, (None,)), ())


def _is_dynamo_entry(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_name == DYNAMO_ENTRY
