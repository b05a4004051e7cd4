"""Times BERT-base with two profiles from `load` to its first results, each in a new process."""

import argparse
import functools
import tempfile
from pathlib import Path

import torch
from rig.measures import error, synchronize, timed
from rig.processes import Task, empty_caches, in_new_process, note
from rig.records import Rows
from rig.tables import grid
from rig.workloads import TWO_PROFILES

import trtcompile

SOURCES = {"cold": "Nowhere: all caches are cold", "cache": "The kernel cache", "file": "The file"}


def first_results(folder: Path, runtime: str, source: str) -> None:
    """The clock starts after the imports and torch's own start on the GPU, which no cache helps."""
    cases, load = torch.load(folder / "expected.pt"), trtcompile.load
    path = folder / ("kernels.trtc" if source == "file" else "plain.trtc")
    synchronize()
    fast, loading = timed(load, path, runtime=runtime)
    results, calling = timed(lambda: [fast(*call) for call, _ in cases])
    assert all(error(x, expected) < 0.01 for x, (_, expected) in zip(results, cases, strict=True))
    note(**{source: loading + calling})
    if source == "cold":
        trtcompile.save(fast, folder / "kernels.trtc")


def measure(runtime: str) -> None:
    """A build that is not checked has compiled no kernels."""
    workload, folder = TWO_PROFILES["bert"], Path(tempfile.mkdtemp())
    model, calls = workload.model(), [make() for make in workload.calls.values()]
    fast = trtcompile.compile(model, workload.inputs(calls[0]), verify=False, cache=False)
    trtcompile.save(fast, folder / "plain.trtc")
    torch.save([(call, model(*call)) for call in calls], folder / "expected.pt")
    for source in SOURCES:
        if source != "cache":
            empty_caches()
        in_new_process(first_results, folder, runtime, source)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {name: Task(functools.partial(measure, name), cores=2) for name in ("cpp", "python")}


def table(rows: Rows) -> str:
    body = ([words, rows["cpp"][x], rows["python"][x]] for x, words in SOURCES.items())
    return grid(["Kernels come from", "Seconds, C++ runtime", "Python runtime"], body)
