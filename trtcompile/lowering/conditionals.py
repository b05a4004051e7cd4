"""Turns `torch.cond` into both of its branches and a `where`, which needs no wait for the GPU."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.kinds import aten
from trtcompile.lowering.functional import make_functional
from trtcompile.lowering.index_checks import index_uses
from trtcompile.profiles.symbols import Symbols

_COND = torch.ops.higher_order.cond


def inline_conditionals(
    graph: fx.Graph, symbols: Symbols, keep: kinds.Predicate, converts: Callable[[fx.Graph], bool]
) -> bool:
    """`converts` may simplify a branch, and says whether an engine can run all of it.

    Only then is it safe to run when not taken: an op in PyTorch might raise, or have effects.
    """
    changed = False
    for node in graph.find_nodes(op="call_function", target=_COND):
        if kinds.involves(node, keep):
            continue
        test, *holders, operands = node.args
        if len(facts.tensors(node)) != len(facts.traced(node)):  # it also returns plain numbers
            continue
        known = None if isinstance(test, fx.Node) else symbols.decide(symbols.expr(test))
        if known is not None:
            holders = [holders[0 if known else 1]]
        elif (value := facts.constant(test)) is not None:
            holders = [holders[0 if value else 1]]
        elif isinstance(test, fx.Node) and not facts.tensors(test):
            continue
        branches = [_branch(holder, operands) for holder in holders]
        if not all(make_functional(branch) and converts(branch) for branch in branches):
            continue
        if len(branches) == 1:
            changed |= editing.replace(node, _copy_in(node, branches[0], None))
            continue
        holds = _as_flag(node, test)
        fails = editing.insert_call(node, aten.logical_not.default, holds)
        pairs = zip(
            _copy_in(node, branches[0], holds), _copy_in(node, branches[1], fails), strict=True
        )
        results = [editing.insert_call(node, aten.where.self, holds, *pair) for pair in pairs]
        changed |= editing.replace(node, results)
    return changed


def _branch(holder: Any, operands: Any) -> fx.Graph:
    """A copy of a branch that holds its own constants, those among its operands too."""
    module = facts.subgraph[holder]
    branch = copy.deepcopy(module.graph)
    for node in branch.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(module)
        if isinstance(value, torch.Tensor):
            facts.constant[node] = value
        else:
            facts.subgraph[node] = value
    first = next(node for node in branch.nodes if node.op != "placeholder")
    for node, operand in zip(branch.find_nodes(op="placeholder"), operands, strict=True):
        if facts.constant(operand) is not None:
            with branch.inserting_before(first):
                held = branch.node_copy(operand)
            node.replace_all_uses_with(held)
    return branch


def _as_flag(cond: fx.Node, test: Any) -> fx.Node:
    """The predicate as a 0-d boolean tensor."""
    device = facts.tensors(cond)[0].device
    if not isinstance(test, fx.Node):
        return editing.insert_call(
            cond, aten.full.default, [], test, dtype=torch.bool, device=device
        )
    single = editing.insert_call(cond, aten.reshape.default, test, [])
    return editing.insert_call(cond, aten.to.device, single, device, torch.bool)


def _copy_in(cond: fx.Node, branch: fx.Graph, is_taken: fx.Node | None) -> list[Any]:
    """The results of the branch, as nodes of the graph that holds `cond`."""
    operands: Any = cond.args[-1]
    copies = dict(zip(branch.find_nodes(op="placeholder"), operands, strict=True))
    with cond.graph.inserting_before(cond):
        for node in branch.find_nodes(op="get_attr"):
            copies[node] = cond.graph.node_copy(node)
        for node in facts.calls(branch):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.get)
            copies[node] = editing.add_call(cond.graph, node.target, args, kwargs)
            copies[node].meta.update(node.meta)
    for node in (copies[call] for call in facts.calls(branch)):
        facts.at_boundary[node] = False
        # The predicate may be all that keeps an index in range, so clamp it when not taken.
        for index, size, wraps in list(index_uses(node)) if is_taken else ():
            least = -size if wraps else 0
            valid = editing.insert_call(node, aten.clamp.default, index, least, size - 1)
            safe = editing.insert_call(node, aten.where.self, is_taken, index, valid)
            node.replace_input_with(index, safe)
    results: Any = branch.output_node().args[0]
    return [copies[result] for result in results]
