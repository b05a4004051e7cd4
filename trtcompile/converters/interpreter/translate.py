"""Runs the converters over FX nodes, and checks each result against the trace."""

import inspect
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.choices import Site
from trtcompile.artifact.ops import IN_PLACE
from trtcompile.converters.interpreter.int8 import BYTE_TYPES, Bytes, narrow, widen, widened
from trtcompile.converters.registry import CONVERTERS, Result
from trtcompile.errors import Unsupported
from trtcompile.graph import facts, kinds, origins
from trtcompile.network.network import Network, Origin
from trtcompile.network.size import Dim, dim
from trtcompile.network.tensor import Tensor
from trtcompile.network.workarounds.races import unfused
from trtcompile.options import Verbosity
from trtcompile.target.library import (
    checked,
)
from trtcompile.torch_internals import pytree

#: Keyword arguments about storage, which an engine manages itself.
_IGNORED = {"device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad"}

Values = dict[fx.Node, Any]
#: For each node that converts only as simpler ops, the graph of those.
Expansions = Mapping[fx.Node, fx.Graph]


def declare(net: Network, sources: Iterable[fx.Node]) -> Values:
    """Makes each node an input of the network."""
    fakes = {source: source.meta["val"] for source in sources}
    return {s: net.input(s.name, fake.dtype, _shape(net, fake)) for s, fake in fakes.items()}


def translate(
    net: Network,
    node: fx.Node,
    values: Values,
    expansions: Expansions,
    verbosity: Verbosity = "none",
) -> None:
    """Adds the layers of `node`, whose inputs are in `values`, and puts its result there."""
    with net.converting(origin(node, verbosity)), checked(f"convert {origins.op_name(node)}"):
        result = _convert(net, node, values, expansions)
        is_computed = (
            type(result) is Tensor and result.value is None and result.dtype != torch.uint8
        )
        can_fuse = is_computed and result.ndim and node.target not in IN_PLACE
        if can_fuse and net.takes("fusion", "barrier", by_default=False):
            result = unfused(result)
        values[node] = result


def origin(node: fx.Node, verbosity: Verbosity) -> Origin:
    op, module = origins.op_name(node), origins.module_path(node)
    # TensorRT-RTX copies metadata into the plan at every verbosity, and paths are private.
    source = origins.source_line(node) if verbosity == "detailed" else ""
    return Origin(
        Site(node.name, origins.signature(node)),
        scope=".".join(filter(None, (module, node.name))),
        metadata="" if verbosity == "none" else " | ".join((op, module, source)),
    )


def _convert(net: Network, node: fx.Node, values: Values, expansions: Expansions) -> Any:
    def resolve(argument: Any) -> Any:
        if isinstance(argument, fx.Node):
            value = facts.constant(argument)
            return values[argument] if value is None else net.constant(value)
        if isinstance(argument, torch.SymInt):
            return dim(net.symbols.expr(argument), net.symbols)
        if isinstance(argument, torch.SymFloat):
            return net.real(net.symbols.expr(argument))
        if isinstance(argument, torch.SymBool):
            return net.condition(net.symbols.expr(argument))
        return argument

    if expansion := expansions.get(node):
        variables = [values[source] for source in facts.variable_inputs(node)]
        inner = dict(zip(expansion.find_nodes(op="placeholder"), variables, strict=True))
        for step in facts.calls(expansion):
            inner[step] = _convert(net, step, inner, expansions)
        values = inner
        return _conform(net, node, fx.node.map_arg(expansion.output_node().args[0], resolve))
    args: Any = fx.node.map_aggregate(node.args, resolve)
    if node.target is operator.getitem:
        return args[0][args[1]]
    fake = facts.tensors(node)[0]
    if all(0 in _shape(net, x) for x in facts.tensors(node)):
        return pytree.tree_map_only(torch.Tensor, lambda x: _empty(net, x), node.meta["val"])
    kwargs: Any = {
        key: fx.node.map_aggregate(value, resolve)
        for key, value in node.kwargs.items()
        if key not in _IGNORED
    }
    op: Any = node.target
    function, dtype = CONVERTERS[op], fake.dtype
    if kinds.is_core(node):
        args, dtype = widen(op, args), widened(dtype)
    if "out" in inspect.signature(function).parameters:
        is_viewed = any(getattr(user.target, "is_view", False) for user in node.users)
        kwargs["out"] = Result(net, dtype, _shape(net, fake), is_viewed)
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
    used = facts.used_outputs(node)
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
