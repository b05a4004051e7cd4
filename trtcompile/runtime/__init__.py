"""Runs compiled models. The names here are those that Torch-TensorRT's `runtime` has."""

import contextlib

from trtcompile.profiles.pinning import optimization_profile

__all__ = ["enable_cudagraphs", "optimization_profile", "set_cudagraphs_mode"]

#: The option `cuda_graphs` decides, and no result depends on it.
enable_cudagraphs = contextlib.nullcontext


def set_cudagraphs_mode(mode: bool) -> None:
    """Does nothing, for the same reason."""
