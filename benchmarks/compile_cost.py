"""Measures how compiling scales with a model's size, and its peak host memory at the 1B size."""

import argparse
import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import FirstOutput, decoder, llama

import trtcompile
from trtcompile import Input


def llama_layers(count: int) -> tuple[Any, ...]:
    model = FirstOutput(llama("135m", num_hidden_layers=count), use_cache=False).eval()
    return (torch.export.export(model, (torch.ones(1, 16, dtype=torch.int64),)),)


def linear_layers(count: int) -> tuple[Any, ...]:
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(count))).half()
    return (torch.export.export(model, (torch.ones(4, 16).half(),)),)


class Each(torch.nn.Module):
    def forward(self, *xs: torch.Tensor) -> list[torch.Tensor]:
        return [x * 2 + 1 for x in xs]


def inputs(count: int) -> tuple[Any, ...]:
    return Each(), [Input(min_shape=(1, 16), opt_shape=(4, 16), max_shape=(8, 16))] * count


def profiles(count: int) -> tuple[Any, ...]:
    ranges = [
        {"min_shape": (n + 1, 16), "opt_shape": (n + 4, 16), "max_shape": (n + 8, 16)}
        for n in range(0, 8 * count, 8)
    ]
    return Each(), [Input(profiles=ranges)] * 4


#: What gives the arguments of `compile` for a size, and the smaller size.
SCALED = {
    "llama-layers": (llama_layers, 3),
    "linear-layers": (linear_layers, 200),
    "inputs": (inputs, 8),
    "profiles": (profiles, 4),
}


def own_seconds(arguments: tuple[Any, ...], runs: int) -> float:
    """All but TensorRT's builder: the mean CPU time of a dry run.

    The best of several short runs would be one that no garbage collection happened to fall into.
    """
    start = time.process_time()
    for _ in range(runs):
        trtcompile.compile(*arguments, dryrun=True)
    return (time.process_time() - start) / runs


def scaling(create: Callable[[int], tuple[Any, ...]], few: int) -> None:
    logging.disable(logging.WARNING)  # the reports of dry runs
    own_seconds(small := create(few), 1)  # fills the caches
    note(few_s=own_seconds(small, 10), many_s=own_seconds(create(10 * few), 1))


def resident_bytes() -> int:
    """Of this process and its workers. Libraries that they share count for each."""
    family = [process := psutil.Process(), *process.children(recursive=True)]
    return sum(member.memory_info().rss for member in family)


def host_memory() -> None:
    workload = decoder("1b")
    model, declared = workload.model(), workload.inputs(workload.calls["decode"]())
    samples, done = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(psutil.NoSuchProcess):
                samples.append(resident_bytes())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    fast = trtcompile.compile(model, declared, cache=False, require_full_compilation=True)
    done.set()
    watcher.join()
    assert fast.engines[0].checked_on, "the engine was not checked"
    weights = sum(x.nbytes for x in model.parameters())
    note(added_bytes=max(samples) - samples[0], weight_bytes=weights)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    scaled = {name: functools.partial(scaling, *x) for name, x in SCALED.items()}
    found = {f"scaling/{name}": Task(work, gigabytes=0) for name, work in scaled.items()}
    return {"host-memory": Task(host_memory, gigabytes=12), **found}


def table(rows: Rows) -> str:
    found = []
    for name, (_, few) in SCALED.items():
        row, label = rows[f"scaling/{name}"], f"{10 * few:,} {name.replace('-', ' ')} / {few}"
        found.append(Figure(f"CPU time of {label}", row["many_s"] / row["few_s"], 15))
    added = rows["host-memory"]["added_bytes"] / rows["host-memory"]["weight_bytes"]
    return figures(*found, Figure("Host memory that the 1B Llama adds / weights", added, 3))
