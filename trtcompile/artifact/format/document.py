"""An `Artifact` as a JSON document and its parts, and back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile import __version__
from trtcompile.artifact.artifact import Artifact, EngineArtifact, Variant
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format import checks, refits, signatures, tables, values
from trtcompile.artifact.format.container import Part, index, typed
from trtcompile.artifact.format.programs import Reader, Writer
from trtcompile.artifact.layouts import Layout
from trtcompile.artifact.program import Program
from trtcompile.artifact.signature import Signature
from trtcompile.options import Options
from trtcompile.profiles.table import ProfileTable, Shapes
from trtcompile.target.library import DTYPES
from trtcompile.target.selection import Library

#: These describe the model. The choice of runtime and cache belongs to the machine that loads it.
_SAVED_OPTIONS = (
    *("cuda_graphs", "max_cuda_graphs", "specialize_kernels", "auto_select_profiles"),
    *("profiling_verbosity", "compute_capabilities", "refuse_new_shapes", "stream_weights"),
)


def encode(artifact: Artifact) -> tuple[dict[str, Any], list[Part]]:
    options, writer = artifact.options, Writer(artifact.device)
    engines = []
    for engine in artifact.engines:
        engines.append(tables.encode_spec(engine.spec) | {"plan": writer.part(engine.plan)})
        if engine.kernels:
            engines[-1]["kernels"] = writer.part(engine.kernels)
        engines[-1] |= {
            "checks": [*map(checks.encode, engine.checks)],
            "checked_on": engine.checked_on,
        }
        if engine.family:
            engines[-1]["family"] = engine.family
    state = artifact.state.items()
    versions = {"trtcompile": __version__, "torch": torch.__version__}
    document: dict[str, Any] = {
        "versions": versions | {"tensorrt": str(artifact.library)},
        "options": {name: values.encode(getattr(options, name)) for name in _SAVED_OPTIONS},
        "signature": signatures.encode(artifact.signature),
        "table": tables.encode_table(artifact.table),
        "engines": engines,
        "state": [{"name": name, "tensor": writer.tensor(value)} for name, value in state],
        "choices": tables.encode_choices(artifact.choices),
        "report": tables.encode_report(artifact.report),
    }
    if artifact.weights and artifact.has_refittable_plans:
        document["weights"] = refits.encode_weights(artifact.weights, writer)
        document["weights"]["derivations"] = [
            refits.encode_derivations(x.derivations, writer)
            for x in artifact.variants
            if x.derivations
        ]
    only, *others = artifact.variants
    if not others and only.table == artifact.table:
        return document | _encode_program(only, writer), writer.parts
    variants = [
        _encode_program(variant, writer)
        | {"profiles": list(variant.profiles), "table": tables.encode_table(variant.table)}
        | {"num_engines": len(variant.engines), "buffers": list(variant.program.state)}
        for variant in artifact.variants
    ]
    return document | {"variants": variants}, writer.parts


def _encode_program(variant: Variant, writer: Writer) -> dict[str, Any]:
    program = variant.program
    return {
        "program": writer.graph(program.code, is_program=True),
        "mutated_inputs": list(program.mutated_inputs),
        "capturable": program.capturable,
        "inductor": program.uses_inductor,
        "results": program.results and list(map(tables.encode_result, program.results)),
        "prepared": [[profile, list(map(list, shapes))] for profile, shapes in variant.prepared],
        "cuts": list(map(tables.encode_cut, variant.cuts)),
        "layouts": [[output, list(order)] for output, order in variant.layouts],
    }


def built_by(document: Any) -> Library:
    return Library.parse(typed(document["versions"]["tensorrt"], str))


def decode(document: Any, parts: Sequence[bytes], device: torch.device) -> Artifact:
    reader = Reader(parts, device)
    saved = {k: values.decode(v) for k, v in document["options"].items() if k in _SAVED_OPTIONS}
    signature = signatures.decode(document["signature"])
    table = tables.decode_table(document["table"])
    engines = [_decode_engine(data, reader) for data in typed(document["engines"], list)]
    state = {typed(x["name"], str): reader.tensor(x["tensor"]) for x in document["state"]}
    leaves = sum(spec.num_leaves for spec in signature.arguments.values())
    if leaves - len(signature.constants) != len(table.inputs):
        raise ValueError("its signature and profiles differ in their inputs")
    whole = {"profiles": range(len(table.names)), "num_engines": len(engines), "buffers": state}
    variants = []
    for data in document.get("variants") or [document | whole]:
        count = index(data["num_engines"], len(engines) + 1)
        variants.append(_decode_variant(data, reader, tuple(engines[:count]), table, signature))
        del engines[:count]
        if not state.keys() >= set(variants[-1].program.state):
            raise ValueError("a program names a buffer that it lacks")
    weights = None
    if "weights" in document:
        weights = refits.decode_weights(document["weights"], reader)
        variants = [
            dataclasses.replace(x, derivations=refits.decode_derivations(data, reader, weights, x))
            for x, data in zip(variants, document["weights"]["derivations"], strict=True)
        ]
    return Artifact(
        signature,
        table,
        tuple(variants),
        state,
        device,
        built_by(document),
        Options(**saved),
        tables.decode_choices(document["choices"]) if "choices" in document else Choices(),
        tables.decode_report(document["report"]),
        weights,
    )


def _decode_variant(
    data: Any,
    reader: Reader,
    engines: tuple[EngineArtifact, ...],
    declared: ProfileTable,
    signature: Signature,
) -> Variant:
    table, buffers = tables.decode_table(data["table"]), tuple(data["buffers"])
    profiles = tuple(index(profile, len(declared.names)) for profile in data["profiles"])
    if {len(x.names) for x in (table, *(e.spec.table for e in engines))} != {len(profiles)}:
        raise ValueError("an engine has other profiles than the model")
    kinds = [[(x.dtype, len(x.ranges[0])) for x in each.inputs] for each in (table, declared)]
    if kinds[0] != kinds[1] or data["program"]["inputs"] != len(table.inputs) + len(buffers):
        raise ValueError("its profiles and program differ in their inputs")
    if len(typed(data["program"]["output"], list)) != (outputs := signature.output.num_leaves):
        raise ValueError("its signature and program differ in their outputs")
    if (results := data.get("results")) is not None:
        results = tuple(tables.decode_result(result, table) for result in results)
        if len(results) != outputs:
            raise ValueError("its signature and results differ in their outputs")
    program = Program(
        reader.graph(data["program"], [len(engine.spec.table.inputs) for engine in engines]),
        buffers,
        tuple(index(i, len(table.inputs)) for i in data["mutated_inputs"]),
        typed(data["capturable"], bool),
        typed(data.get("inductor", False), bool),
        results,
    )
    cuts = tuple(tables.decode_cut(cut, table, outputs) for cut in data.get("cuts", []))
    optima = [(profile, table.corner(profile, "opt")) for profile in range(len(profiles))]
    prepared = tuple(
        Shapes(index(profile, len(profiles)), tables.decode_shapes(shapes))
        for profile, shapes in data.get("prepared", optima)
    )
    if "prepared" in data and not all(table.accepts(x.shapes, x.profile) for x in prepared):
        raise ValueError("a shape to prepare lies outside its profile")
    layouts = tuple(
        Layout(index(output, outputs), tuple(index(axis, len(order)) for axis in order))
        for output, order in data.get("layouts", [])
    )
    return Variant(profiles, table, program, engines, prepared, cuts, layouts)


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
        family=typed(data.get("family", ""), str),
    )
