"""Checks a call's inputs and selects the profile that serves it."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.profiles import formula
from trtcompile.profiles.buckets import Buckets
from trtcompile.profiles.input import Range, Shape, ShapeRange, profile_label

#: In place of a profile index: take the first profile that fits.
AUTO = -1

T = TypeVar("T")


class Shapes(NamedTuple):
    """A call without its values."""

    profile: int
    shapes: tuple[Shape, ...]


class InputSpec(NamedTuple):
    """An input of a model or an engine. A Python int has no dtype, and one axis: its value."""

    name: str
    dtype: torch.dtype | None
    ranges: tuple[ShapeRange, ...]  # by profile
    buckets: Buckets | None = None

    def buckets_in(self, profile: int) -> dict[int, list[int]]:
        """By axis. A profile that ends between two buckets has its maximum as its last."""
        ranges = self.ranges[profile]
        return {
            axis: sorted({min(n, ranges[axis].max) for n in sizes if n >= ranges[axis].min})
            for axis, sizes in (self.buckets.axes if self.buckets else ())
        }


class Condition(NamedTuple):
    """A relation between sizes that the model relies on and that ranges cannot express."""

    holds: formula.Formula
    text: str


@dataclass(frozen=True)
class ProfileTable:
    """What each profile allows of each input."""

    names: tuple[str | None, ...]
    inputs: tuple[InputSpec, ...]
    conditions: tuple[Condition, ...] = ()

    def index(self, which: int | str) -> int:
        """The profile with this name or index, or AUTO for "auto"."""
        if which == "auto":
            return AUTO
        if isinstance(which, str) and which in self.names:
            return self.names.index(which)
        if type(which) is int and 0 <= which < len(self.names):
            return which
        known = ", ".join(profile_label(self.names, i) for i in range(len(self.names)))
        raise ProfileError(f"There is no profile {which!r}. Choose from {known}.")

    def selector(self, device: torch.device) -> Callable[[Sequence[Any], int], int]:
        """A function from a call's inputs and pin to its profile, which checks a shape once."""
        return self.router(device, lambda profile, _: profile)

    def router(
        self, device: torch.device, route: Callable[[int, tuple[Shape, ...]], T]
    ) -> Callable[[Sequence[Any], int], T]:
        """As `selector`, but to what `route` makes of the profile and the shapes."""

        @functools.lru_cache(4096, typed=True)
        def routed(pinned: int, *described: Any) -> T:
            shapes = self._checked_shapes(device, described)
            return route(self.select(shapes, pinned), shapes)

        return lambda values, pinned: routed(pinned, *map(_describe, values))

    def select(self, shapes: Sequence[Shape], pinned: int = AUTO) -> int:
        """The first profile that holds these shapes, whose ranks and static axes are right."""
        for profile in range(len(self.names)) if pinned == AUTO else (pinned,):
            if self.holds(shapes, profile):
                self.check_conditions(shapes)
                return profile
        raise self._no_fit(shapes, pinned)

    def corner(self, profile: int, which: str) -> list[Shape]:
        """The inputs' shapes at the profile's "min", "opt" or "max"."""
        return [tuple(getattr(axis, which) for axis in x.ranges[profile]) for x in self.inputs]

    def holds(self, shapes: Sequence[Shape], profile: int) -> bool:
        return not self._misfits(shapes, profile)

    def accepts(self, shapes: Sequence[Sequence[int]], profile: int) -> bool:
        """`holds`, for shapes that may also differ on a static axis, or break a condition."""
        pairs = zip(self.inputs, shapes, strict=True)
        sizes = (x for spec, shape in pairs for x in zip(spec.ranges[profile], shape, strict=True))
        return all(allowed.min <= size <= allowed.max for allowed, size in sizes) and all(
            formula.evaluate(condition.holds, shapes) for condition in self.conditions
        )

    def conditions_met(self, shapes: Sequence[Shape]) -> int:
        """How many hold before the first that does not."""
        met = (formula.evaluate(condition.holds, shapes) for condition in self.conditions)
        return len(list(itertools.takewhile(bool, met)))

    def check_conditions(self, shapes: Sequence[Shape]) -> None:
        if broken := self.conditions[self.conditions_met(shapes) :]:
            given = self._given(shapes, sorted(formula.inputs_of(broken[0].holds)))
            raise ProfileError(f"{given}, but the model needs {broken[0].text}.")

    @property
    def has_buckets(self) -> bool:
        return any(spec.buckets for spec in self.inputs)

    def padded(self, shapes: Sequence[Shape], profile: int) -> tuple[Shape, ...]:
        """The smallest bucket that holds these shapes; or they, if the model cannot take that."""
        grown = [list(shape) for shape in shapes]
        for spec, shape in zip(self.inputs, grown, strict=True):
            for axis, sizes in spec.buckets_in(profile).items():
                shape[axis] = next(size for size in sizes if size >= shape[axis])
        return tuple(map(tuple, grown if self.accepts(grown, profile) else shapes))

    @functools.cached_property
    def _dynamic_axes(self) -> list[tuple[int, int, tuple[Range, ...]]]:
        return [
            (i, axis, ranges)
            for i, spec in enumerate(self.inputs)
            for axis, ranges in enumerate(zip(*spec.ranges, strict=True))
            if not is_static(ranges)
        ]

    def _misfits(self, shapes: Sequence[Shape], profile: int) -> list[tuple[int, int]]:
        return [
            (i, axis)
            for i, axis, ranges in self._dynamic_axes
            if not ranges[profile].min <= shapes[i][axis] <= ranges[profile].max
        ]

    def _checked_shapes(self, device: torch.device, described: Sequence[Any]) -> tuple[Shape, ...]:
        if len(described) != len(self.inputs):
            names = ", ".join(spec.name for spec in self.inputs)
            raise TrtCompileError(
                f"Expected {len(self.inputs)} inputs ({names}), but got {len(described)}."
            )
        return tuple(_check_input(*x, device) for x in zip(self.inputs, described, strict=True))

    def _given(self, shapes: Sequence[Shape], indices: Sequence[int]) -> str:
        return " and ".join(_given(self.inputs[i], shapes[i]) for i in indices)

    def _no_fit(self, shapes: Sequence[Shape], pinned: int) -> ProfileError:
        misfits = [self._misfits(shapes, profile) for profile in range(len(self.names))]
        blamed = sorted({i for axes in misfits for i, _ in axes})
        width = max(len(name or "") for name in self.names)
        rows = []
        for profile, axes in enumerate(misfits):
            needs = []
            for i, axis in axes:
                spec = self.inputs[i]
                allowed = spec.ranges[profile][axis]
                name = f"{spec.name!r} " if len(blamed) > 1 else ""
                where = f"axis {axis} " if spec.dtype else ""
                sizes = f"in {allowed}" if allowed.min < allowed.max else allowed
                needs.append(f"{name}{where}must be {sizes}")
            rows.append(
                f"  {profile} {self.names[profile] or '':{width}}  {', '.join(needs) or 'fits'}"
            )
        problem = "fits no profile"
        fix = "Widen a profile's min_shape or max_shape and compile again."
        if pinned != AUTO:
            problem = f"is outside the pinned {profile_label(self.names, pinned)}"
            fix = fix if all(misfits) else "Pin a profile that fits, or 'auto'."
        return ProfileError(
            "\n".join([f"{self._given(shapes, blamed)}, which {problem}.", *rows, fix])
        )


