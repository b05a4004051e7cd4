"""Follows a build: reports its progress, and lets Ctrl-C stop it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from trtcompile.target.library import trt

#: Is told ("start", phase, steps), ("step", phase, steps done) and ("finish", phase, 0).
Report = Callable[[str, str, int], None]


def monitor(report: Report | None, goes_on: Callable[[], bool]) -> Any:
    """An `IProgressMonitor`."""
    tell = report or (lambda *_: None)

    class Monitor(trt.IProgressMonitor):
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            tell("start", phase, steps)

        def step_complete(self, phase: str, step: int) -> bool:
            tell("step", phase, step + 1)
            return goes_on()

        def phase_finish(self, phase: str) -> None:
            tell("finish", phase, 0)

    return Monitor()


@contextlib.contextmanager
def interruptible(report: Report | None) -> Iterator[Any]:
    """Yields a monitor that stops a build in this process at Ctrl-C, which is raised afterwards.

    Python would otherwise raise inside one of TensorRT's callbacks, whose exceptions are dropped.
    """
    interruptions: list[BaseException] = []
    stopping = monitor(report, lambda: not interruptions)
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield stopping
        return

    def defer(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interruption:
            interruptions.append(interruption)

    signal.signal(signal.SIGINT, defer)
    try:
        yield stopping
    finally:
        if signal.getsignal(signal.SIGINT) is defer:
            signal.signal(signal.SIGINT, handler)
        if interruptions:
            raise interruptions[0] from None
