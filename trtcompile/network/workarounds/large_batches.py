"""Splits a batched matmul that may hold more matrices than one CUDA grid has room for."""

import math
from collections.abc import Callable

from trtcompile.errors import Unsupported
from trtcompile.network.size import ceil_div, ranges
from trtcompile.network.tensor import Tensor, broadcast, concat
from trtcompile.target.quirks import Quirk

_MAX_MATRICES = 65535
_MAX_CHUNKS = 32


def chunked(
    product: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, pays: bool = True
) -> Tensor:
    """`product(a, b)`, for operands of equal rank."""
    net, batch = a.net, broadcast(a.shape[:-2], b.shape[:-2])
    count = math.prod(batch)
    largest = max((sizes.max for sizes in ranges(count)), default=0)
    chunks = int(ceil_div(largest, _MAX_MATRICES))
    pays = pays and net.target.has(Quirk.LARGE_BATCHED_MATMUL)
    if chunks <= 1 or not net.takes("matmul.batch", "chunks", by_default=pays):
        return product(a, b)
    if math.prod(b.shape[:-2]) == 1:  # one matrix serves all, so the batch becomes rows
        result = product(a.reshape((count * a.shape[-2], a.shape[-1])), b.reshape(b.shape[-2:]))
        return result.reshape((*batch, a.shape[-2], result.shape[-1]))
    if chunks > _MAX_CHUNKS:
        raise Unsupported(f"TensorRT multiplies {_MAX_MATRICES:,} pairs of matrices at a time")
    size = ceil_div(count, chunks)

    def chunk(x: Tensor, index: int) -> Tensor:
        """The last chunk repeats the last matrix, so that none is ever empty."""
        flat = x.expand((*batch, *x.shape[-2:])).reshape((count, *x.shape[-2:]))
        return flat.slice((index * size, 0, 0), (size, *x.shape[-2:]), (1, 1, 1), "CLAMP")

    result = concat([product(chunk(a, i), chunk(b, i)) for i in range(chunks)], 0)
    return result.narrow(0, 0, count).reshape((*batch, *result.shape[1:]))
