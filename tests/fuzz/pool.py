"""Maps a function over seeds in long-lived processes, and replaces any that dies or hangs."""

import collections
import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

#: Stands for the result of a seed whose process died or hung, with the end of what it printed.
Death = collections.namedtuple("Death", "cause output")


def results(function, seeds, jobs, seconds=math.inf, patience=120):
    """Yields each seed and its result as they come, until `seconds` have passed.

    A process that spends more than `patience` seconds on one seed counts as hung.
    """
    deadline, waiting = time.monotonic() + seconds, collections.deque(seeds)
    workers = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            while (waiting or workers) and time.monotonic() < deadline:
                while waiting and len(workers) < jobs:
                    workers.append(_Worker(function, Path(folder, str(len(waiting)))))
                    workers[-1].give(waiting.popleft())
                wait([worker.pipe for worker in workers], timeout=0.2)
                for worker in [w for w in workers if w.pipe.poll() or w.elapsed > patience]:
                    seed, result = worker.seed, worker.result()
                    if waiting and not isinstance(result, Death):
                        worker.give(waiting.popleft())
                    else:
                        worker.stop()
                        workers.remove(worker)
                    yield seed, result
        finally:
            for worker in workers:
                worker.stop()


class _Worker:
    def __init__(self, function, log):
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=_serve, args=(function, theirs, log))
        self._process.start()
        theirs.close()

    def give(self, seed):
        self.seed, self._since = seed, time.monotonic()
        self._log.write_text("")
        with contextlib.suppress(ConnectionError):  # `result` reports the death
            self.pipe.send(seed)

    @property
    def elapsed(self):
        return time.monotonic() - self._since

    def result(self):
        if self.pipe.poll():
            with contextlib.suppress(EOFError, ConnectionError):
                return self.pipe.recv()
            self._process.join(2)
            cause = f"exit code {self._process.exitcode}"
        else:
            cause = f"hung for {self.elapsed:.0f} s"
            os.kill(self._process.pid, signal.SIGABRT)  # makes it print its stack
            self._process.join(2)
        output = self._log.read_text(errors="replace").partition("\nExtension modules:")[0]
        return Death(cause, output[-6000:].strip())

    def stop(self):
        """Also ends the processes that it started."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()


def _serve(function, pipe, log):
    os.setpgid(0, 0)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable(all_threads=False)
    while True:
        pipe.send(function(pipe.recv()))
