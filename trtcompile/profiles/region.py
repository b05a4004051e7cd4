"""`Region`: a part of the declared profiles, cut out by relations between sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy

from trtcompile.profiles.input import Shape
from trtcompile.profiles.symbols import Symbols, axis_symbol
from trtcompile.profiles.table import Condition, ProfileTable, is_static


@dataclass(frozen=True)
class Region:
    symbols: Symbols
    #: What the symbols have been narrowed by, in order.
    relations: tuple[sympy.Basic, ...] = ()
    #: What a call is checked against, besides the ranges.
    conditions: tuple[Condition, ...] = ()

    @classmethod
    def whole(cls, table: ProfileTable, ties: Sequence[sympy.Basic]) -> "Region":
        """`ties` are equations of `axis_symbol`s with the same ranges."""
        return cls(Symbols(table, _untraced(table), ties), tuple(ties))

    @property
    def profiles(self) -> tuple[int, ...]:
        """The declared profiles that reach into the region."""
        return self.symbols.profiles

    @property
    def table(self) -> ProfileTable:
        conditions = dict.fromkeys((*self.conditions, *self.symbols.ties))
        return replace(self.symbols.table, conditions=tuple(conditions))

    def checking(self, relation: sympy.Basic, text: str) -> "Region":
        """With a condition for calls, but the same ranges."""
        condition = Condition(self.symbols.formula(self.symbols.adopt(relation)), text)
        return replace(self, conditions=(*self.conditions, condition))

    def assuming(self, relation: sympy.Basic, text: str) -> "Region":
        """The part in which `relation` holds. It may have no profile left."""
        symbols = self.symbols.assuming(self.symbols.adopt(relation))
        conditions = self.checking(relation, text).conditions
        return Region(symbols, (*self.relations, relation), conditions)

    def only(self, index: int) -> "Region":
        """The part that lies in one of its profiles."""
        return replace(self, symbols=self.symbols.within({index: self.symbols.domains[index]}))

    def restated(self, shapes: Sequence[Sequence[Any]] | None = None) -> "Region":
        """In the symbols of a trace with these input shapes, or else with one for each axis."""
        table = self.symbols.table
        symbols = Symbols(table, shapes or _untraced(table), self.relations, self.profiles)
        for relation in self.relations:
            symbols = symbols.assuming(symbols.adopt(relation))
        return replace(self, symbols=symbols)

    def optimum(self) -> tuple[Shape, ...]:
        return tuple(self.symbols.shapes(self.symbols.domains[0].best))


def _untraced(table: ProfileTable) -> list[list[Any]]:
    return [
        [
            ranges[0].min if is_static(ranges) else axis_symbol(spec, axis)
            for axis, ranges in enumerate(zip(*spec.ranges, strict=True))
        ]
        for spec in table.inputs
    ]
