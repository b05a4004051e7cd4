"""Checks that a model can be served, and compiles its step and its encoder."""

import contextlib
import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.frontend.compile import compile
from trtcompile.frontend.export import Untraceable
from trtcompile.integrations.generation.adapting import adapted
from trtcompile.integrations.generation.decoder import source_shapes
from trtcompile.integrations.generation.generator import Generator
from trtcompile.integrations.generation.modules import Encoder, Projections, Step
from trtcompile.integrations.generation.prompts import step_calls
from trtcompile.integrations.generation.self_check import check_step, example_call
from trtcompile.integrations.generation.shapes import StepShape, default_shapes, parse_shapes
from trtcompile.integrations.model_facts import max_positions
from trtcompile.options import Options
from trtcompile.profiles.input import Input

_DEFAULT_LENGTH = 2048
#: The check needs a prompt and a few steps.
_MIN_LENGTH = 4
#: Other libraries' names for the two limits.
_MEANT = {
    "batch_size": "max_batch_size",
    "max_seq_len": "max_length",
    "max_cache_len": "max_length",
    "max_new_tokens": "max_length, which counts the prompt too",
}


@torch.inference_mode(False)
@torch.no_grad()
def build(model: Any, max_rows: Any, max_length: Any, given: Any, options: Any) -> Generator:
    if wrong := sorted(options.keys() & _MEANT.keys()):
        raise TrtCompileError(f"compile_generator() takes no {wrong[0]}. Use {_MEANT[wrong[0]]}.")
    settings = Options.parse({k: x for k, x in options.items() if k != "calibration_calls"})
    is_model = isinstance(model, transformers.PreTrainedModel) and not isinstance(model, Generator)
    if not is_model or not model.can_generate():
        raise TrtCompileError(
            f"compile_generator() takes a transformers model that can generate, not a "
            f"{type(model).__name__}. Load it with a class such as AutoModelForCausalLM."
        )
    max_rows, max_length = _limits(model, max_rows, max_length)
    if given is None:
        shapes = default_shapes(max_rows, max_length)
    else:
        shapes = parse_shapes(given, max_rows, max_length)
    with _refusing(model, Exception):  # the model's own, of any kind
        copied = adapted(model, max_length)
        example = example_call(model, torch.Generator().manual_seed(0))
        step = Step(copied, example)
        check_step(model, max_length)
    # A CUDA graph is tied to the cache's addresses. So a shape needs one for each row that it can
    # start at, and one for the tensors that warmup() makes up.
    graphs = sum((max_rows - shape.rows + 1) + 1 for shape in shapes)
    options = {"max_cuda_graphs": graphs, "max_variant_bytes": 0} | options
    if settings.activation_dtype:
        prompts = options.get("calibration_calls")
        options["calibration_calls"] = step_calls(prompts, step, shapes)
    parts: dict[str, Any] = {"step": (step, _step_inputs(step, shapes))}
    if model.config.is_encoder_decoder:
        source, hidden = _source_inputs(example[model.main_input_name], step.encoded, shapes)
        parts |= {
            "encoder": (Encoder(copied), source),
            "projections": (Projections(copied), hidden),
        }
    with _refusing(model, Untraceable, ProfileError):
        compiled = {
            name: compile(module.eval(), inputs, **_for_part(options, name))
            for name, (module, inputs) in parts.items()
        }
    config = copy.deepcopy(model.config)
    config.dtype = model.dtype
    return Generator.of(type(model), config, model.generation_config, compiled)


def _limits(model: Any, max_rows: Any, max_length: Any) -> tuple[int, int]:
    positions = max_positions(model.config)
    if max_length is None:
        max_length = min(_DEFAULT_LENGTH, positions or _DEFAULT_LENGTH)
    given = (("max_batch_size", max_rows, 1), ("max_length", max_length, _MIN_LENGTH))
    for name, value, least in given:
        if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
            raise TrtCompileError(f"{name} must be an integer of {least} or more, not {value!r}.")
    if positions and max_length > positions:
        raise TrtCompileError(
            f"max_length is {max_length}, but {type(model).__name__} has only {positions} "
            "positions. Give that many at most."
        )
    return int(max_rows), int(max_length)


@contextlib.contextmanager
def _refusing(model: Any, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except kinds as error:
        is_ours = isinstance(error, NotImplementedError)
        problem = error if is_ours else f"it fails on a static cache ({error!r})"
        raise TrtCompileError(
            f"compile_generator() cannot serve {type(model).__name__} on transformers "
            f"{transformers.__version__}: {problem}. torch.compile(model.forward, "
            "backend='trtcompile') takes any model."
        ) from error


def _declared(shapes: Mapping[str, Sequence[int]], dtype: torch.dtype) -> Input:
    """A fixed profile for each shape, which gets faster kernels than a range."""
    profiles = [{"name": name, "shape": tuple(shape)} for name, shape in shapes.items()]
    return Input(profiles=profiles, dtype=dtype, shared_dims={0: "rows"})


def _step_inputs(step: Step, shapes: Sequence[StepShape]) -> list[Any]:
    return [
        _declared({str(x): (x.rows, x.tokens) for x in shapes}, torch.int64),
        _declared({str(x): (x.rows,) for x in shapes}, torch.int64),
        _declared({str(x): (x.rows, x.span) for x in shapes}, torch.bool),
        {
            name: _declared({str(x): (x.rows, *shape) for x in shapes}, dtype)
            for name, (shape, dtype) in step.layout(shapes).items()
        },
    ]


def _source_inputs(
    source: torch.Tensor, hidden: torch.Tensor, shapes: Sequence[StepShape]
) -> tuple[list[Input], list[Input]]:
    """The inputs of the encoder, and of the projections."""
    if source.is_floating_point():
        heights = sorted({shape.rows for shape in shapes})
        features, states = (
            _declared({str(rows): (rows, *x.shape[1:]) for rows in heights}, x.dtype)
            for x in (source, hidden)
        )
        return [features], [states]
    sizes = {f"{rows}x{length}": (rows, length) for rows, length in source_shapes(shapes)}
    wide = {name: (*size, hidden.shape[2]) for name, size in sizes.items()}
    text = [_declared(sizes, torch.int64), _declared(sizes, torch.bool)]
    return text, [_declared(wide, hidden.dtype)]


def _for_part(options: dict[str, Any], name: str) -> dict[str, Any]:
    folder: str | os.PathLike | None = options.get("debug_dir")
    return options | {"debug_dir": Path(folder, name)} if folder else options
