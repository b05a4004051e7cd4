"""Gives back memory that allocators hold but nothing uses."""

import contextlib
import ctypes
import os

import torch

#: Only glibc has it.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if os.name == "posix" else None


def release_host_memory() -> None:
    """TensorRT's compilers leave free holes in the heap, which malloc would otherwise keep."""
    if _malloc_trim:
        _malloc_trim(0)


def release_device_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()


def make_room_or_raise(device: torch.device, error: Exception) -> None:
    """Raises `error`, unless torch has just given memory back to the driver: then try again.

    TensorRT allocates from the driver, and so fails where torch's cache holds all that is free.
    """
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):  # the error has spoilt the CUDA context
            before = torch.cuda.memory_reserved(device)
            if not torch.cuda.is_current_stream_capturing():
                torch.cuda.empty_cache()
            if torch.cuda.memory_reserved(device) < before:
                return
    raise error
