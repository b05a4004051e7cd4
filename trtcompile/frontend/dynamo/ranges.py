"""Chooses the profiles of one graph: what was declared, within what Dynamo's guards let through."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy

from trtcompile.frontend.dynamo.capture import Capture, shape_of
from trtcompile.profiles.input import Range, ShapeRange
from trtcompile.torch_internals import TracingContext, ValueRanges, bound_sympy

#: The range of each size that varies on its own.
SizeRanges = dict[sympy.Expr, Range]

#: An undeclared size gets room up to at least this.
_FIRST_LIMIT = 16
#: How far to look for a size that satisfies guards such as `s % 8 == 0`.
_SEARCH = 256


class Ranges:
    """The ranges of one graph's sizes: declared ones, or ones that grow with the calls."""

    def __init__(self, capture: Capture) -> None:
        env: Any = TracingContext.get().fake_mode.shape_env
        self._arguments, self._marked = capture.arguments, capture.marked
        self.declared = capture.declared
        sizes = {size: None for x in capture.arguments.values() for size in x.shape}
        symbols = {size for size in sizes if size.is_Symbol}
        free = [size for size in sizes if size.is_Symbol or not size.free_symbols <= symbols]
        self._allowed = {size: bound_sympy(size, env.var_to_range) for size in free}
        asserted = itertools.chain.from_iterable(env.deferred_runtime_asserts.values())
        guards = {env.replace(guard.expr) for guard in (*env.guards, *asserted)}
        self._guards = [guard for guard in guards if guard.free_symbols <= symbols]
        #: What the engines so far allow of each size, should it be undeclared.
        self._grown: SizeRanges = {}

    def grow(self, values: Sequence[Any]) -> None:
        """Makes room for this call's undeclared sizes, and for at least twice as much."""
        declared = {size for size, _ in self.declared}
        for size, now in self._observe(values).items():
            old = self._grown.get(size)
            if size in declared or (old and old.min <= now <= old.max):
                continue
            room = max(_FIRST_LIMIT, 1 << (2 * abs(now) - 1).bit_length())  # a power of two
            low, high = (-room, 0) if now < 0 else (0, max(now, self._marked.get(size, room)))
            low, high = (min(low, old.min), max(high, old.max)) if old else (low, high)
            allowed = self._allowed[size]
            low, high = int(max(low, allowed.lower)), int(min(high, allowed.upper))
            self._grown[size] = Range(min(low, now), now, max(high, now))

    def by_profile(self, values: Sequence[Any]) -> dict[int, SizeRanges]:
        """By declared profile, for those that can reach this graph; by 0 if none is declared."""
        now = self._observe(values)
        count = len(self.declared[0][1]) if self.declared else 1
        by_profile = {profile: self._in_profile(profile, now) for profile in range(count)}
        return {profile: sizes for profile, sizes in by_profile.items() if sizes is not None}

    def fits(self, values: Sequence[Any], sizes: SizeRanges) -> bool:
        return all(
            sizes[size].min <= n <= sizes[size].max for size, n in self._observe(values).items()
        )

    def shape(self, index: int, sizes: SizeRanges) -> ShapeRange:
        return tuple(_range(size, sizes) for size in self._arguments[index].shape)

    def _observe(self, values: Sequence[Any]) -> dict[sympy.Expr, int]:
        return {
            size: now
            for index, argument in self._arguments.items()
            for size, now in zip(argument.shape, shape_of(values[index]), strict=True)
            if size in self._allowed
        }

    def _in_profile(self, profile: int, now: Mapping[sympy.Expr, int]) -> SizeRanges | None:
        declared = [(size, ranges[profile]) for size, ranges in self.declared]
        guards = list(self._guards)
        for size, (low, _, high) in declared:
            guards += [sympy.Ge(size, low), sympy.Le(size, high)]
        if sympy.false in guards:
            return None
        sizes = {}
        for size, allowed in self._allowed.items():
            wanted = [r for other, r in declared if other == size] or [self._grown[size]]
            low = int(max(allowed.lower, *(r.min for r in wanted)))
            high = int(min(allowed.upper, *(r.max for r in wanted)))
            if low > high:
                return None
            # TensorRT needs the graph to be valid at all three points of a range.
            own = [guard for guard in guards if guard.free_symbols == {size}]
            first = _first(size, range(low, high + 1), own)
            last = _first(size, range(high, low - 1, -1), own)
            if first is None and high - low < _SEARCH:
                return None
            low, high = low if first is None else first, high if last is None else last
            best = min(max(wanted[0].opt, low), high)
            valid = _first(size, range(best, high + 1), own)
            sizes[size] = Range(low, best if valid is None else valid, high)
        if not _hold(guards, {size: r.opt for size, r in sizes.items()}):
            sizes = {s: r._replace(opt=min(max(now[s], r.min), r.max)) for s, r in sizes.items()}
        return sizes


def _first(size: sympy.Expr, candidates: range, guards: Sequence[sympy.Basic]) -> int | None:
    return next((n for n in candidates[:_SEARCH] if _hold(guards, {size: n})), None)


def _hold(guards: Iterable[sympy.Basic], point: Mapping[sympy.Expr, int]) -> bool:
    values = {size: sympy.Integer(n) for size, n in point.items()}
    try:
        return all(guard.xreplace(values) is not sympy.false for guard in guards)
    except ZeroDivisionError:
        return False


def _range(size: sympy.Expr, sizes: SizeRanges) -> Range:
    if size in sizes:
        return sizes[size]
    bounds = bound_sympy(
        size, {s: ValueRanges(sizes[s].min, sizes[s].max) for s in size.free_symbols}
    )
    best = size.xreplace({s: sympy.Integer(sizes[s].opt) for s in size.free_symbols})
    return Range(int(bounds.lower), int(best), int(bounds.upper))
