"""`Recorder`: defines a TensorRT network, and keeps the recipe that would define it again."""

import dataclasses
import itertools
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trtcompile.artifact.low_bit import unpack_int4
from trtcompile.errors import Unsupported
from trtcompile.graph import provenance
from trtcompile.network.recipe import (
    AddLayer,
    Definition,
    EnumMember,
    Opaque,
    PackedInt4,
    Step,
    TensorName,
    WeightsView,
)
from trtcompile.network.tensor import Tensor
from trtcompile.target.library import DTYPES, trt
from trtcompile.torch_internals import storage_id

MAX_RANK = 8

#: Constants up to this many elements may be shapes, whose values TensorRT reads at once.
_SMALL = 64


class Recorder:
    """Copies no large weights: until `filled`, TensorRT points at memory that nothing wrote."""

    def __init__(self) -> None:
        self.definition = Definition([])
        self.steps: list[Step] = []
        #: On whichever device they were given.
        self.weights: list[torch.Tensor] = []
        #: False once the steps no longer say all that the definition holds.
        self.is_complete = True
        #: The layer that writes each tensor, by the tensor's name.
        self._producers: dict[str, AddLayer] = {}
        self._serial = itertools.count()
        self._indices: dict[Any, int] = {}
        self._outputs: dict[str, list[Any]] = {}  # by all that defines a layer

    @classmethod
    def replayed(cls, steps: Sequence[Step], weights: Sequence[torch.Tensor]) -> "Recorder":
        """A finished network, each of whose weights has memory of its own on the host."""
        self = cls()
        self.steps, self.weights = list(steps), [_on_host(x) for x in weights]
        self.definition = Definition.replayed(steps, self.weights)
        return self

    def apply(self, step: Step) -> list[Any]:
        made = self.definition.apply(step)
        self.steps.append(step)
        return made

    def layer(
        self,
        kind: str,
        args: Sequence[Any],
        inputs: Mapping[int, Tensor],
        attributes: Mapping[str, Any],
        scope: str,
        metadata: str,
        loop: str = "",
    ) -> list[Any]:
        """Adds a layer, and returns its outputs.

        Equal layers without attributes, such as constants and casts, are added only once.
        """
        step = AddLayer(
            kind,
            self.encode(args),
            {index: self.encode(tensor) for index, tensor in inputs.items()},
            {key: self.encode(value) for key, value in attributes.items()},
            loop=loop,
        )
        key = repr(step)  # as text, since 1 == 1.0 and 0.0 == -0.0
        if attributes or loop or key not in self._outputs:
            name = f"{scope}/{kind}_{next(self._serial)}"
            self._outputs[key] = self.apply(dataclasses.replace(step, name=name, metadata=metadata))
            self._producers |= {output.name: step for output in self._outputs[key]}
        return self._outputs[key]

    def new_loop(self) -> str:
        """A name under which to add the layers at the boundary of one loop."""
        return f"loop_{next(self._serial)}"

    def encode(self, value: Any) -> Any:
        """An argument of a layer as plain data. A constant `Tensor` gets its layer now."""
        match value:
            case None | bool() | str():
                return value
            case numbers.Integral():
                return int(value)
            case numbers.Real():
                return float(value)
            case Tensor():
                return self.encode(value.trt)
            case torch.Tensor() | np.ndarray():
                return self._view(torch.as_tensor(value))
            case PackedInt4(pairs):
                return dataclasses.replace(self._view(pairs), is_int4=True)
            case list() | tuple() | trt.Dims() | trt.Permutation():
                return [self.encode(item) for item in value]
            case trt.ITensor() if value.name in self.definition.tensors:
                return TensorName(value.name)
            case trt.Weights() if not value.size:
                return WeightsView(None)
        kind = type(value)
        if hasattr(kind, "__members__") and getattr(trt, kind.__name__, None) is kind:
            return EnumMember(kind.__name__, value.name)
        self.is_complete = False
        return Opaque(value, id(value))

    def ancestors(self, x: Tensor) -> Iterator[tuple[str, list[Any]]]:
        """Walks back from `x` along first operands: each layer's kind and variable `ITensor`s."""
        name = x.trt.name
        while layer := self._producers.get(name):
            names = [arg.name for arg in layer.args if isinstance(arg, TensorName)]
            if not (varying := [name for name in names if not self._is_constant(name)]):
                return
            yield layer.kind, [self.definition.tensors[name] for name in varying]
            name = varying[0]

    def producer(self, x: Tensor) -> tuple[str, list[Any]]:
        """The first of `ancestors` that is no cast or shuffle. Its kind is empty if none is."""
        return next((y for y in self.ancestors(x) if y[0] not in ("cast", "shuffle")), ("", []))

    def sources(self, x: Tensor, through: Collection[str]) -> list[str]:
        """Walks back from `x` along all variable operands of the layers of these kinds.

        Returns the kind of each other layer that it reaches, or "input".
        """
        found, pending, seen = [], [x.trt.name], set()
        while pending:
            if (name := pending.pop()) in seen or self._is_constant(name):
                continue
            seen.add(name)
            if (layer := self._producers.get(name)) and layer.kind in through:
                pending += [arg.name for arg in layer.args if isinstance(arg, TensorName)]
            else:
                found.append(layer.kind if layer else "input")
        return found

    def has_layer(self, kind: str) -> bool:
        return any(layer.kind == kind for layer in self._producers.values())

    def _is_constant(self, name: str) -> bool:
        return name in self._producers and self._producers[name].kind == "constant"

    def filled(self) -> Definition:
        """The definition, with the weights' values in the memory that it points at."""
        for held, source in zip(self.definition.weights, self.weights, strict=True):
            if held is not source:
                held.copy_(source)
        return self.definition

    def weights_by_layer(self) -> dict[str, list[torch.Tensor]]:
        """Copies on the host, which like a plan ignore later changes to the model."""
        copies = [_on_host(x) for x in self.weights]
        return {
            step.name: [
                (unpack_int4 if x.is_int4 else torch.detach)(copies[x.index].view(x.shape))
                for x in step.args
                if isinstance(x, WeightsView) and x.index is not None
            ]
            for step in self.steps
            if isinstance(step, AddLayer)
        }

    def _view(self, value: torch.Tensor) -> WeightsView:
        check_type(value.dtype, value.ndim)
        value = value.detach()
        # Tied weights, and those of both forms of a matmul, come more than once.
        axes = [axis for axis in zip(value.shape, value.stride(), strict=True) if axis[0] != 1]
        key: Any = storage_id(value), value.storage_offset(), value.dtype, value.is_neg(), *axes
        held = value
        if value.numel() <= _SMALL:
            held = value.resolve_neg().contiguous().cpu()
            if not provenance.sources(value):  # a refit may part weights that are equal now
                value = held
                key = value.dtype, repr(value.flatten().tolist())
        if key not in self._indices:
            self._indices[key] = len(self.weights)
            self.weights.append(value)
            if not held.is_cpu or not held.is_contiguous() or held.is_neg():
                held = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            self.definition.weights.append(held)
        return WeightsView(self._indices[key], tuple(value.shape))


def _on_host(x: torch.Tensor) -> torch.Tensor:
    return x.to("cpu", copy=True).resolve_neg().contiguous()


def check_type(dtype: torch.dtype, rank: int) -> None:
    if dtype not in DTYPES:
        raise Unsupported(f"TensorRT has no {dtype}")
    if rank > MAX_RANK:
        raise Unsupported(f"TensorRT allows rank {MAX_RANK} at most")
