"""Runs the step in PyTorch beside the model itself, to find the models that it would get wrong."""

from collections.abc import Iterator
from typing import Any

import torch

from trtcompile.integrations.generation.adapting import adapted, copy_of
from trtcompile.integrations.generation.decoder import Decoder
from trtcompile.integrations.generation.modules import Encoder, Projections, Step
from trtcompile.integrations.generation.rows import Rows
from trtcompile.integrations.generation.shapes import StepShape
from trtcompile.integrations.logit_error import relative_error, rounding_bound
from trtcompile.integrations.model_facts import cache_argument, vocabulary_size

#: The tokens of each row's prompt, which is fed in chunks of `_CHUNK`, and the steps after it.
_PROMPTS, _CHUNK, _STEPS = (6, 3), 4, 2
#: Much longer than the rows, so that a model shows it if it takes the span for a position.
_SPAN = 64
#: Attention's windows shrink to this, so that a few tokens pass them.
_WINDOW = 4


def example_call(model: Any, generator: torch.Generator, length: int = 1) -> dict[str, Any]:
    """For one row and one token. An encoder of text gets `length` tokens."""
    config, token = model.config, _tokens(model, 1, generator)
    if not config.is_encoder_decoder:
        return {"input_ids": token}
    if model.main_input_name == "input_ids":
        return {"input_ids": _tokens(model, length, generator), "decoder_input_ids": token}
    if not hasattr(config, "num_mel_bins"):
        raise NotImplementedError("its encoder takes neither text nor a fixed-size spectrogram")
    shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    features = torch.randn(shape, generator=generator, device="cpu").to(model.device, model.dtype)
    return {model.main_input_name: features, "decoder_input_ids": token}


def check_step(model: Any, max_length: int) -> None:
    """Rounding can send a token to another expert, so only a repeated mismatch counts."""
    model = copy_of(model)
    config = model.config.get_text_config(decoder=True)
    for name in ("sliding_window", "attention_chunk_size"):
        if _WINDOW < (getattr(config, name, None) or 0) < max_length:
            setattr(config, name, _WINDOW)
    least_eps = 2**-14 if model.device.type == "cpu" else 2**-10  # a GPU may use TF32
    bound = rounding_bound(model.parameters(), least_eps)
    for seed in range(3):
        pairs = _both_logits(model, max_length, torch.Generator().manual_seed(seed))
        error = torch.stack([relative_error(*pair) for pair in pairs]).max()
        if error <= bound:
            return
    raise NotImplementedError(
        f"with padded rows in a static cache, its logits differ from its own by {error:.1%}"
    )


def _tokens(model: Any, count: int, generator: torch.Generator) -> torch.Tensor:
    vocabulary = vocabulary_size(model.config)
    return torch.randint(vocabulary, (1, count), generator=generator, device="cpu").to(model.device)


def _both_logits(
    model: Any, max_length: int, generator: torch.Generator
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each row against the model on that row alone. The last row of the cache idles."""
    ours, span = adapted(model, max_length), min(_SPAN, max_length)
    step = Step(ours, example_call(model, generator))
    shapes = [StepShape(len(_PROMPTS) + 1, n, span) for n in (1, min(_CHUNK, span))]
    parts = {}
    if model.config.is_encoder_decoder:
        parts = {"encoder": Encoder(ours), "projections": Projections(ours)}
    rows = Rows(step, shapes, step.layout(shapes), model.device)
    decoder = Decoder(rows, parts, vocabulary_size(model.config))
    expected, fed = [], []
    for row, length in enumerate(min(n, span - _STEPS) for n in _PROMPTS):
        call: dict[str, Any] = {}
        if parts:
            source = example_call(model, generator, length)[model.main_input_name]
            decoder.set_source(decoder.encoded(source, None), None, [row])
            call["encoder_outputs"] = model.get_encoder()(source, return_dict=True)
        chunks = _tokens(model, length + _STEPS, generator).split([length, *[1] * _STEPS], 1)
        fed.append([chunk[0] for chunk in chunks])
        expected.append(list(_own_logits(model, chunks, call)))
    for tokens, logits in zip(zip(*fed, strict=True), zip(*expected, strict=True), strict=True):
        yield from zip(decoder.step(tokens, None), logits, strict=True)


def _own_logits(model: Any, chunks: Any, call: dict[str, Any]) -> Iterator[torch.Tensor]:
    ids = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    name = cache_argument(model)
    for chunk in chunks:
        output = model(**{ids: chunk}, **call, use_cache=True, return_dict=True)
        call = call | {name: output[name]}
        yield output.logits[0, -1]
