"""Gives a Hugging Face language model a static KV cache in a form that can be exported."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trtcompile.errors import TrtCompileError
from trtcompile.frontend.replica import replica
from trtcompile.integrations.logit_error import relative_error, rounding_bound
from trtcompile.integrations.model_facts import cache_argument, max_positions, vocabulary_size

#: The tokens in the prompt that the wrapper checks itself with, and the decode steps after it.
_PROMPT, _STEPS = 4, 2
#: That of TF32, which torch may use for float32.
_LEAST_EPS = 2**-10


class StaticCacheLM(nn.Module):
    """Wraps an unmodified causal language model, and holds its keys and values as buffers.

    Export cannot take a cache object as an input, so each call builds one around the buffers.
    A model that does not give its own logits with that cache is refused.
    """

    def __init__(self, model: nn.Module, max_length: int, batch_size: int = 1) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise TrtCompileError(
                f"StaticCacheLM takes a loaded model, not a {type(model).__name__}. "
                "Load one with AutoModelForCausalLM.from_pretrained()."
            )
        self.model = model
        self.max_length = max_length
        self.train(model.training)
        self._cache_name = cache_argument(model)
        device = next(model.parameters()).device
        with torch.no_grad(), replica(model) as copied:
            token = torch.zeros(1, 1, dtype=torch.int64, device=device)
            cache = getattr(copied.eval()(token, use_cache=True), self._cache_name, None)
        layers = getattr(cache, "layers", ())
        if not layers or any(getattr(layer, "keys", None) is None for layer in layers):
            raise TrtCompileError(
                f"{type(model).__name__} does not keep keys and values in every layer. "
                "StaticCacheLM takes a decoder-only transformer, from AutoModelForCausalLM."
            )
        self.layers = nn.ModuleList(nn.Module() for _ in layers)
        for ours, theirs in zip(self.layers, layers, strict=True):
            for name in ("keys", "values"):
                like = getattr(theirs, name)
                slots = like.new_zeros(batch_size, like.shape[1], max_length, like.shape[3])
                ours.register_buffer(name, slots, persistent=False)
        # Older releases of transformers read the position from this argument, not from the cache.
        self._takes_positions = "cache_position" in inspect.signature(model.forward).parameters
        # A model that counts positions in its mask would make one whose size depends on `start`.
        self._counts_in_mask = any(
            "attention_mask" in inspect.signature(module.forward).parameters
            for module in model.modules()
            if isinstance(module, nn.Embedding)
        )
        self._check()

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        """The logits of the token after `input_ids`, which take the positions from `start` on.

        `start` is a 0-d int64 tensor; 0 begins a new sequence. The caller must see to it that
        `start + input_ids.shape[1] <= max_length`.
        """
        from transformers.cache_utils import Cache, StaticLayer

        layers: list[Any] = []
        for state in self.layers:
            layer: Any = StaticLayer(self.max_length)
            layers.append(layer)
            layer.keys, layer.values = state.keys, state.values
            layer.dtype, layer.device = layer.keys.dtype, layer.keys.device
            layer.cumulative_length, layer.is_initialized = start.clone(), True
        options: dict[str, Any] = {self._cache_name: Cache(layers=layers), "use_cache": True}
        if self._takes_positions:
            options["cache_position"] = start + torch.arange(
                input_ids.shape[1], device=start.device
            )
        if self._counts_in_mask:
            positions = start + torch.arange(input_ids.shape[1], device=start.device)
            options["position_ids"] = positions[None]
            options["attention_mask"] = input_ids.new_ones(input_ids.shape[0], self.max_length)
        return self.model(input_ids, **options, logits_to_keep=1).logits[:, -1]

    @torch.no_grad()
    def _check(self) -> None:
        """Rounding can send a token to another expert, so only a repeated mismatch counts."""
        try:
            with replica(self) as copied:
                for seed in range(3):
                    if not (problem := _mismatch(copied.eval(), seed)):
                        return
        except Exception as error:
            raise self._refusal(f"the call fails ({type(error).__name__}: {error})") from error
        finally:
            for buffer in self.layers.buffers():
                buffer.zero_()
        raise self._refusal(problem)

    def _refusal(self, problem: str) -> TrtCompileError:
        from transformers import __version__

        return TrtCompileError(
            f"StaticCacheLM cannot run {type(self.model).__name__} with a cache of "
            f"{self.max_length} slots on transformers {__version__}: {problem}. Compile the model "
            "without a cache, or keep the cache in a module of your own."
        )


def _mismatch(wrapper: Any, seed: int) -> str:
    """Where the wrapper's logits differ from its model's by more than rounding, if anywhere."""
    bound = rounding_bound([*wrapper.parameters(), *wrapper.layers.buffers()], _LEAST_EPS)
    for where, actual, expected in _both_logits(wrapper, torch.Generator().manual_seed(seed)):
        if not (error := relative_error(actual, expected)) <= bound:
            return f"its logits differ from the model's own by {error:.0%} {where}"
    return ""


def _both_logits(
    wrapper: Any, generator: torch.Generator
) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Prefills and decodes at each end of the cache, with the wrapper and with the model alone."""
    model, keys = wrapper.model, wrapper.layers[0].keys
    name, vocabulary = cache_argument(model), vocabulary_size(model.config)
    end = min(wrapper.max_length, max_positions(model.config) or wrapper.max_length)
    count = min(_PROMPT + _STEPS, end)
    ids = torch.randint(vocabulary, (len(keys), count), generator=generator, device="cpu")
    ids, prompt = ids.to(keys.device), max(1, count - _STEPS)

    def steps(start: int, expected: torch.Tensor) -> Iterator[Any]:
        for first, last in itertools.pairwise([0, *range(prompt, count + 1)]):
            actual = wrapper(ids[:, first:last], torch.tensor(start + first, device=keys.device))
            yield f"at position {start + last - 1}", actual, expected[:, last - 1]

    for buffer in wrapper.layers.buffers():  # as an earlier sequence would leave them
        buffer.fill_(1)
    yield from steps(0, model(ids, use_cache=False).logits)
    if (start := end - count) < 2:
        return
    # Running the model up to the far end would be slow, so both caches get made-up entries instead.
    cache = getattr(model(ids[:, :1], use_cache=True), name)
    picks = torch.randint(count, (start - 1,), generator=generator, device="cpu")
    for index, state in enumerate(wrapper.layers):
        made_up = [buffer[:, :, picks.to(buffer.device)] for buffer in (state.keys, state.values)]
        # One old entry counts for many, so it shows if that is read after leaving the window.
        made_up[1][:, :, 0] *= min(start, 256)
        state.keys[:, :, 1:start], state.values[:, :, 1:start] = made_up
        cache.update(*made_up, index)
    yield from steps(start, model(ids, **{name: cache}, use_cache=True).logits)
