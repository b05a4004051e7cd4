"""Attention in which several query heads share each head of keys and values."""

import math

from trtcompile.network.size import Dim, always_at_most, ranges, smaller
from trtcompile.network.tensor import Tensor, replace

#: For one query, fused attention has about one thread block for each key head in the batch. It
#: takes this many to fill the GPU.
_MANY_HEADS = 128
#: Grouping repeats the mask instead of the keys and values. This limits its elements per sequence.
_MAX_MASK = 1 << 23


def repeated(heads: Tensor, query: Tensor) -> Tensor:
    """Each head once for every query head that shares it."""
    if (count := query.shape[-3]) == heads.shape[-3]:
        return heads
    spread = heads.unsqueeze(-3)
    spread = spread.expand(replace(spread.shape, heads.ndim - 2, count // heads.shape[-3]))
    return spread.reshape(replace(heads.shape, heads.ndim - 3, count))


class Groups:
    """Makes the query heads that share a head the rows of one matmul, which reads it once."""

    def __init__(self, query: Tensor, shared: Tensor) -> None:
        self._query, self._shared = query, shared
        self._size = query.shape[-3] // shared.shape[-3]

    def join(self, x: Tensor) -> Tensor:
        """From [..., query heads, rows, n] to [..., shared heads, group size * rows, n]."""
        *batch, _, rows, length = x.shape
        return x.reshape((*batch, self._shared.shape[-3], self._size * rows, length))

    def split(self, x: Tensor, rows: Dim) -> Tensor:
        return x.reshape((*x.shape[:-3], self._query.shape[-3], rows, x.shape[-1]))

    def join_mask(self, mask: Tensor, rows: Dim) -> Tensor:
        """The mask for the scores of joined queries, of which each head has `rows`."""
        *batch, heads, length, keys = (mask := mask.with_rank(self._query.ndim)).shape
        if heads != 1:
            return self.join(mask.expand((*batch, heads, rows, keys)))
        if length == 1:
            return mask
        spread = mask.expand((*batch, self._size, rows, keys))
        return spread.reshape((*batch, 1, self._size * rows, keys))

    def has_small_mask(self) -> bool:
        elements = self._size * self._query.shape[-2] * self._shared.shape[-2]
        return always_at_most(elements, _MAX_MASK)

    def fill_the_gpu(self) -> Dim:
        """1 if the batch has `_MANY_HEADS` key heads or more, else 0.

        It is a size expression if the single-query profiles differ, and none varies within itself.
        """
        flag = smaller(math.prod(self._shared.shape[:-2]) // _MANY_HEADS, 1)
        flags, rows = ranges(flag), ranges(self._query.shape[-2])
        if len(flags) == len(rows):
            flags = [x for x, count in zip(flags, rows, strict=True) if count.max == 1]
        if {x.opt for x in flags} == {0, 1} and all(x.min == x.max for x in flags):
            return flag
        return min((x.opt for x in flags), default=0)
