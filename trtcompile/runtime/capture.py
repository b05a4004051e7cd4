"""Captures CUDA graphs in a way that neither other threads nor Ctrl-C can spoil."""

import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from cuda.bindings import driver

from trtcompile import torch_internals
from trtcompile.runtime.cuda import check, free_with

Result = TypeVar("Result")

#: Held during a capture, and by a device-wide synchronization that has had to wait for one.
_gate = threading.RLock()
#: How long a capture waits for its turn, before it is left to a later call.
_PATIENCE_SECONDS = 0.25


def despite_interrupts(body: Callable[[], Result], cleanup: Callable[[], Any]) -> Result:
    """Like `finally`, but `cleanup` runs again if a KeyboardInterrupt lands within it."""
    try:
        result = body()
        cleanup()
    except BaseException:
        cleanup()
        raise
    return result


def unless_synchronizing(capture: Callable[[], Any]) -> bool:
    """Calls `capture` while no other thread is in `torch.cuda.synchronize()`, if that is soon.

    CUDA forbids a device-wide synchronization while any stream captures, and may crash on one. So
    for these milliseconds, a thread that asks torch for one waits. Returns whether it was called.
    """

    is_closed = False

    def gated(synchronize: Callable[..., Any]) -> Callable[..., Any]:
        def wait_for_the_capture(*args: Any) -> Any:
            with _gate:
                return synchronize(*args)

        return wait_for_the_capture

    def capture_when_alone() -> bool:
        nonlocal is_closed
        deadline = time.monotonic() + _PATIENCE_SECONDS
        if not _gate.acquire(timeout=_PATIENCE_SECONDS):
            return False
        is_closed = True
        torch_internals.wrap_synchronization(gated)
        while torch_internals.is_any_thread_synchronizing():  # since before the gate was there
            if time.monotonic() > deadline:
                return False
            time.sleep(1e-4)
        capture()
        return True

    def open_gate() -> None:
        nonlocal is_closed
        if is_closed:
            torch_internals.unwrap_synchronization()
        is_closed = False
        with contextlib.suppress(RuntimeError):  # this thread does not hold it
            _gate.release()

    return despite_interrupts(capture_when_alone, open_gate)


def between_captures() -> contextlib.AbstractContextManager[Any]:
    """For work that may synchronize the device. Other threads put off their captures meanwhile."""
    return _gate


class Graph:
    """The work that `enqueue` puts on a stream, recorded to be launched on any other."""

    def __init__(self, stream: int, enqueue: Callable[[], None]) -> None:
        captured = []

        def record() -> None:
            mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            check(driver.cuStreamBeginCapture(stream, mode))
            enqueue()

        def end() -> None:
            """A stream that is left capturing would swallow all later work."""
            if driver.cuStreamIsCapturing(stream)[-1]:
                captured.append(driver.cuStreamEndCapture(stream))

        try:
            despite_interrupts(record, end)
            self._executable = check(driver.cuGraphInstantiate(check(captured[0]), 0))
            free_with(self, driver.cuGraphExecDestroy, self._executable)
        finally:
            for failure, graph in captured:
                if not failure:
                    driver.cuGraphDestroy(graph)

    def launch(self, stream: int) -> None:
        check(driver.cuGraphLaunch(self._executable, stream))
