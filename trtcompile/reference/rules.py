"""The registry of rules: for each layer type, a function that computes it with torch.

Some rules are for layers that only a user's converter would add: attention, rotary embedding,
one-hot, einsum, PReLU, squeeze, unsqueeze, assertion, and cubic resizing.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

#: Integers that a layer holds as an attribute or receives as a shape tensor.
Ints = Sequence[int] | Tensor


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    layer_class: str
    fp32: bool
    inputs: tuple[str, ...]
    attributes: tuple[str, ...]
    variadic: bool


RULES: dict[str, Rule] = {}


def rule(
    layer_type: str, layer_class: str, *, fp32: bool = False
) -> Callable[[Function], Function]:
    """Registers the function that computes a layer type. Its signature says what it receives.

    Positional parameters are the layer's inputs; one that is not connected gets the layer's
    attribute of the same name, or None. Keyword-only parameters are attributes, with enums as
    their names and dimensions as tuples. Two more are on offer: `dtype`, of the first output, and
    `declared`, the first input's shape with -1 for dynamic axes. With `fp32`, half-precision
    operands arrive in float32 and the result is rounded once. A rule never writes to an operand.
    """

    def register(function: Function) -> Function:
        spec = inspect.getfullargspec(function)
        RULES[layer_type] = Rule(
            function, layer_class, fp32, (*spec.args,), (*spec.kwonlyargs,), bool(spec.varargs)
        )
        return function

    return register


def require(condition: bool | Tensor, problem: str) -> None:
    """Rejects what TensorRT refuses or leaves undefined; the evaluator adds the layer's name."""
    if not condition:
        raise ValueError(problem)


def ints(values: Ints) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, Tensor) else list(values)


def bits(mask: int) -> list[int]:
    """The axes that a bit mask selects."""
    return [axis for axis in range(mask.bit_length()) if mask >> axis & 1]


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Lays a vector along one axis, so that it broadcasts over the others."""
    return vector.reshape([len(vector) if i == axis % rank else 1 for i in range(rank)])
