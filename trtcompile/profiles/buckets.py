"""`Buckets`: the sizes that an input's axes are padded to, and what fills the padding."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.errors import ProfileError
from trtcompile.profiles.axes import is_integer, parse_by_axis


class Buckets(NamedTuple):
    #: Pairs of an axis and its sizes, in ascending order.
    axes: tuple[tuple[int, tuple[int, ...]], ...]
    pad_value: bool | int | float


def parse_buckets(
    given: Any, pad_value: Any, dtype: torch.dtype, limits: Sequence[tuple[int, int]]
) -> Buckets | None:
    """`limits` holds each axis's least and greatest size over all profiles."""
    axes = {
        axis: _parse_sizes(sizes, f"Input buckets, axis {axis}", *limits[axis])
        for axis, sizes in parse_by_axis(given, "buckets", len(limits)).items()
    }
    if not axes:
        return None
    return Buckets(tuple(sorted(axes.items())), _parse_pad_value(pad_value, dtype))


def _parse_sizes(given: Any, where: str, least: int, greatest: int) -> tuple[int, ...]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if not listed or not all(map(is_integer, listed)):
        raise ProfileError(f"{where}: expected a list of integers, not {given!r}.")
    sizes = tuple(sorted(set(map(operator.index, listed))))
    if least == greatest:
        raise ProfileError(
            f"{where}: the axis is fixed at {least}. Give it a range, or leave out its buckets."
        )
    if outside := [size for size in sizes if not least <= size <= greatest]:
        raise ProfileError(
            f"{where}: {outside[0]} lies outside the axis's range, {least}..{greatest}. "
            "Drop that bucket, or widen the range."
        )
    if sizes[-1] < greatest:
        raise ProfileError(
            f"{where}: the largest is {sizes[-1]}, which does not reach the maximum, {greatest}. "
            f"Add {greatest}, or lower the maximum."
        )
    return sizes


def _parse_pad_value(given: Any, dtype: torch.dtype) -> bool | int | float:
    try:
        wanted = torch.as_tensor(given, dtype=torch.float64, device="cpu").item()
        held = torch.full((), wanted if dtype.is_floating_point else given, dtype=dtype).item()
    except (TypeError, ValueError, RuntimeError):
        wanted, held = 0, None
    if isinstance(held, float) or held == wanted:
        return held
    raise ProfileError(f"Input pad_value must be a number that {dtype} can hold, not {given!r}.")
