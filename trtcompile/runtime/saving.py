"""`save` and `load`. docs/file-format.md specifies what they write and read."""

import dataclasses
import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import torch

from trtcompile.aliases import check_save_options, without_aliases
from trtcompile.artifact.artifact import Artifact
from trtcompile.artifact.format import container, document, files
from trtcompile.caller import warn
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.options import RUNTIME_OPTIONS, Options
from trtcompile.runtime.given_weights import matched
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.refitting import refitted, weights_of, without_weights
from trtcompile.target.selection import VARIABLE, Library, selection


def save(
    module: CompiledModule,
    path: str | os.PathLike | BinaryIO,
    *,
    external_data: bool = False,
    weights: bool = True,
    **aliases: Any,
) -> None:
    """Writes a compiled model, with its buffers as they are now and the kernels compiled so far.

    With `external_data`, the engines and tensors go into a second file in the same folder.
    Without `weights`, the file of a refittable model takes them at `load`.
    Whatever happens meanwhile, `path` holds either the old model or the new one.
    It may also be a binary file object, which is written from its position and left open.
    """
    module = getattr(module, "__self__", module)  # a compiled method
    if not isinstance(module, CompiledModule):
        raise TrtCompileError(
            "save() takes what trtcompile.compile() or trtcompile.load() returned, "
            f"not a {type(module).__name__}. A generator has its own save_pretrained()."
        )
    check_save_options(aliases)
    artifact = module.artifact
    if artifact.options.dryrun:
        raise TrtCompileError("A dry run has no engines to save. Compile without dryrun.")
    if not weights:
        artifact = without_weights(artifact)
    elif artifact.weights and not artifact.has_refittable_plans:
        warn(
            "The saved model cannot be refitted, because its engines were built for the reference "
            "runtime. Compile it on a GPU for that."
        )
    if _is_file_object(path, "write"):
        return _save_into(path, artifact, external_data)
    path = _path(path)
    encoded = document.encode(artifact)
    try:
        if path.exists() and not path.is_file():
            raise TrtCompileError(f"Cannot save to {path}, which is not a regular file.")
        files.write(path, *encoded, external_data)
    except OSError as error:
        raise TrtCompileError(f"Cannot save to {path}: {error.strerror}.") from error


def encoded(artifact: Artifact) -> memoryview:
    """The bytes of its file."""
    _save_into(file := io.BytesIO(), artifact, external_data=False)
    return file.getbuffer()


def _save_into(file: Any, artifact: Artifact, external_data: bool) -> None:
    if external_data:
        raise TrtCompileError("external_data needs a path, to put the data file beside it.")
    packed = container.Packed("model", *document.encode(artifact))
    try:
        packed.write_to(file)
    except (OSError, TypeError, ValueError) as error:
        fix = "" if getattr(error, "errno", None) else " Open it with 'wb'."
        raise TrtCompileError(f"Cannot write bytes to {_name(file)} ({error}).{fix}") from error


def load(
    path: str | os.PathLike | BinaryIO,
    *,
    device: str | int | torch.device | None = None,
    weights: Any = None,
    **options: Any,
) -> CompiledModule:
    """Reads a saved model onto `device`: by default the current GPU, or the CPU if there is none.

    `path` may also be a binary file object, which is read from its position to its end.
    `weights` are as for `refit`, and must be complete if the file has none.
    `options` are the runtime options of `compile`, and override the saved ones.
    Engines are executable code, so load only files that you trust.
    """
    Options.parse(options)
    options = without_aliases(options)
    if fixed := sorted(options.keys() - RUNTIME_OPTIONS):
        raise TrtCompileError(
            f"Option {fixed[0]} was fixed when the model was compiled. "
            f"load() takes device, weights, {', '.join(sorted(RUNTIME_OPTIONS))}."
        )
    device, source = _device(device), None
    if _is_file_object(path, "read"):
        saved, parts = files.read_from(path, name := _name(path))  # type: ignore[arg-type]
    else:
        saved, parts = files.read(source := _path(path))
        name = str(source)
    with container.well_formed(name), torch.inference_mode(False):
        if saved["engines"]:
            _require_library(document.built_by(saved), name)
        artifact = document.decode(saved, parts, device)
        if source:
            source = files.holding_parts(source, saved)
            artifact = artifact.with_engines(
                dataclasses.replace(x, reread=container.rereader(source, x.plan))
                for x in artifact.engines
            )
    if options.get("weight_budget") is not None and not artifact.options.stream_weights:
        raise TrtCompileError(
            f"{name} cannot keep to a weight_budget. Compile the model with stream_weights=True."
        )
    placement = Placement(device, dataclasses.replace(artifact.options, **options))
    artifact = dataclasses.replace(artifact, device=placement.device)  # which has an index
    with torch.inference_mode(False):
        module = CompiledModule(_with_weights(artifact, weights, name), placement)
    module.was_loaded = True
    if placement.runtime != "reference":
        _deserialize(module, name)
    return module


