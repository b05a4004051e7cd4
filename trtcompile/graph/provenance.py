"""Records how the compiler derives constants from a model's weights, so that a refit can repeat it.

Passes and converters compute on plain tensors, unaware of this. A dispatch mode writes their ops
into a graph, with a node for the contents of each storage, which covers every view of it. Where
they read a value into Python, the graph requires that other weights give the same.
"""

import contextlib
import contextvars
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from trtcompile.artifact.layouts import order_of
from trtcompile.artifact.weights import Derivations, Destination, digest, require_unchanged
from trtcompile.graph import facts
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import (
    OpOverload,
    TorchDispatchMode,
    outside_tracing,
    pytree,
    schema,
)

_TAPE: contextvars.ContextVar["Tape | None"] = contextvars.ContextVar("tape", default=None)
_HOST = torch.device("cpu")


def sources(x: torch.Tensor) -> frozenset[str]:
    """The weights on which this constant depends, if a refit may change them."""
    tape = _TAPE.get()
    return tape.sources(x) if tape else frozenset()


def unobserved() -> contextlib.AbstractContextManager[None]:
    """For reads on which nothing later relies, and for work that yields no constant."""
    return outside_tracing() if _TAPE.get() else contextlib.nullcontext()


def is_dense(x: torch.Tensor) -> bool:
    """Whether its elements are one run in memory, in any order."""
    with outside_tracing():
        return x.permute(order_of(x.stride())).is_contiguous()


class _Contents(NamedTuple):
    """What a storage holds now."""

    #: A vector, in the order of the memory.
    node: fx.Node
    dtype: torch.dtype
    sources: frozenset[str]
    #: Whether `node` is on the host, wherever the storage is. It then goes to a GPU for each use.
    is_on_host: bool


