"""`optimization_profile`: pins a profile for the current thread or task."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, TypeVar

from torch import nn

from trtcompile.errors import ProfileError
from trtcompile.profiles.input import Input
from trtcompile.profiles.table import ProfileTable
from trtcompile.torch_internals import dynamo_contexts, pytree

#: The profile index, or AUTO, that each object is pinned to. Objects look themselves up per call.
#: What `torch.compile` returned is listed under its Dynamo context, which no other object shares.
PINS: ContextVar[Mapping[Any, int]] = ContextVar("trtcompile_pins", default=MappingProxyType({}))

Model = TypeVar("Model", bound=Callable[..., Any])


class Profiled(nn.Module):
    """A module that `optimization_profile` can pin."""

    profile_table: ProfileTable


@contextmanager
def optimization_profile(module: Model, which: int | str | None) -> Iterator[Model]:
    """Runs the compiled parts of `module` on one profile: a name, an index, or "auto".

    The pin holds for this thread or task alone, and ends with the block. `None` pins nothing.
    """
    tables = list(_pinnable(module))
    pins = {key: table.index(which) for key, table in tables if which is not None}
    if not tables:
        raise ProfileError(
            f"This {type(module).__name__} holds nothing compiled by trtcompile. "
            "Pass what compile() returned, or a module that contains it."
        )
    token = PINS.set({**PINS.get(), **pins})
    try:
        yield module
    finally:
        PINS.reset(token)


def _pinnable(root: Any) -> Iterator[tuple[Any, ProfileTable]]:
    if isinstance(owner := getattr(root, "__self__", None), Profiled):  # a compiled method
        root = owner
    for part in root.modules() if isinstance(root, nn.Module) else [root]:
        if isinstance(part, Profiled):
            yield part, part.profile_table
        for context, options in dynamo_contexts(part, backend="trtcompile"):
            inputs = (leaf for leaf in pytree.tree_leaves(options) if isinstance(leaf, Input))
            names = (x.profile_names for x in inputs if x.profile_names)
            yield context, ProfileTable(next(names, (None,)), ())
