"""Every setting of a compilation, as one frozen object."""

import dataclasses
import difflib
import os
import types
import typing
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from trtcompile.aliases import without_aliases
from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import OpOverload, OpOverloadPacket

Verbosity = Literal["none", "layer_names_only", "detailed"]

#: The options that no engine depends on, which `load` also takes.
RUNTIME_OPTIONS = frozenset(
    {"runtime", "cuda_graphs", "max_cuda_graphs", "specialize_kernels", "auto_select_profiles"}
    | {"refuse_new_shapes", "cache", "cache_dir", "weight_budget"}
)


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `trtcompile.compile`; docs/api.md describes each."""

    # Partitioning
    min_block_size: int | None = None
    torch_executed_ops: Collection[Any] = frozenset()
    require_full_compilation: bool = False
    dryrun: bool = False
    # Lowering
    precision: Literal[torch.float32, torch.float16, torch.bfloat16] | None = None  # type: ignore[valid-type]
    weight_dtype: Literal[torch.int8, torch.int4, torch.float8_e4m3fn] | None = None  # type: ignore[valid-type]
    weight_group_size: Literal[16, 32, 64, 128, 256] = 128
    activation_dtype: Literal[torch.float8_e4m3fn] | None = None  # type: ignore[valid-type]
    unquantized_modules: Collection[str] = ()
    truncate_double: bool = False
    # Building
    workspace_size: int | None = None
    optimization_level: int | None = None
    profiling_verbosity: Verbosity = "layer_names_only"
    compute_capabilities: Collection[str] = ()
    cache: bool = True
    cache_dir: str | os.PathLike | None = None
    refittable: bool = False
    stream_weights: bool = False
    # Tuning
    tune: bool = False
    tuning_budget: int | float = 100
    max_variant_bytes: int = 1 << 30
    # Checking
    verify: bool | None = None
    check_indices: bool = False
    debug_dir: str | os.PathLike | None = None
    # Running
    runtime: Literal["auto", "cpp", "python", "reference"] = "auto"
    cuda_graphs: bool = True
    max_cuda_graphs: int = 64
    specialize_kernels: bool = True
    auto_select_profiles: bool = True
    refuse_new_shapes: bool = False
    weight_budget: int | float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        given = without_aliases(given)
        known = [field.name for field in dataclasses.fields(cls)]
        for key in given:
            if key not in known:
                nearest = difflib.get_close_matches(str(key), known, n=1)
                hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(known)}."
                raise TrtCompileError(f"Unknown option {key!r}. {hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(type(self)).items():
            if not _is_instance(value := getattr(self, name), kind):
                raise TrtCompileError(f"Option {name} must be {_describe(kind)}, not {value!r}.")
        for name, (low, high) in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not low <= value <= (high or value):
                allowed = f"in {low}..{high}" if high else f"at least {low}"
                raise TrtCompileError(f"Option {name} must be {allowed}, not {value}.")
        object.__setattr__(self, "compute_capabilities", _gpu_names(self.compute_capabilities))
        names = frozenset(_op_name(op) for op in self.torch_executed_ops)
        object.__setattr__(self, "torch_executed_ops", names)
        if self.require_full_compilation and names:
            raise TrtCompileError(
                "require_full_compilation forbids what torch_executed_ops asks for. Drop one."
            )
        self._check_quantization()
        if self.weight_budget is not None:
            if type(self.weight_budget) is float and 0 < self.weight_budget < 1024:
                raise TrtCompileError(
                    f"weight_budget is in bytes, which {self.weight_budget} seems not to be. "
                    "Write a number such as 2 * 2**30, or 0 to stream all weights."
                )
            object.__setattr__(self, "stream_weights", True)
        if self.verify and self.dryrun:
            raise TrtCompileError("verify needs the engines that dryrun does not build. Drop one.")

    def _check_quantization(self) -> None:
        if not all(isinstance(name, str) for name in self.unquantized_modules):
            raise TrtCompileError("unquantized_modules holds names, such as 'lm_head' or 'h.0'.")
        object.__setattr__(self, "unquantized_modules", tuple(sorted(self.unquantized_modules)))
        object.__setattr__(self, "weight_dtype", self.weight_dtype or self.activation_dtype)
        if self.activation_dtype not in (None, self.weight_dtype):
            raise TrtCompileError(
                f"activation_dtype={self.activation_dtype} needs weights of that type, not "
                f"{self.weight_dtype}. Drop one of the two options."
            )


_LIMITS = {
    "min_block_size": (1, None),
    "workspace_size": (0, None),
    "optimization_level": (0, 5),
    "max_cuda_graphs": (1, None),
    "tuning_budget": (0, None),
    "max_variant_bytes": (0, None),
    "weight_budget": (0, 2**62),
}


def _is_instance(value: Any, kind: Any) -> bool:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return value in arguments
    if origin in (typing.Union, types.UnionType):
        return any(_is_instance(value, member) for member in arguments)
    if origin is Collection:
        return isinstance(value, Collection) and not isinstance(value, str)
    return isinstance(value, origin or kind) and (kind is bool or not isinstance(value, bool))


def _describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    names = {Collection: "a collection", type(None): "None", os.PathLike: "a path"}
    return names.get(origin or kind) or kind.__name__


def _gpu_names(given: Collection[Any]) -> tuple[str, ...]:
    for name in given:
        if not isinstance(name, str):
            raise TrtCompileError(
                f"compute_capabilities holds {name!r}. Write each as a string, such as '8.6'."
            )
    return tuple(sorted(set(given)))


def _op_name(op: Any) -> str:
    """The name of an operator or of one overload, as in 'aten.add' or 'aten.add.Tensor'."""
    found = op
    if isinstance(op, str):
        found = torch.ops
        for part in op.removeprefix("torch.ops.").replace("::", ".").split("."):
            found = getattr(found, part, None)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        raise TrtCompileError(
            f"torch_executed_ops holds {op!r}, which is not an operator. "
            "Write torch.ops.aten.add.Tensor, torch.ops.aten.add, or the name of either."
        )
    return str(found)
