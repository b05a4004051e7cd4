"""Reads torch's state of tracing, and keeps one thread's trace from affecting the others."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch

_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_tracing_with_fakes() -> bool:
    """Unlike `torch.compiler.is_exporting`, this is about the calling thread only."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


@contextlib.contextmanager
def outside_tracing() -> Iterator[None]:
    """Ops run for real, and go unrecorded."""
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """Lets one thread trace at a time, Dynamo included, and hides its tracer from the others.

    Export patches `nn.Module.__call__` and `__getattr__`, `max` and `min`, and keeps its proxy mode
    in a global. Other threads' modules and symbolic sizes would otherwise be recorded in its graph.
    """
    from torch._dynamo.convert_frame import compile_lock
    from torch._export import non_strict_utils
    from torch.export import _trace
    from torch.fx._symbolic_trace import _Patcher

    tracer = threading.get_ident()

    def only_here(patched: Any, elsewhere: Any) -> Any:
        @functools.wraps(patched)
        def choose(*args: Any, **kwargs: Any) -> Any:
            return (patched if threading.get_ident() == tracer else elsewhere)(*args, **kwargs)

        return choose

    def patch_method(patcher: Any, cls: type, name: str, new_fn: Any, **flags: Any) -> None:
        original_patch_method(patcher, cls, name, only_here(new_fn, getattr(cls, name)), **flags)

    def builtin(*args: Any, real_callable: Any, tensor_callable: Any, **kwargs: Any) -> Any:
        return real_callable(*args, **kwargs)

    no_modes = torch._ops._ModeStackStateForPreDispatch()
    with compile_lock, contextlib.ExitStack() as cleanup:
        # A failed export prints its partial graph, which would bury our own message.
        vars(_trace)["print"] = only_here(lambda *args, **kwargs: None, print)
        cleanup.callback(vars(_trace).pop, "print", None)
        original_patch_method = _Patcher.patch_method
        cleanup.callback(setattr, _Patcher, "patch_method", original_patch_method)
        _Patcher.patch_method = patch_method  # type: ignore[assignment, method-assign]
        for owner, name, elsewhere in (
            (non_strict_utils, "_tensor_min_max", builtin),
            (torch._ops, "mode_stack_state_for_pre_dispatch", lambda: no_modes),
        ):
            cleanup.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, only_here(original, elsewhere))
        yield


@contextlib.contextmanager
def resetting_mode_flags() -> Iterator[None]:
    """Clears torch's global "in a dispatch mode" flags on exit, unless this thread is in one.

    Each mode restores the flags that it found, so modes that overlap in two threads leave them set
    for good. Dynamo then skips every frame.
    """
    try:
        yield
    finally:
        if not torch._C._len_torch_dispatch_stack():
            _python_dispatch._is_in_torch_dispatch_mode = False
            _python_dispatch._is_in_non_infra_torch_dispatch_mode = False
            _python_dispatch._is_in_any_mode_without_ignore_compile_internals = False
            _python_dispatch.set_is_in_mode_without_ignore_compile_internals(False)
