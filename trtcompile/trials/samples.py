"""Makes up inputs for a whole model."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trtcompile.profiles.examples import made_up
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import ProfileTable
from trtcompile.torch_internals import FakeTensor


def samples(
    table: ProfileTable, shapes: Sequence[Shape], declared: Sequence[Any], device: torch.device
) -> Iterator[list[Any]]:
    """Seeded inputs, to be tried in turn until the model accepts their indices and masks.

    Example tensors among `declared`, which has an entry for each input, are used as given.
    """
    tries: Any = ((torch.ones, torch.randn), (_counting, torch.randn), (torch.zeros, torch.rand))
    for integers, floats in tries:
        values = made_up(table, shapes, device, integers, floats)
        for index, example in enumerate(declared):
            if isinstance(example, torch.Tensor) and not isinstance(example, FakeTensor):
                values[index] = example.detach().to(device, copy=True)
        yield values


def _counting(shape: Shape) -> torch.Tensor:
    return torch.arange(shape[-1]).expand(shape).contiguous() if shape else torch.zeros(())
