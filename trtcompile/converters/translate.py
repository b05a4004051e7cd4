"""Runs the converters over FX nodes, and checks each result against the trace."""

import inspect
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from trtcompile.converters.bytes import BYTE_TYPES, Bytes, narrow, widen, widened
from trtcompile.converters.registry import CONVERTERS, Result
from trtcompile.errors import Unsupported
from trtcompile.library import checked
from trtcompile.lowering import nodes
from trtcompile.network.network import Network
from trtcompile.network.size import Dim, dim
from trtcompile.network.tensor import Tensor
from trtcompile.options import Verbosity

#: Keyword arguments about storage, which an engine manages itself.
_IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}

Values = dict[fx.Node, Any]


def declare(net: Network, sources: Iterable[fx.Node]) -> Values:
    """Makes each node an input of the network."""
    fakes = {source: source.meta["val"] for source in sources}
    return {s: net.input(s.name, fake.dtype, _shape(net, fake)) for s, fake in fakes.items()}


def translate(net: Network, node: fx.Node, values: Values, verbosity: Verbosity = "none") -> None:
    """Adds the layers of `node`, whose inputs are in `values`, and puts its result there."""
    net.scope = ".".join(filter(None, (nodes.module_path(node), node.name)))
    # TensorRT-RTX copies metadata into the plan at every verbosity, and paths are private.
    source = nodes.source_line(node) if verbosity == "detailed" else ""
    origin = " | ".join((nodes.op_name(node), nodes.module_path(node), source))
    net.metadata = "" if verbosity == "none" else origin
    with checked(f"convert {nodes.op_name(node)}"):
        values[node] = _convert(net, node, values)


def _convert(net: Network, node: fx.Node, values: Values) -> Any:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            value = nodes.constant(argument)
            return values[argument] if value is None else net.constant(value)
        if isinstance(argument, torch.SymInt):
            return dim(net.symbols.expr(argument), net.symbols)
        if isinstance(argument, torch.SymFloat):
            return net.real(net.symbols.expr(argument))
        if isinstance(argument, torch.SymBool):
            raise Unsupported("an argument is a condition on sizes")
        return argument

    if expansion := node.meta.get("expansion"):
        variables = [values[source] for source in nodes.variable_inputs(node)]
        inner = dict(zip(expansion.find_nodes(op="placeholder"), variables, strict=True))
        for step in nodes.calls(expansion):
            inner[step] = _convert(net, step, inner)
        values = inner
        return _conform(net, node, fx.node.map_arg(expansion.output_node().args[0], resolve))
    args: Any = fx.node.map_aggregate(node.args, resolve)
    if node.target is operator.getitem:
        return args[0][args[1]]
    fake = nodes.tensors(node)[0]
    if all(0 in _shape(net, x) for x in nodes.tensors(node)):
        return pytree.tree_map_only(torch.Tensor, lambda x: _empty(net, x), node.meta["val"])
    kwargs: Any = {
        key: fx.node.map_aggregate(value, resolve)
        for key, value in node.kwargs.items()
        if key not in _IGNORED
    }
    op: Any = node.target
    function, dtype = CONVERTERS[op], fake.dtype
    if nodes.is_core(node):
        args, dtype = widen(op, args), widened(dtype)
    if "out" in inspect.signature(function).parameters:
        kwargs["out"] = Result(net, dtype, _shape(net, fake))
    return _conform(net, node, function(*args, **kwargs))


def _conform(net: Network, node: fx.Node, result: Any) -> Any:
    def conform(value: Any, fake: torch.Tensor) -> Tensor:
        shape = _shape(net, fake)
        if fake.dtype in BYTE_TYPES and getattr(value, "dtype", None) == torch.int32:
            return narrow(node.target, _check(value, torch.int32, shape), fake.dtype)  # type: ignore[arg-type]
        return _check(value, fake.dtype, shape)

    fakes = node.meta["val"]
    if isinstance(fakes, torch.Tensor):
        return conform(result, fakes)
    used = nodes.used_outputs(node)
    if any(index >= len(result) or result[index] is None for index in used):
        raise Unsupported("an auxiliary result is used")
    return {index: conform(result[index], fakes[index]) for index in used}


def _check(result: Any, dtype: torch.dtype, shape: tuple[Dim, ...]) -> Tensor:
    if isinstance(result, Tensor) and (result.dtype, result.ndim) == (dtype, len(shape)):
        if result.is_pending and result.shape == shape:
            return result
        actual = zip(result.trt.shape, shape, strict=True)
        if all(a in (-1, b) or not isinstance(b, int) for a, b in actual):
            return Tensor(result.net, result.trt, dtype, shape, result.value)
    raise Unsupported(f"its converter gave {result} for Tensor({dtype}, {shape})")


def _empty(net: Network, fake: torch.Tensor) -> Tensor:
    nothing = torch.empty(0, dtype=widened(fake.dtype), device="cpu")
    wide = net.constant(nothing).reshape(_shape(net, fake))
    return Bytes(wide, fake.dtype) if fake.dtype in BYTE_TYPES else wide


def _shape(net: Network, fake: torch.Tensor) -> tuple[Dim, ...]:
    symbols = net.symbols
    return tuple(n if isinstance(n, int) else dim(symbols.expr(n), symbols) for n in fake.shape)
