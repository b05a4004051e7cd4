"""Measures refit against a new compile, a file without weights, and weight streaming."""

import argparse
import dataclasses
import functools
import tempfile
from pathlib import Path

import torch
from rig.measures import MAX_ERROR, error, median_us, noting_gpu_bytes, time_ratio, timed
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import TWO_PROFILES, Workload, decoder

import trtcompile

LLAMA = decoder("1b", dtype=torch.float16)
#: Each has one call, whose result does not depend on the calls before it.
CASES = {
    name: dataclasses.replace(workload, calls={label: workload.calls[label]})
    for name, workload, label in [
        ("llama-1b", LLAMA, "decode"),
        ("bert", TWO_PROFILES["bert"], "1x128"),
        ("resnet50", TWO_PROFILES["resnet50"], "b1"),
    ]
}


def refitting(workload: Workload) -> None:
    model, (call,) = workload.model(), [make() for make in workload.calls.values()]
    fast, compile_s = timed(workload.first_results, model, refittable=True, cache=False)
    for weight in model.parameters():
        weight.mul_(0.75 + 0.5 * torch.rand_like(weight))
    _, refit_s = timed(lambda: (fast.refit(model), fast(*call)))
    note(compile_s=compile_s, refit_s=refit_s, error=error(fast(*call), model(*call)))

    folder = Path(tempfile.mkdtemp())
    trtcompile.save(fast, full := folder / "full.trtc")
    trtcompile.save(fast, empty := folder / "empty.trtc", weights=False)
    note(full_bytes=full.stat().st_size, empty_bytes=empty.stat().st_size)
    note(loaded_error=error(trtcompile.load(empty, weights=model)(*call), model(*call)))

    plain = workload.first_results(model, cache=False)
    note(call_ratio=time_ratio(lambda: fast(*call), lambda: plain(*call)))


def streaming() -> None:
    model, call = LLAMA.model(), LLAMA.calls["decode"]()
    weights = sum(weight.nbytes for weight in model.parameters())
    fast = CASES["llama-1b"].first_results(model, weight_budget=weights // 2, cache=False)
    note(weight_bytes=weights, error=error(fast(*call), model(*call)))
    note(us=median_us(functools.partial(fast, *call), least=8))
    with noting_gpu_bytes(fast, besides=sum(x.nbytes for x in fast.buffers())):
        del fast


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    found = {
        name: Task(functools.partial(refitting, x), cores=2, gigabytes=5 + 5 * x.gigabytes)
        for name, x in CASES.items()
    }
    return found | {"streaming": Task(streaming, gigabytes=12)}


def table(rows: Rows) -> str:
    found, allowed = [], MAX_ERROR[torch.float16]
    for name in CASES:
        x = rows[name]
        found += [
            Figure(f"{name}: refit / compile, to a result", x["refit_s"] / x["compile_s"], 0.2),
            Figure(f"{name}: a call after it / that of a plain build", x["call_ratio"], 1.03),
            Figure(f"{name}: error against eager after it", x["error"], allowed),
            Figure(f"{name}: file without weights / with", x["empty_bytes"] / x["full_bytes"], 0.1),
            Figure(f"{name}: error after loading that", x["loaded_error"], allowed),
        ]
    x, label = rows["streaming"], "llama-1b on half of its weights"
    return figures(
        *found,
        Figure(f"{label}: error against eager", x["error"], allowed),
        Figure(f"{label}: µs for a decode step", x["us"]),
        Figure(
            f"{label}: GPU memory besides scratch / weights", x["gpu_bytes"] / x["weight_bytes"]
        ),
    )
