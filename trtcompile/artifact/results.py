"""`Result`: what can be said of an output before the call, so that a caller can be traced."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from trtcompile.profiles.formula import Formula


class Result(NamedTuple):
    #: None if the output is no tensor. Its `shape` is then its value alone.
    dtype: torch.dtype | None
    #: Formulas of the model's inputs, with None for a size that depends on tensor data.
    shape: tuple[Formula, ...]


def common(alternatives: Sequence[Sequence[Result] | None]) -> tuple[Result, ...] | None:
    """What holds whichever variant runs, or None if they differ in more than sizes."""
    if None in alternatives:
        return None
    merged, known = [], list[Any](alternatives)
    for first, *others in zip(*known, strict=True):
        if any(x.dtype != first.dtype or len(x.shape) != len(first.shape) for x in others):
            return None
        agreed = [all(x.shape[i] == size for x in others) for i, size in enumerate(first.shape)]
        if not first.dtype and not all(agreed):
            return None
        shape = (size if same else None for size, same in zip(first.shape, agreed, strict=True))
        merged.append(Result(first.dtype, tuple(shape)))
    return tuple(merged)