def shapes_of(values: Sequence[Any]) -> tuple[Shape, ...]:
    """An int's shape is its value."""
    return tuple((x,) if type(x) is int else x.shape for x in values)


def as_scalar(spec: InputSpec, value: Any, device: torch.device) -> Any:
    """For a 0-d input, a call may pass a Python number, or a tensor that is on the CPU."""
    if isinstance(value, torch.Tensor):
        if value.device == device or not value.is_cpu or value.ndim or value.dtype != spec.dtype:
            return value
        value = value.item()  # a copy to the GPU would wait for it
    elif not isinstance(value, int | float) or not _can_hold(spec.dtype, value):
        return value
    try:
        return torch.full((), value, dtype=spec.dtype, device=device)
    except (RuntimeError, OverflowError):
        raise TrtCompileError(
            f"input {spec.name!r} is {value}, which {spec.dtype} cannot hold."
        ) from None


def is_static(ranges: Sequence[Range]) -> bool:
    """Whether an axis has one size in all of its profiles."""
    return min(r.min for r in ranges) == max(r.max for r in ranges)


def _can_hold(dtype: Any, number: float) -> bool:
    if isinstance(number, float):
        return dtype.is_floating_point or dtype.is_complex
    return dtype != torch.bool or isinstance(number, bool)


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return value.shape, value.dtype, value.device
    if type(value) is int:
        return value
    return str(value.layout) if isinstance(value, torch.Tensor) else type(value).__name__


def _given(spec: InputSpec, shape: Shape) -> str:
    return f"input {spec.name!r} " + (f"has shape {shape}" if spec.dtype else f"is {shape[0]}")


def _check_input(spec: InputSpec, described: Any, device: torch.device) -> Shape:
    """Checks all of an input that no profile varies, and returns its shape."""
    if not isinstance(described, tuple if spec.dtype else int):
        kind = {int: "int", tuple: "Tensor"}.get(type(described), described)
        wanted = "a dense tensor" if spec.dtype else "an int"
        raise TrtCompileError(f"input {spec.name!r} must be {wanted}, not {kind}.")
    if isinstance(described, int):
        shape: Shape = (described,)
    else:
        shape, dtype, given_device = tuple(described[0]), *described[1:]
        if dtype != spec.dtype:
            raise TrtCompileError(
                f"input {spec.name!r} has dtype {dtype}, but the model takes {spec.dtype}. "
                "Convert it, or compile with that dtype."
            )
        if given_device != device:
            raise TrtCompileError(
                f"input {spec.name!r} is on device {given_device}, but the model is on {device}. "
                "Move one of them with .to()."
            )
    if len(shape) != len(spec.ranges[0]):
        raise ProfileError(
            f"{_given(spec, shape)}, but the model takes rank {len(spec.ranges[0])}."
        )
    for axis, ranges in enumerate(zip(*spec.ranges, strict=True)):
        if is_static(ranges) and shape[axis] != ranges[0].min:
            raise ProfileError(
                f"{_given(spec, shape)}, but axis {axis} is {ranges[0]} in every profile. "
                "Give that axis a range and compile again."
            )
    return shape
