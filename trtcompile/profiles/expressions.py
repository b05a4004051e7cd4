"""Turns sympy's expressions of sizes into formulas, and evaluates them."""

import functools
import re
from collections.abc import Mapping
from typing import Any

import sympy

from trtcompile.errors import Unsupported
from trtcompile.profiles import formula

#: A value for each symbol.
Point = dict[sympy.Symbol, int]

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
    return isinstance(guard, sympy.Ne) and guard.rhs in (0, 1) and not wraps(guard.lhs)


def wraps(expr: sympy.Basic) -> bool:
    """Whether it takes a remainder."""
    return any(_OPERATIONS.get(type(e).__name__) == "mod" for e in sympy.preorder_traversal(expr))


def as_text(relation: sympy.Basic) -> str:
    """Sympy prints an equation as a call, and a remainder by the name of torch's class."""
    is_infix = relation.is_Relational
    text = f"{relation.lhs} {relation.rel_op} {relation.rhs}" if is_infix else str(relation)
    return re.sub(r"(?:Python)?Mod\(([^\s(),]+), (\d+)\)", r"\1 % \2", text)


def evaluate(expr: sympy.Basic, point: Point) -> Any:
    return formula.evaluate(to_formula(expr, point), ())


def holds(relation: sympy.Basic, point: Point) -> bool:
    try:
        return bool(evaluate(relation, point))
    except ZeroDivisionError:
        return False


def to_formula(expr: sympy.Basic, leaves: Mapping[sympy.Symbol, Any]) -> formula.Formula:
    if expr.is_Symbol:
        return leaves[expr]
    if expr.is_Number:
        return int(expr) if expr.is_Integer else float(expr)
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    name, operands = operation(expr), [to_formula(operand, leaves) for operand in expr.args]
    if len(operands) <= 2 or name == "where":
        return name, *operands
    return functools.reduce(lambda a, b: (name, a, b), operands)
