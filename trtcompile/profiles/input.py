"""`Input`: the shapes that one argument of a model may take."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.errors import ProfileError
from trtcompile.profiles.axes import is_integer, parse_by_axis
from trtcompile.profiles.buckets import parse_buckets

Shape = tuple[int, ...]

#: The fields of a `Range`.
CORNERS = ("min", "opt", "max")
_RANGE_KEYS = ("min_shape", "opt_shape", "max_shape")


class Range(NamedTuple):
    """The sizes that a profile allows, and the one it is tuned for."""

    min: int
    opt: int
    max: int

    def __str__(self) -> str:
        return str(self.min) if self.min == self.max else f"{self.min}..{self.max}"


#: One range for each axis of a tensor.
ShapeRange = tuple[Range, ...]


class Input:
    """Describes a tensor argument by a fixed shape, a range of shapes, or several profiles.

    Each profile is a dict with `min_shape`, `opt_shape` and `max_shape` (or just `shape`) and
    an optional `name`. `buckets` maps axes to the sizes that calls are padded to, with `pad_value`.
    `multiple_of` maps axes to steps, and `shared_dims` maps axes to labels that tie them.
    """

    def __init__(
        self,
        shape: Sequence[int] | None = None,
        *,
        min_shape: Sequence[int] | None = None,
        opt_shape: Sequence[int] | None = None,
        max_shape: Sequence[int] | None = None,
        profiles: Sequence[Mapping[str, Any]] | None = None,
        dtype: torch.dtype = torch.float32,
        buckets: Mapping[int, Iterable[int]] | None = None,
        pad_value: float = 0,
        multiple_of: Mapping[int, int] | None = None,
        shared_dims: Mapping[int, str] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(name, str | None):
            raise ProfileError(f"Input name must be a string, not {name!r}.")
        self.name = name
        if not isinstance(dtype, torch.dtype):
            raise ProfileError(f"Input dtype must be a torch.dtype, not {dtype!r}.")
        self.dtype = dtype
        keys = ("shape", *_RANGE_KEYS)
        given = zip(keys, (shape, min_shape, opt_shape, max_shape), strict=True)
        single = {key: value for key, value in given if value is not None}
        #: None for an input whose one range serves every profile.
        self.profile_names: tuple[str | None, ...] | None = None
        self.ranges: tuple[ShapeRange, ...]
        if profiles is None:
            self.ranges = (_parse_range(single, "Input"),)
        elif single:
            raise ProfileError(f"Input got both profiles and {', '.join(single)}. Give only one.")
        else:
            self.profile_names, self.ranges = _parse_profiles(profiles)
        by_axis = zip(*self.ranges, strict=True)
        limits = [(min(r.min for r in axis), max(r.max for r in axis)) for axis in by_axis]
        self.buckets = parse_buckets(buckets, pad_value, dtype, limits)
        self.multiple_of: dict[int, int] = parse_by_axis(multiple_of, "multiple_of", len(limits))
        self.shared_dims: dict[int, str] = parse_by_axis(shared_dims, "shared_dims", len(limits))
        for axis, step in self.multiple_of.items():
            self.multiple_of[axis] = self._checked_step(axis, step)
        for axis, label in self.shared_dims.items():
            if not isinstance(label, str) or not label:
                raise ProfileError(
                    f"Input shared_dims, axis {axis}: a label is a string, not {label!r}."
                )

    @property
    def shape(self) -> Shape | dict[str, Shape]:
        """The one shape, or else a dict of the least, the first profile's opt, and the greatest."""
        whole = tuple(
            Range(min(r.min for r in axis), axis[0].opt, max(r.max for r in axis))
            for axis in zip(*self.ranges, strict=True)
        )
        shapes = _as_dict(whole)
        return shapes["opt_shape"] if shapes["min_shape"] == shapes["max_shape"] else shapes

    def example_tensor(self, optimization_profile_field: str | None = None) -> torch.Tensor:
        """A CPU tensor of the "min_shape", "opt_shape" (the default) or "max_shape" of `shape`.

        Floats are random, integers are 0, the safest index, and booleans are true.
        """
        if (key := optimization_profile_field or "opt_shape") not in _RANGE_KEYS:
            raise ProfileError(f"example_tensor takes {' or '.join(_RANGE_KEYS)}, not {key!r}.")
        shape = self.shape[key] if isinstance(self.shape, dict) else self.shape
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return torch.rand(shape, device="cpu").to(self.dtype)
        return torch.full(shape, self.dtype == torch.bool, dtype=self.dtype, device="cpu")

    @property
    def profiles(self) -> list[dict[str, Any]] | None:
        """The declared profiles in full, or None for an input with one shape or range."""
        if self.profile_names is None:
            return None
        return [
            ({} if name is None else {"name": name}) | _as_dict(axes)
            for name, axes in zip(self.profile_names, self.ranges, strict=True)
        ]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Input) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.dtype, self.profile_names, self.ranges, self.buckets))

    def __repr__(self) -> str:
        fields = {"profiles": self.profiles} if self.profiles else _as_dict(self.ranges[0])
        if self.buckets:
            fields |= {"buckets": dict(self.buckets.axes), "pad_value": self.buckets.pad_value}
        fields |= {k: v for k in ("multiple_of", "shared_dims", "name") if (v := getattr(self, k))}
        return f"Input({', '.join(f'{k}={v!r}' for k, v in fields.items())}, dtype={self.dtype})"

    def _checked_step(self, axis: int, step: Any) -> int:
        where = f"Input multiple_of, axis {axis}"
        if not is_integer(step) or step < 1:
            raise ProfileError(f"{where}: a step is an integer of 1 or more, not {step!r}.")
        step = operator.index(step)
        buckets = dict(self.buckets.axes).get(axis, ()) if self.buckets else ()
        for size in (*(n for shape in self.ranges for n in shape[axis]), *buckets):
            if size % step:
                raise ProfileError(
                    f"{where}: the declared size {size} is not a multiple of {step}. "
                    f"Write {size - size % step} or {size - size % step + step}."
                )
        return step


