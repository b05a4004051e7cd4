"""Computes complex values as pairs of real ones, as rotary embeddings need.

Each complex node gets a pair beside it, and each real result is computed from pairs. Whatever else
reads a complex value, such as an FFT or the caller, keeps the original nodes alive.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trtcompile.errors import Unsupported
from trtcompile.graph import aliasing, editing, facts, kinds, tracing
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import is_erased, pytree


class _Pair(NamedTuple):
    real: Any
    imag: Any


#: These apply to the real and the imaginary part separately.
_PART_BY_PART = kinds.packets(
    "alias clone contiguous detach lift_fresh_copy resolve_conj view _unsafe_view reshape flatten "
    "unflatten squeeze unsqueeze permute transpose t expand broadcast_to repeat repeat_interleave "
    "slice select narrow split split_with_sizes chunk unbind cat concat stack flip roll index "
    "index_select gather embedding neg sum mean cumsum"
)
_JOINS = kinds.packets("cat concat stack")
_CASTS = kinds.packets("to _to_copy type_as")
_PRODUCTS = kinds.packets("mul matmul mm bmm outer")


def split_complex(graph: fx.Graph, with_doubles: bool, keep: kinds.Predicate) -> bool:
    """complex128 is worth splitting only `with_doubles`, where its parts will be truncated."""
    if not any(map(_is_complex, graph.nodes)):
        return False
    pairs: dict[fx.Node, Any] = {}
    views, changed = set(aliasing.returned_views(graph)), False
    for node in facts.calls(graph):
        sources = list(filter(_is_complex, node.all_input_nodes))
        if is_erased(node) or not (sources or _is_complex(node)) or facts.at_boundary(node):
            continue
        types = {x.dtype for each in (node, *sources) for x in facts.tensors(each)}
        if node in views or (torch.complex128 in types and not with_doubles):
            continue
        if kinds.involves(node, keep):
            continue
        for source in sources:
            if source.op != "call_function" and source not in pairs:
                pairs[source] = _read(source, node)
        if not all(source in pairs for source in sources):
            continue
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: pairs.get(x, x))
        if node.target is operator.getitem:
            pairs[node] = _Pair(*(part[args[1]] for part in args[0]))  # type: ignore[index, union-attr]
            continue
        try:
            result = tracing.insert_trace(node, functools.partial(_compute, node), *args, **kwargs)
        except Unsupported:
            continue
        if isinstance(result, _Pair):
            pairs[node] = result
        else:
            changed |= editing.replace(node, result)
    editing.remove_dead(graph)
    return changed


def _is_complex(node: fx.Node) -> bool:
    return any(x.is_complex() for x in facts.tensors(node))


def _read(source: fx.Node, user: fx.Node) -> _Pair:
    """The parts of a constant, an input or a buffer."""
    if (value := facts.constant(source)) is not None:
        parts = torch.view_as_real(value.resolve_conj()).unbind(-1)
        return _Pair(*(editing.insert_constant(user, part.contiguous()) for part in parts))
    for op in (aten.resolve_conj.default, aten.view_as_real.default):
        source = editing.insert_call(user, op, source)
        facts.at_boundary[source] = True
    return _Pair(*(editing.insert_call(user, aten.select.int, source, -1, i) for i in range(2)))


def _compute(node: fx.Node, *args: Any, **kwargs: Any) -> Any:
    """The node's result, from arguments that hold a pair for each complex tensor."""
    op: Any = node.target
    packet, like = kinds.packet(op), facts.tensors(node)[:1]
    if packet in _PART_BY_PART:
        leaves = pytree.tree_leaves((args, kwargs), _is_pair)
        # A real operand would end up in both parts. Other tensors are indices, unless joined.
        has_real = any(
            x.is_floating_point() or packet in _JOINS for x in leaves if torch.is_tensor(x)
        )
        if not has_real and not any(isinstance(x, torch.dtype) for x in leaves):
            return _Pair(*(_on_part(op, part, args, kwargs) for part in range(2)))
    elif packet in _CASTS and like[0].is_complex():
        dtype, device = like[0].dtype.to_real(), like[0].device
        return _Pair(*(part.to(device, dtype) for part in _pair(args[0])))
    elif packet in (*_PRODUCTS, *_FORMULAS) and facts.arguments(node).get("alpha", 1) == 1:
        dtype = like[0].dtype.to_real()
        args = pytree.tree_map_only(Tensor, lambda x: x if x.dtype == dtype else x.to(dtype), args)
        if packet in _PRODUCTS:
            return _product(operator.mul if packet is aten.mul else op, *args)
        return _FORMULAS[packet](*args[:2])
    raise Unsupported("it has no formula in real numbers")


def _on_part(op: Any, index: int, args: Any, kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(_Pair, lambda x: x[index], (args, kwargs), _is_pair)
    return op(*args, **kwargs)


def _is_pair(x: Any) -> bool:
    return isinstance(x, _Pair)


def _is_real(x: Any) -> bool:
    return not isinstance(x, _Pair | complex)


def _pair(x: Any) -> _Pair:
    if _is_real(x):
        return _Pair(x, torch.zeros_like(x) if torch.is_tensor(x) else 0)
    return _Pair(x.real, x.imag)


def _product(times: Callable[[Any, Any], Tensor], a: Any, b: Any) -> _Pair:
    if _is_real(a):
        return _Pair(times(a, b.real), times(a, b.imag))
    if _is_real(b):
        return _Pair(times(a.real, b), times(a.imag, b))
    return _Pair(
        times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real)
    )


def _quotient(a: Any, b: Any) -> _Pair:
    if _is_real(b):
        return _Pair(a.real / b, a.imag / b)
    size = abs(b) if isinstance(b, complex) else torch.hypot(*b)  # its square could overflow
    return _quotient(_product(operator.mul, a, _Pair(b.real / size, -b.imag / size)), size)


def _polar(size: Tensor, angle: Tensor) -> _Pair:
    return _Pair(size * angle.cos(), size * angle.sin())


_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.view_as_complex: lambda x: _Pair(*x.unbind(-1)),
    aten.complex: lambda real, imag: _Pair(*torch.broadcast_tensors(real, imag)),
    aten.polar: _polar,
    aten.exp: lambda z: _polar(z.real.exp(), z.imag),
    aten.add: lambda a, b: _Pair(*map(operator.add, _pair(a), _pair(b))),
    aten.sub: lambda a, b: _Pair(*map(operator.sub, _pair(a), _pair(b))),
    aten.rsub: lambda a, b: _Pair(*map(operator.sub, _pair(b), _pair(a))),
    aten.div: _quotient,
    **dict.fromkeys(kinds.packets("conj _conj conj_physical"), lambda z: _Pair(z.real, -z.imag)),
    aten.view_as_real: lambda z: torch.stack([*z], -1),
    aten.real: operator.attrgetter("real"),
    aten.imag: operator.attrgetter("imag"),
    aten.abs: lambda z: torch.hypot(*z),
    aten.angle: lambda z: torch.atan2(z.imag, z.real),
}
