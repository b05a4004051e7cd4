"""Follows a build: shows its progress on a terminal, and lets Ctrl-C stop it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from trtcompile.target.library import (
    trt,
)


class _Monitor:
    """The methods of an `IProgressMonitor`, a class that exists once a library is selected."""

    def __init__(self, bars: Progress) -> None:
        trt.IProgressMonitor.__init__(self)
        self.interruption: BaseException | None = None
        self._bars = bars
        self._tasks: dict[str, TaskID] = {}

    def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
        self.phase_finish(phase)
        if len(self._tasks) < 3:  # deeper phases pass too quickly to be read
            self._tasks[phase] = self._bars.add_task("  " * len(self._tasks) + phase, total=steps)

    def step_complete(self, phase: str, step: int) -> bool:
        if phase in self._tasks:
            self._bars.update(self._tasks[phase], completed=step + 1)
        return self.interruption is None

    def phase_finish(self, phase: str) -> None:
        if phase in self._tasks:
            self._bars.remove_task(self._tasks.pop(phase))


@contextlib.contextmanager
def monitored() -> Iterator[Any]:
    """Yields a progress monitor for the build in the block."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bars = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not on_terminal,
    )
    monitor = type("Monitor", (_Monitor, trt.IProgressMonitor), {})(bars)
    with _deferring_interrupts(monitor), bars if on_terminal else contextlib.nullcontext():
        yield monitor


@contextlib.contextmanager
def _deferring_interrupts(monitor: _Monitor) -> Iterator[None]:
    """Python would raise inside one of TensorRT's callbacks, whose exceptions are dropped."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def defer(*arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interruption:
            monitor.interruption = interruption

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is defer:
            signal.signal(signal.SIGINT, handler)
        if monitor.interruption:
            raise monitor.interruption from None
