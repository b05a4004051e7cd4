"""Reads a generator from the folder that its `save_pretrained` wrote."""

import os
from pathlib import Path
from typing import Any

import transformers

from trtcompile.errors import TrtCompileError
from trtcompile.integrations.generation.generator import SUFFIX, Generator
from trtcompile.runtime.saving import load


def read(folder: Any, device: Any, options: dict[str, Any]) -> Generator:
    if not isinstance(folder, str | os.PathLike) or not Path(folder, f"step{SUFFIX}").is_file():
        raise TrtCompileError(
            f"{folder!r:.200} is not a folder with a step{SUFFIX}. load_generator() reads what a "
            "generator's save_pretrained() wrote."
        )
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        settings = transformers.GenerationConfig.from_pretrained(folder)
        kind = getattr(transformers, config.architectures[0])
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise TrtCompileError(
            f"The configuration in {folder} is damaged, or names a class that is not part of "
            f"transformers {transformers.__version__}: {error}"
        ) from error
    names = ("step", "encoder", "projections") if config.is_encoder_decoder else ("step",)
    parts = {name: load(Path(folder, name + SUFFIX), device=device, **options) for name in names}
    return Generator.of(kind, config, settings, parts)
