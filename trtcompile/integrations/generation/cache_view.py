"""Shows the model a cache that looks like transformers' own for a left-padded batch.

Slot i of a row holds its token i, so rows end at different slots. The model gets each row rotated
until its last token is in the last slot of the span, and so needs to know nothing about that.
Lowering then moves the rotation from the keys and values to the attention mask.

A call writes all its tokens to every row, and TensorRT requires each write to fit the cache. So
rows have spare slots past `max_length`, which take the writes of idle rows and are never read.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

from trtcompile.artifact.ops import rotate_rows, update_rows

#: By the start of a tensor's name, where a layer of transformers' cache keeps such tensors.
RECURRENT = {"conv": "conv_states", "recurrent": "recurrent_states"}
#: The classes of cache layers whose whole state `tensors_of` finds.
_KNOWN = {DynamicLayer.__name__, DynamicSlidingWindowLayer.__name__, "DummyLayer"} | {
    f"LinearAttention{kind}Layer" for kind in ("", "AndFullAttention", "AndSlidingWindowAttention")
}


def tensors_of(cache: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """What one of transformers' caches holds, under the names that the step gives its inputs."""
    for index, layer in enumerate(cache.layers):
        if type(layer).__name__ not in _KNOWN:
            raise NotImplementedError(f"its cache has a {type(layer).__name__}")
        if getattr(layer, "keys", None) is not None:
            yield from ((f"keys_{index}", layer.keys), (f"values_{index}", layer.values))
        for kind, attribute in RECURRENT.items():
            states = getattr(layer, attribute, {}).items()
            yield from ((f"{kind}_{index}_{i}", x) for i, x in states if x is not None)


def emptied(cache: Any) -> list[Any]:
    """The layers of a cache that has seen tokens, without their tensors."""
    layers = copy.deepcopy(cache.layers)
    for layer in layers:
        for name, value in vars(layer).items():
            if torch.is_tensor(value):
                setattr(layer, name, None)
            elif name in RECURRENT.values():
                setattr(layer, name, dict.fromkeys(value))
    return layers


class CacheView(Cache):
    """The cache for one step. It mutates no tensor: `results` gives their new values."""

    def __init__(
        self,
        layers: list[Any],
        tensors: Mapping[str, torch.Tensor],
        padding: torch.Tensor,
        ends: torch.Tensor,
        tokens: int,
        span: int,
    ) -> None:
        """For each row, `padding` counts its pad tokens and `ends` is its length after the step."""
        super().__init__(layers=copy.deepcopy(layers))
        self._tensors, self._padding, self._ends = tensors, padding, ends
        self._tokens, self._span = tokens, span
        self._is_active = padding < self._tokens
        starts = (ends - self._tokens + padding).clamp(min=0)
        slots = next((x.shape[2] for name, x in tensors.items() if name.startswith("keys")), 0)
        self._starts = torch.where(self._is_active, starts, slots - self._tokens)
        self._written: dict[str, torch.Tensor] = {}
        for name, states, key in self._recurrent():  # a new sequence starts from zeros
            states[key] = torch.where(_by_row(starts > 0, tensors[name]), tensors[name], 0)
        for layer in self.layers:
            if hasattr(layer, "cumulative_length_linear"):  # models add to it in place
                layer.cumulative_length_linear = ends.new_zeros(())

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._append(f"keys_{layer_idx}", keys), self._append(f"values_{layer_idx}", values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._span - self._tokens

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self._span, 0

    def results(self) -> dict[str, torch.Tensor]:
        found = dict(self._written)
        for name, states, key in self._recurrent():
            old = self._tensors[name]
            found[name] = torch.where(_by_row(self._is_active, old), states[key], old)
        return found

    def _append(self, name: str, new: torch.Tensor) -> torch.Tensor:
        """The padding moves behind the new tokens, into slots that nothing reads yet."""
        if name in self._written:
            raise NotImplementedError("it writes to a layer of its cache twice in one call")
        new = rotate_rows(new, self._padding, 2)
        self._written[name] = cache = update_rows(self._tensors[name], new, self._starts)
        return rotate_rows(cache[:, :, : self._span], self._ends, 2)

    def _recurrent(self) -> Iterator[tuple[str, dict[int, Any], int]]:
        for name in self._tensors:
            kind, *place = name.split("_")
            if kind in RECURRENT:
                yield name, getattr(self.layers[int(place[0])], RECURRENT[kind]), int(place[1])


def _by_row(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return flags.view(-1, *[1] * (like.ndim - 1))
