"""The calls that define a TensorRT network, as plain data that can be hashed and replayed."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trtcompile.artifact.weights import name_in_plan
from trtcompile.errors import TensorRTError, Unsupported
from trtcompile.profiles.table import InputSpec
from trtcompile.target.library import logger, trt, trt_dtype, trt_weights


@dataclass(frozen=True)
class TensorName:
    name: str


@dataclass(frozen=True)
class EnumMember:
    enum: str
    name: str


@dataclass(frozen=True)
class WeightsView:
    #: Among the recipe's weights, or None for TensorRT's empty `Weights`.
    index: int | None
    shape: tuple[int, ...] = ()
    is_int4: bool = False


@dataclass(frozen=True)
class PackedInt4:
    """Marks a layer's uint8 weights as pairs of int4 values, the first in the low bits."""

    pairs: torch.Tensor


@dataclass(frozen=True)
class Opaque:
    """An argument that is not plain data. A recipe that holds one is of use only where it is."""

    value: Any = field(repr=False)
    identity: int


@dataclass(frozen=True)
class AddInput:
    spec: InputSpec
    #: For each axis its size, or the name of one that varies.
    axes: tuple[int | str, ...]


@dataclass(frozen=True)
class AddLayer:
    kind: str
    args: list[Any]
    inputs: dict[int, Any]
    attributes: dict[str, Any]
    name: str = ""
    metadata: str = ""
    #: The name of the loop, for a layer at the boundary of one.
    loop: str = ""


@dataclass(frozen=True)
class CloseRecurrence:
    """Gives the output of a recurrence layer its value for the next trip of the loop."""

    carried: TensorName
    following: TensorName


@dataclass(frozen=True)
class MarkOutput:
    tensor: TensorName | Opaque
    name: str


Step = AddInput | AddLayer | CloseRecurrence | MarkOutput


class Definition:
    """TensorRT's own network, to which steps are applied."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        #: Dense and on the host. TensorRT borrows this memory until the build ends.
        self.weights = weights
        self.builder = trt.Builder(logger())
        strongly_typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.network = self.builder.create_network(strongly_typed)
        self.tensors: dict[str, Any] = {}
        self._loops: dict[str, Any] = collections.defaultdict(self.network.add_loop)
        self._recurrences: dict[str, Any] = {}  # by the name of their output
        self._borrowed: dict[int, Any] = {}  # TensorRT's `Weights`, by their index

    @classmethod
    def replayed(cls, steps: Sequence[Step], weights: list[torch.Tensor]) -> "Definition":
        definition = cls(weights)
        for step in steps:
            definition.apply(step)
        return definition

    def apply(self, step: Step) -> list[Any]:
        """Returns the `ITensor`s that the step makes."""
        match step:
            case AddInput(spec, axes):
                extents = [-1 if isinstance(size, str) else size for size in axes]
                dtype = trt_dtype(spec.dtype or torch.int64)
                made = [self.network.add_input(spec.name, dtype, extents)]
                for axis, size in enumerate(axes):
                    if isinstance(size, str) and size:
                        made[0].set_dimension_name(axis, size)
            case AddLayer():
                made = self._add_layer(step)
            case CloseRecurrence(carried, following):
                made = []
                self._recurrences[carried.name].set_input(1, self._decode(following))
            case MarkOutput(tensor, name):
                made = [self._decode(tensor)]
                made[0].name = name
                self.network.mark_output(made[0])
        self.tensors |= {tensor.name: tensor for tensor in made}
        return made

    def name_weights(self) -> None:
        """For the refitter. TensorRT tells weights apart by address, so no two may share one."""
        for index, weights in self._borrowed.items():
            if weights.size and not self.network.set_weights_name(weights, name_in_plan(index)):
                raise TensorRTError(f"TensorRT refused the name {name_in_plan(index)}.")

    def _add_layer(self, step: AddLayer) -> list[Any]:
        owner = self._loops[step.loop] if step.loop else self.network
        if not hasattr(owner, f"add_{step.kind}"):
            raise Unsupported(f"this TensorRT has no {step.kind} layer")
        if (layer := getattr(owner, f"add_{step.kind}")(*self._decode(step.args))) is None:
            raise Unsupported(f"TensorRT refused a {step.kind} layer")
        layer.name, layer.metadata = step.name, step.metadata
        for index, tensor in step.inputs.items():
            layer.set_input(index, self._decode(tensor))
        for key, value in step.attributes.items():
            setattr(layer, key, self._decode(value))
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        for index, output in enumerate(outputs):
            output.name = f"{step.name}:{index}"
        if step.kind == "recurrence":
            self._recurrences[outputs[0].name] = layer
        return outputs

    def _decode(self, argument: Any) -> Any:
        match argument:
            case list():
                return [self._decode(item) for item in argument]
            case TensorName(name):
                return self.tensors[name]
            case EnumMember(enum, name):
                return getattr(getattr(trt, enum), name)
            case WeightsView(index):
                if index is None:
                    return trt.Weights()
                self._borrowed[index] = trt_weights(self.weights[index], argument.is_int4)
                return self._borrowed[index]
            case Opaque(value):
                return value
        return argument
