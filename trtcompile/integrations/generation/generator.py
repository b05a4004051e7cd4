"""`Generator`: a model of the original's class, with engines in place of its weights."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import Cache
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from trtcompile.artifact.report import Report
from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.integrations.generation import requests
from trtcompile.integrations.generation.decoder import Decoder
from trtcompile.integrations.generation.rows import Rows
from trtcompile.integrations.generation.sampling import sample
from trtcompile.integrations.generation.shapes import StepShape
from trtcompile.integrations.model_facts import cache_argument, vocabulary_size
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.saving import save

SUFFIX = ".trtc"


class _Beams(Cache):
    """Stands for the rows in transformers' loops, which tell it how to reorder them."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(layers=[])
        self._rows = rows

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._rows.reorder(beam_idx)


class Generator:
    """A mixin for a transformers class, whose own `generate()` then drives the engines."""

    config: Any
    generation_config: Any
    main_input_name: str
    #: The compiled "step", and the "encoder" and the "projections" of an encoder-decoder.
    parts: dict[str, CompiledModule]
    _cache_name: str
    _lock: threading.RLock
    _is_generating: bool
    #: The lengths of the prompts of the request in progress.
    _counts: list[int]

    @classmethod
    def of(cls, kind: Any, config: Any, settings: Any, parts: Mapping[str, CompiledModule]) -> Any:
        """The model's modules are kept without their tensors, since some `generate()` read them."""
        with torch.device("meta"):
            self = kind(copy.deepcopy(config)).eval()
        for module in self.modules():
            tensors = (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
            for name, _ in tensors:
                setattr(module, name, None)
        self.config.architectures = [kind.__name__]
        self._cache_name, self._lock = cache_argument(self), threading.RLock()
        self.__class__ = _joined(kind)
        self.generation_config, self.parts = copy.deepcopy(settings), dict(parts)
        self.generation_config.cache_implementation = None
        self._is_generating = False
        self._place()
        return self

    # The step call

    def step(self, input_ids: Any, rows: Any = None) -> torch.Tensor:
        """Appends `input_ids[i]` to row `rows[i]`, and returns the logits of each one's next token.

        `input_ids` is a [rows, tokens] tensor, or lists of any lengths. `rows` defaults to 0, 1...
        """
        with self._turn():
            return self._decoder.step(input_ids, rows)

    def encode(self, inputs: torch.Tensor, rows: Any = None, attention_mask: Any = None) -> None:
        """Runs the encoder on text or audio features, for free rows to attend to."""
        if not self._decoder.has_encoder:
            raise TrtCompileError(f"{type(self).__name__} has no encoder. Call step() alone.")
        with self._turn():
            hidden = self._encoded(inputs, attention_mask)
            rows = self._decoder.named(range(len(hidden)) if rows is None else rows, len(hidden))
            self._decoder.set_source(hidden, attention_mask, rows)

    def release(self, rows: Any = None) -> None:
        """Frees these rows, or all, for new sequences."""
        with self._turn():
            every = range(self.max_batch_size)
            self._decoder.rows.release(every if rows is None else self._decoder.named(rows))

    @property
    def lengths(self) -> list[int]:
        """How many tokens each row holds."""
        return list(self._decoder.rows.lengths)

    @property
    def max_batch_size(self) -> int:
        return self._decoder.rows.count

    @property
    def max_length(self) -> int:
        return self._decoder.rows.max_length

    @property
    def report(self) -> Report:
        """That of the compiled step."""
        return self.parts["step"].report

    def warmup(self) -> None:
        """Prepares every shape, so that no request waits for a compiler. It changes no row."""
        for part in self.parts.values():
            part.warmup()
        with self._turn():
            self._decoder.rows.rehearse()

    # What a transformers model has

    def __repr__(self) -> str:
        """Some of the original's modules cannot describe themselves without their weights."""
        limits = f"max_batch_size={self.max_batch_size}, max_length={self.max_length}"
        return f"{type(self).__name__}(compiled, {limits}, device={self.device})"

    @property
    def device(self) -> torch.device:
        return self.parts["step"].placement.device

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype

    def save_pretrained(
        self, folder: str | os.PathLike, *, external_data: bool = False, weights: bool = True
    ) -> None:
        """Writes the engines and the configuration, for `trtcompile.load_generator`."""
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name, part in self.parts.items():
                save(
                    part, Path(folder, name + SUFFIX), external_data=external_data, weights=weights
                )
            self.config.to_json_file(Path(folder, "config.json"))
            self.generation_config.to_json_file(Path(folder, "generation_config.json"))
        except (OSError, TypeError) as error:
            raise TrtCompileError(f"Cannot save to the folder {folder!r}: {error}") from error

    def refit(self, weights: Any) -> None:
        """As for a compiled module. It takes effect between two requests or two steps."""
        self._refit(weights, whole=isinstance(weights, nn.Module))

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> None:
        self._refit(state_dict, whole=strict)

    def _refit(self, weights: Any, whole: bool) -> None:
        with contextlib.ExitStack() as held, contextlib.ExitStack() as refits:
            for part in self.parts.values():
                refits.enter_context(part.refitting(weights, whole=whole))
            held.enter_context(self._lock)  # until all parts have changed

    def get_encoder(self, modality: str | None = None) -> Any:
        return _Encoder(self._encoded, self.main_input_name) if self._decoder.has_encoder else self

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        input_features: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> Any:
        """The logits of the last `logits_to_keep` tokens, or of all. Each of those takes a step."""
        arguments = {"attention_mask": attention_mask, "encoder_outputs": encoder_outputs}
        arguments["decoder_attention_mask"] = decoder_attention_mask
        ids = decoder_input_ids if self._decoder.has_encoder else input_ids
        if isinstance(others.get(self._cache_name), _Beams):
            return CausalLMOutput(logits=self._next_logits(ids)[:, None])
        requests.check_arguments(others, self._decoder)
        if self._decoder.has_encoder and encoder_outputs is None:
            source = input_ids if input_features is None else input_features
            arguments["encoder_outputs"] = (self._encoded(source, attention_mask),)
        with self._request(ids, arguments, 0):
            counts, width = self._counts, ids.shape[1]
            if (kept := min(logits_to_keep or width, width)) > min(counts):
                raise TrtCompileError("Padding has no logits. Pass logits_to_keep, or no padding.")
            stop = width - kept + 1
            logits = [self._feed(ids[:, :stop], [count - kept + 1 for count in counts])]
            logits += [self._feed(ids[:, i : i + 1]) for i in range(stop, width)]
        return CausalLMOutput(logits=torch.stack(logits, 1))

    # The hooks of transformers' generate()

    def prepare_inputs_for_generation(
        self, input_ids: Any, cache: Any = None, past_key_values: Any = None, **kwargs: Any
    ) -> dict[str, Any]:
        """transformers takes this signature for a list of what `generate()` may be given."""
        kwargs |= {"cache": cache, "past_key_values": past_key_values}
        name = "decoder_input_ids" if self._decoder.has_encoder else "input_ids"
        return {name: input_ids, self._cache_name: kwargs[self._cache_name]}

    def _prepare_cache_for_generation(
        self, config: Any, arguments: dict[str, Any], mode: Any, *_: Any, **__: Any
    ) -> None:
        requests.check_settings(config, mode)
        requests.check_arguments(arguments, self._decoder)
        arguments[self._cache_name] = _Beams(self._decoder.rows)

    def _sample(
        self,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Any:
        given = (input_ids, logits_processor, stopping_criteria, generation_config)
        with self._request(input_ids, arguments, generation_config.max_length):
            if synced_gpus:
                result = super()._sample(*given, True, streamer, **arguments)  # type: ignore[misc]
                return self._without_cache(result)
            first = self._next_logits(input_ids)
            sampled = sample(first, self._feed, *given, streamer)
        if not generation_config.return_dict_in_generate:
            return sampled.sequences
        has_encoder = self._decoder.has_encoder
        kind = GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput
        return kind(**sampled._asdict())

    def _beam_search(self, input_ids: torch.Tensor, **arguments: Any) -> Any:
        config = arguments["generation_config"]
        # transformers reorders the cache only if it is told that there is one.
        arguments["use_cache"], config.prefill_chunk_size = True, None
        with self._request(input_ids, arguments, config.max_length):
            return self._without_cache(super()._beam_search(input_ids, **arguments))  # type: ignore[misc]

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Serves `.to()`, `.cuda()` and the like. Rows that move are released."""
        moved = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if moved.dtype != self.dtype:
            raise TrtCompileError(
                f"An engine's types are fixed. Convert to {moved.dtype} before compiling."
            )
        if moved.device != self.device:
            with self._lock:
                for part in self.parts.values():
                    part.to(moved.device)
                self._place()
        return self

    # Requests

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Grants the use of the cache, after the work of other threads and CUDA streams."""
        with self._lock, torch.no_grad():
            self._decoder.rows.follow_stream()
            yield

    @contextlib.contextmanager
    def _request(self, ids: Any, arguments: Mapping[str, Any], final_width: int) -> Iterator[None]:
        """Holds the rows for one request, which is checked whole before anything is written."""
        with self._turn():
            rows = self._decoder.rows
            if self._is_generating or any(rows.lengths) or any(rows.source_lengths):
                raise TrtCompileError(
                    "The cache is in use, by step() or by the generate() that made this call. "
                    "Call release() first, or load a second generator."
                )
            self._counts = requests.prompt_lengths(ids, arguments, self._decoder)
            new = max(final_width - ids.shape[1], 0)
            if max(self._counts) + new > self.max_length:
                raise ProfileError(
                    f"A prompt of {max(self._counts)} tokens and {new} new ones pass max_length, "
                    f"{self.max_length}. Shorten the prompt, lower max_new_tokens, or compile for "
                    "a greater max_length."
                )
            try:
                self._is_generating = True
                if self._decoder.has_encoder:
                    hidden, mask = arguments["encoder_outputs"][0], arguments.get("attention_mask")
                    self._decoder.set_source(hidden, mask, range(len(ids)))
                yield
            finally:
                self._is_generating = False
                self.release()

    def _next_logits(self, ids: torch.Tensor) -> torch.Tensor:
        """`ids` are the request's prompts, or else the sequences with one more token."""
        if self._decoder.rows.lengths[0]:
            return self._feed(ids[:, -1:])
        return self._feed(ids, self._counts)

    def _feed(self, ids: torch.Tensor, counts: list[int] | None = None) -> torch.Tensor:
        return self._decoder.rows.feed(ids.long(), counts or [1] * len(ids), range(len(ids)))

    def _encoded(self, source: Any, mask: Any) -> torch.Tensor:
        if not torch.is_tensor(source):
            raise TrtCompileError(f"The encoder needs {self.main_input_name}, as a tensor.")
        return self._decoder.encoded(source, mask)

    def _without_cache(self, result: Any) -> Any:
        if torch.is_tensor(result):
            return result
        return type(result)(**{name: x for name, x in result.items() if not isinstance(x, _Beams)})

    def _place(self) -> None:
        """Allocates the cache that the step's profiles declare."""
        step = self.parts["step"]
        table = step.profile_table
        corners = [table.corner(profile, "max") for profile in range(len(table.names))]
        shapes = [StepShape(ids[0], ids[1], filled[1]) for ids, _, filled, *_ in corners]
        layout: Any = {
            spec.name.split("'")[1]: (shape[1:], spec.dtype)
            for spec, shape in zip(table.inputs[3:], corners[0][3:], strict=True)
        }

        def run(ids: Any, padding: Any, filled: Any, cache: dict[str, Any]) -> torch.Tensor:
            inputs = (ids, padding, filled, *cache.values())
            return step.run_alike((ids.shape, filled.shape), inputs)

        rows = Rows(run, shapes, layout, self.device)
        self._decoder = Decoder(rows, self.parts, vocabulary_size(self.config))


class _Encoder(nn.Module):
    def __init__(self, encode: Callable[[Any, Any], torch.Tensor], name: str) -> None:
        super().__init__()
        self._encode, self.main_input_name = encode, name

    def forward(self, inputs: Any = None, attention_mask: Any = None, **named: Any) -> Any:
        source = named.get(self.main_input_name, inputs)
        return BaseModelOutput(self._encode(source, attention_mask))


@functools.cache
def _joined(kind: type) -> type:
    """It keeps the name, by which pipelines know what a model can do."""
    return type(kind.__name__, (Generator, kind), {"__module__": kind.__module__})
