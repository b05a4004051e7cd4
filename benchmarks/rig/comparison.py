"""Times workloads on their peers, and reads those times back."""

import argparse
import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from rig.measures import allowed_error, error, median_us, noting_gpu_bytes, synchronize
from rig.peers import PEERS, QUANTIZED, Job, tuning_workers
from rig.processes import Task, alone, note
from rig.records import Row, Rows
from rig.tables import grid, number
from rig.workloads import Workload
from trtcompile import StaticCacheLM
from trtcompile.lowering.quantization.rounding import quantized
from trtcompile.options import Options

#: The label of one call of each shape, in turn.
IN_TURN = "in turn"
#: The lowest of this many medians counts. Just after the other tasks stop, one can be 10% higher.
_PASSES = 2
#: Eager is given a quantized peer's rounded weights, but does not round activations as it does.
_MAX_ERROR_OF_ROUNDED_ACTIVATIONS = 0.6


def tasks(workloads: Mapping[str, Workload], options: argparse.Namespace) -> dict[str, Task]:
    """The largest come first."""
    found = {}
    for name, workload in sorted(workloads.items(), key=lambda item: -item[1].gigabytes):
        for peer in workload.peers:
            apart = [[label] for label in workload.calls]
            for labels in apart if _is_for_one_shape(peer) else [list(workload.calls)]:
                work = functools.partial(_measure, workload, peer, labels, options.tuning_budget)
                shares = workload.is_tuned and "trtcompile" in peer
                cache = f"{options.caches}/{name}" if shares else ""
                found[key(name, peer, labels[0])] = Task(work, *_needs(workload, peer), cache)
    return found


def key(name: str, peer: str, label: str) -> str:
    return f"{name}/{peer}/{label}" if _is_for_one_shape(peer) else f"{name}/{peer}"


def _is_for_one_shape(peer: str) -> bool:
    return "inductor" in peer or "fixed" in peer


def _quantization(peer: str) -> dict[str, Any]:
    return QUANTIZED.get(peer.removeprefix("trtcompile-"), {})


def _needs(workload: Workload, peer: str) -> tuple[int, float]:
    """Cores and gigabytes. Compiling holds the model, its joined weights and an engine."""
    weights = workload.gigabytes
    if "tuned" in peer:
        workers = tuning_workers(workload)
        return workers, 5 + 2.6 * weights + workers * (1 + weights)
    if _quantization(peer):
        return 1, 5 + 2 * weights
    return 1, 5 + 2.6 * weights if "trtcompile" in peer else 3 + 1.3 * weights


def _measure(workload: Workload, peer: str, labels: list[str], tuning_budget: float) -> None:
    job = Job(workload, workload.model(), [workload.calls[x]() for x in labels], tuning_budget)
    allowed = allowed_error(job.model, job.calls, workload)
    expected = [job.model(*call).clone() for call in job.calls]
    run = PEERS[peer](job)
    if options := _quantization(peer):
        _round_weights(job.model, Options.parse(options))
        expected = [job.model(*call).clone() for call in job.calls]
        allowed = _MAX_ERROR_OF_ROUNDED_ACTIVATIONS if "activation_dtype" in options else allowed
    pairs = zip(job.calls, expected, strict=True)
    # By the fourth call, every peer has captured its graph.
    found = max([error(run(*call), wanted) for call, wanted in pairs for _ in range(4)])
    note(error=found, allowed_error=allowed, is_wrong=found > allowed)
    _time(run, job, labels)
    if hasattr(run, "serving_stats") and isinstance(job.model, StaticCacheLM):
        with noting_gpu_bytes(run, besides=sum(x.nbytes for x in run.buffers())):
            del run


def _round_weights(model: nn.Module, options: Options) -> None:
    for weight in (x.weight for x in model.modules() if isinstance(x, nn.Linear)):
        weight.copy_(quantized(weight, options).dequantized(weight.dtype))
    # Scratch that is allocated inside a large cached block would add all of it to `gpu_bytes`.
    torch.cuda.empty_cache()


def _time(run: Any, job: Job, labels: list[str]) -> None:
    """Some peers are first set up for their calls, and for one shape again and again."""
    steady = getattr(run, "steady", lambda _: contextlib.nullcontext(run))
    with alone():
        getattr(run, "choose", lambda: None)()
        found = collections.defaultdict(list)
        for label, call in _PASSES * list(zip(labels, job.calls, strict=True)):
            with steady(call) as ready:
                found[f"us {label}"].append(median_us(functools.partial(ready, *call)))
        note(**{name: min(times) for name, times in found.items()})
        if job.workload.alternate:
            first, second = job.calls
            both = median_us(lambda: (run(*first), synchronize(), run(*second)))
            note(**{f"us {IN_TURN}": both})


def us(row: Row, label: str) -> float:
    return math.nan if row.get("is_wrong") else row[f"us {label}"]


def ratio(rows: Rows, name: str, label: str, peer: str, other: str) -> float:
    """The time of `peer` over that of `other`."""
    row = rows[key(name, peer, label)]
    return us(row, label) / us(row.beside(key(name, other, label)), label)


def calls(workloads: Mapping[str, Workload]) -> Iterator[tuple[str, str, str]]:
    """The workload, the label and a title."""
    for name, workload in workloads.items():
        for label in (*workload.calls, *[IN_TURN] * workload.alternate):
            yield name, label, f"{name}, {label}" + ", off the optimum" * workload.is_odd(label)


def times(rows: Rows, workloads: Mapping[str, Workload], peers: Sequence[str] = ()) -> str:
    """A table of microseconds, by default for every peer that was run."""

    def cell(name: str, label: str, peer: str) -> str:
        row = rows[key(name, peer, label)]
        absent = "wrong" if row.get("is_wrong") else "failed" if "failure" in row else ""
        return number(us(row, label)) or absent

    every = list(calls(workloads))
    peers = [p for p in peers or PEERS if any(cell(name, label, p) for name, label, _ in every)]
    body = ([title, *(cell(name, label, p) for p in peers)] for name, label, title in every)
    return grid(["µs", *(f"`{peer}`" for peer in peers)], body)
