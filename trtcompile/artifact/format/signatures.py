"""A call signature as plain data. A class that this process has not imported gets a stand-in."""

import collections
import enum
import functools
import json
import re
import sys
from typing import Any

import torch

from trtcompile.artifact.format import values
from trtcompile.artifact.format.container import index, typed
from trtcompile.artifact.signature import Signature
from trtcompile.artifact.structure import LEAF, Fixed, Instance, Record, is_rebuildable
from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import pytree

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordered_dict": collections.OrderedDict}


def encode(signature: Signature) -> dict[str, Any]:
    return {
        "positional": list(signature.positional),
        "arguments": [[name, _encode(spec)] for name, spec in signature.arguments.items()],
        "constants": [[i, values.encode(value)] for i, value in signature.constants.items()],
        "defaults": {name: values.encode(value) for name, value in signature.defaults.items()},
        "output": _encode(signature.output),
        "neutral": {name: values.encode(value) for name, value in signature.neutral.items()},
        "takes_any": signature.takes_any,
        "others": list(signature.others),
        "unread": list(signature.unread),
    }


def decode(data: Any) -> Signature:
    arguments = {typed(name, str): _decode(spec) for name, spec in data["arguments"]}
    leaves = sum(spec.num_leaves for spec in arguments.values())
    return Signature(
        tuple(typed(name, str) for name in typed(data["positional"], list)),
        arguments,
        {index(i, leaves): values.decode(value) for i, value in data["constants"]},
        {name: values.decode(value) for name, value in data["defaults"].items()},
        _decode(data["output"]),
        {name: values.decode(value) for name, value in data.get("neutral", {}).items()},
        typed(data.get("takes_any", False), bool),
        tuple(typed(name, str) for name in data.get("others", [])),
        tuple(typed(name, str) for name in data.get("unread", [])),
    )


def _encode(spec: pytree.TreeSpec) -> Any:
    if spec.is_leaf():
        return None
    data: dict[str, Any] = {"children": [_encode(child) for child in spec.children()]}
    for kind, container in (_SEQUENCES | _MAPPINGS).items():
        if spec.type is container:
            keys = {"keys": values.encode(list(spec.context))} if kind in _MAPPINGS else {}
            return data | {"kind": kind} | keys
    if spec.type is collections.defaultdict:  # its factory is code
        return data | {"kind": "dict", "keys": values.encode(list(spec.context[1]))}
    if spec.type is collections.namedtuple:
        fields = list(spec.context._fields)
        return data | {"kind": "namedtuple", "class": _name(spec.context), "fields": fields}
    if spec.type is Fixed:
        return data | {"kind": "fixed", "value": _encode_fixed(spec.context.value)}
    if spec.type is Instance:
        names = {"fields": list(spec.context.fields), "devices": list(spec.context.devices)}
        return data | {"kind": "object", "class": _name(spec.context.cls)} | names
    data |= {"kind": "class", "class": _name(spec.type), "fields": _fields(spec)}
    try:
        return data | {"context": values.encode(spec.context)}
    except TrtCompileError:
        raise values.unsavable(f"a {_name(spec.type)} whose context is not plain data") from None


def _decode(data: Any) -> pytree.TreeSpec:
    if data is None:
        return LEAF
    kind, children = data["kind"], [_decode(child) for child in typed(data["children"], list)]
    if kind in _SEQUENCES:
        return pytree.TreeSpec(_SEQUENCES[kind], None, children)
    if kind == "fixed" and not children:
        return pytree.TreeSpec(Fixed, Fixed(values.decode(data["value"], _decode_fixed)), [])
    labels = values.decode(typed(data["keys" if kind in _MAPPINGS else "fields"], list))
    if not len(set(labels)) == len(labels) == len(children):
        raise ValueError(f"{len(children)} items cannot have the labels {labels}")
    if kind in _MAPPINGS:
        return pytree.TreeSpec(_MAPPINGS[kind], labels, children)
    name, fields = typed(data["class"], str), tuple(typed(label, str) for label in labels)
    if kind == "namedtuple":
        return pytree.TreeSpec(collections.namedtuple, _namedtuple(name, fields), children)
    if kind == "object":
        devices = tuple(typed(field, str) for field in data["devices"])
        return pytree.TreeSpec(Instance, Instance(_class(name), fields, devices), children)
    if kind != "class":
        raise ValueError(f"{kind!r} is no kind of structure")
    context = values.decode(data["context"])
    for known in reversed(list(pytree.SUPPORTED_NODES)):  # the latest definition of that name
        if isinstance(known, type) and not issubclass(known, Record) and _name(known) == name:
            return pytree.TreeSpec(known, context, children)
    return pytree.TreeSpec(_record(name, fields, json.dumps(data["context"])), context, children)


