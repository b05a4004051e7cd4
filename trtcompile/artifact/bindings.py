"""The inputs and outputs of a plan."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import InputSpec, ProfileTable, Shapes


class OutputSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    #: The index of the input that the engine updates in place; that input is then the output.
    updates: int | None = None


@dataclass(frozen=True)
class EngineSpec:
    """A plan's bindings, by their names in the plan."""

    name: str
    table: ProfileTable
    outputs: tuple[OutputSpec, ...]
    #: The inputs' shapes in each of the plan's further profiles, which follow the declared ones.
    #: TensorRT gives its best kernels only to a profile of one shape.
    fixed: tuple[tuple[Shape, ...], ...] = ()

    def plan_profile(self, declared: int, shapes: Sequence[Shape]) -> int:
        """TensorRT's profile for shapes that fit this declared one."""
        return self._fixed_profiles.get(tuple(shapes), declared)

    def if_fixed(self, declared: int, shapes: Sequence[Shape]) -> Shapes | None:
        """This call, if it has a profile to itself."""
        is_declared_so = self.table.corner(declared, "min") == self.table.corner(declared, "max")
        is_fixed = is_declared_so or tuple(shapes) in self._fixed_profiles
        return Shapes(declared, tuple(shapes)) if is_fixed else None

    @functools.cached_property
    def _fixed_profiles(self) -> dict[tuple[Shape, ...], int]:
        return {shapes: i for i, shapes in enumerate(self.fixed, len(self.table.names))}


def int_input_shape(spec: InputSpec, value: int) -> tuple[int, int]:
    """An int input enters an engine as the length of an empty int64 tensor of this shape.

    TensorRT-RTX 1.6 copies a shape tensor to device memory that it soon frees. A CUDA graph would
    go on writing there, over whatever took its place, such as another engine's weights.
    """
    return value - min(0, *(axis.min for (axis,) in spec.ranges)), 0
