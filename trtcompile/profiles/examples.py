"""Makes up inputs for a profile, to warm up, time or check with."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import ProfileTable

#: Values repeat after this many, a prime. Drawing a whole KV cache on the CPU would take seconds.
_MAX_DRAWN = 1_000_003


def made_up(
    table: ProfileTable,
    shapes: Sequence[Shape],
    device: torch.device,
    integers: Callable[[Shape], torch.Tensor] | None = None,
    floats: Callable[..., torch.Tensor] = torch.randn,
) -> list[Any]:
    """Seeded flat inputs. By default integers are 0, the safest index, and masks are true."""
    values: list[Any] = []
    generator = torch.Generator().manual_seed(0)
    for spec, shape in zip(table.inputs, shapes, strict=True):
        if spec.dtype is None:
            values.append(shape[0])
            continue
        if spec.dtype.is_floating_point or spec.dtype.is_complex:
            count = math.prod(shape)
            drawn = floats(min(count, _MAX_DRAWN), generator=generator, device="cpu")
            repeated = drawn.to(device, spec.dtype).repeat(count // _MAX_DRAWN + 1)
            value = repeated[:count].view(shape)
        else:
            value = integers(shape) if integers else torch.full(shape, spec.dtype == torch.bool)
        values.append(value.to(device, spec.dtype))
    return values


def zeros(table: ProfileTable, shapes: Sequence[Shape], device: torch.device) -> list[Any]:
    """Flat inputs for a call whose result does not matter. They are quick to make."""
    return [
        torch.zeros(shape, dtype=spec.dtype, device=device) if spec.dtype else shape[0]
        for spec, shape in zip(table.inputs, shapes, strict=True)
    ]
