"""The bindings of the selected TensorRT, and exceptions for the errors that it only logs."""

import functools
import logging
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtcompile.errors import TensorRTError
from trtcompile.target.selection import Library, selection

log = logging.getLogger("trtcompile.tensorrt")


class _Bindings:
    """Stands for the `tensorrt` module, so that importing trtcompile selects no library yet."""

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(selection().module, name))
        return value


trt: Any = _Bindings()

#: The types that an engine can hold, with their names in the bindings.
DTYPES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "fp8",
    torch.int64: "int64",
    torch.int32: "int32",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.bool: "bool",
}


def library() -> Library:
    return selection().library


def trt_dtype(dtype: torch.dtype) -> Any:
    return getattr(trt, DTYPES[dtype])


def trt_weights(x: torch.Tensor, is_int4: bool) -> Any:
    """Borrows the memory of a dense tensor on the host. A byte holds two int4 values."""
    if is_int4:
        return trt.Weights(trt.int4, x.data_ptr(), 2 * x.numel())
    return trt.Weights(trt_dtype(x.dtype), x.data_ptr(), x.numel())


@functools.cache
def torch_dtype(theirs: Any) -> torch.dtype | None:
    return next((ours for ours in DTYPES if trt_dtype(ours) == theirs), None)


def value_dtype(theirs: Any) -> torch.dtype | None:
    """For a tensor inside a network. torch computes nothing in int4, so int8 holds those values."""
    return torch.int8 if theirs == trt.int4 else torch_dtype(theirs)


def named_gpus() -> dict[str, Any]:
    """The compute capabilities that a build can name, as in "8.6". Standard TensorRT has none."""
    members = trt.ComputeCapability.__members__ if library().is_rtx else {}
    return {
        f"{name[2:-1]}.{name[-1]}" if name.startswith("SM") else name.lower(): member
        for name, member in members.items()
        if name != "NONE"
    }


class _Listeners(threading.local):
    errors: list[str] | None = None
    transcript: list[str] | None = None


_listeners = _Listeners()


@functools.cache
def logger() -> Any:
    """Forwards to `logging`, and hands each thread's errors to `checked`."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if _listeners.transcript is not None:
                _listeners.transcript.append(f"[{severity.name}] {message}")
            # Standard TensorRT reports as an error each kernel that it could not time, and goes on.
            if int(severity) > int(trt.ILogger.ERROR) or "Skipping tactic" in message:
                is_warning = int(severity) <= int(trt.ILogger.WARNING)
                log.log(logging.INFO if is_warning else logging.DEBUG, message)
            elif _listeners.errors is None:
                log.error(message)
            else:
                log.debug(message)
                _listeners.errors.append(message)

    return Logger()


@contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects all that TensorRT logs in the block, whatever the level of the logger."""
    _listeners.transcript = []
    try:
        yield _listeners.transcript
    finally:
        _listeners.transcript = None


def is_transcribing() -> bool:
    return _listeners.transcript is not None


def transcribe(lines: Iterable[str]) -> None:
    """Adds to this thread's transcript what TensorRT logged in another process."""
    if _listeners.transcript is not None:
        _listeners.transcript.extend(lines)


@contextmanager
def checked(action: str) -> Iterator[None]:
    """Raises the first error that TensorRT logs in the block; many calls signal no other way."""
    outer = _listeners.errors
    errors: list[str] = []
    _listeners.errors = errors
    try:
        yield
    except Exception as error:
        if errors:  # the exception is only a consequence, such as using a layer that is None
            raise TensorRTError(f"TensorRT could not {action}: {errors[0]}") from error
        raise
    finally:
        _listeners.errors = outer
    if errors:
        raise TensorRTError(f"TensorRT could not {action}: {errors[0]}")
