"""Copies a model's Python objects but not its tensors, so that it can be run and left unchanged.

Export swaps a module's parameters for fake tensors, and `forward` stores what it likes in the
model. A replica takes both, while another thread may go on calling the original.
"""

import collections
import contextlib
import copy
import dis
import enum
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from trtcompile.artifact.structure import is_plain_class
from trtcompile.torch_internals import FakeTensor

#: The built-in types whose contents can be read and replaced, subclasses before their bases.
_CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque, CellType)
#: Tensors are handled apart, and the identity of the others matters.
_NEVER_COPIED = (torch.Tensor, type, enum.Enum, torch.jit.ScriptModule)


@contextlib.contextmanager
def replica(
    model: nn.Module, replace: Callable[[torch.Tensor], torch.Tensor] = lambda x: x
) -> Iterator[nn.Module]:
    """A copy of the model that holds `replace(x)` for each of its tensors `x`.

    Its hooks, closures and bound methods refer to the copy. What the model's code reaches as a
    global or through a class cannot be redirected, so that is used in place and restored on exit.
    """
    owned = _reachable([model])
    outside = _reachable(_named_by_code(owned.values()))
    containers = [(x, _contents(x)) for x in outside.values() if _container_type(x)]
    copier = _Copier(replace, in_place=outside)
    try:
        yield copier.copy(model)
    finally:
        for container, before in containers:
            # Of the rest, such as a library's registries, only what holds traced values is reset.
            if id(container) in owned or _gained_traced_values(container, outside):
                _fill(container, before)


def disposable(
    model: nn.Module, changing: Collection[str] = ()
) -> contextlib.AbstractContextManager[Any]:
    """A replica of the model, which shares only the parameters that are not `changing`."""
    written = {id(operator.attrgetter(name)(model)) for name in changing}
    return replica(
        model, lambda x: x if isinstance(x, nn.Parameter) and id(x) not in written else cloned(x)
    )


def global_scopes(model: nn.Module) -> list[dict[str, Any]]:
    """The globals of the functions that the model holds or names, except Python's and torch's."""
    owned = _reachable([model]).values()
    reached = [*owned, *_reachable(_named_by_code(owned)).values()]
    scopes = {id(x.__globals__): x.__globals__ for x in reached if type(x) is FunctionType}
    return [scope for scope in scopes.values() if not _is_library(scope.get("__name__", ""))]


def cloned(x: torch.Tensor) -> torch.Tensor:
    """A copy with memory of its own, which is a parameter if `x` is."""
    data = x.detach().clone()
    return nn.Parameter(data, x.requires_grad) if isinstance(x, nn.Parameter) else data


class _Copier:
    """Like `copy.deepcopy`, but it also follows closures, and shares what it does not know."""

    def __init__(self, replace: Callable[[torch.Tensor], Any], in_place: dict[int, Any]) -> None:
        self._replace, self._in_place = replace, in_place
        #: By the original's id. Each entry holds its original, so that the id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        #: Containers are filled from this queue, which resolves cycles and bounds the recursion.
        self._unfilled: list[tuple[Any, Any]] = []

    def copy(self, root: Any) -> Any:
        result = self._get(root)
        while self._unfilled:
            source, target = self._unfilled.pop()
            contents = _contents(source)
            # A key's hash may depend on attributes that its copy does not have yet.
            for i, x in enumerate(contents):
                is_key = isinstance(source, set) or (isinstance(source, dict) and i % 2 == 0)
                if not is_key or issubclass(type(x), nn.Module | torch.Tensor):
                    contents[i] = self._get(x)
            _fill(target, contents)
        return result

    def _get(self, x: Any) -> Any:
        if id(x) not in self._copies:
            self._copies[id(x)] = x, self._new(x)
        return self._copies[id(x)][1]

    def _new(self, x: Any) -> Any:
        if issubclass(type(x), torch.Tensor):
            return self._replace(x)
        if parts := _fixed_parts(x):
            copies = [self._get(part) for part in parts]
            is_same = all(a is b for a, b in zip(parts, copies, strict=True))
            new = x if is_same or (id(x) in self._in_place and callable(x)) else _rebuilt(x, copies)
        else:
            new = x if id(x) in self._in_place else _blank(x)
        if _container_type(x):
            self._unfilled.append((x, new))
        if _has_own_attributes(x):
            self._copies[id(vars(x))] = vars(x), vars(new)
            self._unfilled.append((vars(x), vars(new)))
        return new


def _reachable(roots: Iterable[Any]) -> dict[int, Any]:
    """By id, all that a copy of the roots would visit."""
    found, pending = {}, list(roots)
    while pending:
        if id(x := pending.pop()) not in found:
            found[id(x)] = x
            pending += _fixed_parts(x)
            pending += _contents(x) if _container_type(x) else ()
            pending += [vars(x)] if _has_own_attributes(x) else ()
    return found


