"""Builds a short Llama with each type of quantized weights, and weighs its plan."""

import argparse
import functools

import torch
from rig.peers import QUANTIZED
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE, decoder, llama

import trtcompile


def measure(mode: str) -> None:
    workload, options = decoder("1b"), dict(QUANTIZED[mode])
    with torch.device(DEVICE):
        inner = llama("1b", workload.dtype, num_hidden_layers=2, vocab_size=32_000)
    model, call = trtcompile.StaticCacheLM(inner, 1024).eval(), workload.calls["decode"]()
    if "activation_dtype" in options:
        options["calibration_calls"] = [call]
    fast = trtcompile.compile(model, workload.inputs(call), verify=False, **options)
    (engine,) = fast.report.engines
    count = sum(x.numel() for x in model.parameters())
    note(plan_bytes=engine.plan_bytes, weight_bytes=count // 2 if mode == "int4" else count)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {mode: Task(functools.partial(measure, mode), gigabytes=0) for mode in QUANTIZED}


def table(rows: Rows) -> str:
    sizes = ((mode, rows[mode]["plan_bytes"], rows[mode]["weight_bytes"]) for mode in QUANTIZED)
    body = ([mode, plan / 1e6, plan / weights] for mode, plan, weights in sizes)
    return grid(["Mode", "Plan, MB", "Times the quantized weights"], body)
