"""Writes to a KV cache inside the engine, with no copy of the cache."""

import torch

from trtcompile.artifact import ops
from trtcompile.converters.indexing import bounded
from trtcompile.converters.registry import converter
from trtcompile.network.tensor import Tensor
from trtcompile.target.library import (
    trt,
)


@converter(ops.update_cache)
def update_cache(cache: Tensor, new: Tensor, start: Tensor) -> Tensor:
    # TensorRT drops what lies past the end, and so all of a write that starts outside the cache.
    starts = bounded((start, cache.shape[2])).to(torch.int32).reshape((1,)).expand(cache.shape[:1])
    linear = trt.KVCacheMode.LINEAR
    return cache.net.layer(
        "kv_cache_update", cache, new.to(cache.dtype), starts, linear, shape=cache.shape
    )