def _named_by_code(objects: Iterable[Any]) -> Iterator[Any]:
    """The attributes of the objects' classes, and the globals of their methods and functions."""
    objects = list(objects)
    classes = {base for kind in set(map(type, objects)) for base in kind.__mro__}
    attributes = [
        value.fget if type(value) is property else getattr(value, "__func__", value)
        for kind in classes
        if not _is_library(kind.__module__)
        for name, value in list(vars(kind).items())
        if name != "__init__"  # it does not run again
    ]
    yield from attributes
    pending = [x for x in (*objects, *_reachable(attributes).values()) if type(x) is FunctionType]
    seen = set(pending)
    while pending:
        scope = (function := pending.pop()).__globals__
        if _is_library(scope.get("__name__", "")):
            continue
        for value in (scope[name] for name in _global_names(function.__code__) if name in scope):
            yield value
            if type(value) is FunctionType and value.__globals__ is scope and value not in seen:
                seen.add(value)
                pending.append(value)


@functools.lru_cache(maxsize=4096)
def _global_names(code: CodeType) -> frozenset[str]:
    names = {op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL"}
    return frozenset(names).union(
        *(_global_names(x) for x in code.co_consts if type(x) is CodeType)
    )


def _is_library(module: str) -> bool:
    """Whether this is a module of Python's or torch's own."""
    package = str(module).partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def _gained_traced_values(container: Any, known: dict[int, Any]) -> bool:
    values = _reachable(x for x in _contents(container) if id(x) not in known).values()
    return any(issubclass(type(x), FakeTensor | torch.SymInt) for x in values)


# Objects that cannot change: they are made anew from copies of their parts.


def _fixed_parts(x: Any) -> list[Any]:
    kind = type(x)
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return list(x)
    if kind is FunctionType:
        is_importable = getattr(sys.modules.get(x.__module__), "__dict__", {}).get(x.__name__) is x
        return [] if is_importable else [x.__defaults__, x.__closure__, x.__kwdefaults__]
    if kind is MethodType:
        return [x.__func__, x.__self__]
    if kind is BuiltinMethodType and _container_type(x.__self__):  # such as `outputs.append`
        return [x.__self__]
    if kind is functools.partial:
        return [x.func, x.args, *x.keywords.values()]
    if kind is weakref.ref and (target := x()) is not None:
        return [target]
    return []


def _rebuilt(x: Any, parts: list[Any]) -> Any:
    if isinstance(x, tuple):
        return tuple.__new__(type(x), parts)
    if isinstance(x, BuiltinMethodType):
        return getattr(parts[0], x.__name__)
    new: Any
    if isinstance(x, FunctionType):
        new = FunctionType(x.__code__, x.__globals__, x.__name__, parts[0], parts[1])
        new.__kwdefaults__ = parts[2]
    elif isinstance(x, functools.partial):
        new = functools.partial(
            parts[0], *parts[1], **dict(zip(x.keywords, parts[2:], strict=True))
        )
    else:
        return type(x)(*parts)
    vars(new).update(vars(x))
    return new


# Objects that can change: they are made blank, and filled later.


def _container_type(x: Any) -> Any:
    return _container_base(type(x))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _container_base(kind: type) -> type | None:
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def _has_own_attributes(x: Any) -> bool:
    return _is_copyable(type(x))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _is_copyable(kind: Any) -> bool:
    """Whether all of an instance's state is in its `__dict__` and items, and safe to duplicate.

    That leaves out locks, files, loggers, FX graphs, and whatever frees a resource when deleted.
    """
    if issubclass(kind, _NEVER_COPIED) or not kind.__dictoffset__:
        return False
    if issubclass(kind, nn.Module | SimpleNamespace):
        return True
    return not _is_library(kind.__module__) and is_plain_class(
        kind, _container_base(kind) or object
    )


def _blank(x: Any) -> Any:
    if type(x) is CellType:
        return CellType()
    if _has_own_attributes(x):
        base: Any = SimpleNamespace if isinstance(x, SimpleNamespace) else _container_type(x)
        return (base or object).__new__(type(x))
    return copy.copy(x) if _container_type(x) else x


def _contents(container: Any) -> list[Any]:
    """The items, as they are stored. For a dict, keys and values in turn."""
    base = _container_type(container)
    if base is CellType:
        return [] if container == CellType() else [container.cell_contents]
    if issubclass(base, dict):
        return [x for item in list(base.items(container)) for x in item]
    return list(base.__iter__(container))


def _fill(container: Any, contents: list[Any]) -> None:
    base = _container_type(container)
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    if base is CellType:
        if contents:
            (container.cell_contents,) = contents
        else:
            del container.cell_contents
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)
