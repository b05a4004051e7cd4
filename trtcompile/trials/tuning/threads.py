"""Builds and checks engines side by side, each with a worker process of its own.

Torch's dispatch modes are not safe in several threads at once. So the threads take turns, and one
gives up its turn only while it waits for its worker, which is where a build spends its time.
"""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from trtcompile.runtime import worker

T = TypeVar("T")


class _Stopped(Exception):
    """Ends a task whose result is no longer wanted."""


def side_by_side(
    tasks: Iterable[Callable[[], T]], width: int, device: torch.device, deadline: float
) -> list[T | BaseException | None]:
    """What each task returned or raised, or None if it did not end by that monotonic time.

    `width` of them run at once, in order. The first ones start while `tasks` is still being read.
    """
    turn, stopped = threading.Lock(), threading.Event()
    awaited: set[worker.Worker] = set()

    @contextlib.contextmanager
    def waiting_for(process: worker.Worker) -> Iterator[None]:
        awaited.add(process)
        turn.release()
        try:
            if stopped.is_set():
                raise _Stopped
            yield
        finally:
            awaited.discard(process)
            turn.acquire()
            if stopped.is_set():
                raise _Stopped

    def run(task: Callable[[], T]) -> T:
        worker.WHILE_WAITING.set(waiting_for)
        with turn, torch.no_grad(), torch.cuda.device(device if device.type == "cuda" else -1):
            if stopped.is_set():
                raise _Stopped
            return task()

    with concurrent.futures.ThreadPoolExecutor(width) as pool:
        try:
            futures = [pool.submit(run, task) for task in tasks]
            seconds = min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
            done, _ = concurrent.futures.wait(futures, seconds)
        finally:  # also at Ctrl-C
            stopped.set()
            for process in list(awaited):
                process.stop()
    return [(x.exception() or x.result()) if x in done else None for x in futures]
