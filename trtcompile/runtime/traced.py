"""Lets a compiled module be called from code that Dynamo is tracing."""

from collections.abc import Callable
from typing import Any

import torch


def call_while_tracing(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return torch.compiler.disable(forward)(*args, **kwargs)
