"""A child process that runs what might crash, and is kept for the next such call.

It is a fresh interpreter that imports only trtcompile. So unlike `multiprocessing`, it works from a
script with no `__main__` guard, from a notebook and from a daemon process.
"""

import contextlib
import json
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from trtcompile.artifact.format.container import tensor_bytes
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.target.library import library
from trtcompile.target.selection import VARIABLE

log = logging.getLogger(__name__)

#: A worker that holds nothing ends after this long, which frees its CUDA context.
_IDLE_SECONDS = 30
#: A worker is replaced when a variable with one of these prefixes has changed.
_VARIABLES = ("CUDA_", "NVIDIA_", "TRTCOMPILE_IGNORE", "TMPDIR")
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from trtcompile.runtime.worker import serve; serve()"
)

#: Makes of a worker the context in which this thread waits for it.
WHILE_WAITING: ContextVar[Any] = ContextVar("trtcompile_waiting", default=contextlib.nullcontext)


class Crash(TensorRTError):
    """The worker died during a call."""


class NoWorker(TrtCompileError):
    """No worker can be started, as in a frozen application."""


class _Pickler(pickle.Pickler):
    """Sends each tensor as its raw elements, which arrive as a dense tensor on the CPU."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        return _tensor, (pickle.PickleBuffer(tensor_bytes(value)), value.dtype, tuple(value.shape))


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._lock = connection, threading.Lock()
        connection.settimeout(None)  # whatever `socket.setdefaulttimeout` says
        self._reader = connection.makefile("rb")

    def send(self, *message: Any) -> None:
        with self._lock, self.connection.makefile("wb") as writer:
            _Pickler(writer, protocol=5).dump(message)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def has_more(self, seconds: float) -> bool:
        """Whether a message arrives in time. The reader may already hold the start of one."""
        self.connection.settimeout(seconds)
        try:
            return bool(self._reader.peek(1))
        finally:
            self.connection.settimeout(None)

    def close(self) -> None:
        self._reader.close()
        self.connection.close()


_BROKEN = (EOFError, OSError, pickle.UnpicklingError)


class Worker:
    """Serves one thread at a time. Get one from `borrowed`."""

    def __init__(self) -> None:
        self._variables = _variables()
        ours, theirs = socket.socketpair()
        self._channel, self._output = _Channel(ours), tempfile.TemporaryFile()  # noqa: SIM115
        paths = json.dumps([os.fsdecode(path) for path in sys.path])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, paths],
                stdin=theirs,  # type: ignore[call-overload]
                stdout=self._output,
                stderr=self._output,
                env=os.environ | {VARIABLE: "rtx" if library().is_rtx else "standard"},
                start_new_session=True,  # Ctrl-C goes to this process, which then stops the worker
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._channel, self._output)
        #: How many calls have been sent whose results have not been read.
        self._pending = 0

    @property
    def is_usable(self) -> bool:
        return self.stop.alive and self._process.poll() is None and self._variables == _variables()

    def call(
        self, function: Callable[..., Any], *args: Any, listener: Callable[..., Any] | None = None
    ) -> Any:
        """Returns `function(*args)`, or raises what it raised. `listener` gets each `notify`."""
        self.submit(function, *args)
        return self.wait(listener)

    def submit(self, function: Callable[..., Any], *args: Any) -> None:
        """Starts a call and returns. The next `wait` or `call` raises what it raised."""
        with self._stopping_on_failure():
            self._pending += 1
            self._channel.send(function, args, logging.getLogger("trtcompile").getEffectiveLevel())

    def wait(self, listener: Callable[..., Any] | None = None) -> Any:
        """The result of the latest call."""
        result, errors = None, []
        with self._stopping_on_failure(), WHILE_WAITING.get()(self):
            while self._pending:
                match self._channel.receive():
                    case "log", name, level, message:
                        logging.getLogger(name).log(level, "%s", message)
                    case "event", event if listener:
                        listener(*event)
                    case "done", result, error:
                        self._pending -= 1
                        errors += [error] if error else []
        if errors:
            raise errors[0]
        return result

    def disown(self) -> None:
        """In a forked child, which must neither use nor stop its parent's worker."""
        self.stop.detach()
        self._channel.close()

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except _BROKEN:
            raise Crash(self._last_words()) from None
        except BaseException:  # such as Ctrl-C, in the middle of a message or a build
            self.stop()
            raise

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        code, lines = self._process.returncode or 0, []
        if self.stop.alive:
            self._output.seek(0)
            lines = self._output.read().decode(errors="replace").strip().splitlines()
        self.stop()
        log.debug("The worker's output:\n%s", "\n".join(lines))
        if code < 0:
            return f"TensorRT crashed its process ({signal.strsignal(-code)})"
        return f"TensorRT's process ended with status {code}" + "".join(
            f": {x}" for x in lines[-1:]
        )


