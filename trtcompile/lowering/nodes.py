"""What every pass needs to ask of an FX node.

Graphs have no owning module until the end. A `get_attr` node carries its target in its metadata:
under "constant" if that never changes, else under "attribute" (a mutated buffer, or a subgraph).
"""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

aten = torch.ops.aten

Predicate = Callable[[fx.Node], bool]

_TORCH_FOLDER = str(Path(torch.__file__).parent) + "/"
_ORIGIN_KEYS = ("stack_trace", "nn_module_stack")


def calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "call_function"]


def traced(argument: Any) -> Any:
    """An argument with each node replaced by its fake value."""
    return fx.node.map_arg(argument, lambda node: node.meta.get("val"))


def tensors(node: fx.Node) -> list[torch.Tensor]:
    """The fake tensors that a node produces."""
    return [x for x in pytree.tree_leaves(traced(node)) if isinstance(x, torch.Tensor)]


def constant(argument: Any) -> torch.Tensor | None:
    return argument.meta.get("constant") if isinstance(argument, fx.Node) else None


def is_state(node: fx.Node) -> bool:
    """Whether this is a buffer that calls change."""
    return isinstance(node.meta.get("attribute"), torch.Tensor)


def variable_inputs(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if constant(source) is None]


def arguments(node: fx.Node) -> dict[str, Any]:
    """An operator's arguments by their names in its schema, defaults included."""
    if not isinstance(node.target, OpOverload):
        return {}
    declared = node.target._schema.arguments
    named = {argument.name: argument.default_value for argument in declared}
    return named | dict(zip(named, node.args, strict=False)) | dict(node.kwargs)


def used_outputs(node: fx.Node) -> frozenset[Any]:
    """Which results of an op with several are read."""
    return frozenset(user.args[1] for user in node.users if user.target is operator.getitem)


def is_core(node: fx.Node) -> bool:
    """Whether this is one of torch's own operators, whose schema and tags can be trusted."""
    return isinstance(node.target, OpOverload) and node.target.namespace in ("aten", "prims")


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    named = arguments(node)
    dropout = [named[key] for key in ("train", "training", "dropout_p", "dropout") if key in named]
    return all(switch is None or switch for switch in dropout)


def has_effects(node: fx.Node) -> bool:
    """Whether a call must be kept, and in its order among others of which this is true."""
    if node.op != "call_function" or node.target is operator.getitem:
        return False
    if is_core(node):
        return mutates(node) or is_random(node) or not node.target._schema.returns  # type: ignore[union-attr]
    return getattr(node.target, "__module__", "") not in ("_operator", "math", "builtins", "torch")


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result may share."""
    if node.target is operator.getitem:
        source: Any = node.args[0]
        return source if viewed(source) else None
    if shared := _sharing(node, tensors(node)):
        return shared
    # A program that was loaded or moved has lost its storages. A composite op's schema does not
    # tell whether it copies (reshape, dropout, einsum), so that one is run again.
    op: Any = node.target
    if not is_core(node) or mutates(node) or not tensors(node):
        return None
    if op is aten.dropout.default:  # torch 2.11 traces as a copy what eager returns untouched
        return None if is_random(node) and arguments(node)["p"] else node.all_input_nodes[0]
    if op._can_decompose():
        with contextlib.suppress(Exception), retracing(node):
            return _sharing(node, pytree.tree_leaves(op(*traced(node.args), **traced(node.kwargs))))
    return node.all_input_nodes[0] if op.is_view else None


def _sharing(node: fx.Node, results: list[torch.Tensor]) -> fx.Node | None:
    """The input of the node that has the storage of one of these results."""

    def storages(values: list[torch.Tensor]) -> set[int]:
        return {x.untyped_storage()._cdata for x in values if x.layout is torch.strided}

    mine = storages(results)
    return next((n for n in node.all_input_nodes if mine & storages(tensors(n))), None)


def view_chain(node: fx.Node) -> Iterator[fx.Node]:
    """The node, what it views, and so on up to the owner of the memory."""
    link: fx.Node | None = node
    while link:
        yield link
        link = viewed(link)


def substitute(node: fx.Node, value: Any) -> None:
    """Puts a value that is not a node wherever `node` is used."""
    for user in list(node.users):
        both: Any = fx.node.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = both


def remove_dead(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output") and not has_effects(node):
            graph.erase_node(node)


def insert_constant(before: fx.Node, value: torch.Tensor) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.create_node("get_attr", "constant", name=f"{before.name}_constant")
    node.target = node.name
    fake = fake_mode(before).from_tensor(value, static_shapes=True)
    node.meta.update(val=fake, constant=value)
    return node


def add_call(graph: fx.Graph, target: Any, args: Any, kwargs: Any) -> fx.Node:
    """Torch 2.14 warns of symbolic sizes among a new node's arguments, so they are set later."""
    node = graph.call_function(target)
    node.args, node.kwargs = args, kwargs
    return node


def insert_call(before: fx.Node, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Adds a call with the same origin in the user's code as `before`."""
    with before.graph.inserting_before(before):
        node = add_call(before.graph, target, args, kwargs)
    with retracing(before):
        node.meta["val"] = target(*traced(args), **traced(kwargs))
    inherit_origin(node, before)
    return node


@contextlib.contextmanager
def retracing(node: fx.Node) -> Iterator[None]:
    """For a variant of a traced call, whose questions about sizes were settled for the original."""
    with (mode := fake_mode(node)), mode.shape_env.suppress_guards(), enable_python_dispatcher():
        yield


def inherit_origin(node: fx.Node, source: fx.Node) -> None:
    node.meta.update({key: source.meta[key] for key in _ORIGIN_KEYS if key in source.meta})


def fake_mode(node: fx.Node) -> Any:
    return next(x for n in (node, *node.all_input_nodes) for x in tensors(n)).fake_mode  # type: ignore[attr-defined]


def op_name(node: fx.Node) -> str:
    if isinstance(node.target, OpOverload):
        return str(node.target)
    return getattr(node.target, "__name__", str(node.target))


def module_path(node: fx.Node) -> str:
    """The name of the innermost module that made this call, as in `named_modules`."""
    stack = node.meta.get("nn_module_stack")
    return next(reversed(stack.values()))[0] if stack else ""


def source_line(node: fx.Node) -> str:
    """The innermost `file:line` outside torch that made this call."""
    frames = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return ":".join((outside or frames)[-1]) if frames else ""


def describe(node: fx.Node) -> str:
    return f"{op_name(node)} ({source_line(node)})" if source_line(node) else op_name(node)
