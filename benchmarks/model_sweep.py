"""Compiles each architecture of `zoo.py` in float16 with two profiles, and runs it on a GPU.

Results are added to the JSON file one at a time, each with its commit. A model that is there is
skipped, unless it failed and `--retry` is given, or it was only partitioned and is to be built.
"""

import argparse
import copy
import json
import logging
import platform
import subprocess
import time
import warnings
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torch.utils import _pytree as pytree
from zoo import VOCABULARY, Inputs, architectures

import trtcompile
from trtcompile.graph import kinds
from trtcompile.target.target import Target

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "benchmarks/results/model_sweep.json", ROOT / "docs/models.md"
START, END = "<!-- sweep -->\n", "<!-- /sweep -->"

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
HEAVY = {str(op) for op in kinds.MATMULS | kinds.CONVOLUTIONS}
#: The experts of a mixture, in torch's op and in the one that transformers has for other types.
HEAVY |= {"aten._grouped_mm", "transformers.grouped_mm_fallback"}
#: An engine is right if its error against float32 is below this, or within this factor of eager's.
SMALL_ERROR, TIMES_EAGER = 1e-2, 4


def shape(axes: Any, corner: int) -> list[int]:
    return [size if isinstance(size, int) else size[corner] for size in axes]


def declared(inputs: Inputs) -> dict[str, trtcompile.Input]:
    corners = ("min_shape", "opt_shape", "max_shape")
    return {
        name: trtcompile.Input(
            profiles=[{key: shape(axes, i) for i, key in enumerate(corners)} for axes in profiles],
            dtype=dtype,
        )
        for name, (dtype, profiles) in inputs.items()
    }


def example(inputs: Inputs, profile: int, corner: int) -> dict[str, torch.Tensor]:
    call = {}
    for name, (dtype, profiles) in inputs.items():
        sizes = shape(profiles[profile], corner)
        if name == "attention_mask":
            call[name] = torch.ones(sizes, dtype=dtype)
            call[name][1:, -3:] = 0
        elif dtype.is_floating_point:
            call[name] = torch.randn(sizes).to(dtype)
        else:
            call[name] = torch.randint(3, VOCABULARY, sizes)
    return {name: x.to(DEVICE) for name, x in call.items()}


def widened(call: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: x.float() if x.is_floating_point() else x for name, x in call.items()}


def calibrate(model: nn.Module, inputs: Inputs) -> None:
    """With the initial statistics of batch norm, activations vanish or overflow in float16."""
    if "x" in inputs:
        torch.optim.swa_utils.update_bn([example(inputs, 1, 2)["x"].float()], model)