def _stop(process: subprocess.Popen, channel: _Channel, output: Any) -> None:
    process.kill()
    process.wait()
    channel.close()
    output.close()


def _variables() -> dict[str, str]:
    # Torch sets CUDA_MODULE_LOADING when it starts CUDA.
    names = (x for x in os.environ if x.startswith(_VARIABLES) and x != "CUDA_MODULE_LOADING")
    return {name: os.environ[name] for name in names}


_idle: list[Worker] = []
_all: "weakref.WeakSet[Worker]" = weakref.WeakSet()


def _take() -> Worker:
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            break
        if worker.is_usable:
            return worker
        worker.stop()
    if os.name != "posix":
        raise NoWorker("this system cannot pass a socket as standard input")
    if not sys.executable or getattr(sys, "frozen", False):
        raise NoWorker("this program has no Python interpreter to start")
    try:
        _all.add(worker := Worker())
    except OSError as error:
        raise NoWorker(f"{sys.executable} did not start: {error.strerror}") from None
    return worker


def prepare(*call: Any) -> None:
    """Has a worker start, and make this call if any, while this process does something else."""
    with contextlib.suppress(NoWorker, Crash):
        worker = _take()
        if call:
            worker.submit(*call)
        _idle.append(worker)


@contextlib.contextmanager
def borrowed() -> Iterator[Worker]:
    """A worker that has just answered, so that its death is the fault of the next call."""
    try:
        (worker := _take()).call(_hold, True)
    except Crash:  # it may have reached its idle time at this very moment
        try:
            (worker := _take()).call(_hold, True)
        except Crash as crash:
            raise NoWorker(str(crash)) from None
    try:
        yield worker
    finally:
        with contextlib.suppress(Crash):
            if worker.stop.alive:
                worker.submit(_hold, False)
                _idle.append(worker)


def _disown_all() -> None:
    for worker in _all:
        worker.disown()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


# All that follows runs in the worker.

_parent: _Channel
_is_held = False


def _hold(is_held: bool) -> None:
    global _is_held
    _is_held = is_held


def notify(*event: Any) -> None:
    """Calls the `listener` of the call in progress."""
    _parent.send("event", event)


class _Forwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _parent.send("log", record.name, record.levelno, record.getMessage())


def serve() -> None:
    global _parent
    _parent = _Channel(socket.socket(fileno=0))
    logging.getLogger("trtcompile").addHandler(_Forwarder())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    library()
    with contextlib.suppress(*_BROKEN):
        while _is_held or _parent.has_more(_IDLE_SECONDS):
            _parent.send("done", *_answer(*_parent.receive()))
    os._exit(0)  # TensorRT and the driver need not clean up for a process that ends


def _end_with_parent() -> None:
    """A parent that is killed cannot stop a build, but its end of the socket closes."""
    watch = select.poll()
    watch.register(_parent.connection, select.POLLHUP)
    watch.poll()
    os._exit(0)


def _answer(
    function: Callable[..., Any], args: Any, log_level: int
) -> tuple[Any, Exception | None]:
    logging.getLogger("trtcompile").setLevel(log_level)
    try:
        return function(*args), None
    except (TrtCompileError, torch.OutOfMemoryError) as error:
        return None, error.with_traceback(None)
    except Exception as error:  # torch reports a fault on the GPU in several ways
        return None, TensorRTError(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
