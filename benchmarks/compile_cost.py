"""Measures how compiling scales with a model's depth, and its peak host memory at the 1B size."""

import contextlib
import logging
import os
import threading
import time
from pathlib import Path

import torch
from torch.export import ExportedProgram
from workloads import LLAMAS, WORKLOADS, FirstOutput, llama

import trtcompile


def exported_llama(layers: int) -> ExportedProgram:
    model = FirstOutput(llama(**LLAMAS["135m"] | {"layers": layers}), use_cache=False).half().eval()
    return torch.export.export(model, (torch.ones(1, 16, dtype=torch.int64),))


def exported_chain(layers: int) -> ExportedProgram:
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(layers))).half()
    return torch.export.export(model, (torch.ones(4, 16).half(),))


def own_seconds(program: ExportedProgram, runs: int) -> float:
    """All but export and TensorRT's builder: the mean CPU time of a dry run.

    The best of several short runs would be one that no garbage collection happened to fall into.
    """
    start = time.process_time()
    for _ in range(runs):
        trtcompile.compile(program, dryrun=True)
    return (time.process_time() - start) / runs


def resident_bytes() -> int:
    """Of this process and its children. Libraries that they share count for each."""
    tasks = Path("/proc/self/task").glob("*/children")
    processes = ["self", *(child for task in tasks for child in task.read_text().split())]
    pages = (int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in processes)
    return sum(pages) * os.sysconf("SC_PAGE_SIZE")


def added_memory() -> float:
    """The peak of what compiling adds, its worker included, as a multiple of the weights."""
    workload = WORKLOADS["llm-1b"]
    model = workload.model()
    inputs = workload.inputs(workload.calls["decode"]())
    samples, done = [resident_bytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            with contextlib.suppress(OSError):  # a thread has just ended
                samples.append(resident_bytes())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    fast = trtcompile.compile(model, inputs, cache=False, require_full_compilation=True)
    done.set()
    watcher.join()
    assert fast.engines[0].checked_on and not fast.report.repairs
    return (max(samples) - samples[0]) / sum(x.nbytes for x in model.parameters())


def main() -> None:
    logging.getLogger("trtcompile.frontend.compile").setLevel(logging.ERROR)  # dry runs' reports
    if torch.cuda.is_available():
        print(f"Peak added host memory at the 1B size: {added_memory():.2f} times the weights")
    for name, export, few in (("Llama", exported_llama, 3), ("Linear", exported_chain, 200)):
        own_seconds(program := export(few), 1)  # fills the caches
        shallow, deep = own_seconds(program, 10), own_seconds(export(10 * few), 1)
        print(
            f"Own stages, {name}: {few} layers {shallow:.2f} s, {10 * few} layers {deep:.2f} s, "
            f"{deep / shallow:.1f} times"
        )


if __name__ == "__main__":
    main()
