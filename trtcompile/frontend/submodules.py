"""`compile_submodules`, for a model that cannot be traced whole."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from trtcompile.errors import TrtCompileError
from trtcompile.frontend.compile import compile
from trtcompile.frontend.recording import Call, declared, outermost, record
from trtcompile.frontend.replica import disposable
from trtcompile.options import Options
from trtcompile.runtime.module import CompiledModule

log = logging.getLogger(__name__)


def compile_submodules(
    model: nn.Module, calls: Iterable[Any], names: Iterable[str] | None = None, **options: Any
) -> dict[str, CompiledModule]:
    """Replaces submodules of `model` by compiled ones, and returns those by name.

    Each of `calls` is a call of the whole model: a tuple of arguments, a dict of keywords, or else
    the only argument. A submodule gets the range of shapes that it sees in them. Without `names`,
    the outermost submodules that have parameters and compile are taken.
    """
    Options.parse(options)
    if not isinstance(model, nn.Module):
        raise TrtCompileError(f"compile_submodules() takes an nn.Module, not a {type(model)}.")
    if isinstance(calls, torch.Tensor | Mapping):
        calls = [calls]
    examples = [_as_call(call) for call in calls] if isinstance(calls, Iterable) else []
    if not examples:
        raise TrtCompileError("compile_submodules() needs a list of example calls of the model.")
    try:
        seen = record(model, examples)
    except Exception as error:  # the model's own, of any kind
        raise TrtCompileError(
            "The model fails on an example call. Each is a tuple of arguments, a dict of keywords, "
            f"or else the only argument.\n{type(error).__name__}: {error}"
        ) from error
    names = [names] if isinstance(names, str) else names
    wanted = None if names is None else list(names)
    if unknown := [name for name in wanted or () if name not in seen]:
        raise TrtCompileError(
            f"The calls reach no submodule {unknown[0]!r} that has parameters. "
            f"The outermost are {', '.join(outermost(seen, bool))}."
        )
    compiled: dict[str, CompiledModule] = {}
    problems = []

    def attempt(name: str) -> bool:
        try:
            args, kwargs = declared(seen[name])
            fast = compile(model.get_submodule(name), args, kwarg_inputs=kwargs, **options)
            _try_in_place(model, name, fast, examples[0])
        except TrtCompileError as error:
            problems.append(f"Submodule {name!r} cannot be compiled in place. {error}")
            if wanted is not None:
                raise TrtCompileError(problems[-1]) from error
            log.info("%s", problems[-1])
            return False
        compiled[name] = fast
        return True

    if not outermost(seen if wanted is None else wanted, attempt):
        raise TrtCompileError(next(iter(problems), "The calls reach no submodule with parameters."))
    for name, fast in compiled.items():
        _replace(model, name, fast)
    return compiled


def _as_call(call: Any) -> Call:
    if isinstance(call, Mapping):
        return (), dict(call)
    return call if type(call) is tuple else (call,), {}


def _replace(model: nn.Module, name: str, new: nn.Module) -> None:
    """Under each name that the submodule has."""
    old = model.get_submodule(name)
    for path in [path for path, x in model.named_modules(remove_duplicate=False) if x is old]:
        model.set_submodule(path, new)


def _try_in_place(model: nn.Module, name: str, fast: CompiledModule, call: Call) -> None:
    """The rest of the model may use more of a submodule than its `forward`."""
    state = {key: x.clone() for key, x in fast.state_dict().items()}
    with disposable(model) as copied, torch.no_grad():
        old = copied.get_submodule(name)
        _replace(copied, name, fast)
        try:
            copied(*call[0], **call[1])
        except Exception as error:  # the model's own, of any kind
            raise TrtCompileError(f"The model then fails with {error!r}.") from error
        finally:
            _replace(copied, name, old)  # a replica may share modules that code names as globals
            fast.load_state_dict(state)
