"""Finds the sizes in the profiles at which a trace is equivalent to its model.

A trace is made at one shape. It records guards for most of what it assumes, but it takes for
granted that no size is 0 or 1. Where a profile breaks either kind, the trace is run to test it.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import sympy
from torch import fx

from trtcompile.errors import ProfileError
from trtcompile.frontend.guards import Guard
from trtcompile.frontend.probing import Differs, Fails, Prober
from trtcompile.profiles.domain import Domain
from trtcompile.profiles.expressions import Point, excludes_only_0_or_1, holds
from trtcompile.profiles.input import CORNERS, profile_label
from trtcompile.profiles.symbols import Symbols

#: Up to this many sizes, or groups of sizes, go to 0 and 1 in turn. More go there together.
_FEW = 4


class Place(NamedTuple):
    """A value for each size, within one profile."""

    #: An index into the declared profiles.
    profile: int
    point: Point


class Limit(NamedTuple):
    """A relation between sizes without which the trace cannot be used."""

    relation: sympy.Basic
    #: Completes "the model needs".
    text: str
    #: Where it does not hold, unless no such place was found.
    place: Place | None
    #: Whether the model works there, so that another trace could serve.
    is_branch: bool


class Assumptions:
    """Decides each guard from the profiles if it can, and else runs the trace beside the model.

    The caller narrows `symbols` to each limit that it is given, before it asks for the next.
    """

    def __init__(self, prober: Prober, symbols: Symbols) -> None:
        self.symbols, self._prober = symbols, prober

    def limits(self, guards: Sequence[Guard], compared: Iterable[sympy.Expr]) -> Iterator[Limit]:
        """`compared` has the sizes that the model's own code compared with something."""
        ours: dict[sympy.Basic, Guard] = {}
        for guard in guards:
            if self.symbols.knows(guard.expr):
                relation = self.symbols.expr(guard.expr)
                if relation not in ours or not ours[relation].origin:
                    ours[relation] = guard
        doubtful = [relation for relation in ours if not self.symbols.decide(relation)]
        for relation in doubtful:
            if not self.symbols.decide(relation):
                yield from self._from_guard(relation, ours[relation], doubtful)
        sizes = map(self.symbols.expr, filter(self.symbols.knows, compared))
        yield from self._from_small_sizes({s for size in sizes for s in size.free_symbols})

    def running(self, relation: sympy.Basic) -> Place | None:
        """A place at which the relation fails and the model runs, if one is found."""
        return self._first_running(self._failures(relation, ()))

    def misshapen(self) -> dict[fx.Node, str]:
        """The nodes whose results are, at a size that is still allowed, not shaped as traced."""
        return {
            node: f"a size is not as traced when {describe(point)}"
            for node, point in reversed(self._prober.misshapen)
            if any(domain.allows(point) for domain in self.symbols.domains)
        }

    def error(self, place: Place, text: str, fix: str) -> ProfileError:
        table = self._prober.table
        shapes = zip(table.inputs, self.symbols.shapes(place.point), strict=True)
        given = ", ".join(f"input {spec.name!r} {shape}" for spec, shape in shapes)
        sizes = f"{describe(place.point)} ({given})" if place.point else given
        return ProfileError(
            f"{profile_label(table.names, place.profile)} allows {sizes}, but there the model "
            f"needs {text}. {fix}"
        )

    def _first_running(self, places: Sequence[Place]) -> Place | None:
        return next((p for p in places if not self._prober.probe(p.point, with_trace=False)), None)

    def _from_guard(
        self, relation: sympy.Basic, guard: Guard, others: Sequence[sympy.Basic]
    ) -> Iterator[Limit]:
        """The limit, if any, that follows from a guard which the profiles do not imply."""
        prober, places = self._prober, self._failures(relation, others)
        wanted = self.symbols.describe(guard.expr)
        only_0_or_1 = excludes_only_0_or_1(relation)
        if not places:
            yield Limit(relation, wanted, None, is_branch=False)
        elif guard.origin and not (prober.eager and only_0_or_1):
            # Two branches can agree on a few made-up inputs, so it is enough that the model runs.
            place = self._first_running(places) if prober.eager else places[0]
            text = f"{wanted} (from {guard.origin})"
            yield Limit(relation, text, place or places[0], is_branch=bool(place))
        # Guards from torch's own shape inference rarely change the graph.
        elif limit := self._refute(relation, wanted, places, only_0_or_1):
            # A model may run at a size of 0 or 1 only if another axis has it too, as a matrix and
            # its pivots must. Try them together before refusing that size.
            if not limit.is_branch and (more := self._small_failures(relation)):
                limit = self._refute(relation, wanted, [*places, *more], only_0_or_1=True)
            if limit:
                yield limit

    def _small_failures(self, relation: sympy.Basic) -> list[Place]:
        """More places at which the relation fails, if it does so only where one size is 0 or 1."""
        for symbol, size in itertools.product(sorted(relation.free_symbols, key=str), (0, 1)):
            if self.symbols.assuming(sympy.Ne(symbol, size)).decide(relation):
                return [p for p in self._alone(symbol, size) if not holds(relation, p.point)]
        return []

    def _failures(self, relation: sympy.Basic, others: Sequence[sympy.Basic]) -> list[Place]:
        """A few places at which the relation fails, and as few of the `others` as possible."""
        found: list[tuple[tuple[int, int], Place]] = []
        for index, domain in enumerate(self.symbols.domains):
            if not (points := self.symbols.counterexamples(relation, index)):
                continue
            # Export needs sizes above 1, and models that downsample need even sizes.
            near = sorted(points, key=functools.partial(_remoteness, domain))
            for point in (*points[:16], *near[:16], max(points, key=_power_of_two), *points[-16:]):
                place = Place(self.symbols.profiles[index], domain.best | point)
                found.append((_remoteness(domain, place.point), place))
        if not found:
            return []
        related = [other for other in others if other.free_symbols & relation.free_symbols]
        broken = [sum(not holds(other, place.point) for other in related) for _, place in found]
        ranked = [pair for pair, count in zip(found, broken, strict=True) if count == min(broken)]
        _, nearest = min(ranked, key=lambda pair: pair[0])
        places = [place for _, place in ranked]
        roundest = max(places, key=lambda place: _power_of_two(place.point))
        return [nearest, places[0], roundest, places[-1]]

    def _refute(
        self, relation: sympy.Basic, wanted: str, places: Sequence[Place], only_0_or_1: bool
    ) -> Limit | None:
        """None if the trace can do without the relation.

        At size 0 or 1 the model itself may reject some combinations of sizes. Accept that if one
        combination works. A wrong result is never accepted.
        """
        outcomes = [(place, self._prober.probe(place.point)) for place in places]
        for place, problem in outcomes:
            if isinstance(problem, Differs):
                return Limit(relation, f"{wanted}, or else {problem}", place, is_branch=True)
        failures = [(place, problem) for place, problem in outcomes if problem]
        working = [place for place, problem in outcomes if not problem]
        if not failures or (working and only_0_or_1):
            return None
        place, problem = failures[0]
        is_branch = bool(working and self._prober.eager)
        text = f"{wanted}, or else {problem}"
        return Limit(relation, text, working[0] if is_branch else place, is_branch)

    def _from_small_sizes(self, compared: set[sympy.Symbol]) -> Iterator[Limit]:
        """Tests the sizes 0 and 1, which torch excludes without recording a guard."""
        doubts: dict[tuple[sympy.Symbol, int], list[Place]] = {}
        for size in (0, 1):
            domains = self.symbols.domains
            reaching = [s for s in self.symbols.ranges if any(size in d.values[s] for d in domains)]
            places = list(self._together([s for s in reaching if s not in compared], size))
            outcomes = [(place, self._prober.probe(place.point)) for place in places]
            for symbol in reaching:
                own = [
                    (place, problem) for place, problem in outcomes if place.point[symbol] == size
                ]
                problems = {type(problem) for _, problem in own}
                if symbol in compared or Differs in problems or problems <= {Fails}:
                    doubts[symbol, size] = [*self._alone(symbol, size), *(p for p, _ in own)]
        while doubts:
            # Several sizes may be 1 where the trace differs. Blame the one that predicts it best.
            symbol, size = max(
                doubts, key=lambda d: (self._share_wrong(doubts[d]), d[0] in compared)
            )
            relation, places = sympy.Ne(symbol, size), doubts.pop((symbol, size))
            if limit := self._refute(relation, f"{symbol} != {size}", places, only_0_or_1=True):
                yield limit
                doubts = {doubt: self._allowed(places) for doubt, places in doubts.items()}

    def _together(self, group: Sequence[sympy.Symbol], size: int) -> Iterator[Place]:
        """Few and small probes, for sizes on which no Python code has branched.

        They all go to this size at once, and then those with equal ranges do.
        """
        alike = collections.defaultdict(list)
        for symbol in group:
            alike[self.symbols.ranges[symbol]].append(symbol)
        groups = [group, *alike.values()] if len(alike) <= _FEW else [group]
        for profile, domain in zip(self.symbols.profiles, self.symbols.domains, strict=True):
            small = domain.small()
            for members in groups:
                if moved := {s: size for s in members if size in domain.values[s]}:
                    yield from self._allowed([Place(profile, small | moved)])

    def _alone(self, symbol: sympy.Symbol, size: int) -> list[Place]:
        """The symbol at this size, with the others at each corner of each profile.

        Models often need sizes to be equal without tying them, so symbols that have the same
        ranges also go to that size together: all of them, and all but one.
        """
        symbols, places = self.symbols, []
        alike = [
            s for s, r in symbols.ranges.items() if r == symbols.ranges[symbol] and s != symbol
        ]
        but_one = [[s for s in alike if s != left] for left in alike] if len(alike) < _FEW else []
        for index, profile in enumerate(symbols.profiles):
            cornered = self._allowed(
                Place(profile, symbols.corner(index, which) | dict.fromkeys([symbol, *group], size))
                for which, group in itertools.product(CORNERS, [[], alike, *but_one])
            )
            others = [] if cornered else symbols.counterexamples(sympy.Ne(symbol, size), index)
            places += cornered or [
                Place(profile, symbols.corner(index, "opt") | p) for p in others[:1]
            ]
        return places

    def _allowed(self, places: Iterable[Place]) -> list[Place]:
        domains = dict(zip(self.symbols.profiles, self.symbols.domains, strict=True))
        return [p for p in places if p.profile in domains and domains[p.profile].allows(p.point)]

    def _share_wrong(self, places: Sequence[Place]) -> float:
        outcomes = [self._prober.probe(place.point) for place in places]
        wrong = sum(isinstance(problem, Differs) for problem in outcomes)
        return wrong / (wrong + outcomes.count(None)) if wrong else 0.0


def describe(point: Point) -> str:
    return ", ".join(f"{symbol} = {size}" for symbol, size in point.items())


def _power_of_two(point: Point) -> int:
    """The largest power of two that divides every size."""
    return min((size & -size for size in point.values()), default=0)


def _remoteness(domain: Domain, point: Point) -> tuple[int, int]:
    """A sort key: first the points with the fewest sizes of 0 or 1, then those near the optimum."""
    return sum(size < 2 for size in point.values()), domain.distance(point)
