"""Reads the conditions on sizes under which a program was traced."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from trtcompile.frontend.exported import as_traced, user_inputs
from trtcompile.torch_internals import saved_guards

_TORCH = Path(torch.__file__).parent


class Guard(NamedTuple):
    """A condition on sizes under which the trace was made."""

    expr: sympy.Basic
    #: Where Python code branched on it. Empty if torch only asked in order to infer a shape.
    origin: str


def guards(program: ExportedProgram) -> list[Guard]:
    values = user_inputs(program)
    sizes = [n for x in values for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt)]
    if not sizes:
        return []
    env: Any = sizes[0].node.shape_env
    if not env.guards:
        _replay_saved_guards(program)
    found = [Guard(env.replace(guard.expr), _origin(guard.sloc)) for guard in env.guards]
    asserted = (item for items in env.deferred_runtime_asserts.values() for item in items)
    return found + [Guard(env.replace(item.expr), "an assertion") for item in asserted]


def declared_ranges(program: ExportedProgram) -> list[Guard]:
    """The ranges given to the program's `Dim`s."""
    origin = "the range that the program was exported with"
    return [
        Guard(relation(expr, bound, evaluate=False), origin)  # sympy thinks that no size is 0
        for expr, bounds in program.range_constraints.items()
        for relation, bound in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper))
        if bound.is_Integer
    ]


def _origin(location: Any) -> str:
    frame = location.framework_loc
    path = Path(getattr(frame, "filename", str(frame)))
    if path.is_relative_to(_TORCH) and not path.is_relative_to(_TORCH / "nn"):
        return ""
    return f"{path}:{frame.lineno}" if hasattr(frame, "lineno") else str(frame)


def _replay_saved_guards(program: ExportedProgram) -> None:
    """A loaded program has its guards as Python source, which torch also runs on every call.

    Running them on the symbolic inputs records them as guards again.
    """
    traced = as_traced(program)
    arguments = {"args": list(traced.arguments.values())[: traced.num_args]} | traced.arguments
    for source in saved_guards(program):
        code = compile(source, "a guard saved with the program", "eval")
        bool(eval(code, {"L": arguments, "math": math, "torch": torch}))
