"""Intercepts device-wide synchronization, which would invalidate a CUDA graph capture."""

import sys
from collections.abc import Callable
from typing import Any

import torch

#: What `torch.cuda.synchronize` and `torch.accelerator.synchronize` look up at each call.
_SYNCHRONIZERS = {
    name: getattr(torch._C, name)
    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice")
    if hasattr(torch._C, name)
}
_SYNCHRONIZING = torch.cuda.synchronize.__code__, torch.accelerator.synchronize.__code__


def wrap_synchronization(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Sends each device-wide synchronization through `wrap(original)`."""
    for name, original in _SYNCHRONIZERS.items():
        setattr(torch._C, name, wrap(original))


def unwrap_synchronization() -> None:
    wrap_synchronization(lambda original: original)


def is_any_thread_synchronizing() -> bool:
    """Whether one is inside the original, or about to call it. A wrapper has a frame of its own."""
    return any(frame.f_code in _SYNCHRONIZING for frame in sys._current_frames().values())
