"""Removes the mutations and grad-mode regions that are simple enough to need no second trace."""

import operator
from typing import Any

import torch
from torch import fx

from trtcompile.graph import aliasing, editing, facts, kinds
from trtcompile.graph.kinds import aten, is_write_back
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.torch_internals import OpOverload, schema

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_DETACH = aten.detach.default
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_RETURNING_STATISTICS = kinds.packets(
    "_native_batch_norm_legit_functional _batch_norm_with_update_functional"
)


def make_functional(graph: fx.Graph) -> bool:
    """Returns whether all mutations that remain are write-backs to inputs and buffers."""
    while regions := [node for node in facts.calls(graph) if _is_plain_region(node)]:
        for region in regions:
            _inline(region)
    for node in facts.calls(graph):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
    position = {node: index for index, node in enumerate(graph.nodes)}
    body = facts.calls(graph)
    while body and is_write_back(body[-1]):
        body.pop()
    owners: dict[Any, fx.Node] = {}  # by its latest value, each input or buffer that was written
    for node in body:
        if kinds.is_core(node) and kinds.mutates(node) and _move_out_of_place(node, position):
            target = node.all_input_nodes[0]
            if (target.op != "call_function" or target in owners) and node.target is not _DETACH:
                owners[node] = owners.pop(target, target)
    output = graph.output_node()
    for value, owner in owners.items():
        with graph.inserting_before(output):
            write_back = graph.call_function(aten.copy_.default, (owner, value))
        write_back.meta["val"] = owner.meta["val"]
        output.replace_input_with(value, write_back)
    nested = [
        call
        for node in graph.find_nodes(op="get_attr")
        if isinstance(module := facts.subgraph(node), fx.GraphModule)
        for inner in module.modules()
        if isinstance(inner, fx.GraphModule)
        for call in facts.calls(inner.graph)
        if call.target is not aten.detach_.default  # follows each torch.tensor(...)
    ]
    return not any(_has_hidden_effect(node) for node in body + nested)


def _has_hidden_effect(node: fx.Node) -> bool:
    # Batch and instance norm update their statistics without saying so in their schemas.
    named = facts.arguments(node)
    updates_statistics = (
        named.get("running_mean") is not None
        and (named.get("training") or named.get("use_input_stats"))
        and kinds.packet(node.target) not in _RETURNING_STATISTICS
    )
    return bool(kinds.mutates(node) or updates_statistics or node.target is _AUTOCAST)


def _is_plain_region(node: fx.Node) -> bool:
    return node.target is _NO_GRAD or (node.target is _AUTOCAST and not node.args[2])


def _inline(region: fx.Node) -> None:
    graph = region.graph
    holder: Any = region.all_input_nodes[0]
    body = facts.subgraph[holder]
    operands: Any = region.args[region.args.index(holder) + 1 :]
    copies = dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(region):
        results: Any = graph.graph_copy(body.graph, copies)
    for node in body.graph.find_nodes(op="get_attr"):
        facts.subgraph[copies[node]] = operator.attrgetter(node.target)(body)
    for item in list(region.users):
        item.replace_all_uses_with(results[item.args[1]])
        graph.erase_node(item)
    graph.erase_node(region)
    graph.erase_node(holder)


def _move_out_of_place(node: fx.Node, position: dict[fx.Node, int]) -> bool:
    """Turns `relu_` into `relu` when nothing else could see the write."""
    pure = _out_of_place(node.target)
    if pure is None or not node.args or not isinstance(target := node.args[0], fx.Node):
        return False
    if target.op == "call_function" and _may_alias(target):
        return False
    # Tracing hands later readers the result of the write, but not the readers of an older view.
    readers = [user for user in target.users if user is not node]
    for reader in readers:
        if position[reader] > position[node]:
            return False
        if _may_alias(reader):
            readers += [user for user in reader.users if user is not node]
    with editing.fake_mode(node), torch.no_grad():
        result = pure(*facts.traced(node.args), **facts.traced(node.kwargs))
    if result.dtype != target.meta["val"].dtype:  # an in-place op casts to its target's dtype
        return False
    node.target, node.meta["val"] = pure, result
    return True


def _may_alias(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _may_alias(node.all_input_nodes[0])
    if not kinds.is_core(node):
        return not isinstance(node.meta.get("val"), (*SYMBOLIC, int))
    aliases = any(result.alias_info for result in schema(node.target).returns)
    return aliases or aliasing.viewed(node) is not None


def _out_of_place(op: Any) -> OpOverload | None:
    name = op.overloadpacket.__name__
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None)
    if packet is op.overloadpacket or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if torch.Tag.inplace_view in op.tags and name != "detach":
        return None
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return next((pure for pure in overloads if _parameters(pure) == _parameters(op)), None)


def _parameters(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in schema(op).arguments]
