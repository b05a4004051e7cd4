"""Nested arguments and results. Extends torch's pytrees to classes that nobody has registered.

Registering such a class would change the process for good. Instead, a `TreeSpec` names it in the
context of one node type, `Instance`.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import pytree

LEAF = pytree.tree_structure(0)
_FIXED = (torch.dtype, torch.device, torch.layout, torch.memory_format, enum.Enum, type)
_NOT_ONLY_ATTRIBUTES = (
    torch.Tensor,
    nn.Module,
    FunctionType,
    torch.SymInt,
    torch.SymFloat,
    torch.SymBool,
)
_MAX_DEPTH = 64


class Record(collections.OrderedDict):
    """Stands in for a class of arguments or results. Fields are read by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        by_position = isinstance(key, int | slice)
        return tuple(self.values())[key] if by_position else super().__getitem__(key)


@dataclasses.dataclass(frozen=True)
class Instance:
    """The type of a node for an object that is nothing but its attributes, and its context."""

    cls: Any
    #: The attributes that are the node's children.
    fields: tuple[str, ...]
    #: The attributes that hold the device of the object's first tensor.
    devices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Fixed:
    """The type of a node for a constant that a graph cannot hold, and its context."""

    value: Any


def flatten(
    value: Any, is_leaf: Callable[[Any], bool] = lambda _: False, path: str = "", depth: int = 0
) -> tuple[list[tuple[str, Any]], pytree.TreeSpec]:
    """The leaves, each after its path, and the structure."""
    if depth > _MAX_DEPTH:
        raise TrtCompileError(f"{path[:60]}... contains itself. Use values without cycles.")
    kind: Any
    context: Any
    if is_leaf(value):
        return [(path, value)], LEAF
    if isinstance(value, _FIXED):
        return [], pytree.TreeSpec(Fixed, Fixed(value), [])
    if not pytree.tree_is_leaf(value):
        kind, context, children = _registered_children(value)
    elif is_rebuildable(type(value)):  # type: ignore[arg-type]
        fields = _attributes(value)
        device = next((x.device for x in fields.values() if isinstance(x, torch.Tensor)), None)
        devices = tuple(k for k, x in fields.items() if type(x) is torch.device and x == device)
        names = tuple(name for name in fields if name not in devices)
        kind, context = Instance, Instance(type(value), names, devices)
        children = [(f".{name}", fields[name]) for name in names]
    else:
        return [(path, value)], LEAF
    parts = [flatten(child, is_leaf, path + key, depth + 1) for key, child in children]
    leaves = [leaf for found, _ in parts for leaf in found]
    return leaves, pytree.TreeSpec(kind, context, [spec for _, spec in parts])


def differs(value: Any, leaves: Sequence[Any]) -> bool:
    """Whether `value` no longer holds these very leaves."""
    return [id(leaf) for _, leaf in flatten(value)[0]] != list(map(id, leaves))


def has_objects(spec: pytree.TreeSpec) -> bool:
    """Whether it has nodes that torch's own functions would not make."""
    return spec.type in (Instance, Fixed) or any(map(has_objects, spec.children()))


def assembler(spec: pytree.TreeSpec, plain: bool = False) -> Callable[[Iterator[Any]], Any]:
    """A function from leaves to the whole. With `plain`, dicts take the place of our nodes."""
    if spec.is_leaf():
        return next
    if spec.type in (list, tuple) and all(child.is_leaf() for child in spec.children()):
        return lambda leaves: spec.type(itertools.islice(leaves, spec.num_leaves))
    children = [assembler(child, plain) for child in spec.children()]
    rebuild, context = pytree.SUPPORTED_NODES[spec.type].unflatten_fn, spec.context
    if plain and spec.type in (Instance, Fixed):
        rebuild, context = pytree.SUPPORTED_NODES[dict].unflatten_fn, getattr(context, "fields", ())
    return lambda leaves: rebuild([child(leaves) for child in children], context)


def disassembler(spec: pytree.TreeSpec) -> Callable[[Any], list[Any]]:
    """A function from the whole to its leaves. It raises `ValueError` for another structure."""
    if spec.is_leaf():
        return lambda value: [value]
    split = _splitter(spec)
    if all(child.is_leaf() for child in spec.children()):
        return split
    children = list(map(disassembler, spec.children()))
    return lambda value: [
        x for f, part in zip(children, split(value), strict=True) for x in f(part)
    ]


@functools.lru_cache(maxsize=1024)
def is_rebuildable(cls: Any) -> bool:
    """Whether setting the attributes of a blank instance makes it like another."""
    if cls in (SimpleNamespace, torch.Size) or issubclass(cls, Record):
        return True
    if issubclass(cls, _NOT_ONLY_ATTRIBUTES):
        return False
    # A dataclass lists its fields, so it may have slots.
    return _can_be_blank(cls, object) if dataclasses.is_dataclass(cls) else is_plain_class(cls)


