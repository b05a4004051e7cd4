"""Matches the user's `inputs` and `kwarg_inputs` to a model's parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import nn

from trtcompile.artifact import structure
from trtcompile.artifact.signature import Signature
from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.profiles.input import Input, Range, profile_label
from trtcompile.profiles.region import Region
from trtcompile.profiles.symbols import axis_symbol
from trtcompile.profiles.table import InputSpec, ProfileTable
from trtcompile.torch_internals import PythonMod, pytree

_PLAIN = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Declaration:
    """A call of the model whose leaves are `Input`s, example tensors and plain constants.

    An int that varies is a `range`. A leaf may also be a finished `InputSpec`.
    """

    positional: tuple[str, ...]
    defaults: dict[str, Any]
    arguments: dict[str, Any]
    #: How many of the arguments are passed by position.
    num_args: int
    #: As in a `Signature`.
    takes_any: bool = False
    others: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, positional: Sequence[str], defaults: dict[str, Any], inputs: Any, kwarg_inputs: Any
    ) -> "Declaration":
        arguments = dict(zip(positional, inputs, strict=False))
        if len(inputs) > len(positional) or not arguments.keys().isdisjoint(kwarg_inputs):
            raise TrtCompileError(
                f"inputs has {len(inputs)} entries and kwarg_inputs has {list(kwarg_inputs)}, but "
                f"the model takes ({', '.join(positional)}) by position."
            )
        return cls(tuple(positional), defaults, arguments | dict(kwarg_inputs), len(inputs))

    @classmethod
    def for_module(cls, model: nn.Module, inputs: Any, kwarg_inputs: Any) -> "Declaration":
        signature = inspect.signature(model.forward)
        try:
            signature.bind(*inputs, **kwarg_inputs)
        except TypeError as error:
            raise TrtCompileError(
                f"The inputs do not fit {type(model).__name__}.forward: {error}."
            ) from None
        positional: list[str] = []
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += [f"{name}_{i}" for i in range(len(inputs) - len(positional))]
            elif parameter.kind < parameter.VAR_POSITIONAL:
                positional.append(name)
        parameters = signature.parameters
        defaults = {name: x.default for name, x in parameters.items() if _is_plain(x.default)}
        return dataclasses.replace(
            cls.of(positional, defaults, inputs, kwarg_inputs),
            takes_any=any(x.kind is x.VAR_KEYWORD for x in parameters.values()),
            others=tuple(name for name in parameters if name not in defaults),
        )

    def without(self, keywords: Collection[str]) -> "Declaration":
        arguments = {name: x for name, x in self.arguments.items() if name not in keywords}
        return dataclasses.replace(self, arguments=arguments)

    @functools.cached_property
    def _flat(self) -> dict[str, tuple[list[tuple[str, Any]], pytree.TreeSpec]]:
        return {k: structure.flatten(x, _is_variable, k) for k, x in self.arguments.items()}

    @property
    def specs(self) -> dict[str, pytree.TreeSpec]:
        return {name: spec for name, (_, spec) in self._flat.items()}

    @property
    def leaves(self) -> list[tuple[str, Any]]:
        return [leaf for leaves, _ in self._flat.values() for leaf in leaves]

    @property
    def variables(self) -> list[tuple[str, Any]]:
        """The leaves that are not constants: the model's flat inputs."""
        return [(name, leaf) for name, leaf in self.leaves if _is_variable(leaf)]

    def table(self) -> ProfileTable:
        for name, leaf in self.leaves:
            if not _is_variable(leaf) and type(leaf) not in _PLAIN:
                raise TrtCompileError(
                    f"input {name!r} is a {type(leaf).__name__}. Use an Input, a tensor, a plain "
                    "constant, or a list, tuple, dict or dataclass of those."
                )
        names = self._profile_names()
        return ProfileTable(names, tuple(_spec(*pair, len(names)) for pair in self.variables))

    @property
    def steps(self) -> dict[sympy.Symbol, int]:
        """What each axis is declared to be a multiple of."""
        return {
            axis_symbol(_spec(name, leaf, 1), axis): step
            for name, leaf in self.variables
            if isinstance(leaf, Input)
            for axis, step in leaf.multiple_of.items()
        }

    def region(self, table: ProfileTable) -> Region:
        """The calls that the table allows, and `shared_dims` and `multiple_of` too."""
        first: dict[str, tuple[sympy.Symbol, list[Range]]] = {}
        ties = []
        for spec, (_, leaf) in zip(table.inputs, self.variables, strict=True):
            for axis, label in leaf.shared_dims.items() if isinstance(leaf, Input) else ():
                ours, ranges = axis_symbol(spec, axis), [shape[axis] for shape in spec.ranges]
                theirs, their_ranges = first.setdefault(label, (ours, ranges))
                if ranges != their_ranges:
                    raise ProfileError(
                        f"shared_dims labels both {theirs} and {ours} {label!r}, but their (min, "
                        f"opt, max) are {[*map(tuple, their_ranges)]} and {[*map(tuple, ranges)]}. "
                        "Give them the same ranges."
                    )
                if ours != theirs:
                    ties.append(sympy.Eq(ours, theirs))
        region = Region.whole(table, ties)
        for axis, step in self.steps.items():
            multiple = sympy.Eq(PythonMod(axis, step), 0)
            region = region.assuming(multiple, f"{axis} to be a multiple of {step}, as declared")
        return region

    def signature(self, output: pytree.TreeSpec, neutral: dict[str, Any]) -> Signature:
        rest = self.without(neutral)
        constants = {i: leaf for i, (_, leaf) in enumerate(rest.leaves) if not _is_variable(leaf)}
        known = self.positional, rest.specs, constants, self.defaults
        return Signature(*known, output, neutral, self.takes_any, self.others)

    def call(
        self, values: Sequence[Any], plain: bool = False
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The `args` and `kwargs` with these values for the variables.

        With `plain`, dicts take the place of the objects that export does not know.
        """
        remaining = iter(values)
        leaves = iter([next(remaining) if _is_variable(x) else x for _, x in self.leaves])
        filled = {k: structure.assembler(spec, plain)(leaves) for k, spec in self.specs.items()}
        items = list(filled.items())
        return tuple(value for _, value in items[: self.num_args]), dict(items[self.num_args :])

    def _profile_names(self) -> tuple[str | None, ...]:
        named = [
            (n, x.profile_names)
            for n, x in self.variables
            if isinstance(x, Input) and x.profile_names
        ]
        counts = [len(x.ranges) for _, x in self.variables if isinstance(x, InputSpec)]
        first, names = named[0] if named else ("", (None,) * max(counts, default=1))
        for other, theirs in named[1:]:
            if len(theirs) != len(names):
                raise ProfileError(
                    f"input {first!r} has {len(names)} profiles, but input {other!r} has "
                    f"{len(theirs)}. Give them the same number, or give one a single range."
                )
            if names != theirs:
                index = next(i for i in range(len(names)) if names[i] != theirs[i])
                raise ProfileError(
                    f"input {first!r} has {profile_label(names, index)}, but input {other!r} has "
                    f"{profile_label(theirs, index)}. Use the same names in the same order."
                )
        return names


def normalize(inputs: Any, kwarg_inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Input | torch.Tensor):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple | None) or not isinstance(kwarg_inputs, Mapping | None):
        raise TrtCompileError(
            "inputs must be a list with an entry for each positional argument, and kwarg_inputs a "
            f"dict, but they are a {type(inputs).__name__} and a {type(kwarg_inputs).__name__}."
        )
    return tuple(inputs or ()), dict(kwarg_inputs or {})


def _is_plain(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_plain, value))
    return type(value) in (*_PLAIN, torch.dtype)


def _is_variable(leaf: Any) -> bool:
    return isinstance(leaf, Input | InputSpec | torch.Tensor | range)


def _spec(name: str, leaf: Any, num_profiles: int) -> InputSpec:
    if isinstance(leaf, InputSpec):
        return leaf
    if isinstance(leaf, range):
        if not leaf or leaf.start < 0 or leaf.step != 1:
            raise ProfileError(
                f"input {name!r} is {leaf}. An int takes a range of step 1 that is not empty and "
                "not negative. For any other, declare Input((), dtype=torch.int64)."
            )
        sizes = Range(leaf[0], leaf[len(leaf) // 2], leaf[-1])
        return InputSpec(name, None, ((sizes,),) * num_profiles)
    declared = leaf if isinstance(leaf, Input) else Input(leaf.shape, dtype=leaf.dtype)
    ranges = declared.ranges * (1 if declared.profile_names else num_profiles)
    return InputSpec(name, declared.dtype, ranges, declared.buckets)
