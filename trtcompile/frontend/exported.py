"""Reads the inputs of an `ExportedProgram`, and the ranges that it was exported with."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from trtcompile.caller import warn
from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.frontend.declaration import Declaration
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import to_sympy
from trtcompile.profiles.table import InputSpec
from trtcompile.torch_internals import bound_sympy, pytree


def user_inputs(program: ExportedProgram) -> list[Any]:
    """The traced value of each leaf of the program's arguments."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
        for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def declaration_for(
    program: ExportedProgram, inputs: Any, kwarg_inputs: Any
) -> tuple[Declaration, bool]:
    """The user's declaration, checked against the program, and whether it sets the ranges.

    With no inputs, or with examples alone, the ranges are the program's own.
    """
    traced = as_traced(program)
    positional = traced.positional

    def declaring(leaves: Sequence[Any]) -> Declaration:
        return Declaration.of(
            positional, {}, *pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        )

    if not inputs and not kwarg_inputs:
        return declaring([own_range(program, *pair) for pair in traced.leaves]), False
    given = Declaration.of(positional, {}, inputs, kwarg_inputs).arguments
    ordered = {name: given[name] for name in traced.arguments if name in given} | given
    declared = Declaration(traced.positional, {}, ordered, traced.num_args)
    ours, theirs = ([name for name, _ in call.leaves] for call in (declared, traced))
    if ours != theirs:
        raise TrtCompileError(f"The program takes the inputs {theirs}, but {ours} were declared.")
    triples = [
        (*pair, value) for pair, (_, value) in zip(declared.leaves, traced.leaves, strict=True)
    ]
    has_examples_only = all(torch.is_tensor(leaf) for _, leaf in declared.variables)
    for name, leaf, value in triples:
        is_example = has_examples_only and type(leaf) is int and isinstance(value, torch.SymInt)
        if (wanted := _kind(value)) != (found := _kind(leaf)) and not is_example:
            raise ProfileError(f"input {name!r} was exported as {wanted}, but declared as {found}.")
    if not has_examples_only:
        return declared, True
    return declaring([_around(program, *triple) for triple in triples]), False


def as_traced(program: ExportedProgram) -> Declaration:
    """The call that the program was exported with, whose leaves are fake tensors and sizes."""
    args, kwargs = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    positional = (recorded or [f"arg_{i}" for i in range(len(args))])[: len(args)]
    return Declaration.of(positional, {}, args, kwargs)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.SymInt | range) or (
        isinstance(leaf, InputSpec) and leaf.dtype is None
    ):
        return "a dynamic int"
    if not hasattr(leaf, "dtype"):
        return f"the constant {leaf!r}"
    rank = leaf.ndim if isinstance(leaf, torch.Tensor) else len(leaf.ranges[0])
    return f"a {leaf.dtype} tensor of rank {rank}"


def _around(program: ExportedProgram, name: str, example: Any, value: Any) -> Any:
    """The program's range for an input, tuned for the example."""
    if not isinstance(value, torch.Tensor | torch.SymInt):
        return value
    axes, shape = [], tuple(getattr(example, "shape", [example]))
    for axis, size in enumerate(getattr(value, "shape", [value])):
        bounds, best = bound_sympy(to_sympy(size), program.range_constraints), shape[axis]
        if not bounds.lower <= best <= bounds.upper:
            allowed = " to ".join(map(str, sorted({bounds.lower, bounds.upper})))
            raise ProfileError(
                f"input {name!r}, axis {axis} is {best} in the example, but the program was "
                f"exported with {allowed}. Give an example that it takes."
            )
        if bounds.upper.is_Integer:
            axes.append(Range(int(bounds.lower), best, int(bounds.upper)))
            continue
        axes.append(Range(best, best, best))
        warn(
            f"input {name!r}, axis {axis} has no upper bound in the program, so it is fixed at the "
            f"example's {best}. Export with Dim(..., max=...), or pass an Input with a range."
        )
    if torch.is_tensor(example) and all(axis.min == axis.max for axis in axes):
        return example
    return InputSpec(name, getattr(value, "dtype", None), (tuple(axes),))


def own_range(program: ExportedProgram, name: str, value: Any) -> Any:
    """The program's range for an input, tuned for the sizes that it was exported at."""
    if not isinstance(value, torch.Tensor | torch.SymInt):
        return value
    axes = []
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else [value]):
        if not isinstance(size, torch.SymInt):
            axes.append(Range(*[cast(int, size)] * 3))
            continue
        bounds = bound_sympy(size.node.expr, program.range_constraints)
        if not bounds.upper.is_Integer:
            raise ProfileError(
                f"input {name!r}, axis {axis} has no upper bound in the program. "
                "Export with Dim(..., max=...), or pass inputs."
            )
        low, high = int(bounds.lower), int(bounds.upper)
        axes.append(Range(low, min(max(int(size.node.hint or low), low), high), high))
    return InputSpec(name, getattr(value, "dtype", None), (tuple(axes),))