def profile_label(names: Sequence[str | None] | Mapping[int, str | None], index: int) -> str:
    return f"profile {index}" if names[index] is None else f"profile {index} ({names[index]!r})"


def _as_dict(axes: ShapeRange) -> dict[str, Any]:
    return {key: tuple(axis[i] for axis in axes) for i, key in enumerate(_RANGE_KEYS)}


def _parse_profiles(profiles: Any) -> tuple[tuple[str | None, ...], tuple[ShapeRange, ...]]:
    if not isinstance(profiles, list | tuple) or not profiles:
        raise ProfileError(f"Input profiles must be a non-empty list of dicts, not {profiles!r}.")
    names: list[str | None] = []
    ranges: list[ShapeRange] = []
    for index, profile in enumerate(profiles):
        if not isinstance(profile, Mapping):
            raise ProfileError(f"Input profile {index} must be a dict, not {profile!r}.")
        name = profile.get("name")
        if name is not None and (not isinstance(name, str) or name in ("", "auto", *names)):
            raise ProfileError(
                f"Input profile {index} cannot be named {name!r}. "
                "A name is a string that no other profile has, and not 'auto'."
            )
        names.append(name)
        where = f"Input {profile_label(names, index)}"
        ranges.append(_parse_range({k: v for k, v in profile.items() if k != "name"}, where))
        if len(ranges[-1]) != len(ranges[0]):
            raise ProfileError(
                f"{where} has rank {len(ranges[-1])}, but profile 0 has rank {len(ranges[0])}. "
                "An input has the same rank in every profile."
            )
    return tuple(names), tuple(ranges)


def _parse_range(given: Mapping[str, Any], where: str) -> ShapeRange:
    if set(given) not in ({"shape"}, set(_RANGE_KEYS)):
        raise ProfileError(
            f"{where} needs either shape, or all of min_shape, opt_shape and max_shape; "
            f"it has {', '.join(map(str, given)) or 'none of them'}."
        )
    keys = _RANGE_KEYS if len(given) == 3 else ("shape",) * 3
    shapes = [_parse_shape(given[key], f"{where}: {key}") for key in keys]
    if len({len(shape) for shape in shapes}) > 1:
        raise ProfileError(f"{where}: min_shape, opt_shape and max_shape differ in rank: {shapes}.")
    axes = tuple(map(Range, *shapes))
    for axis, (low, best, high) in enumerate(axes):
        if not low <= best <= high:
            raise ProfileError(
                f"{where}, axis {axis}: needs min <= opt <= max, but has {low}, {best}, {high}."
            )
    return axes


def _parse_shape(shape: Any, where: str) -> Shape:
    if not isinstance(shape, list | tuple):
        raise ProfileError(f"{where} must be a tuple of sizes, not {shape!r}.")
    for axis, size in enumerate(shape):
        if not is_integer(size) or not 0 <= size < 2**63:
            raise ProfileError(
                f"{where}, axis {axis}: a size is an integer of 0 or more, not {size!r}. "
                "For a dynamic axis give min_shape, opt_shape and max_shape."
            )
    return tuple(map(operator.index, shape))
