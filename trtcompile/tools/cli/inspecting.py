"""`trtcompile inspect` and `trtcompile extract`, which read a saved model without loading it."""

import json
import sys
from typing import Any

from trtcompile import TrtCompileError
from trtcompile.artifact.format import container, files, tables
from trtcompile.profiles.input import Range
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
            "buffers": ", ".join(entry["name"] for entry in document["state"]) or "none",
        }
        for index, name in enumerate(table.names):
            shapes = (f"{x.name}={','.join(map(_axis, x.ranges[index]))}" for x in table.inputs)
            rows[f"profile {index}"] = " ".join([name or "(unnamed)", *shapes])
        report = tables.decode_report(document["report"])
    print_rows(rows)
    print(f"\n{report}")


def extract(arguments: Any) -> None:
    """Write a saved model's engines as raw plans, for the C++ library or TensorRT's tools."""
    document, parts = files.read(arguments.model)
    with container.well_formed(arguments.model):
        plans = [parts[container.index(x["plan"], len(parts))] for x in document["engines"]]
        is_partial = len(plans) > 1 or document["report"]["fallbacks"]
    if not plans:
        raise TrtCompileError(f"{arguments.model} has no engine: all of it runs in PyTorch.")
    arguments.output.mkdir(parents=True, exist_ok=True)
    for index, plan in enumerate(plans):
        (path := arguments.output / f"engine_{index}.engine").write_bytes(plan)
        print(path)
    if is_partial:
        print("These plans leave out the ops that run in PyTorch.", file=sys.stderr)


def _axis(axis: Range) -> str:
    return str(axis.min) if axis.min == axis.max else ":".join(map(str, axis))
