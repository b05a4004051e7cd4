"""Torch-TensorRT's options, in terms of ours. docs/migrating.md lists them."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from trtcompile.errors import TrtCompileError

_RENAMED = {
    "enable_weight_streaming": "stream_weights",
    "engine_cache_dir": "cache_dir",
    "truncate_long_and_double": "truncate_double",
}
#: These steer machinery that trtcompile lacks, and change no result.
_IGNORED = {
    *("assume_dynamic_shape_support", "debug", "decompose_attention", "engine_cache_size"),
    *("enable_experimental_decompositions", "l2_limit_for_tiling", "lazy_engine_init"),
    *("max_aux_streams", "num_avg_timing_iters", "offload_module_to_cpu", "sparse_weights"),
    *("pass_through_build_failures", "tiling_optimization_level", "timing_cache_path"),
    *("use_explicit_typing", "use_fast_partitioner", "use_fp32_acc"),
}
#: The one value of each that is honoured, and what to do in place of any other.
_REPLACED: dict[str, tuple[Any, str]] = {
    "custom_engine_cache": (None, "set cache_dir"),
    "device": (None, "move the model to that GPU before compiling"),
    "disable_tf32": (False, "set torch.backends.cudnn.allow_tf32 = False while compiling"),
    "enable_cross_compile_for_windows": (False, "compile on the platform that runs the engine"),
    "hardware_compatible": (False, "list the GPUs in compute_capabilities"),
    "strip_engine_weights": (False, "compile with refittable=True, and save(weights=False)"),
    "torch_executed_modules": ([], "list their ops in torch_executed_ops"),
    "version_compatible": (False, "compile again for each version of TensorRT"),
}
_SAVE_OPTIONS = {"arg_inputs", "dynamic_shapes", "inputs", "kwarg_inputs", "retrace"}


def pop_inputs(given: dict[str, Any], inputs: Any) -> Any:
    """`inputs`, or what its other name holds among the options."""
    alias = given.pop("arg_inputs", None)
    if alias is not None and inputs is not None:
        raise TrtCompileError("arg_inputs is another name for inputs. Give only one.")
    return inputs if alias is None else alias


def pop_is_lazy(given: dict[str, Any]) -> bool:
    """Whether `ir` asks for `torch.compile`."""
    ir = given.pop("ir", "dynamo")
    if ir not in ("default", "dynamo", "torch_compile"):
        raise TrtCompileError(f"ir may be 'dynamo' or 'torch_compile', not {ir!r}. Leave it out.")
    return ir == "torch_compile"


def drop_device(given: dict[str, Any], actual: torch.device) -> None:
    """Takes out a `device` that only says where the model is."""
    names = {str(actual), actual.type}
    if actual.type == "cuda" and actual.index is None:
        names.add(f"cuda:{torch.cuda.current_device()}")
    if str(given.get("device")) in names:
        del given["device"]


def check_save_options(given: Mapping[str, Any]) -> None:
    """A compiled module knows its inputs, and has one format."""
    if given.get("output_format", "exported_program") != "exported_program":
        raise TrtCompileError(
            f"save() has no output_format={given['output_format']!r}. Leave it out, and open the "
            "file with trtcompile.load() or from C++."
        )
    if unknown := sorted(given.keys() - _SAVE_OPTIONS - {"output_format"}):
        raise TrtCompileError(
            f"save() has no option {unknown[0]!r}, only external_data and weights."
        )


def without_aliases(given: Mapping[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in _IGNORED}

    def put(alias: str, name: str, value: Any, unset: Any = None) -> None:
        if options.get(name, unset) not in (unset, value):
            raise TrtCompileError(
                f"{alias}={given[alias]!r} contradicts {name}={options[name]!r}. Give only {name}."
            )
        options[name] = value

    for alias, (honoured, advice) in _REPLACED.items():
        if (value := options.pop(alias, honoured)) != honoured and (value or honoured):
            raise TrtCompileError(f"trtcompile cannot honour {alias}={value!r}. Instead, {advice}.")
    for alias in _RENAMED.keys() & given:
        put(alias, _RENAMED[alias], options.pop(alias))
    if "immutable_weights" in options:
        put("immutable_weights", "refittable", not options.pop("immutable_weights"))
    if caching := [x for x in ("cache_built_engines", "reuse_cached_engines") if x in given]:
        put(caching[0], "cache", any([options.pop(alias) for alias in caching]))  # noqa: C419
    lower = options.pop("autocast_low_precision_type", None)
    if options.pop("enable_autocast", False):
        put("enable_autocast", "precision", lower or torch.float16)
    if (enabled := options.pop("enabled_precisions", None)) is not None:
        put("enabled_precisions", "precision", _lowest(enabled))
    in_python = options.pop("use_python_runtime", None)
    if not isinstance(in_python, bool | None):
        raise TrtCompileError(f"Option use_python_runtime must be bool, not {in_python!r}.")
    if in_python or (in_python is False and options.get("runtime") == "python"):
        put("use_python_runtime", "runtime", "python" if in_python else "auto", unset="auto")
    return options


def _lowest(enabled: Any) -> torch.dtype:
    is_several = isinstance(enabled, Collection) and not isinstance(enabled, str)
    dtypes = list(enabled) if is_several else [enabled]
    lower = [dtype for dtype in dtypes if dtype is not torch.float32]
    for precision in (torch.float32, torch.float16, torch.bfloat16):
        if dtypes and all(dtype is precision for dtype in lower):
            return precision
    raise TrtCompileError(
        "enabled_precisions may hold torch.float32 and one of torch.float16 and torch.bfloat16, "
        f"not {enabled!r}. To quantize, use weight_dtype and activation_dtype."
    )
