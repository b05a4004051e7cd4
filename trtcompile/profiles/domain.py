"""`Domain`: the combinations of sizes that one profile allows, under the model's conditions."""

import bisect
import itertools
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from trtcompile.profiles import formula
from trtcompile.profiles.expressions import Point, holds, to_formula
from trtcompile.profiles.input import Range
from trtcompile.torch_internals import ValueRanges, bound_sympy

#: Up to this many combinations of sizes are tried one by one where intervals are too coarse.
_GRID_LIMIT = 4096
#: With up to this many symbols, a sample has every combination of their min, opt and max.
_MAX_CORNERED = 6


@dataclass(frozen=True)
class Domain:
    """Each symbol takes one of its `values`, and together they satisfy the `relations`."""

    #: In ascending order.
    values: dict[sympy.Symbol, Sequence[int]]
    #: The point to tune for.
    best: Point
    relations: tuple[sympy.Basic, ...] = ()

    def range(self, symbol: sympy.Symbol) -> Range:
        return Range(self.values[symbol][0], self.best[symbol], self.values[symbol][-1])

    def allows(self, point: Point) -> bool:
        is_listed = all(size in self.values[symbol] for symbol, size in point.items())
        return is_listed and all(holds(relation, point) for relation in self.relations)

    def small(self) -> Point:
        """Sizes at which a model runs quickly: the least that are above 2."""
        return {symbol: at_least(3, values) for symbol, values in self.values.items()}

    def is_small(self, symbols: Iterable[sympy.Symbol]) -> bool:
        return math.prod(len(self.values[symbol]) for symbol in symbols) <= _GRID_LIMIT

    def bounds(self, expr: sympy.Basic) -> ValueRanges:
        """By interval arithmetic, which also knows that `a - b` is positive where `a > b`."""
        found = self._interval(expr)
        if not self.relations or found.is_singleton():
            return found
        if expr.is_Relational and (gap := expr.lhs - expr.rhs).is_integer:
            stand_in = sympy.Symbol("gap", integer=True)
            return bound_sympy(type(expr)(stand_in, 0), {stand_in: self.bounds(gap)})
        for slack in itertools.chain.from_iterable(map(_slacks, self.relations)):
            if expr.is_integer and slack.free_symbols <= expr.free_symbols:
                low = max(found.lower, self._interval(expr - slack).lower)
                high = min(found.upper, self._interval(expr + slack).upper)
                found = ValueRanges(low, high) if low <= high else found
        return found

    def sweep(self, expr: sympy.Basic, whole: bool = False) -> Iterator[tuple[Point, Any]]:
        """The value of `expr` at every size, or if those are many, at a sample.

        With `whole`, points also have the symbols that relations link to those of `expr`.
        """
        wanted = self._linked(expr.free_symbols) if whole else expr.free_symbols
        symbols = sorted(wanted, key=str)
        value = _function(expr, symbols)
        filters = [_function(r, symbols) for r in self.relations if r.free_symbols <= wanted]
        for sizes in self._grid(symbols):
            try:
                if all(passes(sizes) for passes in filters):
                    yield dict(zip(symbols, sizes, strict=True)), value(sizes)
            except ZeroDivisionError:
                continue  # the model fails at this size as well

    def where(self, relation: sympy.Basic) -> "Domain | None":
        """The part in which `relation` holds, or None if no such point is found."""
        if (known := self.bounds(relation)).is_singleton():
            return self if known.lower else None
        symbols = self._linked(relation.free_symbols)
        points = [point for point, is_true in self.sweep(relation, whole=True) if is_true]
        if not points:
            return None
        best = self.best | min(points, key=self.distance)
        narrowed = Domain(dict(self.values), best, (*self.relations, relation))
        for symbol in sorted(symbols, key=str):
            if self.is_small(symbols):
                narrowed.values[symbol] = tuple(sorted({point[symbol] for point in points}))
            else:
                narrowed.values[symbol] = narrowed.trimmed(symbol)
        # The values of a lone symbol now express the relation in full.
        is_redundant = len(relation.free_symbols) == 1 and self.is_small(symbols)
        return replace(narrowed, relations=self.relations) if is_redundant else narrowed

    def distance(self, point: Point) -> int:
        """From the point to tune for."""
        return sum(abs(size - self.best[symbol]) for symbol, size in point.items())

    def _interval(self, expr: sympy.Basic) -> ValueRanges:
        ends = {s: ValueRanges(self.values[s][0], self.values[s][-1]) for s in expr.free_symbols}
        return bound_sympy(expr, ends)

    def _linked(self, symbols: Collection[sympy.Symbol]) -> set[sympy.Symbol]:
        found = set(symbols)
        sharing = (r.free_symbols for r in self.relations if r.free_symbols & found)
        wider = found.union(*sharing)
        return found if wider == found else self._linked(wider)

    def trimmed(self, symbol: sympy.Symbol) -> Sequence[int]:
        """The symbol's values, without those at either end at which a relation surely fails."""
        values = self.values[symbol]
        relations = [r for r in self.relations if symbol in r.free_symbols]
        own = [r for r in relations if len(r.free_symbols) == 1]

        def may_hold(part: Sequence[int]) -> bool:
            within = Domain(self.values | {symbol: sorted((part[0], part[-1]))}, self.best)
            return all(within.bounds(r).upper for r in relations)

        def skipped(ordered: Sequence[int]) -> int:
            count = bisect.bisect(range(len(ordered)), 0, key=lambda i: may_hold(ordered[: i + 1]))
            while not all(holds(r, {symbol: ordered[count]}) for r in own):
                count += 1
            return count

        return values[skipped(values) : len(values) - skipped(values[::-1])]

    def _grid(self, symbols: Sequence[sympy.Symbol]) -> Iterator[Sequence[int]]:
        axes = [self.values[symbol] for symbol in symbols]
        if self.is_small(symbols):
            yield from itertools.product(*axes)
            return
        corners = list(map(self.range, symbols))
        is_few = len(symbols) <= _MAX_CORNERED
        yield from itertools.product(*corners) if is_few else zip(*corners, strict=True)
        # Random points would miss where one size is special, and where sizes are equal.
        best, draw = [self.best[symbol] for symbol in symbols], random.Random(0)
        share = _GRID_LIMIT // len(symbols)
        for index, axis in enumerate(axes):
            for size in axis if len(axis) <= share else draw.choices(axis, k=share // 2):
                if is_few:
                    yield *best[:index], size, *best[index + 1 :]
                    yield [at_least(size, other) for other in axes]
        yield from zip(*(draw.choices(axis, k=share) for axis in axes), strict=True)


def at_least(size: int, values: Sequence[int]) -> int:
    return values[min(bisect.bisect_left(values, size), len(values) - 1)]


def _function(expr: sympy.Basic, symbols: Sequence[sympy.Symbol]) -> Callable[..., Any]:
    plain = to_formula(expr, {symbol: ("size", 0, i) for i, symbol in enumerate(symbols)})
    return lambda sizes: formula.evaluate(plain, [sizes])


def _slacks(relation: sympy.Basic) -> list[sympy.Expr]:
    """Integers that cannot be negative where the relation holds."""
    if not relation.is_Relational or not (gap := relation.lhs - relation.rhs).is_integer:
        return []
    by_operator = {">=": [gap], ">": [gap - 1], "<=": [-gap], "<": [-gap - 1], "==": [gap, -gap]}
    return by_operator.get(relation.rel_op, [])
