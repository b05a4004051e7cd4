"""Gives outputs the order in memory that eager's have. An engine's are always contiguous."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Layout(NamedTuple):
    output: int
    #: The axes, from the outermost in memory to the innermost.
    order: tuple[int, ...]


def laid_out(outputs: Sequence[Any], layouts: Sequence[Layout]) -> list[Any]:
    results = list(outputs)
    for index, order in layouts:
        if not (x := outputs[index]).permute(order).is_contiguous():
            results[index] = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
            results[index].copy_(x)
    return results


def order_of(strides: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
