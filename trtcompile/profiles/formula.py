"""Arithmetic over the sizes of a model's inputs, as plain data that can be saved."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

#: A number, ("size", input index, axis), or (name in OPERATORS, *operands).
Formula = Any

OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "mul", "floordiv", "truediv", "mod", "pow", "abs", "and_", "or_")
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(math, name) for name in ("floor", "ceil", "trunc", "sqrt", "log2")},
    "round": round,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "float": torch.sym_float,
    "not": torch.sym_not,
    "where": torch.sym_ite,
}


def evaluate(formula: Formula, shapes: Sequence[Sequence[int]]) -> Any:
    """The formula's value for inputs of these shapes; an int input has the shape (value,)."""
    if not isinstance(formula, tuple):
        return formula
    name, *operands = formula
    if name == "size":
        return shapes[operands[0]][operands[1]]
    return OPERATORS[name](*(evaluate(operand, shapes) for operand in operands))


def inputs_of(formula: Formula) -> set[int]:
    if not isinstance(formula, tuple):
        return set()
    return {formula[1]} if formula[0] == "size" else set().union(*map(inputs_of, formula[1:]))
