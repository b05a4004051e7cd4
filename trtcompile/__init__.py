"""Compile PyTorch models to TensorRT engines with several optimization profiles."""

import importlib
from typing import TYPE_CHECKING, Any

from trtcompile import runtime as runtime
from trtcompile.errors import (
    OutOfRangeError,
    ProfileError,
    TrtCompileError,
    TrtCompileWarning,
    Unsupported,
)
from trtcompile.profiles.input import Input
from trtcompile.profiles.pinning import optimization_profile
from trtcompile.runtime import traced  # noqa: F401  (an exported program may call its operators)

if TYPE_CHECKING:
    from trtcompile.converters.registry import converter
    from trtcompile.frontend.compile import compile
    from trtcompile.frontend.dynamo import refresh
    from trtcompile.frontend.submodules import compile_submodules
    from trtcompile.integrations.generation import compile_generator, load_generator
    from trtcompile.integrations.huggingface import StaticCacheLM
    from trtcompile.runtime.saving import load, save
    from trtcompile.tools.advisor import ProfileAdvisor
    from trtcompile.tools.profiler import profile

__version__ = "0.2.0"

__all__ = [
    "Input",
    "OutOfRangeError",
    "ProfileAdvisor",
    "ProfileError",
    "StaticCacheLM",
    "TrtCompileError",
    "TrtCompileWarning",
    "Unsupported",
    "compile",
    "compile_generator",
    "compile_submodules",
    "converter",
    "load",
    "load_generator",
    "optimization_profile",
    "profile",
    "refresh",
    "save",
]

# Imported on first use, so that a program that only runs saved models never loads the compiler.
_LAZY = {
    "ProfileAdvisor": "tools.advisor",
    "StaticCacheLM": "integrations.huggingface",
    "compile": "frontend.compile",
    "compile_generator": "integrations.generation",
    "compile_submodules": "frontend.submodules",
    "converter": "converters.registry",
    "dynamo": "integrations.torch_tensorrt",
    "load": "runtime.saving",
    "load_generator": "integrations.generation",
    "profile": "tools.profiler",
    "refresh": "frontend.dynamo",
    "save": "runtime.saving",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'trtcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtcompile.{_LAZY[name]}"), name)
