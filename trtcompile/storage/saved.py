"""`save` and `load`. docs/file-format.md specifies what they write and read."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import torch

from trtcompile import __version__
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.library import TRT_DTYPES, VERSION
from trtcompile.options import RUNTIME_OPTIONS, Options
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.program import Program
from trtcompile.storage import container, signatures, tables, values
from trtcompile.storage.container import index, typed
from trtcompile.storage.graphs import Reader, Writer

#: These describe the model. The choice of runtime and cache belongs to the machine that loads it.
_SAVED_OPTIONS = (
    *("cuda_graphs", "max_cuda_graphs", "specialize_kernels", "auto_select_profiles"),
    *("profiling_verbosity", "compute_capabilities"),
)


def save(module: CompiledModule, path: str | os.PathLike, *, external_data: bool = False) -> None:
    """Writes a compiled model, with its buffers as they are now and the kernels compiled so far.

    With `external_data`, the engines and tensors go into a second file in the same folder.
    Whatever happens meanwhile, `path` holds either the old model or the new one.
    """
    if not isinstance(module, CompiledModule):
        raise TrtCompileError(
            "save() takes what trtcompile.compile() or trtcompile.load() returned, "
            f"not a {type(module).__name__}."
        )
    if module._placement.options.dryrun:
        raise TrtCompileError("A dry run has no engines to save. Compile without dryrun.")
    path = _path(path)
    writer = Writer(module._placement.device)
    document = _encode(module, writer)
    try:
        if path.exists() and not path.is_file():
            raise TrtCompileError(f"Cannot save to {path}, which is not a regular file.")
        _write(path, document, writer.parts, external_data)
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
    for name in sorted(options.keys() - RUNTIME_OPTIONS):
        raise TrtCompileError(
            f"Option {name} was fixed when the model was compiled. "
            f"load() takes device, {', '.join(sorted(RUNTIME_OPTIONS))}."
        )
    path, device = _path(path), _device(device)
    document, parts = read(path)
    with container.well_formed(path), torch.inference_mode(False):
        built_by = typed(document["versions"]["tensorrt"], str)
        if document["engines"] and built_by.split(".")[:3] != VERSION.split(".")[:3]:
            raise TrtCompileError(
                f"{path} was built by {built_by}, and only that version can run it, but this is "
                f"{VERSION}. Install that version, or compile the model again."
            )
        saved = {k: values.decode(v) for k, v in document["options"].items() if k in _SAVED_OPTIONS}
        if not torch.cuda.is_available() and saved.get("compute_capabilities") == ("current",):
            del saved["compute_capabilities"]  # which Options refuses here
        placement = Placement(device, dataclasses.replace(Options(**saved), **options))
        module = _decode(document, Reader(parts, placement.device), placement)
    if placement.runtime != "reference":
        _deserialize(module, path)
    return module


def read(path: Path) -> tuple[Any, list[bytes]]:
    """A saved model's document and parts, checked for damage but not interpreted."""
    model = container.read(path)
    if model.kind != "model":
        raise TrtCompileError(f"{path} is a {model.kind} file. Load the model's own file.")
    with container.well_formed(path):
        if (data_path := _data_path(path, model.document)) is None:
            return model.document, model.parts
        expected = model.document["data"]["checksum"]
    if not os.path.lexists(data_path):
        raise TrtCompileError(
            f"{path} keeps its engines in {data_path.name}, which is missing. "
            "Put that file in the same folder."
        )
    if container.read(data_path, parts=False).checksum == expected:
        data = container.read(data_path)
        if data.checksum == expected:  # still
            return model.document, data.parts
    raise TrtCompileError(
        f"{data_path} is not the data file that {path.name} was saved with. Copy the two together."
    )


def _encode(module: CompiledModule, writer: Writer) -> dict[str, Any]:
    program, options = module._program, module._placement.options
    engines = []
    for engine in module.engines:
        engines.append(tables.encode_spec(engine._spec) | {"plan": writer.part(engine.plan)})
        if kernels := engine._compiled_kernels():
            engines[-1]["kernels"] = writer.part(kernels)
    state = zip(program.state, module._state, strict=True)
    return {
        "versions": {"trtcompile": __version__, "torch": torch.__version__, "tensorrt": VERSION},
        "options": {name: values.encode(getattr(options, name)) for name in _SAVED_OPTIONS},
        "signature": signatures.encode(module._signature),
        "table": tables.encode_table(module._table),
        "engines": engines,
        "state": [{"name": n, "tensor": writer.tensor(owner[leaf])} for n, (owner, leaf) in state],
        "program": writer.graph(program.code, is_program=True),
        "mutated_inputs": list(program.mutated_inputs),
        "capturable": program.capturable,
        "report": tables.encode_report(module._report),
    }