def error(actual: Any, exact: Any) -> float:
    """The largest relative error of a result. It is infinite for a NaN."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True)
    errors = [(a - b).norm() / b.norm().clamp_min(1e-6) for a, b in pairs if is_float(b)]
    return torch.stack(errors).nan_to_num(torch.inf).max().item()


def is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def compare(fast: nn.Module, model: nn.Module, inputs: Inputs) -> dict[str, Any]:
    """At the optimum of each profile, and at the least and the greatest shapes of the second."""
    precise, errors = copy.deepcopy(model).float(), []
    for profile, corner in ((0, 1), (1, 1), (1, 0), (1, 2)):
        call = example(inputs, profile, corner)
        exact = precise(**widened(call))
        errors.append((error(fast(**call), exact), error(model(**call), exact)))
    is_right = all(ours <= max(SMALL_ERROR, TIMES_EAGER * eager) for ours, eager in errors)
    ours, eager = map(max, zip(*errors, strict=True))
    verdict = "eager overflows" if eager > 1e30 else "right" if is_right else "wrong"
    return {"run": verdict, "error": min(ours, 1e30), "eager_error": min(eager, 1e30)}


@torch.no_grad()
def attempt(name: str, dryrun: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model, inputs = architectures()[name].create()
    runs = DEVICE.type == "cuda" and not dryrun
    if runs:
        calibrate(model.to(DEVICE), inputs)
    model = model.to(DEVICE, torch.float16).eval()
    # Without a GPU, checking only computes the results that a saved file would carry.
    options = {"dryrun": dryrun, "cache": False} | ({} if runs else {"verify": False})
    start = time.process_time()
    try:
        fast = trtcompile.compile(model, kwarg_inputs=declared(inputs), **options)
    except Exception as failure:
        return {"failure": f"{type(failure).__name__}: {' '.join(str(failure).split())[:400]}"}
    row = {
        "engines": len(fast.report.engines),
        "in_pytorch": {each.op: each.reason for each in fast.report.fallbacks},
        "repairs": len(fast.report.repairs),
        "cpu_seconds": round(time.process_time() - start, 1),
    }
    return row | compare(fast, model, inputs) if runs else row


def passes(row: dict[str, Any]) -> bool:
    """Whether the model compiled, with all of its heavy ops in TensorRT."""
    left = {op.rpartition(".")[0] for op in row.get("in_pytorch", ())}
    return bool(row.get("engines")) and not left & HEAVY


def conditions() -> dict[str, Any]:
    gpu = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "no GPU"
    return {
        "machine": f"{platform.system()} {platform.machine()}, {gpu}",
        "target": str(Target.for_building(DEVICE, ())),
        "versions": {module.__name__: module.__version__ for module in (torch, timm, transformers)},
    }


def sweep(path: Path, names: list[str], dryrun: bool, retry: bool) -> None:
    describe = ["git", "-C", str(ROOT), "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(describe, capture_output=True, text=True).stdout.strip()
    now = conditions()
    results = json.loads(path.read_text()) if path.exists() else now | {"models": {}}
    if changed := [key for key in now if results[key] != now[key]]:
        raise SystemExit(f"{path} was measured with another {changed[0]}. Name a new file.")

    path.parent.mkdir(exist_ok=True)

    def record(name: str, row: dict[str, Any]) -> None:
        how = {"library": architectures()[name].library, "commit": commit, "built": not dryrun}
        results["models"][name] = how | row
        path.write_text(json.dumps(results, indent=1) + "\n")

    for name in names:
        old = results["models"].get(name)
        if not old or (retry and not passes(old)) or not (dryrun or old["built"]):
            record(name, {"failure": "The process ended."})  # stands if it does
            record(name, row := attempt(name, dryrun))
            print(name, "passes" if passes(row) else "FAILS", row, flush=True)


def table(results: dict[str, Any]) -> str:
    rows = results["models"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    passed = [row for row in rows.values() if passes(row)]
    whole = sum(row["engines"] == 1 and not row["in_pytorch"] for row in passed)
    built = sum(row["built"] for row in passed)
    verdicts = [row["run"] for row in rows.values() if "run" in row]
    wrong = f", of which {verdicts.count('wrong')} were wrong" if verdicts else ""
    commits = " and ".join(dict.fromkeys(row["commit"] for row in rows.values()))
    lines = [
        f"{len(passed)} of {len(rows)} architectures ({len(passed) / len(rows):.1%}) have their "
        f"heavy ops in TensorRT, and {whole} are wholly in one engine.",
        f"**Engines were built for {built}, and run on a GPU for {len(verdicts)}{wrong}.**",
        f"Measured at commit {commits} on {results['machine']}, for {results['target']}, "
        f"with {versions}.",
        "",
        "| Model | From | Heavy ops in TensorRT | Engines | Left in PyTorch | Taken as far as |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for name, row in sorted(rows.items(), key=lambda item: (item[1]["library"], item[0])):
        left = row.get("in_pytorch", ())
        ops = dict.fromkeys(f"`{op.split('.')[-2:][0]}`" for op in left)
        stage = "" if "failure" in row else "build" if row["built"] else "network"
        cells = (name, row["library"], "yes" if passes(row) else "**no**", row.get("engines", 0))
        cells += (", ".join(ops), f"run: {row['run']}" if "run" in row else stage)
        lines.append(f"| {' | '.join(map(str, cells))} |")
    if untried := [name for name in architectures() if name not in rows]:
        lines += ["", f"Not tried, and not counted: {', '.join(untried)}."]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="these models, and not all")
    parser.add_argument("--json", type=Path, default=RESULTS)
    parser.add_argument("--dryrun", action="store_true", help="partition, and build no engine")
    parser.add_argument("--table", action="store_true", help="only write the table in the docs")
    parser.add_argument("--retry", action="store_true", help="try those again that failed")
    arguments = parser.parse_args()
    if arguments.table:
        before, _, rest = PAGE.read_text().partition(START)
        text = table(json.loads(arguments.json.read_text()))
        PAGE.write_text(before + START + text + rest[rest.index(END) :])
        return
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    names = arguments.names or list(architectures())
    sweep(arguments.json, names, arguments.dryrun, arguments.retry)


if __name__ == "__main__":
    main()
