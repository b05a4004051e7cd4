"""Compile PyTorch models to TensorRT engines with several optimization profiles."""

import importlib
from typing import TYPE_CHECKING, Any

from trtcompile.errors import ProfileError, TrtCompileError, TrtCompileWarning, Unsupported
from trtcompile.profiles.input import Input
from trtcompile.profiles.pinning import optimization_profile

if TYPE_CHECKING:
    from trtcompile.converters.registry import converter
    from trtcompile.diagnostics.advisor import ProfileAdvisor
    from trtcompile.diagnostics.profiler import profile
    from trtcompile.frontend.backend import refresh
    from trtcompile.frontend.compile import compile
    from trtcompile.frontend.huggingface import StaticCacheLM
    from trtcompile.storage.saved import load, save

__version__ = "0.1.0"

__all__ = [
    "Input",
    "ProfileAdvisor",
    "ProfileError",
    "StaticCacheLM",
    "TrtCompileError",
    "TrtCompileWarning",
    "Unsupported",
    "compile",
    "converter",
    "load",
    "optimization_profile",
    "profile",
    "refresh",
    "save",
]

# Imported on first use, so that a program that only runs saved models never loads the compiler.
_LAZY = {
    "ProfileAdvisor": "diagnostics.advisor",
    "StaticCacheLM": "frontend.huggingface",
    "compile": "frontend.compile",
    "converter": "converters.registry",
    "load": "storage.saved",
    "profile": "diagnostics.profiler",
    "refresh": "frontend.backend",
    "save": "storage.saved",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'trtcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"trtcompile.{_LAZY[name]}"), name)
