"""Lets a compiled module be called from code that Dynamo is tracing."""

from collections.abc import Callable
from typing import Any

from trtcompile.torch_internals import hidden_from_dynamo


# Unlike torch.compiler.disable, this imports Dynamo only when called, and wraps only once.
@hidden_from_dynamo
def call_while_tracing(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Breaks the caller's graph: pins and profiles are then looked up at each call, not traced."""
    return forward(*args, **kwargs)
