"""Rules for attention, rotary embedding and the KV cache."""

import math

import torch
from torch import Tensor

from trtcompile.reference.rules import require, rule


@rule("ATTENTION_INPUT", "IAttentionInputLayer", fp32=True)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    causal_kind: str,
    norm_op: str,
) -> Tensor:
    require(key.shape == value.shape, "keys and values must have one shape")
    require(len(query) == len(key), "queries and keys must have one batch size")
    group = query.shape[1] // key.shape[1]
    require(query.shape[1] == group * key.shape[1], "query heads must be a multiple of key heads")
    scores = query @ key.repeat_interleave(group, 1).mT  # TensorRT applies no scale
    if causal_kind != "NONE":
        queries, keys = scores.shape[-2:]
        diagonal = keys - queries if causal_kind == "LOWER_RIGHT" else 0
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(diagonal)
    if mask is not None:
        mask = mask.expand_as(scores)
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if norm_op == "SOFTMAX":
        scores = scores.softmax(-1).masked_fill(scores.isneginf().all(-1, keepdim=True), 0)
    return scores @ value.repeat_interleave(group, 1)


@rule("ROTARY_EMBEDDING", "IRotaryEmbeddingLayer", fp32=True)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None,
    *,
    interleaved: bool,
    rotary_embedding_dim: int,
) -> Tensor:
    if positions is not None:
        require((positions >= 0).all(), "a position is negative")
        cos, sin = cos[positions], sin[positions]
    width = rotary_embedding_dim or x.shape[-1]
    expected = (x.shape[0], x.shape[2], width // 2)
    require(cos.shape == sin.shape == expected, f"cos and sin must have shape {list(expected)}")
    cos, sin = cos[:, None], sin[:, None]
    pairs, axis = ((width // 2, 2), -1) if interleaved else ((2, width // 2), -2)
    real, imaginary = x[..., :width].unflatten(-1, pairs).unbind(axis)
    rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    return torch.cat([rotated.flatten(-2), x[..., width:]], -1)


@rule("KV_CACHE_UPDATE", "IKVCacheUpdateLayer")
def kv_cache_update(cache: Tensor, update: Tensor, starts: Tensor) -> Tensor:
    batch, heads, capacity, width = cache.shape
    tokens = update.shape[2]
    require(
        update.shape == (batch, heads, tokens, width) and starts.shape == (batch,),
        "the update and the write indices must match the cache",
    )
    require(tokens <= capacity, "the update is longer than the cache")
    require((starts >= 0).all(), "a write index is negative")
    cache = cache.clone()
    for row, start in enumerate(starts.tolist()):
        slots = cache[row, :, start : start + tokens]  # what overflows is dropped
        slots.copy_(update[row, :, : slots.shape[1]])
    return cache
