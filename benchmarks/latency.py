"""Times trtcompile beside its peers in one run, and writes a table and JSON.

Every pair of a workload and a peer is prepared in a process of its own, in parallel. When all are
ready they are timed one at a time, in several rounds, so that drift affects all alike.
"""

import argparse
import contextlib
import functools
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
import wide
from peers import PEERS, Job
from tables import tables
from workloads import WORKLOADS, Call, Workload

from trtcompile.target.library import library

ROUNDS = 5
SECONDS_PER_ROUND = 0.04
#: The norm of the difference from eager, as a share of the norm of eager's output.
MAX_ERROR = 0.02
#: By a part of the peer's name. Random weights lose more to rounding than trained ones.
MAX_QUANTIZED_ERROR = {"int8": 0.15, "fp8": 0.6, "int4": 1.0}


def median_us(call: Callable[[], Any]) -> float:
    """The median wall time of one call and a synchronization."""
    times: list[float] = []
    while len(times) < 8 or sum(times) < SECONDS_PER_ROUND:
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 4 :]) * 1e6


def steady_us(run: Any, call: Call) -> float:
    """For one shape again and again, which some peers are first set up for."""
    with run.steady(call) if hasattr(run, "steady") else contextlib.nullcontext(run) as ready:
        return median_us(lambda: ready(*call))


def matmul_us() -> float:
    """One large cuBLAS matmul, which shows a card that is slower than others of its name."""
    x = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")
    return median_us(lambda: x @ x)


def catalog(layers: int | None) -> dict[str, Workload]:
    return WORKLOADS | wide.suite(layers)


def prepare(
    workload: Workload, peer: str, labels: list[str]
) -> tuple[Any, dict[str, Callable[[], float]], dict]:
    job = Job(workload, workload.model(), [workload.calls[label]() for label in labels])
    expected = [job.model(*call).float() for call in job.calls]
    run = PEERS[peer](job)
    allowed = next((x for name, x in MAX_QUANTIZED_ERROR.items() if name in peer), MAX_ERROR)
    start = time.perf_counter()
    for call, wanted in zip(job.calls, expected, strict=True):
        for _ in range(4):  # until every peer has captured its graph
            error = ((run(*call).float() - wanted).norm() / wanted.norm()).item()
            if not error <= allowed:
                raise RuntimeError(f"wrong output: relative error {error:.3g}")
            job.facts["error"] = max(error, job.facts.get("error", 0))
    job.facts["first_calls_s"] = time.perf_counter() - start
    timed = {
        label: functools.partial(steady_us, run, call)
        for label, call in zip(labels, job.calls, strict=True)
    }
    if workload.alternate:
        first, second = job.calls
        timed["in turn"] = functools.partial(
            median_us, lambda: (run(*first), torch.cuda.synchronize(), run(*second))
        )
    return run, timed, job.facts


@torch.no_grad()
def serve(
    name: str, layers: int | None, peer: str, labels: list[str], turn: Any, pipe: Connection
) -> None:
    try:
        if _tunes(peer):
            pipe.recv()
        with turn:
            run, timed, facts = prepare(catalog(layers)[name], peer, labels)
        pipe.send(facts)
        pipe.recv()
        getattr(run, "tune", lambda: None)()
        while True:
            pipe.send({label: timer() for label, timer in timed.items()})
            pipe.recv()
    except ModuleNotFoundError as error:
        pipe.send({"status": "absent", "cause": str(error)})
    except Exception as error:
        pipe.send({"status": "failed", "cause": repr(error)[:500]})


def _tunes(peer: str) -> bool:
    return "tuned" in peer


def receive(pipe: Connection, seconds: float) -> dict:
    try:
        return pipe.recv() if pipe.poll(max(seconds, 0)) else {"status": "timed out"}
    except EOFError:
        return {"status": "crashed"}


def measure(names: list[str], layers: int | None, peers: list[str], seconds: float) -> list[dict]:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that imports leave CUDA fit to be forked
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "peers", "trtcompile.frontend.compile"])
    turn = context.Semaphore(len(os.sched_getaffinity(0)))
    deadline = time.monotonic() + seconds
    workers = []
    for name in reversed(names):  # the slowest to prepare go first
        workload = catalog(layers)[name]
        labels = list(workload.calls)
        for peer in (peer for peer in workload.peers if peer in peers):
            # Inductor compiles each shape by itself, so those can be done side by side.
            for group in [[label] for label in labels] if "inductor" in peer else [labels]:
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=serve, args=(name, layers, peer, group, turn, theirs)
                )
                process.start()
                theirs.close()  # so that a crash shows as the end of the pipe
                about = {"workload": name, "peer": peer, "calls": group}
                workers.append((about | {"off_optimum": workload.off_optimum}, ours, process))
    # A peer that tunes takes its own timings, so it is prepared last, and alone.
    for row, pipe, process in sorted(workers, key=lambda worker: _tunes(worker[0]["peer"])):
        if _tunes(row["peer"]):
            pipe.send("prepare")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = {"wide": [name for name in wide.suite() if name != "llama-8b"]}
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[*catalog(None), *groups],
        default=list(WORKLOADS),
        help="'wide' is the wide suite without llama-8b, which needs a card to itself",
    )
    parser.add_argument("--layers", type=int, help="cut the wide suite's deep stacks to this many")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to prepare all in")
    parser.add_argument("--json", type=Path, default=Path("latency.json"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "This benchmark needs a GPU.\n")
    names = [name for given in arguments.workloads for name in groups.get(given, [given])]
    rows = measure(names, arguments.layers, arguments.peers, arguments.timeout)
    setup = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "tensorrt": str(library()),
        "layers": arguments.layers,
        "matmul_us": matmul_us(),
    }
    arguments.json.write_text(json.dumps({**setup, "results": rows}, indent=1) + "\n")
    print(setup, tables(rows), sep="\n\n")
    parser.exit(any("status" in row and row["peer"].startswith("trtcompile") for row in rows))


if __name__ == "__main__":
    main()
