"""Measures refit against a new compile, a file without weights, and weight streaming."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from workloads import WORKLOADS, Call

import trtcompile

#: The workload of latency.py, and its call that is timed.
CASES = {"bert-b1": "", "resnet50-b1": "", "llm-1b": "decode"}


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def microseconds(modules: dict[str, Any], call: Call, calls: int = 200) -> dict[str, float]:
    """The modules take turns, so that a noisy host slows all alike."""
    rounds = [{k: timed(lambda x=x: x(*call))[1] for k, x in modules.items()} for _ in range(calls)]
    return {k: 1e6 * statistics.median(times[k] for times in rounds) for k in modules}


def error(fast: Any, model: torch.nn.Module, call: Call) -> float:
    for buffer in fast.buffers():
        buffer.zero_()
    actual, expected = fast(*call).float(), copy.deepcopy(model)(*call).float()
    return ((actual - expected).norm() / expected.norm()).item()


@torch.no_grad()
def measure(name: str, runtime: str, folder: Path) -> dict[str, Any]:
    workload = WORKLOADS[name]
    model, call = workload.model(), workload.calls[CASES[name]]()
    inputs = workload.inputs(next(iter(workload.calls.values()))())

    def first_result(**options: Any) -> Any:
        fast = trtcompile.compile(model, inputs, cache=False, runtime=runtime, **options)
        assert fast.engines and not fast.report.fallbacks and not fast.report.repairs
        fast(*call)
        return fast

    plain, plain_s = timed(lambda: first_result(stream_weights=name.startswith("llm")))
    fast, refittable_s = timed(lambda: first_result(refittable=True))
    other = copy.deepcopy(model)
    for weight in other.parameters():
        weight.mul_(0.75 + 0.5 * torch.rand_like(weight))
    _, refit_s = timed(lambda: (fast.refit(other), fast(*call)))
    row = {
        "workload": name,
        "seconds": {"plain": plain_s, "refittable": refittable_s, "refit": refit_s},
        "us": microseconds({"plain": plain, "refitted": fast}, call),
        "errors": {"plain": error(plain, model, call), "refitted": error(fast, other, call)},
    }
    trtcompile.save(plain, full := folder / "full.trtc")
    trtcompile.save(fast, empty := folder / "empty.trtc", weights=False)
    row["bytes"] = {"full": full.stat().st_size, "without weights": empty.stat().st_size}
    loaded = trtcompile.load(empty, weights=model, runtime=runtime)
    row["errors"]["loaded"] = error(loaded, model, call)
    if plain.placement.options.stream_weights:
        half = sum(weight.nbytes for weight in model.parameters()) // 2
        free = torch.cuda.mem_get_info()[0]
        streaming = trtcompile.load(full, weight_budget=half, runtime=runtime)
        streaming(*call)
        row["bytes"] |= {"budget": half, "streaming": free - torch.cuda.mem_get_info()[0]}
        row["errors"]["streaming"] = error(streaming, model, call)
        row["us"] |= microseconds({"streaming": streaming}, call, calls=20)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(CASES))
    parser.add_argument("--runtime", default="auto")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(measure(name, arguments.runtime, Path(folder)), indent=2))


if __name__ == "__main__":
    main()
