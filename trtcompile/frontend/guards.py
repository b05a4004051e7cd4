"""Reads the conditions on sizes under which a program was traced."""

import inspect
import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import ExportedProgram

from trtcompile.frontend.exported import as_traced, user_inputs
from trtcompile.profiles.symbols import axis_symbol, to_sympy
from trtcompile.profiles.table import ProfileTable, is_static
from trtcompile.torch_internals import original_symbol, saved_guards

_TORCH, _OURS = (f"{Path(file).parent}/" for file in (torch.__file__, __file__))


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


def specializations(program: ExportedProgram, table: ProfileTable, all_ties: bool) -> list[Guard]:
    """Equations of `axis_symbol`s, for what the input shapes of the trace cannot express.

    These are each dynamic axis that it fixes, and each `a.shape[0] == b.shape[0]` in the model's
    own code that came out true. With `all_ties`, ties that an op needs follow, without an origin.
    """
    variables = [x for x in user_inputs(program) if isinstance(x, torch.Tensor | torch.SymInt)]
    sizes = {
        axis_symbol(spec, axis): size
        for spec, x in zip(table.inputs, variables, strict=False)
        for axis, size in enumerate(getattr(x, "shape", [x]))
        if not is_static([shape[axis] for shape in spec.ranges])
    }
    traced = {axis: size for axis, size in sizes.items() if isinstance(size, torch.SymInt)}
    axes = {original_symbol(size): axis for axis, size in traced.items()}
    env: Any = next((size.node.shape_env for size in traced.values()), None)
    equations = {
        guard.expr.xreplace(axes): origin
        for guard in (env.guards if env else ())
        if isinstance(guard.expr, sympy.Eq) and guard.expr.free_symbols <= axes.keys()
        if (origin := _origin(guard.sloc)) and not origin.startswith(_OURS)
    }
    fixed = [sympy.Eq(axis, int(size)) for axis, size in sizes.items() if to_sympy(size).is_number]
    tied = [x for x in equations if all(side.is_Symbol for side in x.args)]
    # An equation such as 2 * s == 32, from int(2 * x.shape[0]), also fixes its one axis.
    by_axes = {frozenset(x.free_symbols): origin for x, origin in reversed(equations.items())}
    unknown = "code that needs a fixed size"
    found = [Guard(x, by_axes.get(frozenset(x.free_symbols), unknown)) for x in fixed + tied]
    first: dict[sympy.Expr, sympy.Symbol] = {}
    pairs = ((axis, first.setdefault(to_sympy(size), axis)) for axis, size in traced.items())
    return found + [Guard(sympy.Eq(a, b), "") for a, b in pairs if all_ties and a != b]


@contextmanager
def noting_comparisons() -> Iterator[list[torch.SymInt]]:
    """Collects the sizes that this thread's model code compares with something else.

    Torch answers `x.shape[0] == 1` without a guard, so nothing else shows that it was asked.
    """
    compared: list[torch.SymInt] = []
    tracer = threading.get_ident()

    def noting(original: Any) -> Any:
        def compare(size: torch.SymInt, other: Any) -> Any:
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            while caller.f_code.co_filename == torch.__file__:  # as for `if size:`
                caller = caller.f_back
            if threading.get_ident() == tracer and _is_model_code(caller.f_code.co_filename):
                sides = [x for x in (size, other) if isinstance(x, torch.SymInt)]
                if len({x.node.expr for x in sides}) == len(sides):
                    compared.extend(sides)
            return original(size, other)

        return compare

    with ExitStack() as cleanup:
        for name in ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"):
            cleanup.callback(setattr, torch.SymInt, name, original := getattr(torch.SymInt, name))
            setattr(torch.SymInt, name, noting(original))
        yield compared


def _is_model_code(path: str) -> bool:
    return not path.startswith(_TORCH) or path.startswith(_TORCH + "nn/")


def _origin(location: Any) -> str:
    frame = location.framework_loc
    if not _is_model_code(path := getattr(frame, "filename", str(frame))):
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
