"""Maps a call's arguments to flat inputs, and flat outputs back to the model's structure."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import pytree


@dataclass(frozen=True)
class Signature:
    #: The names of the parameters that can be passed by position, in order.
    positional: tuple[str, ...]
    #: The structure of each argument that the model was compiled with, in the order of the leaves.
    arguments: dict[str, pytree.TreeSpec]
    #: By index among those leaves: the plain values, such as flags, that tracing baked in.
    constants: dict[int, Any]
    #: The parameters' defaults, where they are plain values.
    defaults: dict[str, Any]
    output: pytree.TreeSpec

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The leaves that are not constants."""
        if len(args) == self._plain_arity and not kwargs:
            return args
        given = dict(zip(self.positional, args, strict=False))
        if len(args) > len(given) or not given.keys().isdisjoint(kwargs):
            raise self._mismatch("got too many positional arguments")
        given.update(kwargs)
        leaves = []
        for name, structure in self.arguments.items():
            if name not in given and name not in self.defaults:
                raise self._mismatch(f"did not get {name!r}")
            value = given.pop(name) if name in given else self.defaults[name]
            for leaf in (value,) if structure.is_leaf() else _flatten(name, structure, value):
                leaves.append((name, leaf))
        for name, value in given.items():
            if name not in self.defaults or not _same(value, self.defaults[name]):
                raise self._mismatch(f"got {name!r} as well")
        for index, constant in self.constants.items():
            name, leaf = leaves[index]
            if not _same(leaf, constant):
                raise TrtCompileError(
                    f"The model was compiled with the constant {constant!r} for {name!r}, but got "
                    f"{'a tensor' if isinstance(leaf, torch.Tensor) else repr(leaf)}. Pass that "
                    "constant; a value that varies must be compiled as a tensor."
                )
        return [leaf for index, (_, leaf) in enumerate(leaves) if index not in self.constants]

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return self._assemble(iter(outputs))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @functools.cached_property
    def _plain_arity(self) -> int | None:
        """How many positional arguments are the flat inputs as they stand, if any number are."""
        in_order = tuple(self.arguments) == self.positional[: len(self.arguments)]
        flat = all(structure.is_leaf() for structure in self.arguments.values())
        return len(self.arguments) if in_order and flat and not self.constants else None

    @functools.cached_property
    def _assemble(self) -> Callable[[Iterator[Any]], Any]:
        return _assembler(self.output)

    def _mismatch(self, problem: str) -> TrtCompileError:
        return TrtCompileError(
            f"The model was compiled for the arguments ({', '.join(self.arguments)}), but "
            f"{problem}. Call it with those, or compile it with the ones that you pass."
        )


def _flatten(name: str, structure: pytree.TreeSpec, value: Any) -> list[Any]:
    if structure.type in (list, tuple) and type(value) in (list, tuple):
        value = structure.type(value)
    try:
        return structure.flatten_up_to(value)
    except ValueError as error:
        raise TrtCompileError(
            f"Argument {name!r} is not nested as it was at compile time: {error}"
        ) from None


def _same(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and (value is constant or value == constant)


def _assembler(structure: pytree.TreeSpec) -> Callable[[Iterator[Any]], Any]:
    """Walks the structure once, ahead of all calls."""
    if structure.is_leaf():
        return next
    if structure.type in (list, tuple) and all(child.is_leaf() for child in structure.children()):
        return lambda leaves: structure.type(itertools.islice(leaves, structure.num_leaves))
    children = [_assembler(child) for child in structure.children()]
    rebuild, context = pytree.SUPPORTED_NODES[structure.type].unflatten_fn, structure.context
    return lambda leaves: rebuild([child(leaves) for child in children], context)