def _with_weights(artifact: Artifact, given: Any, path: str) -> Artifact:
    are_absent = artifact.weights is not None and artifact.weights.are_absent
    if given is None:
        if are_absent:
            raise TrtCompileError(
                f"{path} was saved without weights. Pass them as load(path, weights=...): a model, "
                "a state dict, or the path of a safetensors file."
            )
        return artifact
    known, whole = weights_of(artifact), are_absent or isinstance(given, torch.nn.Module)
    tensors = matched(known, given, whole=whole)
    return refitted(artifact, tensors)


def _require_library(built_by: Library, path: str) -> None:
    ours = selection(built_by).library
    if (built_by.name, built_by.release) != (ours.name, ours.release):
        fix = "Install that version"
        if built_by.name != ours.name:
            fix += f" and set {VARIABLE}={'rtx' if built_by.is_rtx else 'standard'}"
        raise TrtCompileError(
            f"{path} was built by {built_by}, and only that version can run it, but this is "
            f"{ours}. {fix}, or compile the model again."
        )


def _deserialize(module: CompiledModule, path: str) -> None:
    """Meets an engine for another GPU now, and not in the middle of a call."""
    placement = module.placement
    major, minor = capability = torch.cuda.get_device_capability(placement.device)
    built_for = placement.options.compute_capabilities
    numbered = [tuple(map(int, name.split("."))) for name in built_for if name != "current"]
    try:
        # TensorRT-RTX would notice only if a kernel happened to need the newer GPU.
        if len(numbered) == len(built_for) > 0 and min(numbered) > capability:
            raise TensorRTError("This GPU is older than any that the engines were built for.")
        for engine in module.engines:
            engine.executor()
    except TensorRTError as error:
        targets = ", ".join(built_for) or "of TensorRT's choice"
        raise TensorRTError(
            f"{path}: {error}\n"
            f"It was built for the compute capabilities {targets}; this GPU's is {major}.{minor}."
        ) from None


def _is_file_object(value: Any, method: str) -> bool:
    return hasattr(value, method) and not isinstance(value, os.PathLike)


def _name(file: Any) -> str:
    name = getattr(file, "name", None)
    return name if isinstance(name, str) and name else f"the {type(file).__name__}"


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise TrtCompileError(f"Expected the path of a file, or a file object, not {path!r:.60}.")
    return Path(os.fsdecode(path))


def _device(wanted: Any) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted is None:
        return torch.device("cuda" if count else "cpu")
    try:
        device = torch.device("cuda", wanted) if type(wanted) is int else torch.device(wanted)
    except (RuntimeError, TypeError):
        raise TrtCompileError(f"{wanted!r} is not a device. Write one like 'cuda:0'.") from None
    if device.type == "cuda" and not 0 <= (device.index or 0) < count:
        raise TrtCompileError(
            f"Cannot load onto {device}, because torch finds {count} GPU(s). "
            "Leave out `device` to use what there is."
        )
    return device
