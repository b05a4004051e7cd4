"""Turns profiles into ranges of shape symbols, and propagates those to any derived size."""

import collections
import copy
import functools
from collections.abc import Sequence
from typing import Any

import sympy
import torch

from trtcompile.errors import ProfileError, Unsupported
from trtcompile.profiles import formula
from trtcompile.profiles.domain import Domain, at_least
from trtcompile.profiles.expressions import Point as Point
from trtcompile.profiles.expressions import as_text, to_formula, wraps
from trtcompile.profiles.expressions import evaluate as evaluate
from trtcompile.profiles.expressions import operation as operation
from trtcompile.profiles.input import Range, Shape, profile_label
from trtcompile.profiles.table import Condition, InputSpec, ProfileTable, is_static

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Symbols:
    """The free sizes of a traced model, each with a range in every profile.

    The tracer's symbols carry the assumption that no size is 0, under which sympy simplifies.
    Ours stand in for them without it, and are named after the axis that they are read from.
    """

    def __init__(
        self,
        table: ProfileTable,
        traced: Sequence[Sequence[Any]],
        equal: Sequence[sympy.Basic] = (),
        profiles: Sequence[int] | None = None,
    ) -> None:
        """`traced` holds the symbolic shape of each of the table's inputs.

        Axes also share a symbol if `equal` has an equation of their `axis_symbol`s.
        """
        self.names = table.names
        #: Which of the declared profiles these are, and the sizes that each allows.
        self.profiles = tuple(range(len(table.names)) if profiles is None else profiles)
        self.domains = tuple(Domain({}, {}) for _ in table.names)
        self._inputs = table.inputs
        #: Our expression for each of the tracer's symbols, and for each axis by its name.
        self._ours: dict[sympy.Symbol, sympy.Expr] = {}
        self._by_name: dict[str, sympy.Expr] = {}
        #: For messages, the axis that each of the tracer's symbols is read from.
        self._labels: dict[sympy.Symbol, sympy.Symbol] = {}
        #: How a call's shapes give each of our symbols.
        self._sources: dict[sympy.Symbol, formula.Formula] = {}
        self._range_cache: dict[sympy.Expr, tuple[Range, ...]] = {}
        self._equal: dict[str, list[str]] = collections.defaultdict(list)
        for relation in equal:
            if isinstance(relation, sympy.Eq) and all(side.is_Symbol for side in relation.args):
                for a, b in (relation.args, relation.args[::-1]):
                    self._equal[str(a)].append(str(b))
        axes = {
            (i, axis): to_sympy(size)
            for i, shape in enumerate(traced)
            for axis, size in enumerate(shape)
        }
        plain_first = sorted(axes, key=lambda place: not axes[place].is_Symbol)
        defining = {place for place in plain_first if self._define(*place, axes[place])}
        self._shapes = [tuple(map(self.expr, shape)) for shape in traced]
        for i, axis in axes:
            self._by_name[_axis_name(table.inputs[i], axis)] = self._shapes[i][axis]
        #: What a call must satisfy besides lying in a profile.
        self.ties = [tie for place in axes if (tie := self._tie(*place, place in defining))]

    @functools.cached_property
    def ranges(self) -> dict[sympy.Symbol, tuple[Range, ...]]:
        return {s: tuple(domain.range(s) for domain in self.domains) for s in self._sources}

    @property
    def table(self) -> ProfileTable:
        """The inputs, with the ranges that these symbols leave them."""
        inputs = []
        for spec, shape in zip(self._inputs, self._shapes, strict=True):
            axes = list(map(self.range, shape))
            ranges = tuple(tuple(axis[p] for axis in axes) for p in range(len(self.names)))
            inputs.append(spec._replace(ranges=ranges))
        return ProfileTable(self.names, tuple(inputs))

    def assuming(self, relation: sympy.Basic) -> "Symbols":
        """The symbols where `relation` holds. A profile in which it never does is left out."""
        parts = enumerate(domain.where(relation) for domain in self.domains)
        return self.within({index: part for index, part in parts if part})

    def within(self, parts: dict[int, Domain]) -> "Symbols":
        """With only these of its profiles, each narrowed to a domain."""
        narrowed = copy.copy(self)
        vars(narrowed).pop("ranges", None)
        vars(narrowed).update(
            names=tuple(self.names[p] for p in parts),
            profiles=tuple(self.profiles[p] for p in parts),
            domains=tuple(parts.values()),
            _range_cache={},
        )
        return narrowed

    def knows(self, value: Any) -> bool:
        """Whether a traced size follows from the inputs' shapes, and not from tensor data."""
        symbolic = isinstance(value, (*SYMBOLIC, sympy.Basic))
        return not symbolic or to_sympy(value).free_symbols <= self._ours.keys()

    def is_int(self, index: int) -> bool:
        """Whether this input of the model is a Python int."""
        return self._inputs[index].dtype is None

    def expr(self, value: Any) -> sympy.Expr:
        """A traced size or condition in terms of our symbols."""
        traced = to_sympy(value)
        if not traced.free_symbols <= self._ours.keys():
            raise Unsupported("a size depends on tensor data")
        return sympy.sympify(traced.xreplace(self._ours))

    def describe(self, traced: sympy.Basic) -> str:
        """A traced condition by the names of axes, even of those that the profiles fix."""
        ours = self.expr(traced)
        return as_text(traced.xreplace(self._labels) if ours.is_Atom else ours)

    def adopt(self, expr: sympy.Basic) -> sympy.Basic:
        """In terms of our symbols, an expression of `axis_symbol`s or of another trace's."""
        return sympy.sympify(expr.xreplace({s: self._by_name[s.name] for s in expr.free_symbols}))

    def range(self, expr: sympy.Expr) -> tuple[Range, ...]:
        """For each profile, a range that holds every value that the integer `expr` takes in it."""
        if expr not in self._range_cache:
            self._range_cache[expr] = tuple(_range(expr, domain) for domain in self.domains)
        return self._range_cache[expr]

    def decide(self, relation: sympy.Basic) -> bool | None:
        """The truth of `relation` if it is provably the same at every size, else None."""
        verdicts: set[bool] = set()
        if not relation.free_symbols <= self._sources.keys():
            return None
        for domain in self.domains:
            if (bounds := domain.bounds(relation)).is_singleton():
                verdicts.add(bool(bounds.lower))
            elif domain.is_small(relation.free_symbols):
                verdicts.update(bool(value) for _, value in domain.sweep(relation))
            else:
                return None
        return verdicts.pop() if len(verdicts) == 1 else None

    def counterexamples(self, relation: sympy.Basic, profile: int) -> list[Point]:
        """Sizes in the profile at which `relation` fails. A large profile is only sampled."""
        domain = self.domains[profile]
        if domain.bounds(relation).lower:
            return []
        return [point for point, holds in domain.sweep(relation, whole=True) if not holds]

    def corner(self, profile: int, which: str) -> Point:
        """Every symbol at the profile's "min", "opt" or "max"."""
        return {symbol: getattr(ranges[profile], which) for symbol, ranges in self.ranges.items()}

    def snapped(self, profile: int, point: Point) -> Point:
        """With each size rounded up to one that its symbol can have."""
        values = self.domains[profile].values
        return {symbol: at_least(size, values[symbol]) for symbol, size in point.items()}

    def shapes(self, point: Point) -> list[Shape]:
        return [tuple(evaluate(size, point) for size in shape) for shape in self._shapes]

    def formula(self, expr: sympy.Basic) -> formula.Formula:
        """`expr` as arithmetic on the shapes of the model's inputs."""
        return to_formula(expr, self._sources)

    def _declared(self, index: int, axis: int) -> tuple[Range, ...]:
        return tuple(shape[axis] for shape in self._inputs[index].ranges)

    def _define(self, index: int, axis: int, size: sympy.Expr) -> bool:
        """Takes a symbol's ranges from this axis, if its size is `scale * symbol + offset`."""
        offset, term = size.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        name, source = _axis_name(self._inputs[index], axis), ("size", index, axis)
        partners = [self._by_name[x] for x in self._equal[name] if x in self._by_name]
        if partners and size.is_Symbol:
            self._ours.setdefault(symbol, partners[0])
            self._labels.setdefault(symbol, sympy.Symbol(name, integer=True))
        if not symbol.is_Symbol or symbol in self._ours or scale < 1:
            if size in self._ours:
                self._by_name[name] = self._ours[size]
            return False
        scale, offset = int(scale), int(offset)
        if size != symbol:
            name = f"(({name} - {offset}) // {scale})"
            source = ("floordiv", ("add", source, -offset), scale)  # type: ignore[assignment]
        ranges = []
        for profile, declared in enumerate(self._declared(index, axis)):
            low, high = -((offset - declared.min) // scale), (declared.max - offset) // scale
            if low > high:
                raise self._disagreement(index, axis, profile, f"needs the form {size}")
            ranges.append(Range(low, max(low, (declared.opt - offset) // scale), high))
        if is_static(ranges):
            ours = sympy.Integer(ranges[0].min)
        else:
            sign = {"nonnegative": True} if min(r.min for r in ranges) >= 0 else {}
            ours = sympy.Symbol(name, integer=True, **sign)
            self._sources[ours] = source
            for domain, (low, best, high) in zip(self.domains, ranges, strict=True):
                domain.values[ours], domain.best[ours] = range(low, high + 1), best
        self._ours[symbol] = self._by_name[name] = ours
        self._labels[symbol] = sympy.Symbol(name, integer=True)
        return True

    def _tie(self, index: int, axis: int, defines: bool) -> Condition | None:
        """Checks an axis against the size that the model gives it."""
        size = self._shapes[index][axis]
        pairs = zip(self._declared(index, axis), self.range(size), strict=True)
        for profile, (declared, needed) in enumerate(pairs):
            within = needed.min <= declared.min and declared.max <= needed.max
            if not defines and (not within or (size.is_Symbol and declared != needed)):
                claim = f"ties it to {size}, which has {_triple(needed)}"
                raise self._disagreement(
                    index, axis, profile, f"fixes it at {size}" if size.is_number else claim
                )
        is_fixed = size.is_number and is_static(self._declared(index, axis))
        if is_fixed or (defines and size.is_Symbol):
            return None
        holds = ("eq", ("size", index, axis), self.formula(size))
        return Condition(holds, f"{_axis_name(self._inputs[index], axis)} == {size}")

    def _disagreement(self, index: int, axis: int, profile: int, claim: str) -> ProfileError:
        label = profile_label(
            dict(zip(self.profiles, self.names, strict=True)), self.profiles[profile]
        )
        return ProfileError(
            f"input {self._inputs[index].name!r}, {label}, axis "
            f"{axis} has {_triple(self._declared(index, axis)[profile])}, but the model {claim}. "
            "Declare ranges that agree."
        )


def axis_symbol(spec: InputSpec, axis: int) -> sympy.Symbol:
    """Stands for an axis before there is a trace. `Symbols.adopt` gives it its meaning."""
    return sympy.Symbol(_axis_name(spec, axis), integer=True)


def _range(expr: sympy.Expr, domain: Domain) -> Range:
    best = evaluate(expr, domain.best)
    if expr.is_Atom:
        return domain.range(expr) if expr.is_Symbol else Range(best, best, best)
    # Intervals are exact unless a symbol occurs twice, as in s - s // 2, wraps around, or is bound
    # to another by a relation.
    coarse = expr.count(sympy.Symbol) > len(expr.free_symbols) or wraps(expr) or domain.relations
    if coarse and domain.is_small(expr.free_symbols):
        values = [value for _, value in domain.sweep(expr)]
        return Range(min(values), best, max(values))
    bounds = domain.bounds(expr)
    if not (bounds.lower.is_Integer and bounds.upper.is_Integer):
        raise Unsupported(f"the size {expr} has no finite range")
    return Range(int(bounds.lower), best, int(bounds.upper))


def to_sympy(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def shape_exprs(x: torch.Tensor) -> tuple[sympy.Expr, ...]:
    """A fake tensor's shape, in a form that can be compared without adding a guard."""
    return tuple(map(to_sympy, x.shape))


def is_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors certainly have one type and shape. It adds no guard."""
    return a.dtype == b.dtype and shape_exprs(a) == shape_exprs(b)


def _axis_name(spec: InputSpec, axis: int) -> str:
    return f"{spec.name}.shape[{axis}]" if spec.dtype else spec.name


def _triple(sizes: Range) -> str:
    return f"min {sizes.min}, opt {sizes.opt}, max {sizes.max}"
