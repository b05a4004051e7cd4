"""Reads the weights that a user brings, and matches them with those of the compiled model."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from trtcompile.artifact.weights import Weights, WeightSpec
from trtcompile.errors import TrtCompileError
from trtcompile.runtime.adapters import adapter_settings, without_adapters
from trtcompile.torch_internals import named_inner_tensors

#: What `DistributedDataParallel` and `torch.compile` put before each name.
_WRAPPERS = ("module.", "_orig_mod.")


def _read(given: Any, weights: Weights) -> dict[str, torch.Tensor]:
    if isinstance(given, str | os.PathLike):
        return _read_files(Path(given))
    if isinstance(given, nn.Module):
        if weights.adapters and weights.adapters != adapter_settings(given):
            raise TrtCompileError(
                "The model was compiled with adapters in it, and this one's differ: in their "
                "layers, names or scales, or in being merged or disabled. Compile the base model "
                "instead, which takes any adapter."
            )
        # An exported program shows its adapters only in its names.
        are_apart = weights.adapters or any(".base_layer." in name for name in weights.specs)
        return plain_tensors((given if are_apart else without_adapters(given)).state_dict())
    if isinstance(given, torch.export.ExportedProgram):
        return plain_tensors(given.state_dict)
    if not isinstance(given, Mapping):
        raise TrtCompileError(
            "Weights come as a model, a state dict, or the path of a safetensors file, not as a "
            f"{type(given).__name__}."
        )
    for name, value in given.items():
        if not isinstance(value, torch.Tensor) and not str(name).endswith("_extra_state"):
            raise TrtCompileError(
                f"Weight {name!r} is a {type(value).__name__}, not a tensor. Pass a state dict."
            )
    return plain_tensors(given)


def plain_tensors(state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A quantized tensor such as torchao's gives its parts, as in "weight.scale"."""
    return {
        inner: x.detach().as_subclass(torch.Tensor) if x.layout is torch.strided else x
        for name, value in state_dict.items()
        if isinstance(value, torch.Tensor)
        for inner, x in named_inner_tensors(value, str(name)).items()
    }


def host_copy(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return x.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def matched(weights: Weights, brought: Any, *, whole: bool) -> dict[str, torch.Tensor]:
    """The tensors of a module, a state dict or safetensors, under the names of `weights.specs`.

    With `whole`, no source may be left out.
    """
    given = _read(brought, weights)
    specs, found = weights.specs, {}
    dropped, added = _prefixes(specs, given)
    by_source: dict[str, str] = {}
    for name, x in given.items():
        if x.layout is not torch.strided:
            raise TrtCompileError(
                f"Weight {name!r} is sparse, and a refit changes only dense ones. Pass a state "
                "dict without it, or if it was dense at compile time, with it dense."
            )
        ours = added + name.removeprefix(dropped)
        if (spec := specs.get(ours)) is None:
            known = [dropped + key.removeprefix(added) for key in specs]
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)
            hint = f"The nearest that it has is {nearest[0]!r}." if nearest else "It has none."
            raise TrtCompileError(f"The compiled model has no weight {name!r}. {hint}")
        _check(name, x, spec)
        tied = given[first := by_source.setdefault(spec.source or ours, name)]
        if x.data_ptr() != tied.data_ptr() and not x.equal(tied.to(x)):
            raise TrtCompileError(
                f"Weights {first!r} and {name!r} were tied at compile time, but differ now. "
                "Compile the untied model, or give only the one that both are to be."
            )
        found[ours] = x
    if whole and (missing := left_out(weights, found)):
        others = f" So are {len(missing) - 1} more." if missing[1:] else ""
        name = dropped + missing[0].removeprefix(added)
        raise TrtCompileError(
            f"Weight {name!r} is missing.{others} Pass all of the model's weights."
        )
    return found


def left_out(weights: Weights, names: Collection[str]) -> list[str]:
    """The sources that none of these entries brings."""
    brought = {weights.specs[name].source for name in names}
    return [source for source in weights.digests if source not in brought]


def _check(name: str, x: torch.Tensor, spec: WeightSpec) -> None:
    if x.shape != spec.shape:
        raise TrtCompileError(
            f"Weight {name!r} has the shape {tuple(x.shape)}, but the model was compiled with "
            f"{spec.shape}. Other shapes need a new compile()."
        )
    are_floats = all(kind.is_floating_point and kind.itemsize > 1 for kind in (x.dtype, spec.dtype))
    if x.dtype != spec.dtype and not are_floats:
        raise TrtCompileError(
            f"Weight {name!r} is {x.dtype}, but the model was compiled with {spec.dtype}. "
            "Pass it as the original model holds it."
        )
    if x.is_meta:
        raise TrtCompileError(f"Weight {name!r} has no data. Pass one that is not on 'meta'.")


def _prefixes(known: Collection[str], given: Collection[str]) -> tuple[str, str]:
    """What to drop from each given name and what to add, if one side has wrapped the model."""
    first = next(iter(known), "")
    starts = ["", *(first[: i + 1] for i, letter in enumerate(first) if letter == ".")]
    additions = [x for x in starts if all(name.startswith(x) for name in known)]
    drops = [x for x in ("", *_WRAPPERS) if all(name.startswith(x) for name in given)]
    return max(
        ((dropped, added) for dropped in drops for added in additions),
        key=lambda both: sum(both[1] + name.removeprefix(both[0]) in known for name in given),
    )


def _read_files(path: Path) -> dict[str, torch.Tensor]:
    paths = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not paths or not path.exists():
        raise TrtCompileError(f"There is no safetensors file at {path}.")
    tensors: dict[str, torch.Tensor] = {}
    for each in paths:
        try:
            shard = safetensors.torch.load_file(each)
        except (OSError, safetensors.SafetensorError) as error:
            raise TrtCompileError(
                f"Cannot read {each} as safetensors ({error}). For a file from torch.save(), pass "
                "what torch.load() returns."
            ) from None
        if twice := sorted(shard.keys() & tensors.keys()):
            raise TrtCompileError(f"Two files in {path} hold {twice[0]!r}. Name the one to read.")
        tensors |= shard
    return tensors
