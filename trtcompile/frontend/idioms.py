"""Makes common Python traceable that export rejects, drops, or traces at one size only."""

import builtins
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from trtcompile.caller import is_users
from trtcompile.errors import TrtCompileError
from trtcompile.frontend.replica import global_scopes
from trtcompile.frontend.state import is_same_view
from trtcompile.torch_internals import FakeTensor

#: The parameter that tells each of these modules that its mask is causal.
_CAUSAL_HINTS = {nn.TransformerEncoder: "is_causal", nn.TransformerDecoder: "tgt_is_causal"}


@contextmanager
def overriding(name: str, attribute: Any) -> Iterator[None]:
    """Gives fake tensors this attribute in place of the one that they inherit."""
    setattr(FakeTensor, name, attribute)
    try:
        yield
    finally:
        delattr(FakeTensor, name)


@contextmanager
def tracing_data_attribute() -> Iterator[None]:
    """Export rejects a read of `x.data`, and silently drops an assignment to it."""
    inherited = inspect.getattr_static(torch.Tensor, "data")

    def read(x: torch.Tensor) -> torch.Tensor:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        return x.detach() if is_users(caller.f_code.co_filename) else inherited.__get__(x)

    def assign(x: torch.Tensor, new: torch.Tensor) -> None:
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        if not is_users(path := caller.f_code.co_filename):
            inherited.__set__(x, new)
        elif new is not x and not is_same_view(new, x):
            raise TrtCompileError(
                f"The model assigns to a tensor's .data at {path}:{caller.f_lineno}, which export "
                "cannot trace. Write x.data.copy_(new), or use the new tensor itself."
            )

    with overriding("data", property(read, assign)):
        yield


@contextmanager
def tracing_len(model: nn.Module) -> Iterator[None]:
    """Python makes an int of `len(x)`, which fixes the axis. So `len` is shadowed by a global."""

    def length(x: Any, /) -> Any:
        return x.shape[0] if isinstance(x, FakeTensor) and x.ndim else builtins.len(x)

    with ExitStack() as cleanup:
        for scope in global_scopes(model):
            if "len" not in scope:
                scope["len"] = length
                cleanup.callback(scope.pop, "len")
        yield


@contextmanager
def without_causal_detection(model: nn.Module) -> Iterator[None]:
    """Given no hint, a Transformer reads its mask's values. Given False, it just applies it."""
    with ExitStack() as cleanup:
        for module in model.modules():
            if hint := _CAUSAL_HINTS.get(type(module)):

                def hinted(module: nn.Module, args: Any, kwargs: Any, hint: str = hint) -> Any:
                    call = inspect.signature(module.forward).bind(*args, **kwargs)
                    call.arguments[hint] = bool(call.arguments.get(hint))
                    return call.args, call.kwargs

                cleanup.enter_context(module.register_forward_pre_hook(hinted, with_kwargs=True))
        yield
