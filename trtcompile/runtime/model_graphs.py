"""Replays a model of several engines and PyTorch ops as one CUDA graph."""

import contextlib
import functools
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trtcompile import torch_internals
from trtcompile.errors import TensorRTError
from trtcompile.runtime import cuda
from trtcompile.runtime.capture import Graph, despite_interrupts, unless_synchronizing
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.graph_cache import MAX_STAGED_BYTES, GraphCache

log = logging.getLogger(__name__)

Call = Callable[[Sequence[Any]], list[Any]]

_IDLE_STREAMS: defaultdict[int, list[cuda.Stream]] = defaultdict(list)  # by device


def _borrow_stream(owner: object, device: int) -> cuda.Stream:
    """A stream to capture on, which is the owner's alone while it lives.

    Torch keeps a cuBLAS workspace for each stream that it has seen. Graphs from one stream share
    it, and so must not overlap; and a new stream for every model would leak it.
    """
    idle = _IDLE_STREAMS[device]
    try:
        stream = idle.pop()
    except IndexError:
        stream = cuda.Stream()
    weakref.finalize(owner, idle.append, stream)
    return stream


class _Pool:
    """Memory that torch gives to one graph's ops, and to nothing but graphs while this lives.

    `torch.cuda.CUDAGraph` does the same, but in torch 2.11 its capture makes every other thread
    that draws random numbers fail.
    """

    def __init__(self, device: int, shared: "_Pool | None") -> None:
        self._device = device
        self.handle: Any = shared.handle if shared else torch.cuda.graph_pool_handle()

    def begin(self) -> None:
        """Takes over the current stream's allocations."""
        torch_internals.begin_allocating_to_pool(self._device, self.handle)
        release = functools.partial(torch_internals.release_pool, self._device)
        cuda.free_with(self, release, self.handle)

    def end(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has not begun, or has ended already
            torch_internals.end_allocating_to_pool(self._device, self.handle)


@dataclass
class _Recording:
    graph: Graph
    pool: _Pool
    inputs: list[Any]
    outputs: list[Any]
    leases: list[object]


class ModelGraphs:
    """Captures a whole call once its shapes repeat, and replays it on copies of the inputs."""

    def __init__(self, engines: Sequence[Engine], device: torch.device, capacity: int) -> None:
        self._engines, self._device = engines, device
        self._cache: GraphCache[_Recording] = GraphCache(capacity)
        self._lock = threading.Lock()
        self.replays = 0
        self._on_device = cuda.OnDevice(device.index)
        self._usable = torch.cuda.get_allocator_backend() == "native"  # others have no pools
        with self._on_device:
            self._fence = cuda.Fence()
            self._stream = _borrow_stream(self, device.index)
        cuda.leak_in_forks(self)

    def run(self, call: Call, inputs: Sequence[Any], extra_key: Hashable) -> list[Any]:
        """Runs `call(inputs)`, from a CUDA graph if there is one.

        Graphs are keyed by the input shapes and by `extra_key`: each engine's profile, and the
        addresses of the buffers.
        """
        stream = torch_internals.current_raw_stream(self._device.index)
        with self._lock, self._on_device:
            if cuda.is_capturing(stream):
                return call(inputs)
            self._fence.wait(stream)
            return despite_interrupts(
                lambda: self._launch(call, inputs, extra_key, stream),
                lambda: self._fence.mark(stream),
            )

    def _launch(
        self, call: Call, inputs: Sequence[Any], extra_key: Hashable, stream: int
    ) -> list[Any]:
        if not self._usable or cuda.is_green(stream):
            return call(inputs)
        seen = self._cache.visit((extra_key, *[x if type(x) is int else x.shape for x in inputs]))
        if seen.graph:
            return self._replay(seen.graph, inputs, stream)
        outputs = call(inputs)
        if seen.wants_capture and _bytes([*inputs, *outputs]) <= MAX_STAGED_BYTES:

            def capture() -> None:
                seen.is_settled = True
                seen.graph = self._record(call, inputs)

            try:
                unless_synchronizing(capture)
            except (RuntimeError, TensorRTError) as error:
                self._usable = False
                log.warning("The model cannot be one CUDA graph; each engine is one: %s", error)
        return outputs

    def _record(self, call: Call, inputs: Sequence[Any]) -> _Recording:
        # Graphs share their memory, which is safe because outputs are copied out at once.
        pool = _Pool(self._device.index, next((r.pool for r in self._cache.graphs()), None))
        stream = self._stream.handle
        outputs: list[Any] = []
        callers_stream = torch.cuda.current_stream(self._device)

        def record() -> Graph:
            torch.cuda.set_stream(torch.cuda.ExternalStream(stream, self._device))
            pool.begin()
            return Graph(stream, lambda: outputs.extend(call(fixed)))

        def restore() -> None:
            pool.end()
            torch.cuda.set_stream(callers_stream)

        with torch.inference_mode(False), torch.no_grad():
            fixed = [x if type(x) is int else x.new_empty(x.shape) for x in inputs]
            graph = despite_interrupts(record, restore)
        leases = [engine.executor().take_leases(stream) for engine in self._engines]
        return _Recording(graph, pool, fixed, outputs, leases)

    def _replay(self, recording: _Recording, inputs: Sequence[Any], stream: int) -> list[Any]:
        staged = [
            pair for pair in zip(recording.inputs, inputs, strict=True) if type(pair[1]) is not int
        ]
        for fixed, given in staged:
            fixed.copy_(given)
        recording.graph.launch(stream)
        self.replays += 1
        distinct = {id(x): x for x in recording.outputs}
        copies = {k: x.clone() if isinstance(x, torch.Tensor) else x for k, x in distinct.items()}
        current = torch.cuda.current_stream(self._device)
        for fixed, _ in staged:
            fixed.record_stream(current)
        return [copies[id(x)] for x in recording.outputs]


def _bytes(values: Sequence[Any]) -> int:
    return sum(x.nbytes for x in values if isinstance(x, torch.Tensor))
