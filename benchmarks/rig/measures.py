"""How a task measures time, error and GPU memory."""

import contextlib
import csv
import gc
import os
import statistics
import subprocess
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from rig.processes import alone, clock, note
from rig.workloads import DEVICE, Call, Workload

#: A timing takes at least this many calls and this long. The first quarter only warms the GPU.
MIN_CALLS, MIN_SECONDS = 16, 0.2
#: The `error` above which a result is wrong.
MAX_ERROR = {torch.float32: 0.02, torch.float16: 0.02, torch.bfloat16: 0.06}

synchronize = torch.get_device_module(DEVICE).synchronize


def timed(work: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """The result, and the seconds until this thread's stream has computed it."""
    start = clock()
    result = work(*args, **kwargs)
    if DEVICE == "cuda":
        torch.cuda.current_stream().synchronize()
    return result, clock() - start


def median_us(
    call: Callable[[], Any], before: Callable[[], Any] = list, least: int = MIN_CALLS
) -> float:
    """The wall time of one call and a synchronization, with the machine to itself."""
    times: list[float] = []
    with alone():
        end = time.perf_counter() + MIN_SECONDS
        while len(times) < least or time.perf_counter() < end:
            before()
            synchronize()
            start = time.perf_counter()
            call()
            synchronize()
            times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 4 :]) * 1e6


def time_ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    """They take turns, so that drift slows both alike."""
    with alone():
        return statistics.median(median_us(first) / median_us(second) for _ in range(3))


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference, as a share of that of `expected`. For a NaN it is huge."""
    norm = expected.double().norm().clamp_min(1e-6)
    return ((actual.double() - expected.double()).norm() / norm).nan_to_num(1e30, 1e30).item()


def allowed_error(model: torch.nn.Module, calls: list[Call], workload: Workload) -> float:
    """In bfloat16 it grows with a model's depth: to twice eager's own distance from float32."""
    if (dtype := workload.dtype) != torch.bfloat16:
        return MAX_ERROR[dtype]
    with alone() if workload.is_large else contextlib.nullcontext():  # float32 doubles the memory
        wide = [[x.float() if x.is_floating_point() else x for x in call] for call in calls]
        exact = [model.float()(*call) for call in wide]
        model.to(dtype)
        torch.cuda.empty_cache()
    own = max(error(model(*call), wanted) for call, wanted in zip(calls, exact, strict=True))
    return max(MAX_ERROR[dtype], 2 * own)


def used_bytes() -> int:
    """This process's GPU memory. The card's total also drops whenever an idle worker exits."""
    gc.collect()
    synchronize()
    torch.cuda.empty_cache()
    line = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = dict(csv.reader(subprocess.check_output(line, text=True).splitlines()))
    assert str(os.getpid()) in listed, "nvidia-smi lists no such process, as in some containers"
    return int(listed[str(os.getpid())]) * 2**20


@contextlib.contextmanager
def noting_gpu_bytes(fast: Any, besides: int = 0) -> Iterator[None]:
    """The block frees a compiled module. What that gives back, less scratch, is `gpu_bytes`."""
    scratch, alive = fast.serving_stats()["bytes"]["scratch"], weakref.ref(fast)
    del fast
    before = used_bytes()
    yield
    freed = before - used_bytes()
    assert alive() is None, "the module was not freed"
    note(gpu_bytes=freed - scratch - besides, scratch_bytes=scratch)