def is_plain_class(cls: Any, base: Any = object) -> bool:
    """Whether all of an instance's state is in its `__dict__` and its built-in `base`."""
    is_pythons = str(cls.__module__).partition(".")[0] in sys.stdlib_module_names
    has_slots = any(vars(ancestor).get("__slots__") for ancestor in cls.__mro__)
    return not is_pythons and not has_slots and _can_be_blank(cls, base)


def qualified_name(value: Any) -> str:
    """Of a class, or of an enum's member. A stand-in has the name of its original."""
    if isinstance(value, enum.Enum):
        return f"{qualified_name(type(value))}.{value.name}"
    return f"{value.__module__}:{value.__qualname__}"


def _can_be_blank(cls: Any, base: Any) -> bool:
    """Whether an instance can be made without `__init__`, and frees nothing when it is deleted."""
    if hasattr(cls, "__del__"):
        return False
    try:
        base.__new__(cls)
    except TypeError:  # it extends another type that is written in C
        return False
    return True


def _registered_children(value: Any) -> tuple[Any, Any, list[tuple[str, Any]]]:
    kind: Any = collections.namedtuple if pytree.is_namedtuple_instance(value) else type(value)
    node = pytree.SUPPORTED_NODES[kind]
    children, context = node.flatten_fn(value)
    with_keys = node.flatten_with_keys_fn
    keys = [key for key, _ in with_keys(value)[0]] if with_keys else None
    keys = keys or [pytree.SequenceKey(i) for i in range(len(children))]
    return kind, context, list(zip(map(str, keys), children, strict=True))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Size):
        return {str(axis): size for axis, size in enumerate(value)}
    if isinstance(value, dict):
        return dict(value)
    if pytree.is_namedtuple_instance(value):
        return value._asdict()
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    own = getattr(value, "__dict__", {})
    slots = (field.name for field in declared if field.name not in own)
    return own | {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _splitter(spec: pytree.TreeSpec) -> Callable[[Any], list[Any]]:
    """A function from a value to its children."""
    kind, context = spec.type, spec.context
    if kind is Fixed:
        return functools.partial(_match_fixed, context.value)
    if kind is Instance:
        return functools.partial(_match_instance, context)
    if kind is collections.namedtuple or issubclass(kind, Record):
        fields = (context if kind is collections.namedtuple else kind)._fields
        return lambda value: _pick(fields, _attributes(value), may_add_none=True)
    shallow = pytree.TreeSpec(kind, context, [LEAF] * spec.num_children)
    if kind in (list, tuple):
        return lambda x: shallow.flatten_up_to(kind(x) if type(x) in (list, tuple) else x)
    return shallow.flatten_up_to


def _match_fixed(expected: Any, value: Any) -> list[Any]:
    is_named = all(isinstance(x, enum.Enum | type) for x in (expected, value))
    if value != expected and not (is_named and qualified_name(value) == qualified_name(expected)):
        raise ValueError(f"expected the constant {expected!r}, but got {value!r}.")
    return []


def _match_instance(expected: Instance, value: Any) -> list[Any]:
    # Another class may have other methods and properties, and the trace has run these.
    if type(value).__name__ != expected.cls.__name__ and not issubclass(expected.cls, Record):
        raise ValueError(f"expected a {expected.cls.__name__}, but got a {type(value).__name__}.")
    given = {name: x for name, x in _attributes(value).items() if name not in expected.devices}
    return _pick(expected.fields, given, may_add_none=False)


def _pick(fields: Sequence[str], given: Mapping[str, Any], may_add_none: bool) -> list[Any]:
    present = [k for k, x in given.items() if k in fields or not (may_add_none and x is None)]
    if set(present) != set(fields):
        raise ValueError(f"expected the fields {list(fields)}, but got {present}.")
    return [given[name] for name in fields]


def _rebuild(children: Any, instance: Instance) -> Any:
    cls, attributes = instance.cls, dict(zip(instance.fields, children, strict=True))
    if instance.devices:
        device = next((x.device for x in children if isinstance(x, torch.Tensor)), None)
        attributes |= dict.fromkeys(instance.devices, device)
    if cls is torch.Size:
        return torch.Size(children)
    if cls is SimpleNamespace or issubclass(cls, Record):
        return cls(**attributes)
    blank = object.__new__(cls)
    for name, value in attributes.items():
        object.__setattr__(blank, name, value)  # a dataclass may be frozen
    return blank


pytree.register_pytree_node(Instance, lambda context: ([], context), _rebuild)
pytree.register_pytree_node(Fixed, lambda context: ([], context), lambda _, fixed: fixed.value)
