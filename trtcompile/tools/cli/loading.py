"""Loads the saved model that `check` or `bench` runs."""

from typing import Any

import torch

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.runtime.module import CompiledModule


def load_on_gpu(arguments: Any, **options: Any) -> CompiledModule:
    device = f"cuda:{arguments.device}" if arguments.device.isdecimal() else arguments.device
    if not torch.cuda.is_available():
        raise TrtCompileError(
            "Engines run only on a GPU, and torch finds none. See `trtcompile doctor`."
        )
    if not device.startswith("cuda"):
        raise TrtCompileError(f"Engines run only on a GPU, such as cuda:0, not on {device!r}.")
    return trtcompile.load(
        arguments.model,
        device=device,
        runtime=arguments.runtime,
        weights=arguments.weights,
        **options,
    )
