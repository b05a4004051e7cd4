"""Maps a call's arguments to flat inputs, and flat outputs back to the model's structure."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trtcompile.artifact import structure
from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import pytree

_NO_DEFAULT = object()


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
    #: Further keywords that a call may pass, each with the value at which it changes nothing.
    neutral: dict[str, Any] = field(default_factory=dict)
    #: Whether the model has `**kwargs`, among which None stands for a keyword that is left out.
    takes_any: bool = False
    #: The parameters whose defaults are not in `defaults`.
    others: tuple[str, ...] = ()
    #: The parameters that the model never reads, for which any value will do.
    unread: tuple[str, ...] = ()

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The leaves that are not constants."""
        if len(args) == self._plain_arity and not kwargs:
            return args
        given = dict(zip(self.positional, args, strict=False))
        if len(args) > len(given) or any(name in given for name in kwargs):
            raise self._mismatch("got too many positional arguments")
        given.update(kwargs)
        leaves = []
        for name, split in self._splitters.items():
            if (value := given.pop(name) if name in given else self._default(name)) is _NO_DEFAULT:
                raise self._mismatch(f"did not get {name!r}")
            try:
                leaves += [(name, leaf) for leaf in split(value)]
            except ValueError as error:
                raise TrtCompileError(
                    f"Argument {name!r} is not nested as it was at compile time: {error}"
                ) from None
        for name, value in given.items():
            allowed = self._default(name), self.neutral.get(name, _NO_DEFAULT)
            if name not in self.unread and not any(_same(value, x) for x in allowed):
                raise self._mismatch(f"got {name!r} as well")
        for index, constant in self.constants.items():
            name, leaf = leaves[index]
            if not _same(leaf, constant):
                raise TrtCompileError(
                    f"The model was compiled with the constant {constant!r} for {name!r}, but got "
                    f"{'a tensor' if isinstance(leaf, torch.Tensor) else repr(leaf)}. Pass that "
                    "constant. For a number that varies, compile with Input(()), or for an int "
                    "that is a size with range(low, high + 1)."
                )
        return [leaf for index, (_, leaf) in enumerate(leaves) if index not in self.constants]

    def unflatten(self, outputs: Sequence[Any]) -> Any:
        return self._assemble(iter(outputs))

    def fill_caches(self) -> None:
        """Dynamo can trace `flatten` only after this, since a cached property takes a lock."""
        _ = self._plain_arity, self._splitters

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    @functools.cached_property
    def _plain_arity(self) -> int | None:
        """How many positional arguments are the flat inputs as they stand, if any number are."""
        in_order = tuple(self.arguments) == self.positional[: len(self.arguments)]
        flat = all(spec.is_leaf() for spec in self.arguments.values())
        return len(self.arguments) if in_order and flat and not self.constants else None

    @functools.cached_property
    def _assemble(self) -> Callable[[Iterator[Any]], Any]:
        return structure.assembler(self.output)

    @functools.cached_property
    def _splitters(self) -> dict[str, Callable[[Any], list[Any]]]:
        return {name: structure.disassembler(spec) for name, spec in self.arguments.items()}

    def _default(self, name: str) -> Any:
        is_open = self.takes_any and name not in self.others
        return self.defaults.get(name, None if is_open else _NO_DEFAULT)

    def _mismatch(self, problem: str) -> TrtCompileError:
        return TrtCompileError(
            f"The model was compiled for the arguments ({', '.join(self.arguments)}), but "
            f"{problem}. Call it with those, or compile it with the ones that you pass."
        )


def _same(value: Any, constant: Any) -> bool:
    if type(value) is tuple and type(constant) is tuple:
        return len(value) == len(constant) and all(map(_same, value, constant))
    return type(value) is type(constant) and (value is constant or value == constant)
