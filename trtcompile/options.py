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

from trtcompile.errors import TrtCompileError
from trtcompile.torch_internals import OpOverload, OpOverloadPacket

Verbosity = Literal["none", "layer_names_only", "detailed"]

#: The options that no engine depends on, which `load` also takes.
RUNTIME_OPTIONS = frozenset(
    {"runtime", "cuda_graphs", "max_cuda_graphs", "specialize_kernels", "auto_select_profiles"}
    | {"refuse_new_shapes", "cache", "cache_dir"}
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
    weight_dtype: Literal[torch.int8] | None = None  # type: ignore[valid-type]
    truncate_double: bool = False
    # Building
    workspace_size: int | None = None
    optimization_level: int | None = None
    profiling_verbosity: Verbosity = "layer_names_only"
    compute_capabilities: Collection[str] = ()
    cache: bool = True
    cache_dir: str | os.PathLike | None = None
    # Tuning
    tune: bool = False
    tuning_budget: int | float = 120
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
        if self.verify and self.dryrun:
            raise TrtCompileError("verify needs the engines that dryrun does not build. Drop one.")


def pop_inputs(given: dict[str, Any], inputs: Any) -> Any:
    """`inputs`, or what Torch-TensorRT's other name for it holds among the options."""
    alias = given.pop("arg_inputs", None)
    if alias is not None and inputs is not None:
        raise TrtCompileError("arg_inputs is another name for inputs. Give only one.")
    return inputs if alias is None else alias


def without_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    """Puts our options in place of Torch-TensorRT's."""
    options = dict(given)
    if (enabled := options.pop("enabled_precisions", None)) is not None:
        precision = _lowest(enabled)
        if options.get("precision") not in (None, precision):
            raise _conflict(given, "enabled_precisions", "precision")
        options["precision"] = precision
    if (in_python := options.pop("use_python_runtime", None)) is not None:
        if not isinstance(in_python, bool):
            raise TrtCompileError(f"Option use_python_runtime must be bool, not {in_python!r}.")
        runtime = options.get("runtime", "auto")
        if runtime != "auto" and (runtime == "python") != in_python:
            raise _conflict(given, "use_python_runtime", "runtime")
        options["runtime"] = "python" if in_python else runtime
    return options


def _lowest(enabled: Any) -> torch.dtype:
    dtypes = list(enabled) if _is_instance(enabled, Collection[Any]) else [enabled]
    lower = [dtype for dtype in dtypes if dtype is not torch.float32]
    for precision in (torch.float32, torch.float16, torch.bfloat16):
        if dtypes and all(dtype is precision for dtype in lower):
            return precision
    raise TrtCompileError(
        "enabled_precisions may hold torch.float32 and one of torch.float16 and torch.bfloat16, "
        f"not {enabled!r}. For 8-bit weights, use weight_dtype=torch.int8."
    )


def _conflict(given: Mapping[str, Any], alias: str, name: str) -> TrtCompileError:
    return TrtCompileError(
        f"{alias}={given[alias]!r} contradicts {name}={given[name]!r}. Give only {name}."
    )


_LIMITS = {
    "min_block_size": (1, None),
    "workspace_size": (0, None),
    "optimization_level": (0, 5),
    "max_cuda_graphs": (1, None),
    "tuning_budget": (0, None),
    "max_variant_bytes": (0, None),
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
