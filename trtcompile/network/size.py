"""`Size`: an integer that depends on the input shapes, and that computes like an int."""

from typing import Any

import sympy

from trtcompile.errors import Unsupported
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import Symbols
from trtcompile.torch_internals import FloorDiv, Max, Min, PythonMod


class Size:
    """Arithmetic stays symbolic, and gives a plain int whenever the result is fixed.

    `==` asks whether two sizes are always equal. An order comparison answers for every profile,
    or declines the op if the answer varies; `always_at_most`, `smaller` and `larger` never decline.
    """

    def __init__(self, expr: sympy.Expr, symbols: Symbols) -> None:
        self.expr, self.symbols = expr, symbols

    def __repr__(self) -> str:
        return str(self.expr)

    def __hash__(self) -> int:
        return hash(self.expr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.expr == other.expr

    def __index__(self) -> int:
        raise Unsupported(f"{self} must be a fixed size here")

    def __bool__(self) -> bool:
        return self._decide(sympy.Ne, 0)

    def __lt__(self, other: "Dim") -> bool:
        return self._decide(sympy.Lt, other)

    def __le__(self, other: "Dim") -> bool:
        return self._decide(sympy.Le, other)

    def __gt__(self, other: "Dim") -> bool:
        return self._decide(sympy.Gt, other)

    def __ge__(self, other: "Dim") -> bool:
        return self._decide(sympy.Ge, other)

    def __neg__(self) -> "Dim":
        return self * -1

    def __add__(self, other: "Dim") -> "Dim":
        return self._apply(sympy.Add, self, other)

    def __mul__(self, other: "Dim") -> "Dim":
        return self._apply(sympy.Mul, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: "Dim") -> "Dim":
        return self._apply(lambda a, b: a - b, self, other)

    def __rsub__(self, other: "Dim") -> "Dim":
        return self._apply(lambda a, b: a - b, other, self)

    def __floordiv__(self, other: "Dim") -> "Dim":
        return self._apply(FloorDiv, self, other)

    def __rfloordiv__(self, other: "Dim") -> "Dim":
        return self._apply(FloorDiv, other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self._apply(PythonMod, self, other)

    def __rmod__(self, other: "Dim") -> "Dim":
        return self._apply(PythonMod, other, self)

    def _apply(self, function: Any, a: Any, b: Any) -> Any:
        if not isinstance(a, int | Size) or not isinstance(b, int | Size):
            return NotImplemented
        return dim(function(expr_of(a), expr_of(b)), self.symbols)

    def _decide(self, relation: Any, other: "Dim") -> bool:
        question = relation(self.expr, expr_of(other))
        if (verdict := self.symbols.decide(question)) is None:
            raise Unsupported(f"it depends on whether {question}, which varies")
        return verdict


#: The extent of an axis, or any other integer argument.
Dim = int | Size


def dim(expr: sympy.Expr, symbols: Symbols) -> Dim:
    return int(expr) if expr.is_Integer else Size(expr, symbols)


def expr_of(size: Dim) -> sympy.Expr:
    return size.expr if isinstance(size, Size) else sympy.Integer(size)


def always_at_most(a: Dim, b: Dim) -> bool:
    try:
        return a <= b
    except Unsupported:
        return False


def ranges(size: Dim) -> list[Range]:
    """One for each profile, or one for an int. Empty if only TensorRT knows the formula."""
    if isinstance(size, int):
        return [Range(size, size, size)]
    is_known = size.expr.free_symbols <= size.symbols.ranges.keys()
    return list(size.symbols.range(size.expr)) if is_known else []


def splits_at_one(size: Dim) -> bool:
    """Whether some profile fixes the size at 1, and in every other profile it is above 1."""
    return {(r.min, r.max) for r in ranges(size) if r.min <= 1} == {(1, 1)}


def smaller(a: Dim, b: Dim) -> Dim:
    return a if always_at_most(a, b) else b if always_at_most(b, a) else _either(Min, a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return b if always_at_most(a, b) else a if always_at_most(b, a) else _either(Max, a, b)


def _either(function: Any, a: Dim, b: Dim) -> Dim:
    symbols = next(size.symbols for size in (a, b) if isinstance(size, Size))
    return dim(function(expr_of(a), expr_of(b)), symbols)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def agree(a: Dim, b: Dim) -> bool:
    """Whether two formulas give the same size throughout; large profiles are only sampled."""
    if isinstance(difference := a - b, int):
        return difference == 0
    symbols, same = difference.symbols, sympy.Eq(difference.expr, 0)
    if not same.free_symbols:
        return bool(same)
    return not any(symbols.counterexamples(same, index) for index in range(len(symbols.names)))
