"""`save` and `load`. docs/file-format.md specifies what they write and read."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from trtcompile.aliases import check_save_options, without_aliases
from trtcompile.artifact.format import container, document, files
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.options import RUNTIME_OPTIONS, Options
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.target.selection import VARIABLE, Library, selection


def save(
    module: CompiledModule, path: str | os.PathLike, *, external_data: bool = False, **aliases: Any
) -> None:
    """Writes a compiled model, with its buffers as they are now and the kernels compiled so far.

    With `external_data`, the engines and tensors go into a second file in the same folder.
    Whatever happens meanwhile, `path` holds either the old model or the new one.
    """
    module = getattr(module, "__self__", module)  # a compiled method
    if not isinstance(module, CompiledModule):
        raise TrtCompileError(
            "save() takes what trtcompile.compile() or trtcompile.load() returned, "
            f"not a {type(module).__name__}."
        )
    check_save_options(aliases)
    artifact = module.artifact
    if artifact.options.dryrun:
        raise TrtCompileError("A dry run has no engines to save. Compile without dryrun.")
    path = _path(path)
    encoded = document.encode(artifact)
    try:
        if path.exists() and not path.is_file():
            raise TrtCompileError(f"Cannot save to {path}, which is not a regular file.")
        files.write(path, *encoded, external_data)
    except OSError as error:
        raise TrtCompileError(f"Cannot save to {path}: {error.strerror}.") from error


def load(
    path: str | os.PathLike, *, device: str | int | torch.device | None = None, **options: Any
) -> CompiledModule:
    """Reads a saved model onto `device`: by default the current GPU, or the CPU if there is none.

    `options` are the runtime options of `compile`, and override the saved ones.
    Engines are executable code, so load only files that you trust.
    """
    Options.parse(options)
    options = without_aliases(options)
    if fixed := sorted(options.keys() - RUNTIME_OPTIONS):
        raise TrtCompileError(
            f"Option {fixed[0]} was fixed when the model was compiled. "
            f"load() takes device, {', '.join(sorted(RUNTIME_OPTIONS))}."
        )
    path, device = _path(path), _device(device)
    saved, parts = files.read(path)
    with container.well_formed(path), torch.inference_mode(False):
        if saved["engines"]:
            _require_library(document.built_by(saved), path)
        artifact = document.decode(saved, parts, device)
        source = files.holding_parts(path, saved)
        artifact = artifact.with_engines(
            dataclasses.replace(x, reread=container.rereader(source, x.plan))
            for x in artifact.engines
        )
        placement = Placement(device, dataclasses.replace(artifact.options, **options))
        module = CompiledModule(artifact, placement)
        module.was_loaded = True
    if placement.runtime != "reference":
        _deserialize(module, path)
    return module


def _require_library(built_by: Library, path: Path) -> None:
    ours = selection(built_by).library
    if (built_by.name, built_by.release) != (ours.name, ours.release):
        fix = "Install that version"
        if built_by.name != ours.name:
            fix += f" and set {VARIABLE}={'rtx' if built_by.is_rtx else 'standard'}"
        raise TrtCompileError(
            f"{path} was built by {built_by}, and only that version can run it, but this is "
            f"{ours}. {fix}, or compile the model again."
        )


def _deserialize(module: CompiledModule, path: Path) -> None:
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


def _path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise TrtCompileError(f"Expected the path of a file, not {path!r:.60}.")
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
