"""The sizes that get a TensorRT profile of their own: each profile's buckets, or its optimum."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import sympy

from trtcompile.errors import ProfileError
from trtcompile.profiles.input import Shape
from trtcompile.profiles.symbols import Point, Symbols, evaluate
from trtcompile.profiles.table import ProfileTable

#: Each bucket adds to the plan and to the time of warming up, and takes a CUDA graph.
MAX_BUCKETS = 64

#: The sizes that each bucketed symbol is padded to, in one profile.
Ladders = dict[sympy.Symbol, list[int]]


def shape_at(traced: Any, symbols: Symbols, point: Point) -> Shape:
    """The shape that a traced tensor has at these sizes."""
    return tuple(
        n if isinstance(n, int) else evaluate(symbols.expr(n), point) for n in traced.shape
    )


def ladders(table: ProfileTable, symbols: Symbols, traced: Sequence[Any]) -> list[Ladders]:
    """By profile. `traced` holds the inputs' shapes. Tied axes must have buckets that agree."""
    axes = [
        (spec, axis, size)
        for spec, shape in zip(table.inputs, traced, strict=True)
        for axis, size in enumerate(map(symbols.expr, shape))
    ]
    found: list[Ladders] = []
    for profile in range(len(table.names)):
        ladder: Ladders = {}
        found.append(ladder)
        for spec, axis, size in sorted(axes, key=lambda entry: not entry[2].is_Symbol):
            sizes = spec.buckets_in(profile).get(axis)
            if sizes and len(size.free_symbols) == 1 and not size.free_symbols & ladder.keys():
                (symbol,) = size.free_symbols
                solved = (x for n in sizes for x in sympy.solve(size - n, symbol))
                ladder[symbol] = [int(x) for x in solved]
        for spec, axis, size in axes:
            given = spec.buckets_in(profile).get(axis)
            if size.free_symbols and (given or size.free_symbols & ladder.keys()):
                _check_tie(f"input {spec.name!r}, axis {axis}", size, given, ladder)
    return found


def _check_tie(where: str, size: sympy.Expr, given: list[int] | None, ladder: Ladders) -> None:
    symbol, *others = size.free_symbols
    if others or symbol not in ladder:
        raise ProfileError(
            f"{where}: the model ties it to {size}, which no list of buckets can follow. "
            "Leave out the buckets of these axes."
        )
    if given != (needed := sorted(evaluate(size, {symbol: n}) for n in ladder[symbol])):
        has = f"the buckets {given}" if given else "no buckets"
        raise ProfileError(
            f"Buckets differ between tied axes: {where} has {has}, but the model ties it to "
            f"{size}, which has {needed}. Give it those."
        )


def followed(point: Point, followers: Mapping[sympy.Symbol, sympy.Symbol]) -> Point:
    """With each key of `followers`, such as a mask's length, set to the size that it maps to."""
    return point | {symbol: point[leader] for symbol, leader in followers.items()}


def fixed_points(
    table: ProfileTable,
    symbols: Symbols,
    by_profile: Sequence[Ladders],
    followers: Mapping[sympy.Symbol, sympy.Symbol],
) -> list[tuple[int, Point]]:
    """Pairs of a profile and sizes in it. An axis without buckets is at its optimum."""
    counts = [math.prod(map(len, ladder.values())) for ladder in by_profile]
    if table.has_buckets and sum(counts) > MAX_BUCKETS:
        most = by_profile[counts.index(max(counts))]
        factors = " times ".join(f"{len(sizes)} of {symbol}" for symbol, sizes in most.items())
        raise ProfileError(
            f"The buckets multiply to {sum(counts)} shapes ({factors}), and the limit is "
            f"{MAX_BUCKETS}. Give fewer, or tie axes that are always equal with shared_dims."
        )
    points = []
    for profile, ladder in enumerate(by_profile):
        optimum = symbols.corner(profile, "opt")
        grid = (dict(zip(ladder, n, strict=True)) for n in itertools.product(*ladder.values()))
        # A condition, such as that one input is no longer than another, excludes some pairs.
        every = (followed(optimum | sizes, followers) for sizes in grid)
        valid = [point for point in every if table.accepts(symbols.shapes(point), profile)]
        for symbol, sizes in ladder.items():
            if unusable := sorted(set(sizes) - {point[symbol] for point in valid}):
                needs = " and ".join(condition.text for condition in table.conditions)
                raise ProfileError(
                    f"{symbol} has the bucket {unusable[0]}, but the model needs {needs}. "
                    "Choose sizes that it takes."
                )
        points += [(profile, point) for point in valid]
    return points
