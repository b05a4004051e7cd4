"""Makes a module or a program of whatever `compile` is given, or says why it cannot."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from trtcompile.errors import TrtCompileError


def as_model(given: Any) -> nn.Module | ExportedProgram:
    if isinstance(given, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise TrtCompileError(
            "compile() cannot read TorchScript. Pass the nn.Module that it was made from."
        )
    if isinstance(given, nn.DataParallel):  # an engine runs on one device
        return given.module
    if isinstance(given, nn.Module | ExportedProgram):
        return given
    if isinstance(given, type):
        raise TrtCompileError(f"compile() got the class {given.__name__}. Pass an instance of it.")
    if not callable(given):
        raise TrtCompileError(
            "compile() takes an nn.Module, a function, a method or an ExportedProgram, not a "
            f"{type(given).__name__}."
        )
    # Errors name a model by its class.
    module = type(getattr(given, "__qualname__", type(given).__name__), (nn.Module,), {})()
    module.forward = given if _has_signature(given) else lambda *args: given(*args)
    for name, used in _modules_of(given):
        module.add_module(f"{name}_" if hasattr(module, name) else name, used)
    return module


def _has_signature(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):
        return bool(inspect.signature(function))
    return False


def _modules_of(function: Any) -> Iterator[tuple[str, nn.Module]]:
    """Those that it is bound to or names. As submodules, their tensors are weights and buffers."""
    named: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        yield from _modules_of(function.func)
        named = {f"arg_{i}": x for i, x in enumerate(function.args)} | function.keywords
    elif inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # a variable of its closure is not yet assigned
            variables = inspect.getclosurevars(function)
            named = {**variables.globals, **variables.nonlocals}
    else:
        owner = getattr(function, "__self__", function)
        is_plain = not isinstance(owner, nn.Module) and not inspect.ismodule(owner)
        named = getattr(owner, "__dict__", {}) if is_plain else {"self": owner}
    yield from ((name, x) for name, x in named.items() if isinstance(x, nn.Module))
