"""Adds a `check_index` for each index that could be out of range, for the option `check_indices`.

A check runs in PyTorch. An engine need not wait for it, since a bad index does no harm there. So
an index that is an input is checked before the first engine, and a computed one after its own.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from trtcompile.artifact.ops import check_index, low_bit_embedding
from trtcompile.graph import editing, facts, kinds, origins, provenance
from trtcompile.graph.kinds import aten
from trtcompile.profiles.symbols import Symbols

#: Set on each call that takes an index. In PyTorch a bad one would spoil the CUDA context, and in
#: a KV cache it would be too late to raise, so there the call must wait for the checks before it.
takes_index = facts.Fact[bool]("takes_index")

_ALONG_DIM = kinds.packets(
    "index_select gather scatter scatter_add scatter_reduce index_copy index_add index_reduce"
)
_LISTED = kinds.packets("index _unsafe_index index_put _unsafe_index_put")
_EMBEDDINGS = kinds.packets("embedding") | kinds.EMBEDDING_BAGS | {kinds.packet(low_bit_embedding)}
_LOSSES = kinds.packets(
    "cross_entropy_loss nll_loss nll_loss_nd nll_loss_forward nll_loss2d nll_loss2d_forward"
)
#: These give the values of their first argument, and no others.
_REARRANGING = kinds.packets(
    "alias clone contiguous detach expand expand_as flatten permute repeat reshape squeeze t "
    "transpose unsqueeze view _unsafe_view"
)
#: These give positions along `dim`: as their result, or as the second of two.
_SEARCHING = kinds.packets("argmax argmin argsort max min sort topk")


class IndexUse(NamedTuple):
    indices: fx.Node
    size: Any
    #: Whether a negative index counts from the end.
    wraps: bool = False


class _Span(NamedTuple):
    """An index runs from `base.min() + first` to `base.max() + last`. No base counts as 0."""

    base: fx.Node | None
    first: Any = 0
    last: Any = 0


def add_index_checks(graph: fx.Graph, symbols: Symbols) -> set[fx.Node]:
    """Returns the calls that precede some check, and so must change no buffer or input."""
    checks: dict[str, fx.Node] = {}
    for node in facts.calls(graph):
        for index, size, wraps in index_uses(node):
            takes_index[node], span = True, _span(index)
            count = _size(node, index)
            key = repr((span, count, size, wraps))
            if key in checks or _is_proven(span, size, wraps, symbols):
                continue
            arguments = (*span, count, size, wraps, origins.describe(node))
            with graph.inserting_before(_earliest_position(graph, arguments)):
                checks[key] = editing.add_call(graph, check_index, arguments, {})
            editing.inherit_origin(checks[key], node)
    calls = facts.calls(graph)
    return set(calls[: max(map(calls.index, checks.values()), default=0)])


def index_uses(node: fx.Node) -> Iterator[IndexUse]:
    op, named = kinds.packet(node.target), facts.arguments(node)
    x: Any = named.get("self")
    if op in _ALONG_DIM or op is aten.index_fill:
        yield IndexUse(named["index"], _size(node, x, named["dim"]), op is aten.index_fill)
    elif op in (aten.take, aten.put):
        yield IndexUse(named["index"], _size(node, x), wraps=True)
    elif op in _EMBEDDINGS:
        yield IndexUse(named["indices"], _size(node, named["weight"], 0))
    elif op is aten.one_hot and not statically_known_true(facts.traced(named["num_classes"]) == -1):
        yield IndexUse(x, named["num_classes"])
    elif op in _LOSSES and not facts.traced(named["target"]).is_floating_point():
        ignored = editing.insert_call(node, aten.eq.Scalar, named["target"], named["ignore_index"])
        labels = editing.insert_call(node, aten.masked_fill.Scalar, named["target"], ignored, 0)
        yield IndexUse(labels, _size(node, x, min(facts.traced(x).ndim - 1, 1)))
    elif op in _LISTED:
        axis = 0
        for index in named["indices"]:
            is_mask = facts.is_mask(index)
            if index is not None and not is_mask:
                yield IndexUse(index, _size(node, x, axis), wraps=True)
            axis += facts.traced(index).ndim if is_mask else 1


def _size(user: fx.Node, x: fx.Node, dim: int | None = None) -> Any:
    """The size of one axis, or of all together. It is a node if it depends on tensor data."""
    fake = facts.traced(x)
    if facts.unknown_shape(x) and fake.ndim:
        op, rest = (aten.sym_numel.default, ()) if dim is None else (aten.sym_size.int, (dim,))
        with x.graph.inserting_after(x):
            size = editing.add_call(x.graph, op, (x, *rest), {})
        editing.inherit_origin(size, user)
        return size
    return math.prod(fake.shape) if dim is None or not fake.ndim else fake.shape[dim]


def _span(index: fx.Node) -> _Span:
    """Sees through views and through `start + arange(n)`, so that an input can be checked as is."""
    known = facts.constant(index)
    if known is not None and known.numel() and not provenance.sources(known):
        return _Span(None, int(known.min()), int(known.max()))
    named, op = facts.arguments(index), kinds.packet(index.target)
    if facts.unknown_shape(index):
        return _Span(index)
    if op in _REARRANGING:
        return _span(named["self"])
    if op is aten.arange:
        start, end = named.get("start", 0), named["end"]
        if facts.is_int(start) and facts.is_int(end) and _is_one(named.get("step", 1)):
            return _Span(None, start, end - 1)
    elif op is aten.add and _is_one(named["alpha"]):
        terms = named["self"], named["other"]
        # The extremes add up only if every value of one term meets every value of the other.
        if any(_is_single(x) for x in terms) and all(map(_is_integral, terms)):
            a, b = (_Span(None, x, x) if facts.is_int(x) else _span(x) for x in terms)
            if a.base is None or b.base is None:
                return _Span(a.base or b.base, a.first + b.first, a.last + b.last)
    return _Span(index)


def _is_one(value: Any) -> bool:
    return isinstance(value, int) and value == 1


def _is_single(x: Any) -> bool:
    return all(map(_is_one, getattr(facts.traced(x), "shape", ())))


def _is_integral(x: Any) -> bool:
    return facts.is_int(x) or getattr(facts.traced(x), "dtype", None) in (torch.int32, torch.int64)


def _is_proven(span: _Span, size: Any, wraps: bool, symbols: Symbols) -> bool:
    low, high = (0, 0) if span.base is None else _limits(span.base)
    if not all(facts.is_int(value) and symbols.knows(value) for value in (low, high, size)):
        return False
    low, high, size = map(symbols.expr, (low + span.first, high + span.last, size))
    margins = (low + size if wraps else low, size - 1 - high)
    return all(symbols.decide(sympy.Ge(margin, 0)) for margin in margins)


def _limits(index: fx.Node) -> tuple[Any, Any]:
    """The least and the greatest value that the op could give, where they are plain to see."""
    node = index.all_input_nodes[0] if index.target is operator.getitem else index
    named, op = facts.arguments(node), kinds.packet(node.target)
    gives_positions = op in _SEARCHING and (node is index or index.args[1] == 1)
    if gives_positions and named.get("dim") is not None:
        return 0, (facts.traced(named["self"]).shape or (1,))[named["dim"]] - 1
    if op is aten.remainder and facts.is_int(divisor := named["other"]):
        return (0, divisor - 1) if statically_known_true(divisor >= 0) else (None, None)
    if op is aten.clamp:
        return named["min"], named["max"]
    return None, None


def _earliest_position(graph: fx.Graph, arguments: tuple[Any, ...]) -> fx.Node:
    """The node to insert a check before: the first call after its operands and earlier checks."""
    missing = {x for x in arguments if isinstance(x, fx.Node)}
    for node in graph.nodes:
        if not missing and node.op == "call_function" and node.target is not check_index:
            return node
        missing.discard(node)
    return graph.output_node()
