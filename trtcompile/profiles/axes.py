"""Reads the arguments of `Input` that map axes to values."""

import operator
from collections.abc import Mapping
from typing import Any

from trtcompile.errors import ProfileError


def parse_by_axis(given: Any, option: str, rank: int) -> dict[int, Any]:
    """The mapping, with its negative axes counted from the front."""
    if not isinstance(given, Mapping | None):
        raise ProfileError(f"Input {option} must be a dict with axes as its keys, not {given!r}.")
    by_axis = {}
    for named, value in (given or {}).items():
        if not is_integer(named) or not -rank <= named < rank:
            raise ProfileError(
                f"Input {option} names the axis {named!r}, but the input has rank {rank}."
            )
        if (axis := operator.index(named) % rank) in by_axis:
            raise ProfileError(f"Input {option} names axis {axis} twice.")
        by_axis[axis] = value
    return by_axis


def is_integer(value: Any) -> bool:
    try:
        operator.index(value)
    except TypeError:
        return False
    return not isinstance(value, bool)
