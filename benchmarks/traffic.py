"""Serves a trace of text requests once, as a server would after warming up, beside its peers."""

import argparse
import functools
import random
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from rig.measures import MAX_ERROR, error, noting_gpu_bytes, time_ratio, timed, used_bytes
from rig.processes import Task, alone, empty_caches, in_new_process, note
from rig.records import Rows
from rig.tables import Figure, figures, grid, worst
from rig.workloads import DEVICE, Call, PaddedBert, Workload, padded_tokens, profile

import trtcompile

BERT = Workload(PaddedBert, {})
BUCKETS = {0: [1, 2, 4, 8], 1: [64, 128, 256, 512]}
RANGE = profile((1, 8), (1, 64), (8, 512)) | {"dtype": torch.int64}
#: The buckets that are timed against an engine of their own.
COMPARED = [(1, 64), (8, 512)]


def trace(count: int = 400) -> list[tuple[int, int]]:
    draw = random.Random(0)
    lengths = (min(max(int(draw.lognormvariate(4.2, 0.7)), 8), 512) for _ in range(count))
    return [(draw.choice([1, 1, 1, 2, 3, 4, 6, 8]), length) for length in lengths]


def prepared() -> tuple[torch.nn.Module, list[Call]]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make the peers compile for each shape
    return BERT.model(), [padded_tokens(*shape)() for shape in trace()]


def note_times(seconds: Sequence[float]) -> None:
    ms = sorted(1e3 * x for x in seconds)
    note(mean_ms=statistics.mean(ms), p99_ms=ms[len(ms) * 99 // 100], max_ms=ms[-1])


def serve(model: Any, calls: Sequence[Call]) -> None:
    with alone():
        note_times([timed(model, *call)[1] for call in calls])


def peer(compiles: bool) -> None:
    model, calls = prepared()
    model = torch.compile(model, dynamic=True) if compiles else model
    for shape in [(2, 64), (1, 64), (8, 512), (3, 77), (1, 77)]:
        model(*padded_tokens(*shape)())
    serve(model, calls)


def bucketed() -> None:
    """The cold warm-up is that of a build that was not checked, and so has no kernels yet."""
    inputs = [trtcompile.Input(**RANGE, buckets=BUCKETS)] * 2
    cold = trtcompile.compile(model := BERT.model(), inputs, cache=False, verify=False)
    with alone(180):
        note(cold_warmup_s=timed(cold.warmup)[1])
    trtcompile.save(cold, path := Path(tempfile.mkdtemp(), "model.trtc"))
    empty_caches()
    in_new_process(from_file, path)
    for shape in COMPARED:
        call = padded_tokens(*shape)()
        own = trtcompile.compile(model, call, cache=False)
        ratio = time_ratio(functools.partial(cold, *call), functools.partial(own, *call))
        note(**{f"bucket {shape}": ratio})


def from_file(path: Path) -> None:
    model, calls = prepared()
    fast = trtcompile.load(path, cache=False)
    with alone(180):
        note(saved_warmup_s=timed(fast.warmup)[1])
        serve(fast, calls)
    note(stalls=fast.serving_stats()["stalls"])
    note(error=max(map(error, [fast(*x) for x in calls], (model(*x) for x in calls))))
    note(weight_bytes=sum(x.nbytes for x in model.parameters()))
    with noting_gpu_bytes(fast):
        del fast


def beside_new_shapes() -> None:
    """One thread's replays, without buckets, while another meets new shapes."""
    model, calls = prepared()
    fast = trtcompile.compile(model, [trtcompile.Input(**RANGE)] * 2, cache=False)
    fast.warmup()
    fast(*(known := padded_tokens(*RANGE["opt_shape"])()))
    times = []
    with alone(), ThreadPoolExecutor(1) as pool:
        other = pool.submit(lambda: [fast(*call) for call in calls[:8]])
        while not other.done():
            times.append(timed(fast, *known)[1])
    other.result()
    note_times(times)


def beside_a_huge_profile() -> None:
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    huge = profile((1, 1, 768), (8, 512, 768), (256, 4096, 768))
    declared = trtcompile.Input(profiles=[{"shape": (1, 128, 768)}, huge], dtype=torch.half)
    fast = trtcompile.compile(layer.to(DEVICE).half().eval(), [declared], verify=False)
    x = torch.randn(1, 128, 768, dtype=torch.half, device=DEVICE)
    before = used_bytes()
    result = [fast(x) for _ in range(3)][-1]
    note(added_bytes=used_bytes() - before)
    assert error(result, layer(x)) <= MAX_ERROR[x.dtype]


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {
        # Its warm-up starts a worker on each core, if they fit into half of the free memory.
        "buckets": Task(bucketed, gigabytes=60),
        "eager": Task(functools.partial(peer, False), gigabytes=2),
        "inductor": Task(functools.partial(peer, True), gigabytes=2),
        "new-shapes": Task(beside_new_shapes, gigabytes=4),
        "huge-profile": Task(beside_a_huge_profile, gigabytes=2),
    }


def table(rows: Rows) -> str:
    ours, new, huge = rows["buckets"], rows["new-shapes"], rows["huge-profile"]
    served = {"Eager": "eager", "Inductor, `dynamic=True`": "inductor", "Buckets": "buckets"}
    body = ([x, *(rows[k][f"{y}_ms"] for y in ("mean", "p99", "max"))] for x, k in served.items())
    against = worst(ours["mean_ms"] / ours.beside(x)["mean_ms"] for x in ("eager", "inductor"))
    held = ours["gpu_bytes"] / ours["weight_bytes"]
    goals = figures(
        Figure("The slowest call, ms", ours["max_ms"], 10),
        Figure("The mean / the best peer's", against, 0.5),
        Figure("The largest error against eager", ours["error"], MAX_ERROR[torch.float16]),
        *(Figure(f"Bucket {x} / an engine of its own", ours[f"bucket {x}"], 1.1) for x in COMPARED),
        Figure("`warmup()` of 16 buckets, cold, s", ours["cold_warmup_s"], 45),
        Figure("The same from a file with kernels, s", ours["saved_warmup_s"], 5),
        Figure("GPU memory besides scratch / weights", held, 1.5),
        Figure("Replays beside a thread with new shapes: 99th percentile, ms", new["p99_ms"], 2),
        Figure("A 1x128 call beside a profile up to 256x4096, MB", huge["added_bytes"] / 1e6, 200),
    )
    times = grid(["ms", "Mean", "99th percentile", "Slowest"], body)
    return "\n\n".join(filter(None, [times, goals]))
