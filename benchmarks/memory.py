"""Shows that memory stays flat over many calls and shapes."""

import argparse
import functools
import random

import psutil
import torch
from rig.measures import used_bytes
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import DEVICE

import trtcompile
from trtcompile.runtime.executors.plan import MAX_SHAPE_CHANGES

WIDTH, CALLS, SHAPES = 64, 100_000, 500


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
    gpu, host, done = used_bytes(), psutil.Process().memory_info().rss, 0
    while done < CALLS:
        done += sweep(20)
    note(gpu_bytes=used_bytes() - gpu, host_bytes=psutil.Process().memory_info().rss - host)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {name: Task(functools.partial(measure, name)) for name in ("cpp", "python")}


def table(rows: Rows) -> str:
    body = ([name, x["host_bytes"] / 2**20, x["gpu_bytes"] / 2**20] for name, x in rows.items())
    return grid(["Runtime", "Growth on the host, MiB", "On the GPU"], body)
