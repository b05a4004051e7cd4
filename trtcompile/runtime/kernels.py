"""Compiles an engine's kernels for many shapes at once. Threads of one process would take turns."""

import collections
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.errors import TensorRTError
from trtcompile.options import Options
from trtcompile.profiles.table import Shapes
from trtcompile.runtime.isolation import RemoteTrial, isolated

log = logging.getLogger(__name__)

#: Workers take seconds to start, so they help only with this many shapes and this much work.
_MIN_CALLS, _MIN_SECONDS = 4, 15
#: What a worker takes besides its copies of the weights, on the host and on the GPU alike.
_WORKER_BYTES = 3 << 29
#: What all workers together may take on the host.
_HOST_BYTES = 32 << 30


def affordable_workers(device: torch.device, weight_bytes: int) -> int:
    """How many workers fit on the cores and in memory, each with a model of this size."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _HOST_BYTES
    fitting = min(free // 2, _HOST_BYTES) // (_WORKER_BYTES + 2 * weight_bytes)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(min(fitting, cores or 1), 1)


@dataclass(frozen=True)
class KernelFarm:
    """Workers that load an engine, run it on zeros, and hand back the kernels that this took."""

    #: Gives the engine, with the kernels that it has so far.
    engine: Callable[[], EngineArtifact]
    device: torch.device
    options: Options
    #: Is given the kernels of each worker.
    deliver: Callable[[bytes], None]

    def assisting(self, calls: Sequence[Shapes | None], is_slow: bool = False) -> Iterator[int]:
        """Yields the index of each call, for the caller to make. Workers prepare those not None.

        They start once a call has proved slow, so an engine whose kernels are cached starts none.
        With `is_slow`, and None for the first call, they start at once and work during that call.
        """
        can_help, first = self.device.type == "cuda", 0
        if can_help and is_slow and any(calls) and not calls[0]:
            with ThreadPoolExecutor(1) as pool:
                found = pool.submit(self._kernels_of, [*dict.fromkeys(filter(None, calls))], 1)
                yield 0
                for kernels in found.result():
                    self.deliver(kernels)
            can_help, first = False, 1
        for index in range(first, len(calls)):
            start = time.perf_counter()
            yield index
            rest = [call for call in calls[index + 1 :] if call] if can_help else []
            if len(rest) >= _MIN_CALLS and (time.perf_counter() - start) * len(rest) > _MIN_SECONDS:
                can_help = False
                self.compile(rest)

    def compile(self, calls: Sequence[Shapes]) -> None:
        for kernels in self._kernels_of(calls, 0):
            self.deliver(kernels)

    def _kernels_of(self, calls: Sequence[Shapes], busy_workers: int) -> list[bytes]:
        """Each worker's kernels. It starts none unless two can work, with those already busy."""
        engine, pending = self.engine(), collections.deque(calls)

        def work() -> bytes:
            try:
                with isolated(engine, self.device, self.options) as trial:
                    with contextlib.suppress(IndexError):  # another has taken the last
                        while isinstance(trial, RemoteTrial):
                            trial.rehearse(pending.popleft())
                    return trial.kernels()
            except (TensorRTError, torch.OutOfMemoryError) as error:
                log.info("A worker compiled no kernels, which leaves them to the caller: %s", error)
                return b""

        affordable = affordable_workers(self.device, len(engine.plan))
        if (count := min(affordable - busy_workers, len(calls))) + busy_workers < 2:
            return []
        with ThreadPoolExecutor(count) as pool:
            try:
                return [worker.result() for worker in [pool.submit(work) for _ in range(count)]]
            finally:
                pending.clear()  # at Ctrl-C
