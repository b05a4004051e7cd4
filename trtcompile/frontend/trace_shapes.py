"""Chooses the example shapes to export at, and scores how general the resulting trace is."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from trtcompile.frontend.exported import user_inputs
from trtcompile.frontend.guards import guards
from trtcompile.profiles.expressions import excludes_only_0_or_1
from trtcompile.profiles.input import Shape
from trtcompile.profiles.symbols import to_sympy
from trtcompile.profiles.table import InputSpec, ProfileTable, is_static

#: Added to a size, it keeps that above 1 through a few slices and halvings, and keeps its divisors.
_MARGIN = 32


def candidate_shapes(
    table: ProfileTable, steps: Iterable[int], example: tuple[Shape, ...] | None
) -> list[tuple[Shape, ...]]:
    """The inputs' shapes to try in turn. `steps` are what axes must be multiples of.

    The later ones are for an optimum at which the axes do not fit together, or that is special: two
    axes happen to be equal, or something derived, such as x[1:], has size 1. The last is a
    maximum, for sizes that are at a limit of the model's.
    """
    first, *others = dict.fromkeys([*([example] if example else []), *_corner_shapes(table)])
    enlarged = _enlarged(table, first, math.lcm(_MARGIN, *steps))
    return list(dict.fromkeys([first, *others[:1], enlarged, *others[-1:]]))


def count_specializations(program: ExportedProgram, table: ProfileTable) -> int:
    """How many things the trace assumes that may be true of its example alone.

    These are a dynamic axis that is fixed, a size that varies but is taken to be 0 or 1, and a
    tie between axes that have other ranges or belong to one input.
    """
    variables = [x for x in user_inputs(program) if isinstance(x, torch.Tensor | torch.SymInt)]
    kinds = collections.defaultdict(set)
    for spec, value in zip(table.inputs, variables, strict=False):
        for axis, kind in _tie_keys(spec).items():
            kinds[to_sympy(getattr(value, "shape", (value,))[axis])].add(kind)
    equalities = (guard.expr for guard in guards(program) if isinstance(guard.expr, sympy.Eq))
    fixed_at_0_or_1 = sum(excludes_only_0_or_1(~equality) for equality in equalities)
    # A symbol may stand for one kind of axis, and a number for none.
    surplus = (len(found) if size.is_number else len(found) - 1 for size, found in kinds.items())
    return fixed_at_0_or_1 + sum(surplus)


def dynamic_axes(spec: InputSpec) -> list[int]:
    return [i for i, ranges in enumerate(zip(*spec.ranges, strict=True)) if not is_static(ranges)]


def _tie_keys(spec: InputSpec) -> dict[int, Any]:
    """For each dynamic axis, a key that it shares with the axes that it is likely tied to."""
    ranges = list(zip(*spec.ranges, strict=True))
    return {axis: (ranges[axis], ranges[:axis].count(ranges[axis])) for axis in dynamic_axes(spec)}


def _enlarged(table: ProfileTable, shapes: tuple[Shape, ...], margin: int) -> tuple[Shape, ...]:
    """Perhaps beyond the profiles, which is harmless: the guards are checked within them."""
    kinds = dict.fromkeys(kind for spec in table.inputs for kind in _tie_keys(spec).values())
    extra = {kind: margin * (index + 1) for index, kind in enumerate(kinds)}
    return tuple(
        tuple(n + extra.get(_tie_keys(spec).get(axis), 0) for axis, n in enumerate(shape))
        for spec, shape in zip(table.inputs, shapes, strict=True)
    )


def _corner_shapes(table: ProfileTable) -> Iterator[tuple[Shape, ...]]:
    """Export fixes any axis that it sees at 0 or 1, so dynamic axes get at least 2."""
    corners = [
        list(map(list, table.corner(profile, which)))
        for which in ("opt", "max")
        for profile in range(len(table.names))
    ]
    dynamic = [(i, axis) for i, spec in enumerate(table.inputs) for axis in dynamic_axes(spec)]
    for shapes in sorted(corners, key=lambda shapes: sum(shapes[i][a] < 2 for i, a in dynamic)):
        for i, axis in dynamic:
            shapes[i][axis] = max(2, shapes[i][axis])
        yield tuple(map(tuple, shapes))