def _name(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _fields(spec: pytree.TreeSpec) -> list[str]:
    """What the class calls its children, or else their positions."""
    node = pytree.SUPPORTED_NODES[spec.type]
    try:
        instance = node.unflatten_fn([torch.empty(0) for _ in spec.children()], spec.context)
        keys: Any = [key for key, _ in node.flatten_with_keys_fn(instance)[0]]  # type: ignore[misc]
        names = [str(key.name if hasattr(key, "name") else key.key) for key in keys]
    except Exception:  # the class's own code, which may want real children or have no keys
        names = []
    return names if len(set(names)) == spec.num_children else [*map(str, range(spec.num_children))]


def _encode_fixed(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return {"member": [_name(type(value)), value.name]}
    if isinstance(value, type):
        return {"class": _name(value)}
    return {"device": str(value)} if isinstance(value, torch.device) else values.encode(value)


def _decode_fixed(tag: str, content: Any) -> Any:
    if tag == "member":
        name, member = (typed(x, str) for x in content)
        if not isinstance(cls := _imported(name), enum.EnumMeta) or member not in cls.__members__:
            cls = _rename(enum.EnumMeta.__call__(enum.Enum, "StandIn", [member]), name)
        return cls[member]
    if tag == "device" and re.fullmatch(r"(cpu|cuda|meta)(:\d{1,2})?", typed(content, str)):
        return torch.device(content)
    if tag != "class":
        raise ValueError(f"{tag!r} {content!r} is no constant")
    return _class(typed(content, str))


def _imported(name: str) -> Any:
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # getattr could make a lazy module import
    return found


def _class(name: str) -> type:
    """An instance is made by setting attributes, so neither `__init__` nor `__del__` ever runs."""
    found = _imported(name)
    return found if isinstance(found, type) and is_rebuildable(found) else _stand_in(name)


@functools.cache
def _stand_in(name: str) -> type:
    return _rename(type("StandIn", (Record,), {}), name)


def _namedtuple(name: str, fields: tuple[str, ...]) -> type:
    found = _imported(name)
    if pytree.is_namedtuple_class(found) and found._fields == fields:
        return found
    return _new_namedtuple(name, fields)


@functools.cache
def _new_namedtuple(name: str, fields: tuple[str, ...]) -> type:
    return _rename(collections.namedtuple("StandIn", fields, rename=True), name)


@functools.cache
def _record(name: str, fields: tuple[str, ...], encoded_context: str) -> type:
    cls = _rename(type("StandIn", (Record,), {"_fields": fields}), name)
    context = values.decode(json.loads(encoded_context))
    pytree.register_pytree_node(
        cls,
        lambda record: (list(record.values()), context),
        lambda children, _: cls(zip(fields, children, strict=True)),
        flatten_with_keys_fn=lambda record: (
            [(pytree.MappingKey(key), value) for key, value in record.items()],
            context,
        ),
    )
    return cls


def _rename(cls: Any, name: str) -> Any:
    """Under the original's name a stand-in prints like it, and is saved as it."""
    cls.__module__, _, cls.__qualname__ = name.partition(":")
    cls.__name__ = cls.__qualname__.rpartition(".")[2]
    return cls
