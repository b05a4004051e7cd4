"""`Check`: a call of an engine and a sample of PyTorch's results, small enough to save with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import InputSpec


class Fill(NamedTuple):
    """How to make up an input. The values are the same on every device and version of torch."""

    kind: Literal["uniform", "integers", "counting", "padded"]
    low: float = 0
    high: float = 0

    def make(self, dtype: torch.dtype | None, shape: Shape, seed: int, device: torch.device) -> Any:
        """With no dtype the input is an int, whose shape is its value."""
        if dtype is None:
            return shape[0]
        index = torch.arange(math.prod(shape), device=device).view(shape)
        length = max(shape[-1], 1) if shape else 1
        if self.kind == "uniform":
            values = (_hashed(index, seed) >> 8).float() * (
                (self.high - self.low) / 2**24
            ) + self.low
        elif self.kind == "integers":
            values = _hashed(index, seed) % min(int(self.high - self.low) + 1, 2**32) + int(
                self.low
            )
        elif self.kind == "counting":
            values = index % length
        else:  # a mask of ones, in which every second row ends in zeros
            values = (index // length % 2 == 0) | (index % length < length - length // 4)
        return values.to(dtype)


def _hashed(index: torch.Tensor, seed: int) -> torch.Tensor:
    """32 bits for each index, that look random."""
    bits = (index + (seed + 1) * 0x9E3779B9) & 0xFFFFFFFF
    for _ in range(2):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


class Call(NamedTuple):
    """Made-up inputs for one profile."""

    profile: int
    shapes: tuple[Shape, ...]
    fills: tuple[Fill, ...]

    def inputs(self, specs: Sequence[InputSpec], device: torch.device) -> list[Any]:
        each = zip(self.fills, specs, self.shapes, strict=True)
        return [
            fill.make(spec.dtype, shape, i, device) for i, (fill, spec, shape) in enumerate(each)
        ]


class Tolerance(NamedTuple):
    """An element may be off by `relative` times its own size, or times `scale` if that is more."""

    relative: float
    scale: float
    #: The share of the elements that may be off by more, because a discrete choice can tip.
    outliers: float = 0.0

    def violation(self, actual: torch.Tensor, expected: torch.Tensor) -> str | None:
        """How the vectors differ, if they do by more than this."""
        if not (count := len(expected)):
            return None
        errors = relative_errors(actual, expected, self.scale)
        within = errors <= self.relative
        if (wrong := count - int(within.sum())) > int(self.outliers * count):
            if not expected.is_floating_point():
                return f"other values in {wrong} of {count} elements"
            return f"a relative error of up to {errors.max():.3g} in {wrong} of {count} elements"
        # Rounding reaches the limit in a few elements at most, and not in all of them.
        typical = errors.where(within, 0).square().mean().sqrt().item()
        if typical > self.relative * (0.25 + count**-0.5):
            return f"a typical relative error of {typical:.3g}"
        return None


def relative_errors(actual: torch.Tensor, expected: torch.Tensor, scale: float) -> torch.Tensor:
    """0 where the elements are equal, and infinite where integers or non-finite values differ."""
    if not expected.is_floating_point():
        return torch.where(actual == expected, 0.0, math.inf)
    ours, theirs = actual.float(), expected.float()
    errors = (ours - theirs).abs() / theirs.abs().clamp_min(scale)
    return errors.nan_to_num(math.inf, math.inf).masked_fill(ours == theirs, 0)


@dataclass(frozen=True)
class Excerpt:
    """Some elements of one output."""

    shape: Shape
    #: In the flattened output.
    positions: tuple[int, ...]
    values: tuple[float, ...]
    tolerance: Tolerance

    def violation(self, actual: torch.Tensor) -> str | None:
        if actual.shape != self.shape:
            return f"the shape {tuple(actual.shape)} instead of {self.shape}"
        picked = actual.flatten()[list(self.positions)].cpu()
        return self.tolerance.violation(picked, picked.new_tensor(self.values))


@dataclass(frozen=True)
class Check:
    call: Call
    #: One for each output of the engine.
    outputs: tuple[Excerpt, ...]

    def violation(self, outputs: Sequence[torch.Tensor]) -> str | None:
        found = (part.violation(x) for part, x in zip(self.outputs, outputs, strict=True))
        return next(filter(None, found), None)
