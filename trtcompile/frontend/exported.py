"""Reads the inputs of an `ExportedProgram`, and the ranges that it was exported with."""

from typing import Any, cast

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.frontend.declaration import Declaration
from trtcompile.profiles.input import Range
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


def declaration_for(program: ExportedProgram, inputs: Any, kwarg_inputs: Any) -> Declaration:
    """The user's declaration, checked against the program; with none, the program's own."""
    traced = as_traced(program)
    positional = traced.positional
    if not inputs and not kwarg_inputs:
        leaves = [own_range(program, *pair) for pair in traced.leaves]
        return Declaration.of(
            positional, {}, *pytree.tree_unflatten(leaves, program.call_spec.in_spec)
        )
    given = Declaration.of(positional, {}, inputs, kwarg_inputs).arguments
    ordered = {name: given[name] for name in traced.arguments if name in given} | given
    declared = Declaration(traced.positional, {}, ordered, traced.num_args)
    if (ours := [name for name, _ in declared.leaves]) != (theirs := [n for n, _ in traced.leaves]):
        raise TrtCompileError(f"The program takes the inputs {theirs}, but {ours} were declared.")
    for (name, leaf), (_, value) in zip(declared.leaves, traced.leaves, strict=True):
        if (wanted := _kind(value)) != (found := _kind(leaf)):
            raise ProfileError(f"input {name!r} was exported as {wanted}, but declared as {found}.")
    return declared


def as_traced(program: ExportedProgram) -> Declaration:
    args, kwargs = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    positional = (recorded or [f"arg_{i}" for i in range(len(args))])[: len(args)]
    return Declaration.of(positional, {}, args, kwargs)


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.SymInt) or (isinstance(leaf, InputSpec) and leaf.dtype is None):
        return "a dynamic int"
    if not hasattr(leaf, "dtype"):
        return f"the constant {leaf!r}"
    rank = leaf.ndim if isinstance(leaf, torch.Tensor) else len(leaf.ranges[0])
    return f"a {leaf.dtype} tensor of rank {rank}"


def own_range(program: ExportedProgram, name: str, value: Any) -> Any:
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
