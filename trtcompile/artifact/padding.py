"""`Padding`: grows a call to its bucket, and cuts the results back to the shapes of eager."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.artifact.program import Wiring
from trtcompile.profiles import formula
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import InputSpec


class Cut(NamedTuple):
    """A size of a flat output that follows a padded axis."""

    output: int
    #: None if the output is not a tensor, but the size itself.
    axis: int | None
    #: Of the shapes before padding.
    size: formula.Formula


class EnginePadding(NamedTuple):
    """What an engine needs to pad and cut within the copies of a replay."""

    #: The index of an input, the shape that it grows to, and the value that fills it.
    grown: list[tuple[int, Shape, Any]]
    #: The index of an output, an axis, and how much of that is kept.
    cuts: list[tuple[int, int, int]]


class Padding:
    """For calls at one set of shapes. All arithmetic on sizes is done here, once."""

    def __init__(
        self,
        specs: Sequence[InputSpec],
        shapes: Sequence[Shape],
        bucket: Sequence[Shape],
        cuts: Sequence[Cut],
        mutated_inputs: Sequence[int],
    ) -> None:
        self._bucket = bucket
        self._pads: list[tuple[int, list[int], Any]] = []
        self._ints: list[tuple[int, int]] = []
        for index, (spec, small, large) in enumerate(zip(specs, shapes, bucket, strict=True)):
            if spec.buckets and small != large and spec.dtype:
                # Torch takes the amounts before and after each axis, from the last axis on.
                amounts = [n for a, b in zip(small, large, strict=True) for n in (b - a, 0)][::-1]
                self._pads.append((index, amounts, spec.buckets.pad_value))
            elif small != large:
                self._ints.append((index, large[0]))
        self._written = [
            (index, tuple(map(slice, shapes[index])))
            for index in mutated_inputs
            if shapes[index] != bucket[index]
        ]
        self._sizes: list[tuple[int, Any]] = []
        self._kept: dict[int, dict[int, int]] = {}
        for output, axis, size in cuts:
            if (true := formula.evaluate(size, shapes)) == formula.evaluate(size, bucket):
                continue
            if axis is None:
                self._sizes.append((output, true))
            else:
                self._kept.setdefault(output, {})[axis] = true
        self._slices = [
            (output, tuple(slice(sizes.get(axis)) for axis in range(max(sizes) + 1)))
            for output, sizes in self._kept.items()
        ]

    def of_engine(self, wiring: Wiring) -> EnginePadding | None:
        """None if there is more to do than to pad the engine's tensors and cut its outputs."""
        if self._ints or self._written or self._sizes:
            return None
        values, outputs = {i: value for i, _, value in self._pads}, wiring.outputs
        return EnginePadding(
            [(k, self._bucket[i], values[i]) for k, i in enumerate(wiring.inputs) if i in values],
            [(outputs[i], *cut) for i, sizes in self._kept.items() for cut in sizes.items()],
        )

    def pad(self, inputs: Sequence[Any]) -> list[Any]:
        padded = list(inputs)
        for index, amounts, value in self._pads:
            padded[index] = torch.constant_pad_nd(inputs[index].detach(), amounts, value)
        for index, size in self._ints:
            padded[index] = size
        return padded

    def cut(
        self, inputs: Sequence[Any], padded: Sequence[Any], results: Sequence[Any]
    ) -> list[Any]:
        """The outputs of the unpadded call. What the call wrote to an input is copied back."""
        outputs = list(results)
        for index, part in self._written:
            inputs[index].detach().copy_(padded[index][part])
        for index, part in self._slices:
            kept = results[index][part]
            outputs[index] = kept if kept.is_contiguous() else kept.clone()  # which is dense
        for index, size in self._sizes:
            outputs[index] = size
        return outputs