class Tape(TorchDispatchMode):
    """Follows the weights of one traced graph through one compilation."""

    supports_higher_order_operators = True

    def __init__(self, traced: fx.Graph) -> None:
        super().__init__()
        self._graph = fx.Graph()
        self._contents = WeakIdKeyDictionary()
        self._literals: dict[str, torch.Tensor] = {}
        self._results: dict[Destination, fx.Node] = {}
        named = dict(filter(None, map(facts.weight, traced.nodes)))
        self._names = tuple(named)
        inputs = [self._graph.placeholder(f"weight_{i}") for i in range(len(named))]
        for node, (name, x) in zip(inputs, named.items(), strict=True):
            self._define(x, node, frozenset([name]), is_on_host=True)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = _TAPE.set(self)
        try:
            with self, _Exports(self):
                yield
        finally:
            _TAPE.reset(token)

    def sources(self, x: torch.Tensor) -> frozenset[str]:
        contents = self._contents.get(x.untyped_storage()) if _is_real(x) else None
        return contents.sources if contents else frozenset()

    def deliver(self, engine: int | None, constants: Mapping[int, torch.Tensor]) -> None:
        """Makes these results of the derivations, by their indices in an engine or the program."""
        for index, x in constants.items():
            contents = self._lookup(x)
            flat = contents.node
            if not contents.is_on_host:  # at once, so that the results never fill the GPU together
                with self._graph.inserting_after(flat):
                    flat = self._call(aten.to.dtype_layout, flat, device=_HOST)
            where = Destination(engine, index, tuple(sorted(contents.sources)))
            self._results[where] = self._view(x, flat, contents.dtype)

    def finish(self) -> Derivations:
        graph = self._graph
        graph.output(list(self._results.values()))
        graph.eliminate_dead_code(
            lambda node: node.op in ("placeholder", "output") or node.target is require_unchanged
        )
        return Derivations(fx.GraphModule(self._literals, graph), self._names, (*self._results,))

    def require(self, x: torch.Tensor) -> None:
        """Notes that the compiler has read all of `x`."""
        if names := self.sources(x):
            self._require(self._operand(x), x, names)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not isinstance(op, OpOverload) or not all(map(_is_real, operands)):
            return op(*args, **kwargs)
        if op is aten.equal.default and args[0].shape == args[1].shape:
            with self:  # the verdict is all that was read
                return bool((args[0] == args[1]).all())
        if schema(op).is_mutable:
            return self._record_write(op, args, kwargs, operands)
        result = op(*args, **kwargs)
        known = {id(x.untyped_storage()) for x in operands}
        made = {
            index: x
            for index, x in enumerate(result if isinstance(result, list | tuple) else [result])
            if isinstance(x, torch.Tensor) and _is_real(x) and id(x.untyped_storage()) not in known
        }
        if isinstance(result, int | float | complex) or not all(
            map(_starts_its_storage, made.values())
        ):
            for x in operands:
                self.require(x)
        elif made:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._operand, (args, kwargs))
            if _has_default_type(result, operands):  # which may be another one at a refit
                args, kwargs = self._in_type(result.dtype, op, args, kwargs)
            call = self._call(op, *args, **kwargs)
            names = frozenset[str]().union(*map(self.sources, operands))
            for index, x in made.items():
                node = call if x is result else self._call(operator.getitem, call, index)
                if names and torch.Tag.dynamic_output_shape in op.tags:
                    shape = torch.tensor(x.shape, dtype=torch.int64, device=_HOST)
                    self._require(self._call(aten._shape_as_tensor.default, node), shape, names)
                self._define(x, node, names, is_on_host=False)
        return result

    def _in_type(self, dtype: torch.dtype, op: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if any(x.name == "dtype" and x.kwarg_only for x in schema(op).arguments):
            return args, kwargs | {"dtype": dtype}
        if torch.Tag.pointwise in op.tags:
            args = fx.node.map_arg(args, lambda x: self._call(aten.to.dtype, x, dtype))
        return args, kwargs

    def _record_write(
        self, op: Any, args: Any, kwargs: Any, operands: Sequence[torch.Tensor]
    ) -> Any:
        """An op such as `div_` is repeated on a copy, since others may need the old contents."""
        written = [x.name for x in schema(op).arguments if x.alias_info and x.alias_info.is_write]
        if torch.Tag.inplace_view in op.tags or written != ["self"] or not schema(op).returns:
            if torch.Tag.inplace_view not in op.tags or op.overloadpacket is aten.resize_:
                for x in operands:
                    self.require(x)
                    self._contents.pop(x.untyped_storage(), None)
            return op(*args, **kwargs)
        x, names = args[0], frozenset[str]().union(*map(self.sources, operands))
        copy = self._call(aten.clone.default, self._flat(x))
        rest, named = pytree.tree_map_only(torch.Tensor, self._operand, (args[1:], kwargs))
        call = self._call(op, self._view(x, copy, self._lookup(x).dtype), *rest, **named)
        length = x.untyped_storage().nbytes() // x.itemsize
        flat = self._call(aten.as_strided.default, call, [length], [1], 0)
        self._contents[x.untyped_storage()] = _Contents(flat, x.dtype, names, is_on_host=False)
        return op(*args, **kwargs)

    def _define(
        self, x: torch.Tensor, node: fx.Node, names: frozenset[str], is_on_host: bool
    ) -> None:
        """`node` has the values of `x`, but may get other strides on another device or torch."""
        if not x.is_contiguous():
            node = self._call(aten.permute.default, node, list(order_of(x.stride())))
        flat = self._call(aten.reshape.default, node, [x.numel()])
        self._contents[x.untyped_storage()] = _Contents(flat, x.dtype, names, is_on_host)

    def _lookup(self, x: torch.Tensor) -> _Contents:
        """A storage that is neither a weight nor computed here is kept as it is now."""
        if (storage := x.untyped_storage()) not in self._contents:
            name = f"literal_{len(self._literals)}"
            with outside_tracing():
                whole = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage)
                self._literals[name] = whole.to(_HOST, copy=True)
            node = self._graph.create_node("get_attr", name)
            self._contents[storage] = _Contents(node, x.dtype, frozenset(), is_on_host=True)
        return self._contents[storage]

    def _flat(self, x: torch.Tensor) -> fx.Node:
        contents = self._lookup(x)
        if contents.is_on_host:
            return self._call(aten.to.dtype_layout, contents.node, device=x.device)
        return contents.node

    def _operand(self, x: torch.Tensor) -> fx.Node:
        return self._view(x, self._flat(x), self._lookup(x).dtype)

    def _view(self, x: torch.Tensor, flat: fx.Node, dtype: torch.dtype) -> fx.Node:
        if x.dtype != dtype:
            flat = self._call(aten.view.dtype, flat, x.dtype)
        layout = list(x.shape), list(x.stride()), x.storage_offset()
        node = self._call(aten.as_strided.default, flat, *layout)
        if x.is_conj():
            node = self._call(aten._conj.default, node)
        return self._call(aten._neg_view.default, node) if x.is_neg() else node

    def _require(self, node: fx.Node, value: torch.Tensor, names: frozenset[str]) -> None:
        with outside_tracing():
            self._call(require_unchanged, node, digest(value), ", ".join(map(repr, sorted(names))))

    def _call(self, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(op, args, kwargs)


class _Exports(TorchFunctionMode):
    """Sees the reads that bypass the dispatcher."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in ("tolist", "numpy", "__array__", "__dlpack__"):
            self._tape.require(args[0])
        return func(*args, **(kwargs or {}))


def _is_real(x: torch.Tensor) -> bool:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_plain and not x.is_meta


def _has_default_type(result: Any, operands: Sequence[torch.Tensor]) -> bool:
    """As the floats of a factory have, or the quotients of integers."""
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    return is_float and not any(x.is_floating_point() or x.is_complex() for x in operands)


def _starts_its_storage(x: torch.Tensor) -> bool:
    return not x.storage_offset() and is_dense(x)
