"""Tells the user's code from torch's and ours, so that a message can point at the user's line."""

import contextlib
import inspect
import warnings
from pathlib import Path

import torch

from trtcompile.errors import TrtCompileWarning

_NOT_THE_USERS = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parent}/",
    contextlib.__file__,
)


def is_users(path: str) -> bool:
    return not path.startswith(_NOT_THE_USERS)


def warn(message: str) -> None:
    """Issues a `TrtCompileWarning` at the innermost line of the user's code."""
    frame, level = inspect.currentframe(), 1
    while frame and not is_users(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TrtCompileWarning, stacklevel=level)
