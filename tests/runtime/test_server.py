"""The runtimes survive what the rest of a server does: threads, signals, forks, and full caches."""

import contextlib
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import contract
import pytest
import torch
from contract import CALLS, Dense, build, check, gpu, gpu_runtimes, models, repeat, rows
from harness import assert_close, compile_model
from torch import nn
from torchvision.models.resnet import BasicBlock

import trtcompile
from trtcompile import torch_internals
from trtcompile.errors import TensorRTError
from trtcompile.runtime.capture import unless_synchronizing


@gpu
def test_a_synchronization_waits_for_a_capture_and_nothing_stays_patched():
    original, thread = torch._C._cuda_synchronize, threading.Thread(target=torch.cuda.synchronize)

    def capture():
        thread.start()
        thread.join(0.3)
        assert thread.is_alive() and not torch_internals.is_any_thread_synchronizing()

    assert unless_synchronizing(capture)
    thread.join()
    assert torch._C._cuda_synchronize is original


@gpu
def test_no_capture_begins_during_a_synchronization():
    torch.cuda._sleep(4_000_000_000)
    (thread := threading.Thread(target=torch.cuda.synchronize)).start()
    thread.join(0.1)
    assert not unless_synchronizing(pytest.fail)
    thread.join()


@gpu_runtimes
@models
def test_another_thread_may_synchronize(runtime, kind, caplog):
    model, fast = build(kind, runtime, max_cuda_graphs=2, verify=False)
    done, errors = threading.Event(), []

    def synchronize():
        while not done.wait(2e-4):
            try:
                torch.cuda.synchronize()
            except RuntimeError as error:
                errors.append(error)

    (thread := threading.Thread(target=synchronize)).start()
    try:
        for count in [5, 6, 7] * 20:  # more shapes than graphs, so each is captured again
            repeat(model, fast, count, runtime)
    finally:
        done.set()
        thread.join()
    assert not errors and "CUDA graph" not in caplog.text


@gpu_runtimes
@torch.no_grad()
def test_the_default_stream_stays_usable_while_a_forking_engine_is_captured(runtime):
    block = BasicBlock(32, 64, 2, nn.Conv2d(32, 64, 1, 2))
    model = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), block).cuda().half().eval()
    x, count = torch.randn(1, 32, 32, 32).cuda().half(), torch.zeros(1).cuda()
    fast = compile_model(model, [x], runtime=runtime)
    assert b"n_streams = 2" in fast.engines[0].plan
    fast.warmup()
    capture = torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="relaxed")
    with ThreadPoolExecutor(1) as pool, capture:
        result = fast(x)
        pool.submit(count.add_, 1).result()
    graph.replay()
    assert_close(result, model(x))
    assert count.item() == 1


@contextlib.contextmanager
def interrupted_at(line):
    """Raises KeyboardInterrupt when trtcompile's functions return or call for the nth time."""
    package, events = str(Path(trtcompile.__file__).parent), itertools.count()

    def watch(frame, event, _):
        # Python looks for signals when a function starts, and after a call has returned.
        is_ours = frame.f_code.co_filename.startswith(package) and event in ("call", "c_return")
        if is_ours and next(events) == line:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@gpu_runtimes
@models
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@torch.no_grad()
def test_ctrl_c_at_any_point_spoils_no_later_call(runtime, kind):
    model, fast = build(kind, runtime, max_cuda_graphs=1, verify=False)
    stream, x = torch.cuda.current_stream(), rows(5, runtime)
    repeat(model, fast, 5, runtime)
    for point in itertools.count(step=3):
        repeat(model, fast, 6, runtime)  # which evicts the graph of five rows
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(point):
            for _ in range(3):
                fast(x)
            break
        assert torch.cuda.current_stream() == stream, point
        torch.cuda.synchronize()  # which fails if any stream still captures
        for _ in range(CALLS):
            check(model, fast, rows(5, runtime), f"after an interrupt at {point}")
    assert point > 20


FORKING = """
import copy, gc, os, runpy, sys
suite, runtime = runpy.run_path(sys.argv[1]), sys.argv[2]
model, fast = suite["build"](suite["Split"], runtime, verify=False)
garbage = [copy.deepcopy(fast)]
garbage.append(garbage)
for each in (fast, garbage[0]):
    suite["repeat"](model, each, 4, runtime)
gc.disable()
del garbage, each
if not (child := os.fork()):
    gc.collect()
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
suite["repeat"](model, fast, 4, runtime)
"""


@gpu_runtimes
def test_a_forked_child_collects_and_exits_cleanly(runtime):
    command = [sys.executable, "-c", FORKING, contract.__file__, runtime]
    child = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0 and "Exception ignored" not in child.stderr, child.stderr


@gpu_runtimes
def test_a_failure_is_tried_again_once_torch_has_freed_its_cache(runtime, monkeypatch):
    model, fast = build(Dense, runtime, verify=False)
    executor = fast.engines[0].executor()
    run, size = executor.run, 1 << 28
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + size // 2

    def needs_memory(*args):
        if torch.cuda.memory_reserved() > limit:
            raise TensorRTError("out of memory")
        return run(*args)

    monkeypatch.setattr(executor, "run", needs_memory)
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    with pytest.raises(TensorRTError, match="out of memory"):
        fast(rows(4, runtime))
    del held
    check(model, fast, rows(4, runtime))
