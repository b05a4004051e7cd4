"""`optimization_profile`: pins a profile for the current thread or task."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from torch import nn

from trtcompile.errors import ProfileError
from trtcompile.profiles.table import ProfileTable

#: The profile index, or AUTO, that each object is pinned to. Objects look themselves up per call.
PINS: ContextVar[Mapping[Any, int]] = ContextVar("trtcompile_pins", default=MappingProxyType({}))


class Profiled(nn.Module):
    """A module that `optimization_profile` can pin."""

    _table: ProfileTable


@contextmanager
def optimization_profile(module: nn.Module, which: int | str) -> Iterator[None]:
    """Runs the compiled parts of `module` on one profile: a name, an index, or "auto".

    The pin holds for this thread or task alone, and ends with the block.
    """
    parts = module.modules() if isinstance(module, nn.Module) else ()
    pins = {part: part._table.index(which) for part in parts if isinstance(part, Profiled)}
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
