"""Follows a build: shows its progress on a terminal, and lets Ctrl-C stop it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from trtcompile.target.library import (
    trt,
)

#: Is told ("start", phase, steps), ("step", phase, steps done) and ("finish", phase, 0).
Report = Callable[[str, str, int], None]


class Bars:
    """A bar for each phase of a build that is under way."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        self._tasks: dict[str, TaskID] = {}

    def report(self, event: str, phase: str, steps: int) -> None:
        if event == "step" and phase in self._tasks:
            self._display.update(self._tasks[phase], completed=steps)
        elif phase in self._tasks:
            self._display.remove_task(self._tasks.pop(phase))
        if event == "start" and len(self._tasks) < 3:  # deeper phases pass too quickly to be read
            indent = "  " * len(self._tasks)
            self._tasks[phase] = self._display.add_task(indent + phase, total=steps)


@contextlib.contextmanager
def shown() -> Iterator[Bars | None]:
    """Yields None unless standard error is a terminal."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    console = Console(stderr=True)
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as display:
        yield Bars(display)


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
