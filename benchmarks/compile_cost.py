"""Measures how compiling scales with a model's depth, and its peak host memory at the 1B size."""

import logging
import re
import time
from pathlib import Path

import torch
from workloads import LLAMAS, WORKLOADS, FirstOutput, llama

import trtcompile


def own_seconds(layers: int) -> float:
    """All but export and TensorRT's builder: a dry run of an exported program, at its best."""
    model = FirstOutput(llama(**LLAMAS["135m"] | {"layers": layers}), use_cache=False).half().eval()
    program = torch.export.export(model, (torch.ones(1, 16, dtype=torch.int64),))
    times = []
    for _ in range(2):
        start = time.perf_counter()
        trtcompile.compile(program, dryrun=True)
        times.append(time.perf_counter() - start)
    return min(times)


def resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024


def added_memory() -> float:
    """The peak of what compiling adds to the process, as a multiple of the weights."""
    workload = WORKLOADS["llm-1b"]
    model, inputs = workload.model(), workload.inputs(workload.calls["decode"]())
    before = resident_bytes("VmRSS")
    trtcompile.compile(model, inputs, cache=False, require_full_compilation=True)
    return (resident_bytes("VmHWM") - before) / sum(x.nbytes for x in model.parameters())


def main() -> None:
    logging.getLogger("trtcompile.frontend.compile").setLevel(logging.ERROR)  # dry runs' reports
    if torch.cuda.is_available():
        print(f"Peak added host memory at the 1B size: {added_memory():.2f} times the weights")
    shallow, deep = own_seconds(3), own_seconds(30)
    print(
        f"Own stages: 3 layers {shallow:.2f} s, 30 layers {deep:.2f} s, {deep / shallow:.1f} times"
    )


if __name__ == "__main__":
    main()
