"""Reads an `ExportedProgram`: its inputs and their ranges, its graph, and its guards."""

import copy
import functools
import math
import operator
import warnings
from pathlib import Path
from typing import Any, NamedTuple, cast

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import bound_sympy

from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.frontend import state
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


def functional_graph(program: ExportedProgram, retrace: bool) -> fx.Graph:
    """The program's graph, whose only mutations are write-backs at its end.

    Its placeholders are the tensors and dynamic ints among the inputs.
    """
    if retrace or not make_functional(graph := _unlift(program)):
        make_functional(graph := _unlift(_functionalized(program)))
    for node in nodes.calls(graph):
        if is_write_back(node) and "constant" in (meta := node.all_input_nodes[0].meta):
            meta["attribute"] = meta.pop("constant")
    nodes.remove_dead(graph)
    state.check_unshared(graph)
    return graph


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


def as_traced(program: ExportedProgram) -> Declaration:
    args, kwargs = pytree.tree_unflatten(user_inputs(program), program.call_spec.in_spec)
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None)
    positional = (recorded or [f"arg_{i}" for i in range(len(args))])[: len(args)]
    return Declaration.of(positional, {}, args, kwargs)


def _functionalized(program: ExportedProgram) -> ExportedProgram:
    if stale := state.stale_reads(program.graph):
        raise TrtCompileError(
            f"The model assigns a new tensor to a buffer and keeps using the old one, "
            f"{stale[0][1].name!r}. Clone the old value before the assignment."
        )
    # Torch would take for a copy any view whose schema does not say so, as einsum's "ii->i".
    unmarked: Any = {
        op: functools.partial(op._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
        for node in nodes.calls(program.graph)
        if nodes.is_core(node) and (op := cast(Any, node.target))._can_decompose()
        if not any(result.alias_info for result in op._schema.returns) and nodes.viewed(node)
    }
    if unmarked.pop(nodes.aten.dropout.default, None):
        program = _without_idle_dropout(program)
    try:
        with warnings.catch_warnings():  # torch 2.11 warns of its own use of LeafSpec
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            return program.run_decompositions(unmarked)
    except Exception as error:
        raise TrtCompileError(
            "torch.export could not remove the model's in-place ops. Check that no buffer that it "
            f"writes to shares memory with another.\n{type(error).__name__}: {error}"
        ) from error


def _without_idle_dropout(program: ExportedProgram) -> ExportedProgram:
    """Torch 2.11 makes a copy of it, and takes no other decomposition."""
    graph = copy.deepcopy(program.graph)
    for node in graph.find_nodes(op="call_function", target=nodes.aten.dropout.default):
        if source := nodes.viewed(node):
            node.target, node.args, node.kwargs = nodes.aten.alias.default, (source,), {}
    result = copy.copy(program)
    result._graph_module = fx.GraphModule(program.graph_module, graph)
    result._graph_module.meta.update(program.graph_module.meta)
    return result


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
    for node in nodes.calls(graph):  # move_to_device_pass leaves devices as strings
        if isinstance(device := nodes.arguments(node).get("device"), str):
            if "device" in node.kwargs:
                node.update_kwarg("device", torch.device(device))
            else:
                node.update_arg(list(nodes.arguments(node)).index("device"), torch.device(device))
    state.separate_assignments(graph)
    return graph


def _kind(leaf: Any) -> str:
    if isinstance(leaf, torch.SymInt) or (isinstance(leaf, InputSpec) and leaf.dtype is None):
        return "a dynamic int"
    if not hasattr(leaf, "dtype"):
        return f"the constant {leaf!r}"
    rank = leaf.ndim if isinstance(leaf, torch.Tensor) else len(leaf._ranges[0])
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
    for source in getattr(program, "_guards_code", ()):
        code = compile(source, "a guard saved with the program", "eval")
        bool(eval(code, {"L": arguments, "math": math, "torch": torch}))
