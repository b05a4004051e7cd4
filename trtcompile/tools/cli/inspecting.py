"""`trtcompile inspect` and `trtcompile extract`, which read a saved model without loading it."""

import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

from trtcompile import TrtCompileError
from trtcompile.artifact.format import container, cpp_support, files, tables
from trtcompile.profiles.input import Range
from trtcompile.profiles.table import ProfileTable
from trtcompile.tools.cli.terminal import print_rows


def inspect(arguments: Any) -> None:
    """Check a saved model for damage, and show its profiles and engines."""
    document, parts = files.read(arguments.model)
    if arguments.json:
        print(json.dumps(document, indent=2))
        return
    with container.well_formed(arguments.model):
        versions, table = document["versions"], tables.decode_table(document["table"])
        targets = document["options"].get("compute_capabilities", {}).get("tuple")
        kernels = sum(len(parts[x["kernels"]]) for x in document["engines"] if "kernels" in x)
        rows = {
            "saved by": f"trtcompile {versions['trtcompile']}, torch {versions['torch']}",
            "built by": versions["tensorrt"],
            "targets": ", ".join(targets or ["default"]),
            "data": f"{sum(map(len, parts)) / 1e6:.1f} MB"
            + (f" in {document['data']['name']}" if "data" in document else ""),
            "kernels": f"{kernels / 1e6:.1f} MB" if kernels else "none; compiled on first use",
            "checks": str(sum(len(x.get("checks", ())) for x in document["engines"]) or "none"),
            "weights": _weights(document),
            "buffers": ", ".join(entry["name"] for entry in document["state"]) or "none",
        }
        for index, name in enumerate(table.names):
            rows[f"profile {index}"] = f"{name or '(unnamed)'} {_shapes(table, index)}"
        buckets = [
            f"{spec.name}:{axis}={','.join(map(str, sizes))}"
            for spec in table.inputs
            for axis, sizes in (spec.buckets.axes if spec.buckets else ())
        ]
        if buckets:
            rows["buckets"] = " ".join(buckets)
        rows |= {f"condition {i}": condition.text for i, condition in enumerate(table.conditions)}
        rows |= _variants(document)
        rows |= {x["name"]: _bindings(x) for x in document["engines"]}
        obstacles = ", ".join(cpp_support.needs_torch(document))
        rows["runs in C++"] = f"no; it needs PyTorch for {obstacles}" if obstacles else "yes"
        report = tables.decode_report(document["report"])
    print_rows(rows)
    print(f"\n{report}")


def extract(arguments: Any) -> None:
    """Write a saved model's engines as raw plans, for the C++ library or TensorRT's tools."""
    document, parts = files.read(arguments.model)
    with container.well_formed(arguments.model):
        plans = [parts[container.index(x["plan"], len(parts))] for x in document["engines"]]
        notes = [f"{x['name']} {_bindings(x)}" for x in document["engines"]]
        notes += _notes(document)
    if not plans:
        raise TrtCompileError(f"{arguments.model} has no engine: all of it runs in PyTorch.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for index, plan in enumerate(plans):
        (path := arguments.output / f"engine_{index}.engine").write_bytes(plan)
        print(path)
    for note in notes:
        print(note, file=sys.stderr)


def _notes(document: Any) -> Iterator[str]:
    """What a program that runs the plans must know, and cannot read from them."""
    if document["report"]["fallbacks"]:
        yield "These plans leave out the ops that run in PyTorch."
    if document.get("weights", {}).get("absent"):
        yield "These plans have no weights. Load the model with them, save it, and extract that."
    if variants := _variants(document):
        yield "These plans are alternatives. A call takes the first variant that fits:"
        yield from (f"  {label}: {text}" for label, text in variants.items())
    table = tables.decode_table(document["table"])
    yield from (f"The model needs {condition.text}." for condition in table.conditions)
    for spec in map(tables.decode_spec, document["engines"]):
        for index, shapes in enumerate(spec.fixed, len(spec.table.names)):
            given = zip(spec.table.inputs, shapes, strict=True)
            sizes = " ".join(f"{x.name}={','.join(map(str, shape))}" for x, shape in given)
            yield f"Profile {index} of {spec.name} is built for exactly {sizes}."


def _weights(document: Any) -> str:
    kind = "frozen"
    if weights := document.get("weights"):
        kind = "left out; load() takes them" if weights["absent"] else "refittable"
    return f"{kind}, and can be streamed" if document["options"].get("stream_weights") else kind


def _variants(document: Any) -> dict[str, str]:
    """The engines of each, and the calls that it takes. Empty unless there are several."""
    rows, names = {}, (engine["name"] for engine in document["engines"])
    for number, variant in enumerate(document.get("variants", ())):
        table = tables.decode_table(variant["table"])
        engines = ", ".join(itertools.islice(names, variant["num_engines"])) or "PyTorch"
        served = enumerate(variant["profiles"])
        calls = " or ".join(f"profile {p} with {_shapes(table, i)}" for i, p in served)
        needs = "".join(f"; needs {condition.text}" for condition in table.conditions)
        rows[f"variant {number}"] = f"{engines} for {calls}{needs}"
    return rows if len(rows) > 1 else {}


def _shapes(table: ProfileTable, profile: int) -> str:
    return " ".join(f"{x.name}={','.join(map(_axis, x.ranges[profile]))}" for x in table.inputs)


def _bindings(engine: Any) -> str:
    """In the plan's own order, which in format 1 need not be that of the call."""
    inputs = ", ".join(x["name"] for x in engine["table"]["inputs"])
    return f"takes ({inputs}), gives ({', '.join(x['name'] for x in engine['outputs'])})"


def _axis(axis: Range) -> str:
    return str(axis.min) if axis.min == axis.max else ":".join(map(str, axis))
