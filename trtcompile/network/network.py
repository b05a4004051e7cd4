"""`Network`: a TensorRT network under construction. Every layer is added through `layer`."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils.weak import WeakIdKeyDictionary

from trtcompile.errors import Unsupported
from trtcompile.library import LOGGER, TORCH_DTYPES, TRT_DTYPES, trt
from trtcompile.network.fusion import RaceGuard
from trtcompile.network.size import Dim, Size, dim, expr_of
from trtcompile.network.tensor import Operand, Tensor
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import Symbols, operation
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.runtime.spec import OutputSpec, carrier_shape

MAX_RANK = 8

#: Constants up to this many elements may be shapes, whose values TensorRT reads at once.
_SMALL = 64

_INTEGER_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a.binary("FLOOR_DIV", b),
    "mod": lambda a, b: a - a.binary("FLOOR_DIV", b) * b,
    "min": lambda a, b: a.binary("MIN", b),
    "max": lambda a, b: a.binary("MAX", b),
}
_REAL_OPERATIONS: dict[str, Callable[..., Tensor]] = _INTEGER_OPERATIONS | {
    "truediv": operator.truediv,
    "pow": operator.pow,
    "float": lambda a: a,
    "sqrt": lambda a: a.unary("SQRT"),
}


class Network:
    def __init__(self, symbols: Symbols, *, trial: bool = False) -> None:
        """A `trial` network only finds out what converts, so it copies no weights."""
        self.symbols, self._trial = symbols, trial
        self.builder = trt.Builder(LOGGER)
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.definition = self.builder.create_network(strongly_typed)
        self.inputs: list[InputSpec] = []
        self.outputs: list[OutputSpec] = []
        #: The sizes that the caller passes as ints, after the tensors.
        self.size_inputs: list[sympy.Expr] = []
        #: By layer name. TensorRT borrows this memory until the build ends.
        self.weights: dict[str, list[torch.Tensor]] = {}
        #: Every call made on the definition, as text, less the metadata.
        self.journal: list[str] = []
        #: The name and metadata of the layers to come.
        self.scope, self.metadata = "input", ""
        self._serial, self._races = itertools.count(), RaceGuard()
        self._axes: dict[sympy.Expr, tuple[Tensor, int]] = {}  # where a size can be read off
        self._sizes: dict[Any, Tensor] = {}
        self._copies = WeakIdKeyDictionary()  # by storage and then by view, weights on the host
        self._layers: dict[str, Any] = {}  # by all that defines them, so that none is added twice

    @property
    def table(self) -> ProfileTable:
        return ProfileTable(self.symbols.names, tuple(self.inputs))

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Dim]) -> Tensor:
        _check_type(dtype, len(shape))
        axes = [self.symbols.range(expr_of(size)) for size in shape]
        ranges = tuple(
            tuple(Range(*(max(0, size) for size in axis[profile])) for axis in axes)
            for profile in range(len(self.symbols.names))
        )
        extents = [size if isinstance(size, int) else -1 for size in shape]
        tensor = Tensor(
            self, self._add_input(InputSpec(name, dtype, ranges), extents), dtype, shape
        )
        for axis, size in enumerate(shape):
            if isinstance(size, Size):
                tensor.trt.set_dimension_name(axis, str(size))
                self._axes.setdefault(size.expr, (tensor, axis))
        self.journal.append(f"{name} {shape}")
        return tensor

    def output(self, name: str, tensor: Tensor, updates: int | None = None) -> None:
        if updates is None:
            # A copy, which is free unless the tensor is an input or another output. TensorRT-RTX
            # 1.6 leaves an output unwritten if it finds that another layer computes the same.
            if tensor.dtype == torch.uint8:  # which only inputs and outputs may be
                wide = self.layer("identity", tensor.to(torch.int32), metadata=name)
                tensor = self.layer("cast", wide, trt.uint8)
            else:
                tensor = self.layer("identity", tensor, metadata=name)
        self.journal.append(f"output {name} {tensor.trt.name} {updates}")
        tensor.trt.name = name
        self.definition.mark_output(tensor.trt)
        self.outputs.append(OutputSpec(name, tensor.dtype, updates))

    def constant(self, value: torch.Tensor) -> Tensor:
        """A constant. It becomes a layer only if one uses it, and casts and reshapes are free."""
        return Tensor(self, None, value.dtype, tuple(value.shape), value)

    def tensor(self, value: Operand, dtype: torch.dtype) -> Tensor:
        """A number or a size as a 0-d tensor; a tensor, cast."""
        if isinstance(value, Size):
            value = self.size(value.expr).reshape(())
        if isinstance(value, Tensor):
            return value.to(dtype)
        if isinstance(value, complex):
            raise Unsupported("TensorRT has no complex numbers")
        exact = torch.float64 if isinstance(value, float) else torch.int64
        return self.constant(torch.tensor(value, dtype=exact, device="cpu").to(dtype))

    def layer(
        self, kind: str, *args: Any, shape: Sequence[Dim] | None = None, **more: Any
    ) -> Tensor:
        """The first output of `layers`. Giving its `shape` lets later sizes simplify."""
        return self._wrap(self._add(kind, args, **more).get_output(0), shape)

    def layers(self, kind: str, *args: Any, **more: Any) -> list[Tensor]:
        """Calls TensorRT's `add_<kind>(*args)`, and returns the layer's outputs.

        A torch tensor among the arguments is passed as weights. `inputs` maps indices to further
        input tensors, and any other keyword sets that attribute of the layer.
        """
        layer = self._add(kind, args, **more)
        return [self._wrap(layer.get_output(i), None) for i in range(layer.num_outputs)]

    def shape_tensor(self, sizes: Sequence[Dim]) -> Tensor:
        key = tuple(sizes)
        if key not in self._sizes:
            if all(isinstance(size, int) for size in sizes):
                result = self.constant(torch.tensor(key, dtype=torch.int64, device="cpu"))
            else:
                parts = [
                    self.size(s.expr) if isinstance(s, Size) else self.shape_tensor([s])
                    for s in sizes
                ]
                result = self.layer("concatenation", parts, axis=0) if parts[1:] else parts[0]
            self._sizes[key] = result
        return self._sizes[key]

    def size(self, expr: sympy.Expr) -> Tensor:
        """An integer expression as a tensor of one element, which TensorRT computes on the host."""
        if expr.is_Integer:
            return self.shape_tensor([int(expr)])
        if expr not in self._sizes:
            self._sizes[expr] = self._compute(expr)
        return self._sizes[expr]

    def real(self, expr: sympy.Expr) -> Tensor:
        """An expression such as `1 / sqrt(s)` as a 0-d float32 tensor."""
        if expr.is_number or expr.is_integer:
            value = float(expr) if expr.is_number else Size(expr, self.symbols)
            return self.tensor(value, torch.float32)
        if (function := _REAL_OPERATIONS.get(operation(expr))) is None:
            raise Unsupported(f"the size {expr} cannot be computed in an engine")
        first, *rest = map(self.real, expr.args)
        return functools.reduce(function, rest, first) if rest else function(first)

    def _compute(self, expr: sympy.Expr) -> Tensor:
        if expr in self._axes:
            tensor, axis = self._axes[expr]
            return self.layer("shape", tensor).narrow(0, axis, 1)
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(operator.mul, [self.size(expr.base)] * int(expr.exp))
        function = None if expr.is_Symbol else _INTEGER_OPERATIONS.get(operation(expr))
        if function and all(operand.is_integer for operand in expr.args):
            return functools.reduce(function, map(self.size, expr.args))
        return self._size_input(expr)

    def _size_input(self, expr: sympy.Expr) -> Tensor:
        ranges = self.symbols.range(expr)
        spec = InputSpec(f"size:{len(self.size_inputs)}", None, tuple((r,) for r in ranges))
        self.size_inputs.append(expr)
        carrier = self._wrap(self._add_input(spec, (-1, 0)), None)
        return self.size(expr_of(carrier.shape[0] - carrier_shape(spec, 0)[0]))

    def _add_input(self, spec: InputSpec, extents: Sequence[int]) -> Any:
        self.inputs.append(spec)
        self.journal.append(repr(spec))
        return self.definition.add_input(spec.name, TRT_DTYPES[spec.dtype or torch.int64], extents)

    def _add(
        self,
        kind: str,
        args: Sequence[Any],
        inputs: Mapping[int, Tensor] | None = None,
        **attributes: Any,
    ) -> Any:
        if not hasattr(self.definition, f"add_{kind}"):
            raise Unsupported(f"this TensorRT has no {kind} layer")
        held: list[torch.Tensor] = []
        described: list[Any] = []
        operands: list[Tensor] = []

        def unwrap(value: Any) -> Any:
            if isinstance(value, list | tuple):
                described.append(len(value))
                return [unwrap(item) for item in value]
            if isinstance(value, torch.Tensor):
                described.append((value.dtype, value.shape))
                held.append(self._on_host(value))
                return trt.Weights(TRT_DTYPES[value.dtype], held[-1].data_ptr(), value.numel())
            if isinstance(value, Tensor):
                described.append(value.trt.name)
                operands.append(value)
                return value.trt
            described.append(value)
            return value

        # Unwrapping may add constant layers, so all of it comes before this layer.
        args = unwrap(self._races.separate(kind, args))
        extra = {index: unwrap(tensor) for index, tensor in (inputs or {}).items()}
        attributes = {key: unwrap(value) for key, value in attributes.items()}
        contents = [x.flatten().tolist() if x.numel() <= _SMALL else x.data_ptr() for x in held]
        if (
            key := f"{kind} {described} {list(extra)} {list(attributes)} {contents}"
        ) in self._layers:
            return self._layers[key]
        layer = getattr(self.definition, f"add_{kind}")(*args)
        if layer is None:
            raise Unsupported(f"TensorRT refused a {kind} layer")
        layer.name = name = f"{self.scope}/{kind}_{next(self._serial)}"
        layer.metadata = self.metadata[:1000]  # TensorRT rejects more than 4,095 bytes
        for index, tensor in extra.items():
            layer.set_input(index, tensor)
        for key, value in attributes.items():
            setattr(layer, key, value)
        for index in range(layer.num_outputs):
            layer.get_output(index).name = f"{name}:{index}"
        self._races.record(kind, operands, f"{name}:0")
        self._layers[key] = layer
        if held:
            self.weights[name] = held
        self.journal.append(f"{name} {described} {list(extra)} {list(attributes)}")
        return layer

    def _on_host(self, value: torch.Tensor) -> torch.Tensor:
        _check_type(value.dtype, value.ndim)
        if self._trial and value.numel() > _SMALL:
            return torch.empty_like(value, device="cpu", memory_format=torch.contiguous_format)
        # Tied weights, and those of both forms of a product, come more than once.
        copies = self._copies.setdefault(value.untyped_storage(), {})
        axes = tuple(axis for axis in zip(value.shape, value.stride(), strict=True) if axis[0] != 1)
        if (key := (value.storage_offset(), value.dtype, value.is_neg(), axes)) not in copies:
            copies[key] = value.detach().resolve_neg().contiguous().cpu()
        return copies[key].view(value.shape)

    def _wrap(self, output: Any, shape: Sequence[Dim] | None) -> Tensor:
        extents = tuple(output.shape)  # also makes TensorRT validate the layer
        tensor = Tensor(
            self, output, TORCH_DTYPES[output.dtype], extents if shape is None else shape
        )
        if shape is None:
            tensor.shape = tuple(
                n if n >= 0 else self._measure(tensor, i) for i, n in enumerate(extents)
            )
        return tensor

    def _measure(self, tensor: Tensor, axis: int) -> Dim:
        """A size of which only TensorRT knows the formula."""
        symbol = sympy.Symbol(f"extent_{len(self._axes)}", integer=True, nonnegative=True)
        self._axes[symbol] = (tensor, axis)
        return dim(symbol, self.symbols)


def _check_type(dtype: torch.dtype, rank: int) -> None:
    if dtype not in TRT_DTYPES:
        raise Unsupported(f"TensorRT has no {dtype}")
    if rank > MAX_RANK:
        raise Unsupported(f"TensorRT allows rank {MAX_RANK} at most")
