"""The plain values of a saved model as JSON, and the only callables that a file may name."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch

from trtcompile.artifact.format.container import typed
from trtcompile.errors import TrtCompileError
from trtcompile.profiles.formula import OPERATORS
from trtcompile.torch_internals import HigherOrderOperator, OpOverload, sym_sqrt

_ENUMS = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}

#: Beside formulas' own, what traces apply to sizes that depend on data and to tuples of results.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{
        n: getattr(operator, n) for n in ("getitem", "sub", "neg", "pos", "lshift", "rshift", "xor")
    },
    "int": torch.sym_int,
    "sum": torch.sym_sum,
    "sym_sqrt": sym_sqrt,
}

#: Those that do nothing but call the subgraphs and operators among their arguments.
_HIGHER_ORDER = {
    *("cond", "while_loop", "map_impl", "scan", "associative_scan", "invoke_subgraph"),
    *("auto_functionalized", "auto_functionalized_v2", "with_effects", "out_dtype"),
    *("flex_attention", "hints_wrapper", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}
#: Registered with torch, but they reach files, the terminal, the interpreter or other machines.
_FORBIDDEN = re.compile(
    r"aten::(from_file|save|_print|warn)"
    r"|(prim|debugprims|profiler|_?c10d\w*|symm_mem|_dtensor|fsdp)::\w+"
)
#: What tensor parallelism needs. They reach only a process group that the caller has joined.
_COLLECTIVES = {
    f"_c10d_functional::{name}" for name in ("all_reduce", "all_gather_into_tensor", "wait_tensor")
}


def encode(value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Arrays stand for lists, and an object with one key for all else that JSON lacks."""
    match value:
        case None | bool():
            return value
        case int():
            return int(value)
        case str():
            return str.__str__(value)
        case float():
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        case complex():
            return {"complex": [encode(value.real), encode(value.imag)]}
        case list():
            return [encode(item, other) for item in value]
        case tuple():
            return {"tuple": encode(list(value), other)}
        case dict():
            return {"dict": [[encode(key), encode(item, other)] for key, item in value.items()]}
        case slice():
            return {"slice": encode([value.start, value.stop, value.step], other)}
    for tag, kind in _ENUMS.items():
        if isinstance(value, kind):
            return {tag: enum_name(value)}
    if other is None:
        raise unsavable(f"a {type(value).__name__}")
    return other(value)


def decode(data: Any, other: Callable[[str, Any], Any] | None = None) -> Any:
    if isinstance(data, list):
        return [decode(item, other) for item in data]
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    match tag:
        case "float":
            return float(typed(content, str))
        case "complex":
            return complex(*decode(typed(content, list)))
        case "tuple":
            return tuple(decode(typed(content, list), other))
        case "dict":
            return {decode(key): decode(item, other) for key, item in typed(content, list)}
        case "slice":
            return slice(*decode(typed(content, list), other))
    if tag in _ENUMS:
        return enum(content, _ENUMS[tag])
    if other is None:
        raise ValueError(f"{tag!r} is no kind of value")
    return other(tag, content)


def enum_name(value: Any) -> str:
    return str(value).removeprefix("torch.")


def enum(name: Any, kind: type) -> Any:
    """The dtype, layout or memory format of this name."""
    if not isinstance(found := vars(torch).get(typed(name, str)), kind):
        raise ValueError(f"torch {torch.__version__} has no {kind.__name__} {name!r}")
    return found


def operator_name(op: OpOverload | HigherOrderOperator) -> str:
    name = f"higher_order::{op.name()}" if isinstance(op, HigherOrderOperator) else op.name()
    if not _is_allowed(name):
        raise unsavable(f"a call of {name}")
    return name


def find_operator(name: Any) -> OpOverload | HigherOrderOperator:
    """The operator with a name such as 'aten::add.Tensor'. This imports nothing."""
    if not _is_allowed(typed(name, str)):
        raise ValueError(f"it names {name!r}, which a saved model may not call")
    namespace, packet, *overload = re.split(r"::|\.", name)
    found = getattr(getattr(torch.ops, namespace, None), packet, None)
    if namespace != "higher_order":
        found = getattr(found, overload[0] if overload else "default", None)
    if not isinstance(found, OpOverload | HigherOrderOperator):
        fix = "Import the module that defines it before loading."
        if namespace in ("aten", "prims", "higher_order"):
            fix = f"Load it with a newer torch than {torch.__version__}, or compile it with this."
        raise TrtCompileError(f"The saved model calls {name}, which is not registered. {fix}")
    return found


def unsavable(what: str) -> TrtCompileError:
    return TrtCompileError(
        f"The model holds {what}, which a saved file cannot. A file holds dense tensors, plain "
        "values, and operators that only compute. Remove it from the model and compile again."
    )


def _is_allowed(name: str) -> bool:
    if name.startswith("higher_order::"):
        return name.removeprefix("higher_order::") in _HIGHER_ORDER
    if name in _COLLECTIVES:
        return True
    match = re.fullmatch(r"(\w+::\w+)(\.\w+)?", name, re.ASCII)
    return match is not None and not _FORBIDDEN.fullmatch(match[1])
