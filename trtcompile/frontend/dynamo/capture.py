"""Reads a graph from Dynamo while its trace is still open, and restates it for `torch.export`."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx, nn

from trtcompile.artifact.layouts import Layout, order_of
from trtcompile.frontend.dynamo.floats import absorb_float
from trtcompile.profiles.buckets import Buckets
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import shape_exprs
from trtcompile.profiles.table import InputSpec
from trtcompile.torch_internals import (
    GET_DATA,
    InstructionTranslator,
    LocalSource,
    TensorProperty,
    TensorPropertySource,
    assume,
    dynamo_config,
    is_buffer_source,
    is_quantized_wrapper,
    marked_maximum,
    pytree,
    storage_id,
    version_of,
)


class Argument(NamedTuple):
    """An input of the graph. As in an `InputSpec`, an int has no dtype and one axis."""

    name: str
    dtype: torch.dtype | None
    shape: tuple[sympy.Expr, ...]


class Capture:
    """A Dynamo graph, with its arguments sorted into inputs, sizes, floats and weights.

    It holds no tensor of the call that was traced: the graph outlives it, and serves other calls.
    """

    def __init__(
        self, module: fx.GraphModule, values: Sequence[Any], declared: Mapping[int, InputSpec]
    ) -> None:
        """`declared` holds the declared inputs, by the id of the tensor that this call passes."""
        self.original = module
        self._graph = copy.deepcopy(module.graph)
        #: Those that the graph needs, by position. Sizes that are in a tensor's shape are left out.
        self.arguments: dict[int, Argument] = {}
        #: The positions of parameters and buffers that the graph only reads, and of Python floats.
        self.weights: list[int] = []
        self.floats: list[int] = []
        #: Each size that has a declared range in every profile.
        self.declared: list[tuple[sympy.Expr, tuple[Range, ...]]] = []
        #: The declared buckets of each size, and the pad value of each argument that has them.
        self._buckets: dict[sympy.Expr, tuple[int, ...]] = {}
        self._pad_values: dict[int, Any] = {}
        #: The upper bounds given to `mark_dynamic`.
        self.marked: dict[sympy.Expr, int] = {}

        #: By position, the arguments that are sizes.
        self.sizes: dict[int, sympy.Expr] = {}
        originals = module.graph.find_nodes(op="placeholder")
        for index, node in enumerate(self._graph.find_nodes(op="placeholder")):
            origin = originals[index].meta["grapharg"]
            if not origin.pass_arg_as_tensor or origin.is_tensor:
                continue
            # dynamic=True makes a variable of every float, a layer's constants included.
            seen_to_vary = dynamo_config.assume_static_by_default
            absorb_float(node, seen_to_vary or isinstance(origin.source, LocalSource))
            if node.users:
                self.floats.append(index)
        for index, node in enumerate(self._graph.find_nodes(op="placeholder")):
            self._read(index, node, originals[index].meta["grapharg"], values[index], declared)
        axes = {size for x in self.arguments.values() if x.dtype for size in x.shape}
        for index, size in self.sizes.items():
            if size.is_number or size in axes:
                self.arguments.pop(index, None)

        tensors = [values[i] for i in self.arguments if i not in (*self.sizes, *self.floats)]
        devices = {x.device for x in tensors} or {x.device for x in results(module)}
        self.device = min(devices, key=lambda d: d.type == "cpu", default=torch.device("cpu"))
        #: The outputs' layouts for inputs that are not contiguous, which export would not see.
        self.layouts = [] if all(x.is_contiguous() for x in tensors) else _layouts(module)
        quantized = {id(values[i]) for i in self.weights if is_quantized_wrapper(values[i])}
        tensors = [x for x in tensors if id(x) not in quantized]
        #: Why no engine can stand in for the graph, if none can.
        self.why_unsupported = _why_unsupported(tensors, self.device)

    def module(self, inputs: Sequence[int], weights: Mapping[int, torch.Tensor]) -> nn.Module:
        """The graph as a module that takes the arguments at `inputs` and owns the others."""
        graph = copy.deepcopy(self._graph)
        for node in graph.find_nodes(op="call_function", target=GET_DATA):  # export rejects it
            node.target = torch.detach
        return _Restated(fx.GraphModule(self.original, graph), self, inputs, weights)

    def widens(self, older: "Capture") -> bool:
        """Whether this takes the same tensors, with more of their sizes dynamic."""
        ours, theirs = (
            {(x.name, x.dtype, len(x.shape)): x.shape for x in graph.arguments.values() if x.dtype}
            for graph in (self, older)
        )
        if ours.keys() != theirs.keys():
            return False
        pairs = [pair for key in ours for pair in zip(ours[key], theirs[key], strict=True)]
        # A dynamic size is never 0 or 1.
        fits = all(new == old or not (new.is_number or old in (0, 1)) for new, old in pairs)
        return fits and any(old.is_number and not new.is_number for new, old in pairs)

    def buckets(self, index: int) -> Buckets | None:
        """An argument that was not declared is padded along with the sizes that it shares."""
        sizes = enumerate(self.arguments[index].shape)
        axes = tuple((axis, self._buckets[size]) for axis, size in sizes if size in self._buckets)
        return Buckets(axes, self._pad_values.get(index, 0)) if axes else None

    def _read(
        self, index: int, node: fx.Node, origin: Any, value: Any, declared: Mapping[int, InputSpec]
    ) -> None:
        fake, source = node.meta["example_value"], origin.source
        if isinstance(fake, torch.SymInt):
            self.sizes[index] = size = fake.node.expr
            if isinstance(source, TensorPropertySource) and source.prop is TensorProperty.SIZE:
                self._note(size, _resolve(source.base), source.idx, declared)
            if node.users:
                self.arguments[index] = Argument(node.name, None, (size,))
        elif node.users and isinstance(fake, torch.Tensor):
            shape = shape_exprs(fake)
            dtype = torch.float32 if index in self.floats else fake.dtype
            self.arguments[index] = Argument(node.name, dtype, shape)
            for axis, size in enumerate(shape):
                self._note(size, value, axis, declared)
            if (spec := declared.get(id(value))) and spec.buckets:
                self._pad_values[index] = spec.buckets.pad_value
            # A buffer made under inference_mode is likely a cache, and has no version counter.
            is_buffer = is_buffer_source(source) and not value.is_inference()
            is_weight = (is_buffer or isinstance(value, nn.Parameter)) and id(value) not in declared
            if is_weight and not is_written(fake) and all(size.is_number for size in shape):
                self.weights.append(index)

    def _note(
        self, size: sympy.Expr, tensor: Any, axis: Any, declared: Mapping[int, InputSpec]
    ) -> None:
        if (spec := declared.get(id(tensor))) and len(spec.ranges[0]) == tensor.ndim:
            self.declared.append((size, tuple(shape[axis] for shape in spec.ranges)))
            if spec.buckets and size.is_Symbol and (sizes := dict(spec.buckets.axes).get(axis)):
                self._buckets[size] = sizes
        if (maximum := marked_maximum(tensor, axis)) is not None:
            self.marked[size] = maximum


class _Restated(nn.Module):
    """The graph as a module that owns its weights, and reads its sizes from its inputs."""

    def __init__(
        self,
        body: fx.GraphModule,
        capture: Capture,
        inputs: Sequence[int],
        weights: Mapping[int, torch.Tensor],
    ) -> None:
        super().__init__()
        self.body, self._capture, self._inputs, self._weights = body, capture, inputs, list(weights)
        for index, weight in weights.items():
            self.register_buffer(capture.arguments[index].name, weight.detach())

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        arguments = self._capture.arguments
        values = dict(zip(self._inputs, inputs, strict=True))
        sizes: dict[sympy.Expr, Any] = {}
        for index, value in values.items():
            for traced, size in zip(arguments[index].shape, shape_of(value), strict=True):
                assume(sizes.setdefault(traced, size) == size)  # keeps Dynamo's ties
        for index, traced in self._capture.sizes.items():
            values[index] = int(traced) if traced.is_number else sizes.get(traced)
        values |= {index: getattr(self, arguments[index].name) for index in self._weights}
        count = len(self.body.graph.find_nodes(op="placeholder"))
        with fx.traceback.preserve_node_meta():  # so that reports point at the user's own lines
            outputs = list(fx.Interpreter(self.body).run(*map(values.get, range(count))))
        for index, order in self._capture.layouts:
            inverse = sorted(range(len(order)), key=order.__getitem__)
            outputs[index] = outputs[index].permute(order).contiguous().permute(inverse)
        return tuple(outputs)


def shape_of(value: Any) -> Sequence[int]:
    return value.shape if isinstance(value, torch.Tensor) else (value,)


def results(module: fx.GraphModule) -> list[torch.Tensor]:
    values = [node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes]
    return [x for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)]


def _layouts(module: fx.GraphModule) -> list[Layout]:
    """Of the outputs that share memory with no input and no other output."""
    outputs: Any = module.graph.output_node().args[0]
    inputs = module.graph.find_nodes(op="placeholder")
    values: Any = [getattr(x, "meta", {}).get("example_value") for x in (*outputs, *inputs)]
    dense = {i: x for i, x in enumerate(values) if getattr(x, "layout", None) is torch.strided}
    sharers = collections.Counter(map(storage_id, dense.values()))
    hints = {
        index: [n if isinstance(n, int) else n.node.hint for n in x.stride()]
        for index, x in dense.items()
        if index < len(outputs) and sharers[storage_id(x)] == 1
    }
    return [Layout(index, order_of(strides)) for index, strides in hints.items() if all(strides)]


def is_written(fake: Any) -> bool:
    """Whether the trace wrote to this input. Batch norm's writes to its statistics do not show."""
    return torch.is_tensor(fake) and not fake.is_inference() and version_of(fake) > 0


def _resolve(source: Any) -> Any:
    """The object that a source such as L['x'] names. The graph itself may take only its size."""
    frame = InstructionTranslator.current_tx()
    try:
        return eval(source.name, {"L": frame.f_locals, "G": frame.f_globals})
    except NameError:  # the name uses a helper that only Dynamo's guards have
        return None


def _why_unsupported(tensors: Sequence[torch.Tensor], device: torch.device) -> str:
    for x in tensors:
        if type(x) not in (torch.Tensor, nn.Parameter) or x.layout is not torch.strided:
            return f"Engines take plain dense tensors, not a {type(x).__name__} ({x.layout})."
        is_cpu_scalar = x.is_cpu and x.ndim == 0  # torch lets one meet tensors on any device
        if x.device != device and not is_cpu_scalar:
            return f"Its inputs are on {device} and on {x.device}. Put them on one device."
    return ""
