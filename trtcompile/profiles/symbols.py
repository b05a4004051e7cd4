"""Turns profiles into ranges of shape symbols, and propagates those to any derived size."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from trtcompile.errors import ProfileError, Unsupported
from trtcompile.profiles import formula
from trtcompile.profiles.input import Range, Shape, profile_label
from trtcompile.profiles.table import Condition, InputSpec, ProfileTable, is_static
from trtcompile.torch_internals import ValueRanges, bound_sympy

#: A value for each symbol.
Point = dict[sympy.Symbol, int]

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

#: Up to this many combinations of sizes are tried one by one where intervals are too coarse.
_GRID_LIMIT = 4096

_OPERATIONS = {
    sympy_class: name
    for name, classes in {
        "add": "Add",
        "mul": "Mul",
        "floordiv": "FloorDiv CleanDiv",
        "truediv": "IntTrueDiv FloatTrueDiv",
        "mod": "Mod PythonMod",
        "pow": "Pow PowByNatural FloatPow",
        "abs": "Abs",
        "min": "Min",
        "max": "Max",
        "floor": "floor FloorToInt",
        "ceil": "ceiling CeilToInt",
        "trunc": "TruncToInt",
        "round": "RoundToInt",
        "float": "ToFloat",
        "sqrt": "OpaqueUnaryFn_sqrt",
        "log2": "OpaqueUnaryFn_log2",
        "eq": "Equality",
        "ne": "Unequality",
        "lt": "StrictLessThan",
        "le": "LessThan",
        "gt": "StrictGreaterThan",
        "ge": "GreaterThan",
        "and_": "And",
        "or_": "Or",
        "not": "Not",
        "where": "Where",
    }.items()
    for sympy_class in classes.split()
}


def operation(expr: sympy.Basic) -> str:
    """The name in `formula.OPERATORS` of an expression's outermost operation."""
    if (name := _OPERATIONS.get(type(expr).__name__)) is None:
        raise Unsupported(f"the size {expr} is not plain arithmetic")
    return name


def excludes_only_0_or_1(guard: sympy.Basic) -> bool:
    """Whether a guard says that an extent is not 0 or not 1, as torch assumes of every size."""
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1) and not _wraps(guard.lhs)


def _wraps(expr: sympy.Basic) -> bool:
    return any(_OPERATIONS.get(type(e).__name__) == "mod" for e in sympy.preorder_traversal(expr))


