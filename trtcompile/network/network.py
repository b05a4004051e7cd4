"""`Network`: a TensorRT network under construction. Every layer is added through `layer`."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from trtcompile.artifact.bindings import OutputSpec, int_input_shape
from trtcompile.artifact.choices import FORMS, Choices, Site
from trtcompile.errors import Unsupported
from trtcompile.network.recipe import AddInput, MarkOutput
from trtcompile.network.recorder import Recorder, check_type
from trtcompile.network.size import Dim, Size, dim, expr_of
from trtcompile.network.tensor import HALF_TYPES, Operand, Tensor, align, concat, where
from trtcompile.network.workarounds import accumulation, large_batches, odd_heads
from trtcompile.network.workarounds.outputs import ready_for_output
from trtcompile.network.workarounds.races import RaceGuard, unfused
from trtcompile.network.workarounds.thin_batches import ThinBatchGuard
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import Symbols, operation
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.target.library import trt, value_dtype
from trtcompile.target.quirks import Quirk
from trtcompile.target.target import Target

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


class Origin(NamedTuple):
    """The op that is being converted, and what its layers are to say about it."""

    site: Site | None = None
    #: The start of each layer's name.
    scope: str = "input"
    metadata: str = ""


class Network:
    """What converters build on: it makes tensors, computes sizes, and answers their choices."""

    def __init__(self, symbols: Symbols, target: Target, choices: Choices) -> None:
        self.symbols, self.target, self._choices = symbols, target, choices
        self.recorder = Recorder()
        self.inputs: list[InputSpec] = []
        self.outputs: list[OutputSpec] = []
        #: The sizes that the caller passes as ints, after the tensors.
        self.size_inputs: list[sympy.Expr] = []
        #: The form that was taken, by decision and site, wherever another was possible.
        self.decisions: dict[tuple[str, Site | None], str] = {}
        self._origin = Origin()
        self._thin_batches, self._races = ThinBatchGuard(), RaceGuard()
        guards: dict[Quirk, RaceGuard | ThinBatchGuard] = {
            Quirk.THIN_BATCHED_MATMUL: self._thin_batches,
            Quirk.FUSED_OPERAND_RACE: self._races,
        }
        self._guards = [guard for quirk, guard in guards.items() if target.has(quirk)]
        self._axes: dict[sympy.Expr, tuple[Tensor, int]] = {}  # where a size can be read off
        self._sizes: dict[Any, Tensor] = {}

    @property
    def table(self) -> ProfileTable:
        return ProfileTable(self.symbols.names, tuple(self.inputs))

    @property
    def definition(self) -> Any:
        """TensorRT's `INetworkDefinition`. What a converter does to it is not in the recipe."""
        self.recorder.is_complete = False
        return self.recorder.definition.network

    @contextlib.contextmanager
    def converting(self, origin: Origin) -> Iterator[None]:
        outer, self._origin = self._origin, origin
        try:
            yield
        finally:
            self._origin = outer

    def takes(self, decision: str, form: str, *, by_default: bool) -> bool:
        """Whether the op that is being converted gets this form, and not the plainest one."""
        site = self._origin.site
        taken = self._choices.takes(decision, form, by_default, site)
        self.decisions[decision, site] = form if taken else FORMS[decision][0]
        return taken

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[Dim]) -> Tensor:
        check_type(dtype, len(shape))
        axes = [self.symbols.range(expr_of(size)) for size in shape]
        ranges = tuple(
            tuple(Range(*(max(0, size) for size in axis[profile])) for axis in axes)
            for profile in range(len(self.symbols.names))
        )
        named = tuple(size if isinstance(size, int) else str(size) for size in shape)
        tensor = Tensor(self, self._add_input(InputSpec(name, dtype, ranges), named), dtype, shape)
        for axis, size in enumerate(shape):
            if isinstance(size, Size):
                self._axes.setdefault(size.expr, (tensor, axis))
        return tensor

    def output(self, name: str, tensor: Tensor, updates: int | None = None) -> None:
        """`updates` is the index of the input whose memory the result takes, if any."""
        if updates is None:
            tensor = ready_for_output(tensor, name)
        self.recorder.apply(MarkOutput(self.recorder.encode(tensor), name))
        self.outputs.append(OutputSpec(name, tensor.dtype, updates))

    def matmul(self, a: Tensor, b: Tensor, transpose: bool, in_attention: bool) -> Tensor:
        if not a.dtype.is_floating_point:
            raise Unsupported("TensorRT multiplies only floating-point matrices")
        is_square = not transpose and a.value is b.value is None and a.trt.name == b.trt.name
        if is_square and self.target.has(Quirk.SQUARED_MATRIX):
            b = unfused(b)
        product = functools.partial(accumulation.matmul, transpose=transpose)
        # The fused kernel for half-precision attention takes a batch of any size.
        is_fused = in_attention and a.dtype in HALF_TYPES and not odd_heads.is_odd(b, b.shape[-1])
        a, b = align(a if transpose else odd_heads.separated(a, b), b)
        result = large_batches.chunked(product, a, b, pays=not is_fused)
        if not is_fused:
            self._thin_batches.note_product(a, b, result)
        return result

    def either(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """Joins branches of which, in any profile, all but one are empty along `dim`."""
        self._races.note_alternatives(parts)
        return concat(parts, dim)

    def cast_fp8(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """To or from fp8, which only a quantize layer may write and a dequantize layer read."""
        one = self.tensor(1, torch.float32)
        if dtype != torch.float8_e4m3fn:
            return self.layer("dequantize", x, one, trt.float32, shape=x.shape).to(dtype)
        x = x.to(torch.float32)
        if torch.tensor(1e3, device="cpu").to(dtype).isnan():  # an older torch does not saturate
            x = where(abs(x) > 464, torch.nan, x)
        return self.layer("quantize", x, one, trt.fp8, shape=x.shape)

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
        return self.wrap(self._add(kind, args, **more)[0], shape)

    def layers(self, kind: str, *args: Any, **more: Any) -> list[Tensor]:
        """Calls TensorRT's `add_<kind>(*args)`, and returns the layer's outputs.

        A torch tensor among the arguments is passed as weights. `inputs` maps indices to further
        input tensors, `loop` names the loop to call instead of the network, and any other keyword
        sets that attribute of the layer.
        """
        return [self.wrap(output) for output in self._add(kind, args, **more)]

    def wrap(self, output: Any, shape: Sequence[Dim] | None = None) -> Tensor:
        """A `Tensor` for one of TensorRT's `ITensor`s."""
        extents = tuple(output.shape)  # also makes TensorRT validate the layer
        if (dtype := value_dtype(output.dtype)) is None:
            raise Unsupported(f"torch has no type for TensorRT's {output.dtype.name}")
        tensor = Tensor(self, output, dtype, extents if shape is None else shape)
        if shape is None:
            tensor.shape = tuple(
                n if n >= 0 else self._measure(tensor, i) for i, n in enumerate(extents)
            )
        return tensor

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

    def condition(self, expr: sympy.Basic) -> Tensor:
        """A comparison of sizes, or a combination of such, as a 0-d boolean tensor."""
        if (verdict := self.symbols.decide(expr)) is not None:
            return self.tensor(verdict, torch.bool)
        if (name := operation(expr)) in ("and_", "or_"):
            return functools.reduce(getattr(operator, name), map(self.condition, expr.args))
        if not expr.is_Relational or not all(side.is_integer for side in expr.args):
            raise Unsupported(f"the condition {expr} cannot be computed in an engine")
        return getattr(operator, name)(*(self.size(side).reshape(()) for side in expr.args))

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
        if not self.target.has(Quirk.SHAPE_TENSOR_USE_AFTER_FREE):
            return self.wrap(self._add_input(spec, ())).reshape((1,))
        empty = self.wrap(self._add_input(spec, ("", 0)))
        return self.size(expr_of(empty.shape[0] - int_input_shape(spec, 0)[0]))

    def _add_input(self, spec: InputSpec, axes: tuple[int | str, ...]) -> Any:
        self.inputs.append(spec)
        return self.recorder.apply(AddInput(spec, axes))[0]

    def _add(
        self,
        kind: str,
        args: Sequence[Any],
        inputs: Mapping[int, Tensor] | None = None,
        loop: str = "",
        **attributes: Any,
    ) -> list[Any]:
        inputs = inputs or {}
        for guard in self._guards:
            args = guard.separate(kind, args)
        scope = self._origin.scope
        metadata = self._origin.metadata[:1000]  # TensorRT rejects more than 4,095 bytes
        outputs = self.recorder.layer(kind, args, inputs, attributes, scope, metadata, loop)
        for guard in self._guards if outputs else ():
            guard.record(kind, [*args, *inputs.values()], outputs[0].name)
        return outputs

    def _measure(self, tensor: Tensor, axis: int) -> Dim:
        """A size of which only TensorRT knows the formula."""
        symbol = sympy.Symbol(f"extent_{len(self._axes)}", integer=True, nonnegative=True)
        self._axes[symbol] = (tensor, axis)
        return dim(symbol, self.symbols)
