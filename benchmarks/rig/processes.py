"""Runs tasks side by side, each in a process of its own, and stops the others while one times.

A task starts with empty caches, unless it shares one. It reports through `note`, so a crash or
a timeout loses only what it had not measured yet.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import psutil
import torch

CORES = len(os.sched_getaffinity(0))


class Task(NamedTuple):
    work: Callable[[], None]
    #: What it keeps busy. With `CORES`, nothing runs beside it.
    cores: int = 1
    #: The most GPU memory that it and its workers take. With 0 it needs no GPU.
    gigabytes: float = 5
    #: A folder for trtcompile's cache. Tasks that share one run in order, one at a time.
    cache: str = ""


class _Link(NamedTuple):
    """What a task's processes know of the one that started them."""

    pipe: Connection
    #: A shared float: the seconds for which the task has been stopped.
    stopped: Any
    deadline: float


class _Process:
    def __init__(self, key: str, task: Task, find: Callable[[str], Task], deadline: float) -> None:
        self.key, self.task, self._folder = key, task, tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torchvision", "timm"])
        self.pipe, theirs = context.Pipe()
        self.stopped = context.RawValue("d")
        link = _Link(theirs, self.stopped, deadline)
        self._process = context.Process(target=_begin, args=(link, find, key, self._folder.name))
        self._process.start()
        theirs.close()  # so that a crash shows as the end of the pipe

    def receive(self, until: float) -> tuple[str, Any]:
        try:
            if self.pipe.poll(_wait_for(until)):
                return self.pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            return "end", {"failure": f"its process ended with status {self._process.exitcode}"}
        return "end", {"failure": "timed out"}

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.is_alive():
                return [head := psutil.Process(self._process.pid), *head.children(recursive=True)]
        return []

    def end(self) -> None:
        _tell(self.family(), psutil.Process.kill)
        self._process.join()  # which frees its GPU memory for the next
        with contextlib.suppress(OSError):  # a dying worker may still write there
            self._folder.cleanup()


def run(
    tasks: Mapping[str, Task], find: Callable[[str], Task], gigabytes: float, seconds: float
) -> Iterator[tuple[str, dict[str, Any], bool]]:
    """Yields a task's key, what it has noted, and whether it has ended.

    `find` gives the task of a key in another process. Each starts as soon as there is room for it.
    """
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that imports leave CUDA fit to be forked
    deadline, pending = time.monotonic() + seconds, dict(tasks)
    running: list[_Process] = []
    try:
        while (pending or running) and time.monotonic() < deadline:
            taken = {x.task.cache for x in running}
            for key, task in list(pending.items()):
                if task.cache and task.cache in taken:
                    continue
                taken.add(task.cache)
                wanted = [task, *(x.task for x in running)]
                has_cores = sum(x.cores for x in wanted) <= CORES
                if not running or (has_cores and sum(x.gigabytes for x in wanted) <= gigabytes):
                    running.append(_Process(key, pending.pop(key), find, deadline))
            ready = wait([x.pipe for x in running], _wait_for(deadline))
            for process in [x for x in running if x.pipe in ready]:
                kind, content = process.receive(deadline)
                if kind == "alone":
                    with _stopping([x for x in running if x is not process]):
                        until = min(deadline, time.monotonic() + content)
                        with contextlib.suppress(ConnectionError):
                            process.pipe.send("go")
                        while (message := process.receive(until))[0] == "note":
                            yield process.key, message[1], False
                    kind, content = message
                if kind == "end":
                    running.remove(process)
                    process.end()
                yield process.key, content, kind == "end"
        for process in running:
            yield process.key, {"failure": "timed out"}, True
    finally:
        for process in running:
            process.end()


@contextlib.contextmanager
def _stopping(others: list[_Process]) -> Iterator[None]:
    members, start = [x for other in others for x in other.family()], time.monotonic()
    try:
        _tell(members, psutil.Process.suspend)
        yield
    finally:
        for other in others:
            other.stopped.value += time.monotonic() - start
        _tell(members, psutil.Process.resume)


def _tell(members: list[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(member)


def _wait_for(deadline: float) -> float | None:
    return None if math.isinf(deadline) else max(deadline - time.monotonic(), 0)


# All that follows runs in a task's processes.

_link: _Link
_is_alone = False


def note(**figures: Any) -> None:
    """Adds these to the task's row in the results."""
    _link.pipe.send(("note", figures))


@contextlib.contextmanager
def alone(seconds: float = 60) -> Iterator[None]:
    """Every other task is stopped during the block. If it takes longer than this, it has hung."""
    global _is_alone
    if _is_alone:
        yield
        return
    _link.pipe.send(("alone", seconds))
    _link.pipe.recv()
    _is_alone = True
    try:
        _await_idle_gpu()
        yield
    finally:
        _is_alone = False
        _link.pipe.send(("together", {}))


def _await_idle_gpu() -> None:
    """The GPU goes on with what a stopped process has queued, and takes turns with that."""
    if not torch.cuda.is_initialized():
        return
    x, quick_runs = torch.zeros(1, device="cuda"), 0
    while quick_runs < 20:
        start = time.perf_counter()
        x.add_(1).item()
        quick_runs = quick_runs + 1 if time.perf_counter() - start < 1e-3 else 0


def clock() -> float:
    """In seconds. It stands still while another task is alone."""
    return time.perf_counter() - _link.stopped.value


def seconds_left() -> float:
    return _link.deadline - time.monotonic()


def empty_caches() -> None:
    """For the processes that start later. The driver has a cache of compiled kernels too."""
    for name in ("TRTCOMPILE_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[name] = tempfile.mkdtemp()


def in_new_process(work: Callable[..., None], *args: Any) -> None:
    """That process is part of the task, and finds what it has left in the caches."""
    context = multiprocessing.get_context("spawn")
    (process := context.Process(target=_serve, args=(_link, work, *args))).start()
    process.join()
    if process.exitcode:
        raise RuntimeError(f"its process ended with status {process.exitcode}")


def _begin(link: _Link, find: Callable[[str], Task], key: str, folder: str) -> None:
    def work() -> None:
        from torch._inductor import config

        task = find(key)
        config.compile_threads = task.cores
        if task.cache:
            os.environ["TRTCOMPILE_CACHE_DIR"] = task.cache
        task.work()
        link.pipe.send(("end", {}))

    del sys.argv[1:]  # torch.fx's splitter, which Torch-TensorRT uses, parses them as its own
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    empty_caches()
    _serve(link, work)


def _serve(link: _Link, work: Callable[..., None], *args: Any) -> None:
    global _link
    _link = link
    try:
        with torch.no_grad():
            work(*args)
        gc.collect()  # a model that is freed writes its kernels to the cache
    except Exception as error:
        traceback.print_exc()
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
        link.pipe.send(("end", {"failure": cause}))
