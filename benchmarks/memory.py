"""Shows that memory stays flat over many calls and shapes."""

import argparse
import csv
import functools
import gc
import os
import random
import subprocess

import psutil
import torch
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE

import trtcompile
from trtcompile.runtime.executors.plan import MAX_SHAPE_CHANGES

WIDTH, CALLS, SHAPES = 64, 100_000, 500


def held_bytes() -> tuple[int, int]:
    """By this process, on the host and on the GPU. The driver counts in steps of 1 MiB."""
    gc.collect()
    torch.cuda.empty_cache()
    line = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = dict(csv.reader(subprocess.check_output(line, text=True).splitlines()))
    assert str(os.getpid()) in listed, "nvidia-smi lists no such process, as in some containers"
    return psutil.Process().memory_info().rss, int(listed[str(os.getpid())]) * 2**20


def measure(runtime: str) -> None:
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, WIDTH)]
    model = torch.nn.Sequential(*layers).to(DEVICE).half().requires_grad_(False)
    profiles = [
        {"min_shape": (low, WIDTH), "opt_shape": (high, WIDTH), "max_shape": (high, WIDTH)}
        for low, high in [(1, SHAPES // 2), (SHAPES // 2 + 1, SHAPES)]
    ]
    fast = trtcompile.compile(
        model,
        [trtcompile.Input(profiles=profiles, dtype=torch.half)],
        runtime=runtime,
        verify=False,
        specialize_kernels=False,
        require_full_compilation=True,
    )
    data = torch.randn(SHAPES, WIDTH, dtype=torch.half, device=DEVICE)
    expected = model(data)
    inputs = [data[:rows] for rows in range(1, SHAPES + 1)]
    shuffle = random.Random(0).shuffle

    def sweep(repeats: int) -> int:
        """Visits every shape. There are more shapes than graphs, so each is captured anew."""
        shuffle(inputs)
        for x in inputs:
            for _ in range(repeats):
                output = fast(x)
        torch.testing.assert_close(output, expected[: len(output)], rtol=1e-2, atol=1e-2)
        return SHAPES * repeats

    # Each profile's context is renewed a few times, so that memory has reached its steady peak.
    for _ in range(max(2, 6 * MAX_SHAPE_CHANGES // SHAPES)):
        sweep(3)
    before, done = held_bytes(), 0
    while done < CALLS:
        done += sweep(20)
    host, gpu = (now - then for now, then in zip(held_bytes(), before, strict=True))
    note(host_bytes=host, gpu_bytes=gpu)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {name: Task(functools.partial(measure, name)) for name in ("cpp", "python")}


def table(rows: Rows) -> str:
    body = ([name, x["host_bytes"] / 2**20, x["gpu_bytes"] / 2**20] for name, x in rows.items())
    return grid(["Runtime", "Growth on the host, MiB", "On the GPU"], body)
