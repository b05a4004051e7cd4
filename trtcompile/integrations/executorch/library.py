"""Loads the C++ backend into ExecuTorch's Python runtime, which has no way to set its options."""

import ctypes
import importlib
import os
from collections.abc import Callable
from pathlib import Path

from trtcompile.errors import TrtCompileError
from trtcompile.target.library import library


def load_backend(path: str | os.PathLike, **options: bool | int | str) -> Callable[..., None]:
    """Registers the backend in libtrtcompile_executorch.so, and sets these options for the process.

    Returns a function that sets options again, such as `profile` between two calls.
    """
    library()  # the backend then finds TensorRT by its bare name
    importlib.import_module("executorch.runtime")
    try:
        backend = ctypes.CDLL(str(Path(path).absolute()))
        backend.trtcompile_executorch_provide_cuda_allocator()
    except (OSError, AttributeError) as error:
        raise TrtCompileError(
            f"Cannot load the backend: {error}. Build it with -DTRTCOMPILE_EXECUTORCH=ON."
        ) from None

    def set_options(**options: bool | int | str) -> None:
        for name, value in options.items():
            if not _set_option(backend, name, value):
                raise TrtCompileError(
                    f"The backend does not take {name}={value!r}. It takes the bools cuda_graphs, "
                    "share_scratch, specialize_kernels and warm_up, the ints device and "
                    "max_cuda_graphs, the path tensorrt, and a profile's name or index."
                )

    set_options(**options)
    return set_options


def _set_option(backend: ctypes.CDLL, name: str, value: object) -> bool:
    """Whether the backend took it."""
    if isinstance(value, str | os.PathLike):
        text, number = os.fsencode(value), 0
    elif isinstance(value, int) and abs(value) < 2**31:
        text, number = None, value
    else:
        return False
    is_bool = ctypes.c_bool(isinstance(value, bool))
    return backend.trtcompile_executorch_set_option(name.encode(), text, number, is_bool) == 0
