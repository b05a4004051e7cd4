"""Progress bars on a terminal."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

_terminal = threading.Lock()


class Bars:
    """A bar for each phase that is under way."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        self._tasks: dict[str, TaskID] = {}

    @property
    def are_visible(self) -> bool:
        return not self._display.disable

    def report(self, event: str, phase: str, steps: int) -> None:
        if event == "step" and phase in self._tasks:
            self._display.update(self._tasks[phase], completed=steps)
        elif phase in self._tasks:
            self._display.remove_task(self._tasks.pop(phase))
        if event == "start" and len(self._tasks) < 3:  # deeper phases pass too quickly to be read
            indent = "  " * len(self._tasks)
            self._tasks[phase] = self._display.add_task(indent + phase, total=steps)

    def advance(self, phase: str) -> None:
        self._display.advance(self._tasks[phase])


@contextlib.contextmanager
def shown() -> Iterator[Bars]:
    """They are visible if standard error is a terminal that shows no others."""
    with contextlib.ExitStack() as stack:
        is_ours = bool(sys.stderr and sys.stderr.isatty()) and _terminal.acquire(blocking=False)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        display = Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not is_ours
        )
        if is_ours:
            stack.callback(_terminal.release)
            stack.enter_context(display)
        yield Bars(display)
