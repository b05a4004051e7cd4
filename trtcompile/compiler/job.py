"""`Job`: all that the compiler is given, except for the choices that it may try in turn."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import sympy
import torch
from torch import fx

from trtcompile.artifact.signature import Signature
from trtcompile.compiler import followers
from trtcompile.graph import facts
from trtcompile.options import Options
from trtcompile.profiles import points
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import Point, Symbols
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.target.target import Target


@dataclass(frozen=True)
class Job:
    #: As traced, and functional up to the write-backs at its end. The compiler never changes it.
    graph: fx.Graph
    signature: Signature
    table: ProfileTable
    symbols: Symbols
    device: torch.device
    options: Options
    target: Target
    #: By the name of a placeholder, the example tensor that the user gave for it, if any.
    examples: Mapping[str, torch.Tensor]
    #: By output, the strides that eager gave at some size. They overrule those of the trace.
    strides: Mapping[int, tuple[int, ...]] = field(default_factory=dict)

    @property
    def runs_on_reference(self) -> bool:
        return self.device.type == "cpu" or self.options.runtime == "reference"

    @functools.cached_property
    def ladders(self) -> list[points.Ladders]:
        """By profile, the buckets of each symbol that has any and follows no other."""
        return [
            {symbol: sizes for symbol, sizes in ladder.items() if symbol not in self.followers}
            for ladder in self._declared_ladders
        ]

    @functools.cached_property
    def followers(self) -> dict[sympy.Symbol, sympy.Symbol]:
        bucketed = {symbol for ladder in self._declared_ladders for symbol in ladder}
        return followers.followers(self.graph, self.symbols, bucketed, self._declared_ladders)

    @functools.cached_property
    def fixed_points(self) -> list[tuple[int, Point]]:
        """Each profile with each of its buckets, or else with its optimum."""
        return points.fixed_points(self.table, self.symbols, self.ladders, self.followers)

    @functools.cached_property
    def optima(self) -> dict[int, Point]:
        """By profile, the sizes at which its optimum runs: its own, or those of its bucket."""
        found: dict[int, Point] = {}
        for profile, point in self.fixed_points:  # in ascending order
            optimum = self.symbols.corner(profile, "opt")
            if all(point[symbol] >= size for symbol, size in optimum.items()):
                found.setdefault(profile, point)
        return found

    def at(self, profile: int, point: Point) -> "Job":
        """For these sizes alone."""
        inputs = tuple(
            InputSpec(spec.name, spec.dtype, (tuple(Range(n, n, n) for n in shape),))
            for spec, shape in zip(self.table.inputs, self.symbols.shapes(point), strict=True)
        )
        table = ProfileTable((self.table.names[profile],), inputs)
        symbols = Symbols(table, facts.input_shapes(self.graph))
        return replace(self, table=table, symbols=symbols)

    def with_followers_tied(self) -> "Job":
        """Its table refuses the calls in which a follower differs from its leader."""
        conditions = (*self.table.conditions, *followers.conditions(self.followers, self.symbols))
        return replace(self, table=replace(self.table, conditions=conditions))

    @functools.cached_property
    def _declared_ladders(self) -> list[points.Ladders]:
        return points.ladders(self.table, self.symbols, facts.input_shapes(self.graph))