def _decode(document: Any, reader: Reader, placement: Placement) -> CompiledModule:
    signature = signatures.decode(document["signature"])
    table = tables.decode_table(document["table"])
    engines = []
    for data in typed(document["engines"], list):
        spec = tables.decode_spec(data)
        dtypes = {x.dtype for x in (*spec.table.inputs, *spec.outputs) if x.dtype}  # type: ignore[attr-defined]
        if len(spec.table.names) != len(table.names) or not dtypes <= TRT_DTYPES.keys():
            raise ValueError(f"{spec.name} has other profiles than the model, or an unknown type")
        engines.append(Engine(spec, reader.part(data["plan"]), placement))
        if "kernels" in data:
            engines[-1]._kernels = reader.part(data["kernels"])
    state = {typed(x["name"], str): reader.tensor(x["tensor"]) for x in document["state"]}
    leaves = sum(spec.num_leaves for spec in signature.arguments.values())
    counts = {leaves - len(signature.constants), document["program"]["inputs"] - len(state)}
    if counts != {len(table.inputs)}:
        raise ValueError("its signature, profiles and program differ in their inputs")
    if len(typed(document["program"]["output"], list)) != signature.output.num_leaves:
        raise ValueError("its signature and program differ in their outputs")
    program = Program(
        reader.graph(document["program"], [len(engine._table.inputs) for engine in engines]),
        tuple(state),
        tuple(index(i, len(table.inputs)) for i in document["mutated_inputs"]),
        typed(document["capturable"], bool),
    )
    report = tables.decode_report(document["report"])
    return CompiledModule(signature, table, program, [*state.values()], engines, report, placement)


def _deserialize(module: CompiledModule, path: Path) -> None:
    """Meets an engine for another GPU now, and not in the middle of a call."""
    placement = module._placement
    major, minor = capability = torch.cuda.get_device_capability(placement.device)
    built_for = placement.options.compute_capabilities
    numbered = [tuple(map(int, name.split("."))) for name in built_for if name != "current"]
    try:
        # TensorRT-RTX would notice only if a kernel happened to need the newer GPU.
        if len(numbered) == len(built_for) > 0 and min(numbered) > capability:
            raise TensorRTError("This GPU is older than any that the engines were built for.")
        for engine in module.engines:
            engine._load()
    except TensorRTError as error:
        targets = ", ".join(built_for) or "of TensorRT's choice"
        raise TensorRTError(
            f"{path}: {error}\n"
            f"It was built for the compute capabilities {targets}; this GPU's is {major}.{minor}."
        ) from None


def _write(path: Path, document: Any, parts: list[container.Part], external: bool) -> None:
    old_data = data_path = None
    with contextlib.suppress(TrtCompileError), container.well_formed(path):
        old_data = _data_path(path, container.read(path, parts=False).document)
    if not external:
        container.Packed("model", document, parts).write(path)
    else:
        # Two files cannot be replaced in one step, so new data takes a new name.
        data = container.Packed("data", None, parts)
        data_path = path.with_name(f"{path.name}.{data.checksum[:16]}.data")
        existed = data_path.exists()
        data.write(data_path)
        try:
            pointer = {"name": data_path.name, "checksum": data.checksum}
            container.Packed("model", document | {"data": pointer}).write(path)
        except OSError:
            if not existed:
                data_path.unlink()
            raise
    # If `path` was copied from another model's file, the data is that model's.
    own = re.escape(path.name) + r"\.[0-9a-f]{16}\.data"
    if old_data and old_data != data_path and re.fullmatch(own, old_data.name):
        with contextlib.suppress(OSError):
            old_data.unlink()


def _data_path(path: Path, document: Any) -> Path | None:
    if "data" not in document:
        return None
    name = typed(document["data"]["name"], str)
    if not re.fullmatch(r"[^/\\\0]{1,250}\.data", name):
        raise ValueError(f"{name!r} is not the name of a data file in the same folder")
    return path.with_name(name)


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