class Symbols:
    """The free sizes of a traced model, each with a range in every profile.

    The tracer's symbols carry the assumption that no size is 0, under which sympy simplifies.
    Ours stand in for them without it, and are named after the axis that they are read from.
    """

    def __init__(self, table: ProfileTable, traced: Sequence[Sequence[Any]]) -> None:
        """`traced` holds the symbolic shape of each of the table's inputs."""
        self.names = table.names
        self.ranges: dict[sympy.Symbol, tuple[Range, ...]] = {}
        self._inputs = table.inputs
        self._ours: dict[sympy.Symbol, sympy.Expr] = {}
        self._sources: dict[sympy.Symbol, formula.Formula] = {}
        self._known: dict[sympy.Expr, tuple[Range, ...]] = {}
        axes = [
            (i, axis, _to_sympy(size))
            for i, shape in enumerate(traced)
            for axis, size in enumerate(shape)
        ]
        defining = [
            entry
            for entry in sorted(axes, key=lambda entry: not entry[2].is_Symbol)
            if self._define(*entry)
        ]
        self._shapes = [tuple(map(self.expr, shape)) for shape in traced]
        #: What a call must satisfy besides lying in a profile.
        self.ties = [
            tie for entry in axes if (tie := self._tie(*entry[:2], defines=entry in defining))
        ]

    def knows(self, value: Any) -> bool:
        """Whether a traced size follows from the inputs' shapes, and not from tensor data."""
        symbolic = isinstance(value, (*SYMBOLIC, sympy.Basic))
        return not symbolic or _to_sympy(value).free_symbols <= self._ours.keys()

    def is_int(self, index: int) -> bool:
        """Whether this input of the model is a Python int."""
        return self._inputs[index].dtype is None

    def expr(self, value: Any) -> sympy.Expr:
        """A traced size or condition in terms of our symbols."""
        traced = _to_sympy(value)
        if not traced.free_symbols <= self._ours.keys():
            raise Unsupported("a size depends on tensor data")
        return sympy.sympify(traced.xreplace(self._ours))

    def range(self, expr: sympy.Expr) -> tuple[Range, ...]:
        """For each profile, a range that holds every value that the integer `expr` takes in it."""
        if expr not in self._known:
            self._known[expr] = tuple(self._range(expr, p) for p in range(len(self.names)))
        return self._known[expr]

    def decide(self, relation: sympy.Basic) -> bool | None:
        """The truth of `relation` if it is provably the same at every size, else None."""
        verdicts: set[bool] = set()
        if not relation.free_symbols <= self.ranges.keys():
            return None
        for profile in range(len(self.names)):
            if (bounds := self._bounds(relation, profile)).is_singleton():
                verdicts.add(bool(bounds.lower))
            elif self._is_small(relation, profile):
                verdicts.update(bool(value) for _, value in self._sweep(relation, profile))
            else:
                return None
        return verdicts.pop() if len(verdicts) == 1 else None

    def counterexamples(self, relation: sympy.Basic, profile: int) -> list[Point]:
        """Sizes in the profile at which `relation` fails. A large profile is only sampled."""
        if self._bounds(relation, profile) == ValueRanges(sympy.true, sympy.true):
            return []
        return [point for point, holds in self._sweep(relation, profile) if not holds]

    def corner(self, profile: int, which: str) -> Point:
        """Every symbol at the profile's "min", "opt" or "max"."""
        return {symbol: getattr(ranges[profile], which) for symbol, ranges in self.ranges.items()}

    def shapes(self, point: Point) -> list[Shape]:
        return [tuple(evaluate(size, point) for size in shape) for shape in self._shapes]

    def formula(self, expr: sympy.Basic) -> formula.Formula:
        """`expr` as arithmetic on the shapes of the model's inputs."""
        return _formula(expr, self._sources)

    def _declared(self, index: int, axis: int) -> tuple[Range, ...]:
        return tuple(shape[axis] for shape in self._inputs[index].ranges)

    def _define(self, index: int, axis: int, size: sympy.Expr) -> bool:
        """Takes a symbol's ranges from this axis, if its size is `scale * symbol + offset`."""
        offset, term = size.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol or symbol in self._ours or scale < 1:
            return False
        scale, offset = int(scale), int(offset)
        name, source = _axis_name(self._inputs[index], axis), ("size", index, axis)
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
            self._ours[symbol] = sympy.Integer(ranges[0].min)
        else:
            sign = {"nonnegative": True} if min(r.min for r in ranges) >= 0 else {}
            ours = self._ours[symbol] = sympy.Symbol(name, integer=True, **sign)
            self.ranges[ours], self._sources[ours] = tuple(ranges), source
        return True

    def _tie(self, index: int, axis: int, defines: bool) -> Condition | None:
        """Checks an axis against the size that the model gives it."""
        size = self._shapes[index][axis]
        pairs = zip(self._declared(index, axis), self.range(size), strict=True)
        for profile, (declared, needed) in enumerate(() if defines else pairs):
            within = needed.min <= declared.min and declared.max <= needed.max
            if not within or (size.is_Symbol and declared != needed):
                claim = f"ties it to {size}, which has {_triple(needed)}"
                raise self._disagreement(
                    index, axis, profile, f"fixes it at {size}" if size.is_number else claim
                )
        if is_static(self._declared(index, axis)) if size.is_number else defines and size.is_Symbol:
            return None
        holds = ("eq", ("size", index, axis), self.formula(size))
        return Condition(holds, f"{_axis_name(self._inputs[index], axis)} == {size}")

    def _disagreement(self, index: int, axis: int, profile: int, claim: str) -> ProfileError:
        return ProfileError(
            f"input {self._inputs[index].name!r}, {profile_label(self.names, profile)}, axis "
            f"{axis} has {_triple(self._declared(index, axis)[profile])}, but the model {claim}. "
            "Declare ranges that agree."
        )

    def _range(self, expr: sympy.Expr, profile: int) -> Range:
        best = evaluate(expr, self.corner(profile, "opt"))
        # Intervals are exact unless a symbol occurs twice, as in s - s // 2, or wraps around.
        coarse = expr.count(sympy.Symbol) > len(expr.free_symbols) or _wraps(expr)
        if coarse and self._is_small(expr, profile):
            values = [value for _, value in self._sweep(expr, profile)]
            return Range(min(values), best, max(values))
        bounds = self._bounds(expr, profile)
        if not (bounds.lower.is_Integer and bounds.upper.is_Integer):
            raise Unsupported(f"the size {expr} has no finite range")
        return Range(int(bounds.lower), best, int(bounds.upper))

    def _bounds(self, expr: sympy.Basic, profile: int) -> ValueRanges:
        ranges = {s: self.ranges[s][profile] for s in expr.free_symbols}
        return bound_sympy(expr, {s: ValueRanges(r.min, r.max) for s, r in ranges.items()})

    def _is_small(self, expr: sympy.Basic, profile: int) -> bool:
        ranges = (self.ranges[s][profile] for s in expr.free_symbols)
        return math.prod(r.max - r.min + 1 for r in ranges) <= _GRID_LIMIT

    def _sweep(self, expr: sympy.Basic, profile: int) -> Iterator[tuple[Point, Any]]:
        """The value of `expr` at every size, or if those are many, at corners and a sample."""
        symbols = sorted(expr.free_symbols, key=str)
        ranges = [self.ranges[s][profile] for s in symbols]
        grid: Iterable[Sequence[int]]
        if self._is_small(expr, profile):
            grid = itertools.product(*(range(r.min, r.max + 1) for r in ranges))
        else:
            draw = random.Random(0).randint
            sample = ([draw(r.min, r.max) for r in ranges] for _ in range(_GRID_LIMIT))
            grid = itertools.chain(itertools.product(*ranges), sample)
        plain = _formula(expr, {symbol: ("size", 0, i) for i, symbol in enumerate(symbols)})
        for sizes in grid:
            try:
                yield dict(zip(symbols, sizes, strict=True)), formula.evaluate(plain, [sizes])
            except ZeroDivisionError:
                continue  # the model fails at this size as well


def evaluate(expr: sympy.Basic, point: Point) -> Any:
    return formula.evaluate(_formula(expr, point), ())


def _formula(expr: sympy.Basic, leaves: dict[sympy.Symbol, Any]) -> formula.Formula:
    if expr.is_Symbol:
        return leaves[expr]
    if expr in (sympy.true, sympy.false):
        return bool(expr)
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    name, operands = operation(expr), [_formula(operand, leaves) for operand in expr.args]
    if len(operands) <= 2 or name == "where":
        return name, *operands
    return functools.reduce(lambda a, b: (name, a, b), operands)


def _to_sympy(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def _axis_name(spec: InputSpec, axis: int) -> str:
    return f"{spec.name}.shape[{axis}]" if spec.dtype else spec.name


def _triple(sizes: Range) -> str:
    return f"min {sizes.min}, opt {sizes.opt}, max {sizes.max}"
