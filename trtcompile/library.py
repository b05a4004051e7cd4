"""Loads TensorRT, standard or RTX, and turns the errors that it logs into exceptions."""

import importlib
import importlib.util
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from trtcompile.errors import TensorRTError, TrtCompileError

log = logging.getLogger("trtcompile.tensorrt")


def _import_tensorrt() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    raise TrtCompileError("TensorRT is not installed. Run: pip install 'tensorrt-rtx>=1.6,<1.7'")


trt = _import_tensorrt()

#: RTX builds without a GPU and compiles its kernels when a context is created.
IS_RTX = hasattr(trt, "ComputeCapability")
VERSION = f"{'TensorRT-RTX' if IS_RTX else 'TensorRT'} {trt.__version__}"

#: The targets that can be named, as in "8.6". Standard TensorRT builds for the GPU at hand.
COMPUTE_CAPABILITIES = {
    f"{name[2:-1]}.{name[-1]}" if name.startswith("SM") else name.lower(): member
    for name, member in (trt.ComputeCapability.__members__ if IS_RTX else {}).items()
    if name != "NONE"
}

TRT_DTYPES = {
    torch.float32: trt.float32,
    torch.float16: trt.float16,
    torch.bfloat16: trt.bfloat16,
    torch.float8_e4m3fn: trt.fp8,
    torch.int64: trt.int64,
    torch.int32: trt.int32,
    torch.int8: trt.int8,
    torch.uint8: trt.uint8,
    torch.bool: trt.bool,
}
TORCH_DTYPES = {theirs: ours for ours, theirs in TRT_DTYPES.items()}


class _Logger(trt.ILogger):  # type: ignore[name-defined]
    """Forwards to `logging`, and keeps each thread's errors for `checked`."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.local()

    def log(self, severity: Any, message: str) -> None:
        errors = getattr(self.thread, "errors", None)
        if (lines := getattr(self.thread, "transcript", None)) is not None:
            lines.append(f"[{severity.name}] {message}")
        if int(severity) > int(trt.ILogger.ERROR):
            log.log(logging.INFO if severity == trt.ILogger.WARNING else logging.DEBUG, message)
        elif errors is None:
            log.error(message)
        else:
            log.debug(message)
            errors.append(message)


LOGGER = _Logger()


@contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects all that TensorRT logs in the block, whatever the level of the logger."""
    LOGGER.thread.transcript = []
    try:
        yield LOGGER.thread.transcript
    finally:
        LOGGER.thread.transcript = None


@contextmanager
def checked(action: str) -> Iterator[None]:
    """Raises the first error that TensorRT logs in the block; many calls signal no other way."""
    outer = getattr(LOGGER.thread, "errors", None)
    errors: list[str] = []
    LOGGER.thread.errors = errors
    try:
        yield
    except Exception as error:
        if errors:  # the exception is only a consequence, such as using a layer that is None
            raise TensorRTError(f"TensorRT could not {action}: {errors[0]}") from error
        raise
    finally:
        LOGGER.thread.errors = outer
    if errors:
        raise TensorRTError(f"TensorRT could not {action}: {errors[0]}")
