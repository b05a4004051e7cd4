"""Reads a network into an ordered list of steps that hold no TensorRT object."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.reference.rules import RULES, Rule
from trtcompile.target.library import (
    trt,
    value_dtype,
)

Weights = Mapping[str, Sequence[torch.Tensor]]


@dataclass(frozen=True)
class Declared:
    """A tensor as TensorRT inferred it, with -1 for dynamic axes."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Declared":
        if (dtype := value_dtype(tensor.dtype)) is None:
            raise TrtCompileError(
                f"The reference runtime has no {tensor.dtype.name} for '{tensor.name}'."
            )
        return cls(tensor.name, dtype, tuple(tensor.shape))

    def admits(self, value: torch.Tensor) -> bool:
        return (
            value.dtype == self.dtype
            and value.ndim == len(self.shape)
            and all(size in (-1, n) for size, n in zip(self.shape, value.shape, strict=True))
        )


@dataclass
class Step:
    """One layer. An argument that is a `str` names a tensor; any other is passed as it is."""

    layer_type: str
    label: str
    rule: Rule
    arguments: list[Any]
    attributes: dict[str, Any]
    outputs: list[Declared]
    #: The name of the loop, for a layer at the boundary of one.
    loop: str = ""
    last_uses: list[str] = field(default_factory=list)


def read_steps(network: Any, weights: Weights) -> list[Step]:
    """The assertions and the layers that reach an output, each after those that feed it."""
    outputs = [network.get_output(i).name for i in range(network.num_outputs)]
    return [_read_step(layer, weights) for layer in _in_order(network, outputs)]


def note_last_uses(steps: list[Step], outputs: list[str]) -> None:
    needed = set(outputs)
    for step in reversed(steps):
        touched = {name for name in step.arguments if isinstance(name, str)}
        touched.update(output.name for output in step.outputs)
        step.last_uses = list(touched - needed)
        needed |= touched


def _layer_type(layer: Any) -> str:
    return trt.ILayer.type.fget(layer).name  # activation and pooling layers shadow `type`


def _inputs(layer: Any) -> list[Any]:
    return [layer.get_input(i) for i in range(layer.num_inputs)]


def _loop(layer: Any) -> str:
    if _layer_type(layer) not in ("TRIP_LIMIT", "ITERATOR", "RECURRENCE", "LOOP_OUTPUT"):
        return ""
    layer.__class__ = trt.ILoopBoundaryLayer
    return layer.loop.name


def _in_order(network: Any, outputs: list[str]) -> Iterator[Any]:
    # Creation order will not do: `set_input` can connect a layer to a later one.
    layers = [network.get_layer(i) for i in range(network.num_layers)]
    producers = {
        layer.get_output(j).name: i
        for i, layer in enumerate(layers)
        for j in range(layer.num_outputs)
    }
    boundaries = collections.defaultdict(list)
    for i, layer in enumerate(layers):
        boundaries[_loop(layer)].append(i)

    def feeding(*tensors: Any) -> list[int]:
        return [producers[x.name] for x in tensors if x is not None and x.name in producers]

    def needs(layer: Any) -> list[int]:
        """A recurrence needs only its first value, but a loop's output needs the whole loop."""
        if (kind := _layer_type(layer)) != "LOOP_OUTPUT":
            return feeding(*_inputs(layer)[: 1 if kind == "RECURRENCE" else None])
        boundary = boundaries[_loop(layer)]
        return [j for i in boundary for j in feeding(*_inputs(layers[i]))] + boundary

    roots = [i for i, layer in enumerate(layers) if _layer_type(layer) == "ASSERTION"]
    roots += [producers[name] for name in outputs]
    stack = [(i, False) for i in reversed(roots)]
    seen = set()
    while stack:
        i, ready = stack.pop()
        if ready:
            yield layers[i]
        elif i not in seen:
            seen.add(i)
            stack.append((i, True))
            stack += [(j, False) for j in reversed(needs(layers[i]))]


def _read_step(layer: Any, weights: Weights) -> Step:
    layer_type = _layer_type(layer)
    label = f"{layer_type} layer '{layer.name}'"
    rule = RULES.get(layer_type)
    gives_int4 = layer.num_outputs and layer.get_output(0).dtype == trt.int4
    if rule is None or (gives_int4 and layer_type != "CONSTANT"):
        raise TrtCompileError(f"The reference runtime cannot evaluate {label}. Run it on a GPU.")
    arguments: list[Any] = [None if t is None else t.name for t in _inputs(layer)]
    if not rule.variadic:
        count = len(rule.inputs)
        if any(arguments[count:]):
            raise TrtCompileError(
                f"The reference runtime evaluates only the first {count} inputs of {label}. "
                "Run it on a GPU."
            )
        arguments = (arguments + [None] * count)[:count]

    layer.__class__ = getattr(trt, rule.layer_class)  # `get_layer` returns a plain ILayer
    stored = iter(weights.get(layer.name, ()))
    for i, name in enumerate(rule.inputs):
        if arguments[i] is None and name in ("weights", "kernel", "bias"):
            arguments[i] = next(stored, None)  # TensorRT cannot give bfloat16 weights back
            if arguments[i] is None and name != "bias":
                raise TrtCompileError(f"The reference runtime was given no weights for {label}.")
        elif arguments[i] is None:
            arguments[i] = _attribute(layer, name)
    attributes = {name: _attribute(layer, name) for name in rule.attributes}
    outputs = [Declared.of(layer.get_output(i)) for i in range(layer.num_outputs)]
    return Step(layer_type, label, rule, arguments, attributes, outputs, _loop(layer))


def _attribute(layer: Any, name: str) -> Any:
    """A plain Python value; None where this version of TensorRT lacks the attribute."""
    if name == "dtype":
        return Declared.of(layer.get_output(0)).dtype
    if name == "declared":
        return tuple(layer.get_input(0).shape)
    owner = getattr(layer, "attention", layer)
    if name == "causal_kind" and not hasattr(owner, name):  # TensorRT before 11.0
        return "UPPER_LEFT" if owner.causal else "NONE"
    value: Any = getattr(owner, name, None)
    if isinstance(value, trt.Dims | trt.Permutation):
        return tuple(value)
    return value.name if hasattr(value, "__members__") else value
