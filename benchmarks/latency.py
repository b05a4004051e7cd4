"""Times trtcompile beside its peers in one run, and writes a table and JSON.

Every pair of a workload and a peer is prepared in a process of its own, in parallel. When all are
ready they are timed one at a time, in several rounds, so that drift affects all alike.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from peers import PEERS, Job
from workloads import WORKLOADS

from trtcompile.target.library import library

ROUNDS = 5
SECONDS_PER_ROUND = 0.04
#: The norm of the difference from eager, as a share of the norm of eager's output.
MAX_ERROR, MAX_ERROR_INT8 = 0.02, 0.15


def median_us(call: Callable[[], Any]) -> float:
    """The median wall time of one call and a synchronization."""
    times: list[float] = []
    while len(times) < 8 or sum(times) < SECONDS_PER_ROUND:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 4 :]) * 1e6


def prepare(name: str, peer: str, labels: list[str]) -> tuple[Any, dict[str, Callable], dict]:
    workload = WORKLOADS[name]
    job = Job(workload, workload.model(), [workload.calls[label]() for label in labels])
    expected = [job.model(*call).float() for call in job.calls]
    run = PEERS[peer](job)
    start = time.perf_counter()
    for call, wanted in zip(job.calls, expected, strict=True):
        for _ in range(4):  # until every peer has captured its graph
            error = ((run(*call).float() - wanted).norm() / wanted.norm()).item()
            if not error <= (MAX_ERROR_INT8 if "int8" in peer else MAX_ERROR):
                raise RuntimeError(f"wrong output: relative error {error:.3g}")
            job.facts["error"] = max(error, job.facts.get("error", 0))
    job.facts["first_calls_s"] = time.perf_counter() - start
    timed = {label: lambda c=call: run(*c) for label, call in zip(labels, job.calls, strict=True)}
    if workload.alternate:
        first, second = timed.values()
        timed["in turn"] = lambda: (first(), torch.cuda.synchronize(), second())
    return run, timed, job.facts


@torch.no_grad()
def serve(name: str, peer: str, labels: list[str], turn: Any, pipe: Connection) -> None:
    try:
        with turn:
            run, timed, facts = prepare(name, peer, labels)
        pipe.send(facts)
        pipe.recv()
        getattr(run, "tune", lambda: None)()
        while True:
            pipe.send({label: median_us(call) for label, call in timed.items()})
            pipe.recv()
    except ModuleNotFoundError as error:
        pipe.send({"status": "absent", "cause": str(error)})
    except Exception as error:
        pipe.send({"status": "failed", "cause": repr(error)[:500]})


def receive(pipe: Connection, seconds: float) -> dict:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else {"status": "timed out"}
    except EOFError:
        return {"status": "crashed"}


def measure(names: list[str], peers: list[str], seconds: float) -> list[dict]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that imports leave CUDA fit to be forked
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "peers", "trtcompile.frontend.compile"])
    turn = context.Semaphore(len(os.sched_getaffinity(0)))
    workers = []
    for name in reversed(names):  # the slowest to prepare go first
        labels = list(WORKLOADS[name].calls)
        for peer in (peer for peer in WORKLOADS[name].peers if peer in peers):
            # Inductor compiles each shape by itself, so those can be done side by side.
            for group in [[label] for label in labels] if "inductor" in peer else [labels]:
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(name, peer, group, turn, theirs))
                process.start()
                theirs.close()  # so that a crash shows as the end of the pipe
                workers.append(({"workload": name, "peer": peer}, ours, process))
    deadline = time.monotonic() + seconds
    for row, pipe, process in workers:
        row.update(receive(pipe, deadline - time.monotonic()), rounds=[])
        print(row["workload"], row["peer"], row.get("status", "ready"), file=sys.stderr)
        if "status" in row:
            process.kill()
    for _ in range(ROUNDS):
        for row, pipe, _ in (worker for worker in workers if "status" not in worker[0]):
            pipe.send("time")
            reply = receive(pipe, 20)
            row.update(reply) if "status" in reply else row["rounds"].append(reply)
    for row, _, process in workers:
        process.kill()
        labels = [] if "status" in row else row["rounds"][0]
        row["us"] = {k: statistics.median(times[k] for times in row["rounds"]) for k in labels}
    return [row for row, _, _ in reversed(workers)]


def tables(rows: list[dict]) -> str:
    latency: dict[str, dict[str, str]] = {}
    builds: dict[str, dict[str, str]] = {}
    plans: dict[str, dict[str, str]] = {}
    for row in rows:
        name, peer = row["workload"], row["peer"]
        for label in row["us"] or WORKLOADS[name].calls:
            cell = row.get("status") or f"{row['us'][label]:,.0f}"
            latency.setdefault(f"{name} {label}".strip(), {})[peer] = cell
        if "build_s" in row:
            builds.setdefault(name, {})[peer] = f"{row['build_s']:.1f}"
        if "plan_bytes" in row:
            plans.setdefault(name, {})[peer] = f"{row['plan_bytes'] / row['weight_bytes']:.2f}"
    lines = []
    for title, table in (("Latency, µs", latency), ("Build, s", builds), ("Plan / weights", plans)):
        if not table:
            continue
        columns = [peer for peer in PEERS if any(peer in cells for cells in table.values())]
        body = [[name, *(cells.get(peer, "") for peer in columns)] for name, cells in table.items()]
        grid = [[title, *columns], ["---"] * (len(columns) + 1), *body]
        lines += [*(f"| {' | '.join(cells)} |" for cells in grid), ""]
    lines += [f"{r['workload']}, {r['peer']}: {r['cause']}" for r in rows if "cause" in r]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to prepare all in")
    parser.add_argument("--json", type=Path, default=Path("latency.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    rows = measure(arguments.workloads, arguments.peers, arguments.timeout)
    setup = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tensorrt": str(library()),
    }
    arguments.json.write_text(json.dumps({**setup, "results": rows}, indent=1) + "\n")
    print(", ".join(setup.values()), tables(rows), sep="\n\n")
    parser.exit(any("status" in row and row["peer"].startswith("trtcompile") for row in rows))


if __name__ == "__main__":
    main()
