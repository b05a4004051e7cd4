"""The few CUDA driver objects that the Python runtime needs, each freed with its owner."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from trtcompile.errors import TensorRTError

#: This one handle names another stream in each thread. 0 and 1 name the legacy default stream.
_PER_THREAD_STREAM = 2


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if result[0]:
        raise TensorRTError(f"The CUDA driver reported {result[0].name}.")
    return result[-1]


def free_with(owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
    """Calls `destroy(handle)` when the owner is collected."""
    finalizer = weakref.finalize(owner, _free, os.getpid(), destroy, handle)
    finalizer.atexit = False  # the driver may be gone by then


def _free(process: int, destroy: Callable[[Any], Any], handle: Any) -> None:
    if os.getpid() == process:
        with beside_captures():
            destroy(handle)


_holding_cuda: "weakref.WeakSet[Any]" = weakref.WeakSet()


def leak_in_forks(owner: object) -> None:
    """Keeps a forked child from freeing the owner, which would crash: CUDA ends at a fork."""
    _holding_cuda.add(owner)


def _leak_all() -> None:
    for owner in _holding_cuda:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_all)


@functools.cache
def primary_context(device: int) -> Any:
    """The context that torch uses on this device."""
    check(driver.cuInit(0))
    return check(driver.cuDevicePrimaryCtxRetain(check(driver.cuDeviceGet(device))))


def describe(device: torch.device) -> str:
    """The kind of GPU and its driver, on which the kernels of a plan depend."""
    version = check(driver.cuDriverGetVersion())
    return (
        f"{torch.cuda.get_device_name(device)} with CUDA {version // 1000}.{version % 1000 // 10}"
    )


class OnDevice:
    """Makes a device current in the block, also on a thread that has not used CUDA yet."""

    def __init__(self, device: int) -> None:
        self._context = primary_context(device)

    def __enter__(self) -> None:
        check(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *exception: object) -> None:
        check(driver.cuCtxPopCurrent())


@contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread allocate and synchronize without spoiling a capture that is under way."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = check(driver.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        check(driver.cuThreadExchangeStreamCaptureMode(before))


def is_default(stream: int) -> bool:
    return stream <= _PER_THREAD_STREAM


def is_capturing(stream: int) -> bool:
    return bool(check(driver.cuStreamIsCapturing(stream)))


def is_green(stream: int) -> bool:
    """Whether the stream is confined to some of the GPU's SMs, which a graph launch escapes."""
    return not is_default(stream) and bool(int(check(driver.cuStreamGetGreenCtx(stream))))


def copy(target: int, source: int, size: int, stream: int) -> None:
    if size:
        check(driver.cuMemcpyDtoDAsync(target, source, size, stream))


def clear_word(target: int, stream: int) -> None:
    """Unlike a kernel, this lets nothing overlap the work that is before it on the stream."""
    check(driver.cuMemsetD32Async(target, 0, 1, stream))


class Stream:
    """A stream of our own. Torch's come from a pool, so other threads may be using them."""

    def __init__(self) -> None:
        stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self.handle = int(stream)
        free_with(self, driver.cuStreamDestroy, stream)

    def synchronize(self) -> None:
        check(driver.cuStreamSynchronize(self.handle))


class Fence:
    """Orders work on one stream after the work marked on another, without blocking the host."""

    def __init__(self) -> None:
        self._event = check(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._stream: int | None = None
        free_with(self, driver.cuEventDestroy, self._event)

    def mark(self, stream: int) -> None:
        check(driver.cuEventRecord(self._event, stream))
        self._stream = stream

    def synchronize(self) -> None:
        check(driver.cuEventSynchronize(self._event))

    def wait(self, stream: int) -> None:
        if stream != self._stream or stream == _PER_THREAD_STREAM:
            check(driver.cuStreamWaitEvent(stream, self._event, 0))
