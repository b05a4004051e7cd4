"""Keeps TensorRT from fusing an op into a kernel that could start before its operand is ready.

TensorRT-RTX 1.6 fuses pointwise ops into the product or convolution before them. On Hopper it
launches such a kernel while the previous one still runs, and the kernel reads the other operands
of those ops without waiting. So `conv(x) + conv(y)` can add a part of the last call's result.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from trtcompile.network.size import splits_at_one
from trtcompile.network.tensor import Tensor, iota
from trtcompile.torch_internals import pytree

#: The layers that start such a kernel.
_HEAVY = {"matrix_multiply", "convolution_nd", "deconvolution_nd"}
#: The layers that combine two tensors, element by element.
JOINING = {"elementwise", "select"}
#: Those, and the other layers that treat each element alike.
POINTWISE = JOINING | {"unary", "activation", "cast", "identity", "shuffle"}
#: The layers that may be fused into the kernel before them. A pool with a window of 1 is removed.
_FUSIBLE = POINTWISE | {"slice", "concatenation", "pooling_nd"}


class _Lineage(NamedTuple):
    """Which matmuls and convolutions a tensor comes from.

    Each field is a bitmask: bit i is the i-th such layer that was added.
    """

    #: The layers whose kernels may be the ones that write the tensor.
    writers: int = 0
    #: All the layers that the tensor depends on.
    sources: int = 0


class RaceGuard:
    """Is shown each layer of a network, before and after it is added."""

    def __init__(self) -> None:
        self._lineages: dict[str, _Lineage] = {}
        #: For each heavy layer, a bitmask of the ones that have surely ended when it starts.
        self._finished: list[int] = []

    def separate(self, kind: str, args: Sequence[Any]) -> Sequence[Any]:
        """The layer's arguments, with copies in place of any that could race."""
        written = [self._lineage(x).writers for x in args] if kind in JOINING else []
        if sum(map(bool, written)) < 2 or self._overlapping(_union(written)).bit_count() == 1:
            return args
        return [unfused(x) if writers else x for x, writers in zip(args, written, strict=True)]

    def record(self, kind: str, args: Sequence[Any], output: str) -> None:
        if output in self._lineages:  # the network already had an equal layer
            return
        operands = [self._lineage(x) for x in pytree.tree_leaves(args)]
        writers, sources = _union(x.writers for x in operands), _union(x.sources for x in operands)
        if kind in _HEAVY:
            self._finished.append(sources & ~writers)
            writers = 1 << (len(self._finished) - 1)
        elif kind not in _FUSIBLE:
            writers = 0
        self._lineages[output] = _Lineage(self._overlapping(writers), sources | writers)

    def note_alternatives(self, parts: Sequence[Tensor]) -> None:
        """Only one of these is computed in any profile, so their kernels never meet."""
        writers = sorted(self._lineage(x).writers for x in parts)
        if latest := writers.pop():
            self._finished[latest.bit_length() - 1] |= _union(writers) & ~latest

    def _lineage(self, value: Any) -> _Lineage:
        known = isinstance(value, Tensor) and self._lineages.get(value.trt.name)
        return known or _Lineage()

    def _overlapping(self, writers: int) -> int:
        """The latest of these layers, and the others that may still run when it starts."""
        return writers and writers & ~self._finished[writers.bit_length() - 1]


def unfused(x: Tensor) -> Tensor:
    """The same values, through a gather, which TensorRT does not fuse into the layer before."""

    def merit(axis: int) -> tuple[bool, ...]:
        """The builder sees through a gather of one element. Whole rows are the fastest to copy."""
        size = x.shape[axis]
        return not splits_at_one(size), isinstance(size, int), axis == x.ndim - 2

    if not x.ndim:
        return x
    axis = max(range(x.ndim), key=merit)
    return x.gather(axis, iota(x.net, x.shape[axis]))


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
