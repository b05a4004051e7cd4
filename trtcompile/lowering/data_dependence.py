"""Removes the dependence on tensor data that tracing saw where an engine has none.

The number of elements that a constant mask selects is known, and a number that is read from a
tensor only to serve as an index can stay a tensor.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcompile.graph import aliasing, editing, facts, kinds, tracing
from trtcompile.graph.kinds import aten
from trtcompile.lowering.sizes import DEPENDS_ON_DATA
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.torch_internals import is_erased, pytree

_ITEMS = (aten.item.default, aten._local_scalar_dense.default)
#: A condition on an index that uses only these holds in a range if it holds at both of its ends.
_OF_INTERVALS = (operator.add, operator.lt, operator.le, operator.gt, operator.ge, operator.and_)


def resolve_data_dependence(graph: fx.Graph, is_listed: kinds.Predicate) -> bool:
    if not any(map(facts.unknown_shape, graph.nodes)):
        return False
    views, changed = set(aliasing.returned_views(graph)), False
    stale: set[fx.Node] = set()  # the nodes with an operand whose fake value is new
    items: dict[fx.Node, fx.Node] = {}
    for node in facts.calls(graph):
        if is_erased(node):
            continue
        if node in stale and _retrace(node):
            stale.update(node.users)
        if is_listed(node) or node in views or not kinds.is_core(node):
            continue
        new = _evaluated(node)
        if new is None and node.target in _ITEMS:
            new = _shared_item(node, items)
        elif new is None and (rule := _RULES.get(node.target)):
            new = rule(node)
        if new is not None:
            stale.update(reader for user in node.users for reader in (user, *user.users))
            changed |= editing.replace(node, new)
    return changed


def _retrace(node: fx.Node) -> bool:
    """Infers the result again. If that fails it stays unknown, and so stays in PyTorch."""
    op: Any = node.target
    has_subgraph = any(map(facts.subgraph, node.all_input_nodes))
    if facts.unknown_shape(node) != DEPENDS_ON_DATA or has_subgraph:
        return False
    args, kwargs = facts.traced((node.args, node.kwargs))
    try:
        with editing.retracing(node):
            value = editing.ANY_STRIDES.get(op, op)(*args, **kwargs)
    except Exception:
        return False
    if isinstance(value, bool | torch.SymBool):
        if not statically_known_true(value):  # an assertion may have to test it at each call
            return False
        value = True
    node.meta["val"] = value
    facts.unknown_shape.pop(node)
    return True


def _evaluated(node: fx.Node) -> Any:
    """The result of an op such as `nonzero` or `item`, if it reads constants alone."""
    if facts.unknown_shape(node) != DEPENDS_ON_DATA or kinds.has_effects(node):
        return None
    leaves = pytree.tree_leaves((node.args, node.kwargs))
    if not node.all_input_nodes or facts.variable_inputs(node) or any(map(_is_symbolic, leaves)):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), facts.constant)
    result = node.target(*args, **kwargs)  # type: ignore[operator]
    return pytree.tree_map_only(torch.Tensor, lambda x: editing.insert_constant(node, x), result)


def _is_symbolic(value: Any) -> bool:
    return isinstance(value, SYMBOLIC)


def _by_positions(node: fx.Node) -> fx.Node | None:
    """`x[mask]`, with the positions that a constant mask selects."""
    x, indices = facts.arguments(node).values()
    masks = list(filter(facts.is_mask, indices))
    are_known = all(facts.constant(mask) is not None and facts.traced(mask).ndim for mask in masks)
    if not masks or not are_known or any(map(facts.unknown_shape, node.all_input_nodes)):
        return None
    positions = []
    for index in indices:
        if index in masks:
            columns = facts.constant[index].nonzero().unbind(1)
            positions += [editing.insert_constant(node, column.clone()) for column in columns]
        else:
            positions.append(index)
    return editing.insert_call(node, node.target, x, positions)


def _masked_select(node: fx.Node) -> fx.Node | None:
    x, given = node.args[0], node.all_input_nodes[-1]
    maker: Any = given.args[0] if given.target is operator.getitem else None
    if maker and maker.target is aten.broadcast_tensors.default:
        given = maker.args[0][given.args[1]]
    mask = facts.constant(given)
    shape = facts.traced(x).shape
    if mask is None or any(map(_is_symbolic, shape)) or mask.ndim > len(shape):
        return None
    if torch.broadcast_shapes(mask.shape, shape) != shape:
        return None
    positions = editing.insert_constant(node, mask.expand(shape).flatten().nonzero().flatten())
    return editing.insert_call(node, aten.take.default, x, positions)


def _repeated(node: fx.Node) -> fx.Node | None:
    """`repeat_interleave` by constant counts, as a selection."""
    named = facts.arguments(node)
    x, counts, dim = named["self"], facts.constant(named["repeats"]), named["dim"]
    if counts is None or counts.numel() < 2 or dim is None or facts.unknown_shape(x):
        return None
    positions = editing.insert_constant(node, torch.repeat_interleave(counts))
    return editing.insert_call(node, aten.index_select.default, x, dim, positions)


def _shared_item(node: fx.Node, items: dict[fx.Node, fx.Node]) -> fx.Node | None:
    """Reads `t` once for `t.item()` and `(t + n).item()`, whose difference is then known."""
    base: Any = node.args[0]
    offset = None
    if base.target is aten.add.Tensor and not base.kwargs and facts.is_int(base.args[1]):
        base, offset = base.args
    if facts.traced(base).dtype != torch.int64:
        return None
    if base not in items and offset is None:
        items[base] = node
        return None
    if base not in items:
        items[base] = editing.insert_call(node, node.target, base)
        facts.unknown_shape[items[base]] = DEPENDS_ON_DATA
    if offset is None:
        return items[base]
    return editing.insert_call(node, operator.add, items[base], offset)


def _as_tensor(number: Any, user: fx.Node) -> fx.Node | None:
    """For `t.item() + n`, that value as a 0-d tensor, if `t` is on the device of `user`."""
    target = getattr(number, "target", None)
    if target is operator.add and sum(map(facts.is_int, number.args)) == 1:
        variable, offset = sorted(number.args, key=facts.is_int)
        base = _as_tensor(variable, user)
        return base and editing.insert_call(user, aten.add.Tensor, base, offset)
    if target not in _ITEMS or facts.unknown_shape(source := number.args[0]):
        return None
    fake = facts.traced(source)
    if fake.dtype not in (torch.int32, torch.int64) or fake.device != facts.traced(user).device:
        return None
    return editing.insert_call(user, aten.reshape.default, source, []) if fake.ndim else source


def _at_tensor(node: fx.Node) -> fx.Node | None:
    """`x[t]` and `x[t] = y`, where `t` has no axes."""
    named = facts.arguments(node)
    if facts.unknown_shape(node) or not (index := _as_tensor(named["index"], node)):
        return None
    _drop_bounds_assertions(named["index"], facts.traced(named["self"]).shape[named["dim"]])
    indices = [*[None] * (named["dim"] % facts.traced(named["self"]).ndim), index]
    if "src" not in named:
        return editing.insert_call(node, aten.index.Tensor, named["self"], indices)
    source = editing.insert_call(node, aten.to.dtype, named["src"], facts.traced(node).dtype)
    return editing.insert_call(node, aten.index_put.default, named["self"], indices, source)


def _drop_bounds_assertions(index: fx.Node, size: Any) -> None:
    """Export asserts that the number is in range. For a tensor, that is up to `check_indices`."""

    def at(value: Any, node: Any) -> Any:
        if getattr(node, "target", None) in _OF_INTERVALS and node is not index:
            return node.target(*(at(value, operand) for operand in node.args))
        return value if node is index else facts.traced(node)

    def holds(test: fx.Node) -> bool:
        return all(statically_known_true(at(end, test)) for end in (-size, size - 1))

    def visit(node: fx.Node) -> None:
        for user in list(node.users):
            if user.target in _OF_INTERVALS:
                visit(user)
            elif user.target is aten._assert_scalar.default and holds(node):
                user.graph.erase_node(user)

    visit(index)


def _arange(node: fx.Node) -> fx.Node | None:
    """`arange(t, t + n)` as `arange(n) + t`."""
    like = facts.traced(node)
    if facts.unknown_shape(node) or not (start := _as_tensor(node.args[0], node)):
        return None
    if not facts.is_int(step := facts.arguments(node).get("step", 1)):
        return None

    def counted(first: torch.Tensor) -> torch.Tensor:
        steps = torch.arange(like.shape[0], device=like.device)
        values = (steps if statically_known_true(step == 1) else steps * step) + first
        return values if values.dtype == like.dtype else values.to(like.dtype)

    return tracing.insert_trace(node, counted, start)


_RULES: dict[Any, Callable[[fx.Node], fx.Node | None]] = {
    aten.index.Tensor: _by_positions,
    aten.masked_select.default: _masked_select,
    aten.repeat_interleave.self_Tensor: _repeated,
    aten.select.int: _at_tensor,
    aten.select_scatter.default: _at_tensor,
    aten.arange.start: _arange,
    aten.arange.start_step: _arange,
}
