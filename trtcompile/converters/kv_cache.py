"""Writes to a KV cache inside the engine, with no copy of the cache, and rotations of its rows."""

import torch

from trtcompile.artifact import ops
from trtcompile.converters.indexing import bounded
from trtcompile.converters.registry import converter
from trtcompile.network.size import larger, splits_at_one
from trtcompile.network.tensor import Tensor, concat, iota, replace
from trtcompile.target.library import trt


@converter(*ops.IN_PLACE)
def update_cache(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    # TensorRT drops what lies past the end, and so all of a write that starts outside the cache.
    starts = bounded((start, cache.shape[2])).to(torch.int32).expand(cache.shape[:1])
    linear = trt.KVCacheMode.LINEAR
    return cache.net.layer(
        "kv_cache_update", cache, new.to(cache.dtype), starts, linear, shape=cache.shape
    )


@converter(ops.rotate_rows)
def rotate_rows(x: Tensor, shifts: Tensor, dim: int) -> Tensor:
    net, size = x.net, x.shape[dim]

    def rotated(part: Tensor) -> Tensor:
        sources = iota(net, part.shape[dim]).along(dim, x.ndim) + shifts.along(0, x.ndim)
        sources = sources - sources.binary("FLOOR_DIV", size) * size
        index, mode = sources.to(torch.int32).expand(part.shape), trt.GatherMode.ELEMENT
        return net.layer("gather_v2", part, index, mode, axis=dim, shape=part.shape)

    if not splits_at_one(size) or not net.takes("rotation.one_token", "skipped", by_default=True):
        return rotated(x)
    if size == 1:
        return x
    # As in `by_row_count`: in each profile one branch is empty, and the builder drops it.
    single = larger(2 - size, 0)
    parts = [x.narrow(dim, 0, single), rotated(x.narrow(dim, 0, size - single))]
    return concat(parts, dim).reshape(replace(x.shape, dim, size))
