"""Compiles each architecture of `zoo.py` in float16 with two profiles, and runs it on a GPU."""

import argparse
import copy
import functools
import logging
import time
import warnings
from typing import Any

import torch
from rig import measures
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE
from rig.zoo import VOCABULARY, Architecture, Inputs, architectures
from torch import nn
from torch.utils import _pytree as pytree

import trtcompile
from trtcompile.graph import kinds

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
    """A head of zeros hides every error, and fresh batch norms let activations overflow."""
    for weight in (x for x in model.parameters() if x.ndim > 1 and not x.any()):
        nn.init.normal_(weight, std=0.02)
    if "x" in inputs:
        torch.optim.swa_utils.update_bn([example(inputs, 1, 2)["x"].float()], model)


def error(actual: Any, exact: Any) -> float:
    """The largest of any result."""
    pairs = zip(pytree.tree_leaves(actual), pytree.tree_leaves(exact), strict=True)
    return max(measures.error(a, b) for a, b in pairs if is_float(b))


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
    verdict = "eager overflows" if eager >= 1e30 else "right" if is_right else "wrong"
    return {"run": verdict, "error": ours, "eager_error": eager}


def attempt(architecture: Architecture, dryrun: bool) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model, inputs = architecture.create()
    runs = DEVICE == "cuda" and not dryrun
    if runs:
        calibrate(model.to(DEVICE), inputs)
    model = model.to(DEVICE, torch.float16).eval()
    # Without a GPU, checking only computes the results that a saved file would carry.
    options = {"dryrun": dryrun, "cache": False} | ({} if runs else {"verify": False})
    start = time.process_time()
    fast = trtcompile.compile(model, kwarg_inputs=declared(inputs), **options)
    note(
        built=not dryrun,
        engines=len(fast.report.engines),
        in_pytorch={each.op: each.reason for each in fast.report.fallbacks},
        repairs=len(fast.report.repairs),
        cpu_seconds=round(time.process_time() - start, 1),
    )
    if runs:
        note(**compare(fast, model, inputs))


def passes(row: dict[str, Any]) -> bool:
    """Whether the model compiled, with all of its heavy ops in TensorRT."""
    left = {op.rpartition(".")[0] for op in row.get("in_pytorch", ())}
    return bool(row.get("engines")) and not left & HEAVY


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    gigabytes = 4 if DEVICE == "cuda" else 0
    return {
        name: Task(functools.partial(attempt, architecture, options.dryrun), gigabytes=gigabytes)
        for name, architecture in architectures().items()
    }


def table(rows: Rows) -> str:
    if not rows:
        return ""
    known = architectures()
    passed = [row for row in rows.values() if passes(row)]
    whole = sum(row["engines"] == 1 and not row["in_pytorch"] for row in passed)
    built = sum(row["built"] for row in passed)
    verdicts = [row["run"] for row in rows.values() if "run" in row]
    wrong = f", with {verdicts.count('wrong')} wrong" if verdicts else ""
    body = []
    for name in sorted(rows, key=lambda name: (known[name].library, name)):
        row = rows[name]
        ops = dict.fromkeys(f"`{op.split('.')[-2:][0]}`" for op in row.get("in_pytorch", ()))
        stage = "build" if row.get("built") else "network" if "built" in row else ""
        if row.get("failure", "timed out") != "timed out" and stage:
            stage = "run: **failed**"
        cells = [name, known[name].library, "yes" if passes(row) else "**no**"]
        stage = f"run: {row['run']}" if "run" in row else stage
        body.append([*cells, row.get("engines", 0), ", ".join(ops), stage])
    header = ["Model", "From", "Heavy ops in TensorRT", "Engines", "Left in PyTorch"]
    untried = [name for name in known if name not in rows]
    return (
        f"{len(passed)} of {len(rows)} architectures ({len(passed) / len(rows):.1%}) have their "
        f"heavy ops in TensorRT, and {whole} are wholly in one engine.\n"
        f"**Engines were built for {built}, and run on a GPU for {len(verdicts)}{wrong}.**\n\n"
        + grid([*header, "Taken as far as"], body)
        + f"\n\nNot tried, and not counted: {', '.join(untried)}." * bool(untried)
    )
