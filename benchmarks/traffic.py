"""Serves a trace of text requests once, as a server would after warming up, beside its peers."""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from latency import MAX_ERROR, median_us
from wide import PaddedBert, padded_tokens
from workloads import Call

import trtcompile

BUCKETS = {0: [1, 2, 4, 8], 1: [64, 128, 256, 512]}
RANGE = {"min_shape": (1, 8), "opt_shape": (1, 64), "max_shape": (8, 512), "dtype": torch.int64}


def trace(count: int = 400) -> list[tuple[int, int]]:
    draw = random.Random(0)
    lengths = (min(max(int(draw.lognormvariate(4.2, 0.7)), 8), 512) for _ in range(count))
    return [(draw.choice([1, 1, 1, 2, 3, 4, 6, 8]), length) for length in lengths]


def seconds(work: Callable[..., Any], *args: Any) -> float:
    start = time.perf_counter()
    work(*args)
    torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


def summary(times: Sequence[float]) -> dict[str, float]:
    ms = sorted(1e3 * x for x in times)
    return {"mean_ms": statistics.mean(ms), "p99_ms": ms[len(ms) * 99 // 100], "max_ms": ms[-1]}


def bucketed(model: torch.nn.Module, calls: Sequence[Call]) -> dict[str, Any]:
    """The cold warm-up is that of a build that was not checked, and so has no kernels yet."""
    inputs = [trtcompile.Input(**RANGE, buckets=BUCKETS)] * 2
    cold = trtcompile.compile(model, inputs, cache=False, verify=False)
    found: dict[str, Any] = {"cold_warmup_s": seconds(cold.warmup)}
    with tempfile.TemporaryDirectory() as folder:
        trtcompile.save(cold, path := Path(folder, "model.trtc"))
        fast = trtcompile.load(path, cache=False)
        found["saved_warmup_s"] = seconds(fast.warmup)
        found |= summary([seconds(fast, *call) for call in calls])
    expected = (model(*call).float() for call in calls)
    errors = ((fast(*call) - y).norm() / y.norm() for call, y in zip(calls, expected, strict=True))
    found |= {"error": max(errors).item(), **fast.serving_stats()}
    for shape in [(1, 64), (8, 512)]:
        call = padded_tokens(*shape)()
        alone = trtcompile.compile(model, call, cache=False)
        times = [median_us(lambda x=x, call=call: x(*call)) for x in (fast, alone) * 2][2:]
        found[f"bucket_{shape[0]}x{shape[1]}_over_own_engine"] = times[0] / times[1]
    return found


def beside_new_shapes(model: torch.nn.Module, calls: Sequence[Call]) -> dict[str, float]:
    """One thread's replays, without buckets, while another meets new shapes."""
    fast = trtcompile.compile(model, [trtcompile.Input(**RANGE)] * 2, cache=False)
    fast.warmup()
    fast(*(known := padded_tokens(*RANGE["opt_shape"])()))
    (other := threading.Thread(target=lambda: [fast(*call) for call in calls[:20]])).start()
    times = []
    while other.is_alive():
        times.append(seconds(fast, *known))
    return summary(times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--json", type=Path, default=Path("traffic.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make the peers compile for each shape
    model = PaddedBert(arguments.layers).cuda().half().eval()
    calls = [padded_tokens(*shape)() for shape in trace()]
    results: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "layers": arguments.layers}
    results["weight_bytes"] = sum(x.nbytes for x in model.parameters())
    for name, peer in {"eager": model, "inductor": torch.compile(model, dynamic=True)}.items():
        for shape in [(2, 64), (1, 64), (8, 512), (3, 77), (1, 77)]:
            peer(*padded_tokens(*shape)())
        results[name] = summary([seconds(peer, *call) for call in calls])
    results["trtcompile"] = bucketed(model, calls)
    results["beside_new_shapes"] = beside_new_shapes(model, calls)
    arguments.json.write_text(text := json.dumps(results, indent=1) + "\n")
    print(text)
    parser.exit(not results["trtcompile"]["error"] <= MAX_ERROR)


if __name__ == "__main__":
    main()
