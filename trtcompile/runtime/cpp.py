"""Glue between the engine protocol and the C++ runtime."""

from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.options import Options
from trtcompile.runtime.spec import EngineSpec, Executor


def obstacle() -> str | None:
    """Why the C++ runtime cannot be used, if it cannot."""
    return "the C++ extension was not built"


def workspace(device: torch.device) -> Any:
    raise TrtCompileError(obstacle())


def executor(
    spec: EngineSpec, plan: bytes, kernels: bytes, options: Options, workspace: Any
) -> Executor:
    raise TrtCompileError(obstacle())
