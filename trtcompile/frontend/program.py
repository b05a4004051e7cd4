"""Reads an `ExportedProgram`: its inputs and their ranges, its graph, and its guards."""

import math
import operator
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.frontend.declaration import Declaration
from trtcompile.lowering import nodes
from trtcompile.lowering.functional import is_write_back, make_functional
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import InputSpec

_TORCH = Path(torch.__file__).parent


class Guard(NamedTuple):
    """A condition on sizes under which the trace was made."""

    expr: sympy.Basic
    #: Where Python code branched on it. Empty if torch only asked in order to infer a shape.
    origin: str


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
    traced = _as_traced(program)
    positional = traced.positional
    if not inputs and not kwarg_inputs:
        leaves = [_own_range(program, *pair) for pair in traced.leaves]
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


def functional_graph(program: ExportedProgram, retrace: bool) -> fx.Graph:
    """The program's graph, whose only mutations are write-backs at its end.

    Its placeholders are the tensors and dynamic ints among the inputs.
    """
    if retrace or not make_functional(graph := _unlift(program)):
        with warnings.catch_warnings():  # torch 2.11 warns of its own use of LeafSpec
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            make_functional(graph := _unlift(program.run_decompositions({})))
    for node in nodes.calls(graph):
        if is_write_back(node) and "constant" in (meta := node.all_input_nodes[0].meta):
            meta["attribute"] = meta.pop("constant")
    nodes.remove_dead(graph)
    return graph


def guards(program: ExportedProgram) -> list[Guard]:
    values = user_inputs(program)
    sizes = [n for x in values for n in getattr(x, "shape", [x]) if isinstance(n, torch.SymInt)]
    if not sizes:
        return []
    env = sizes[0].node.shape_env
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


def _as_traced(program: ExportedProgram) -> Declaration:
    args, kwargs = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    positional = (recorded or [f"arg_{i}" for i in range(len(args))])[: len(args)]
    return Declaration.of(positional, {}, args, kwargs)


def _unlift(program: ExportedProgram) -> fx.Graph:
    module = program.module(check_guards=False)
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {}
    results = pytree.tree_leaves(graph.graph_copy(module.graph, copies))
    graph.output(results)
    for node, value in zip(graph.find_nodes(op="placeholder"), user_inputs(program), strict=True):
        if not isinstance(value, torch.Tensor | torch.SymInt):
            nodes.substitute(node, value)
            graph.erase_node(node)
    mode = torch._guards.detect_fake_mode([n.meta.get("val") for n in program.graph.nodes])
    for node in graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(str(node.target))(module)
        if isinstance(value, torch.Tensor):
            node.meta["constant"] = value.detach()
            node.meta["val"] = mode.from_tensor(value.detach(), static_shapes=True)  # type: ignore[union-attr]
        else:
            node.meta["attribute"] = value
    for node in graph.find_nodes(op="call_function", target=nodes.aten.copy_.default):
        node.meta.setdefault("val", node.all_input_nodes[0].meta["val"])
    return graph


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.SymInt) or (isinstance(leaf, InputSpec) and leaf.dtype is None):
        return "a dynamic int"
    if not hasattr(leaf, "dtype"):
        return f"the constant {leaf!r}"
    rank = leaf.ndim if isinstance(leaf, torch.Tensor) else len(leaf._ranges[0])
    return f"a {leaf.dtype} tensor of rank {rank}"


def _own_range(program: ExportedProgram, name: str, value: Any) -> Any:
    if not isinstance(value, torch.Tensor | torch.SymInt):
        return value
    axes = []
    for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else [value]):
        if not isinstance(size, torch.SymInt):
            axes.append(Range(size, size, size))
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
    traced = _as_traced(program)
    arguments = {"args": list(traced.arguments.values())[: traced.num_args]} | traced.arguments
    for source in getattr(program, "_guards_code", ()):
        code = compile(source, "a guard saved with the program", "eval")
        bool(eval(code, {"L": arguments, "math": math, "torch": torch}))
