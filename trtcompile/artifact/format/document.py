"""An `Artifact` as a JSON document and its parts, and back."""

from collections.abc import Sequence
from typing import Any

import torch

from trtcompile import __version__
from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format import checks, signatures, tables, values
from trtcompile.artifact.format.container import Part, index, typed
from trtcompile.artifact.format.programs import Reader, Writer
from trtcompile.artifact.program import Program
from trtcompile.options import Options
from trtcompile.target.library import DTYPES
from trtcompile.target.selection import Library

#: These describe the model. The choice of runtime and cache belongs to the machine that loads it.
_SAVED_OPTIONS = (
    *("cuda_graphs", "max_cuda_graphs", "specialize_kernels", "auto_select_profiles"),
    *("profiling_verbosity", "compute_capabilities"),
)


def encode(artifact: Artifact) -> tuple[dict[str, Any], list[Part]]:
    program, options, writer = artifact.program, artifact.options, Writer(artifact.device)
    engines = []
    for engine in artifact.engines:
        engines.append(tables.encode_spec(engine.spec) | {"plan": writer.part(engine.plan)})
        if engine.kernels:
            engines[-1]["kernels"] = writer.part(engine.kernels)
        engines[-1] |= {
            "checks": [*map(checks.encode, engine.checks)],
            "checked_on": engine.checked_on,
        }
    state = zip(program.state, artifact.state, strict=True)
    versions = {"trtcompile": __version__, "torch": torch.__version__}
    document = {
        "versions": versions | {"tensorrt": str(artifact.library)},
        "options": {name: values.encode(getattr(options, name)) for name in _SAVED_OPTIONS},
        "signature": signatures.encode(artifact.signature),
        "table": tables.encode_table(artifact.table),
        "engines": engines,
        "state": [{"name": name, "tensor": writer.tensor(value)} for name, value in state],
        "program": writer.graph(program.code, is_program=True),
        "mutated_inputs": list(program.mutated_inputs),
        "capturable": program.capturable,
        "choices": tables.encode_choices(artifact.choices),
        "report": tables.encode_report(artifact.report),
    }
    return document, writer.parts


def built_by(document: Any) -> Library:
    return Library.parse(typed(document["versions"]["tensorrt"], str))


def decode(document: Any, parts: Sequence[bytes], device: torch.device) -> Artifact:
    reader = Reader(parts, device)
    saved = {k: values.decode(v) for k, v in document["options"].items() if k in _SAVED_OPTIONS}
    signature = signatures.decode(document["signature"])
    table = tables.decode_table(document["table"])
    engines = tuple(_decode_engine(data, reader) for data in typed(document["engines"], list))
    if any(len(engine.spec.table.names) != len(table.names) for engine in engines):
        raise ValueError("an engine has other profiles than the model")
    state = {typed(x["name"], str): reader.tensor(x["tensor"]) for x in document["state"]}
    leaves = sum(spec.num_leaves for spec in signature.arguments.values())
    counts = {leaves - len(signature.constants), document["program"]["inputs"] - len(state)}
    if counts != {len(table.inputs)}:
        raise ValueError("its signature, profiles and program differ in their inputs")
    if len(typed(document["program"]["output"], list)) != signature.output.num_leaves:
        raise ValueError("its signature and program differ in their outputs")
    program = Program(
        reader.graph(document["program"], [len(engine.spec.table.inputs) for engine in engines]),
        tuple(state),
        tuple(index(i, len(table.inputs)) for i in document["mutated_inputs"]),
        typed(document["capturable"], bool),
    )
    return Artifact(
        signature,
        table,
        program,
        engines,
        tuple(state.values()),
        device,
        built_by(document),
        Options(**saved),
        tables.decode_choices(document["choices"]) if "choices" in document else Choices(),
        tables.decode_report(document["report"]),
    )


def _decode_engine(data: Any, reader: Reader) -> EngineArtifact:
    spec = tables.decode_spec(data)
    dtypes = {x.dtype for x in spec.table.inputs if x.dtype} | {x.dtype for x in spec.outputs}
    if not dtypes <= DTYPES.keys():
        raise ValueError(f"{spec.name} has a type that TensorRT lacks")
    return EngineArtifact(
        spec,
        reader.part(data["plan"]),
        reader.part(data["kernels"]) if "kernels" in data else b"",
        checks=tuple(checks.decode(check, spec) for check in typed(data.get("checks", []), list)),
        checked_on=typed(data.get("checked_on", ""), str),
    )
