"""The `torch.compile` backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch import fx

from trtcompile.errors import TrtCompileError
from trtcompile.frontend.dynamo.request import Request
from trtcompile.frontend.dynamo.runner import Runner
from trtcompile.frontend.dynamo.weights import refresh

__all__ = ["backend", "refresh"]


def backend(
    module: fx.GraphModule,
    arguments: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Takes one graph from Dynamo. Its engines are built by the first call that needs them."""
    try:
        return Runner(module, arguments, Request(options or {}, mode)).run
    except TrtCompileError as error:
        kind, message = type(error), str(error)

    def refuse(*_: Any) -> NoReturn:
        raise kind(message)  # at the call, because Dynamo wraps what a backend raises

    return refuse
