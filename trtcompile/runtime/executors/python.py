"""The Python runtime: enqueues a new shape, and replays a CUDA graph for one that repeats."""

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from trtcompile import torch_internals
from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.padding import EnginePadding
from trtcompile.errors import TensorRTError
from trtcompile.options import Options
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import shapes_of
from trtcompile.runtime import cuda
from trtcompile.runtime.capture import Graph, unless_synchronizing
from trtcompile.runtime.executors.plan import Lease, LoadedPlan
from trtcompile.runtime.executors.workspace import ALIGNMENT, Block, Workspace
from trtcompile.runtime.graph_cache import MAX_STAGED_BYTES, GraphCache
from trtcompile.target.library import trt
from trtcompile.target.quirks import Quirk
from trtcompile.target.target import Target

log = logging.getLogger(__name__)

_UNPADDED = EnginePadding([], [])


@dataclass
class _Replay:
    graph: Graph
    lease: Lease
    blocks: tuple[Block, Block]
    #: By index, the staging memory of all that is not updated in place.
    inputs: dict[int, torch.Tensor]
    outputs: dict[int, torch.Tensor]


class PythonExecutor:
    """An `Executor` over TensorRT's Python bindings. runtime_cpp/src/engine.cpp does the same."""

    def __init__(self, engine: EngineArtifact, options: Options, workspace: Workspace) -> None:
        spec = engine.spec
        self._spec, self._workspace = spec, workspace
        self._device = workspace.device
        self._select = spec.table.selector(self._device)
        self._updated = [out.updates for out in spec.outputs if out.updates is not None]
        self._graphs: GraphCache[_Replay] = GraphCache(options.max_cuda_graphs)
        self._leases: dict[int, set[Lease]] = {}  # for the graphs that callers captured, by stream
        with workspace.on_device, cuda.beside_captures():
            self.plan = LoadedPlan(engine, self._device, options)
        target = Target.for_running(self._device)
        self._fences_inputs = target.has(Quirk.INPUT_RACE)
        self._renews_contexts = target.has(Quirk.CONTEXT_LEAK)
        self._why_no_graph = _why_no_graph(self.plan, target)
        self._uses_graphs = options.cuda_graphs and not self._why_no_graph
        weakref.finalize(self, _close, os.getpid(), self.plan, workspace)
        self.last_profile = self.replays = 0
        self.nvtx_verbosity = int(self.plan.engine.profiling_verbosity)

    def kernels(self) -> bytes:
        with self._workspace.lock, self._workspace.on_device:
            return self.plan.kernels()

    def add_kernels(self, kernels: bytes) -> None:
        with self._workspace.lock, self._workspace.on_device:
            self.plan.add_kernels(kernels)

    def take_leases(self, stream: int) -> object:
        with self._workspace.lock:
            return self._leases.pop(stream, None)

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        self.last_profile = declared = self._select(inputs, profile)
        shapes = shapes_of(inputs)
        profile = self._spec.plan_profile(declared, shapes)
        dense = [x if type(x) is int else _bindable(x) for x in inputs]
        stream = torch_internals.current_raw_stream(self._device.index)
        workspace = self._workspace
        with workspace.lock, workspace.on_device:
            if cuda.is_capturing(stream):
                if problem := self._why_no_graph:
                    raise TensorRTError(
                        f"A CUDA graph of {self._spec.name} {problem}, or do not capture it."
                    )
                # The caller replays this whenever it likes, so it cannot share our scratch.
                scratch = Block(self.plan.scratch_size(profile), self._device)
                outputs = self._enqueue(dense, profile, scratch, stream)
                lease = self.plan.context(profile, workspace.side_stream).lease
                self._leases.setdefault(stream, set()).add(lease)
            else:
                outputs = self._in_turn(stream, self._launch, dense, shapes, profile)
        if self._updated:
            for position, spec in enumerate(self._spec.outputs):
                if spec.updates is not None and outputs[position] is not inputs[spec.updates]:
                    outputs[position] = inputs[spec.updates].detach().copy_(outputs[position])
        return outputs

    def replay_padded(
        self, inputs: Sequence[Any], profile: int, padding: EnginePadding
    ) -> list[torch.Tensor] | None:
        if not all(type(x) is int or _is_bindable(x) for x in inputs):
            return None
        shapes = list(shapes_of(inputs))
        for index, shape, _ in padding.grown:
            shapes[index] = shape
        key = self._key(inputs, shapes, self._spec.plan_profile(profile, tuple(shapes)))
        stream = torch_internals.current_raw_stream(self._device.index)
        with self._workspace.lock, self._workspace.on_device:
            if cuda.is_capturing(stream) or cuda.is_green(stream):
                return None
            replay = self._graphs.graph(key)
            if not replay or any(index not in replay.outputs for index, _, _ in padding.cuts):
                return None
            self.last_profile = profile
            return self._in_turn(stream, self._replay, replay, inputs, padding)

    def _in_turn(self, stream: int, work: Callable[..., Any], *args: Any) -> list[torch.Tensor]:
        """Puts work on the stream after all that the workspace has had, and before what follows."""
        workspace = self._workspace
        workspace.fence.wait(stream)
        try:
            outputs = work(*args, stream)
            workspace.fence.mark(stream)
        except BaseException:  # Ctrl-C too: part of the call may be in flight
            with contextlib.suppress(TensorRTError), cuda.beside_captures():
                workspace.side_stream.synchronize()
                workspace.fence.mark(stream)
            raise
        return outputs

    def _key(self, inputs: Sequence[Any], shapes: Sequence[Shape], profile: int) -> Hashable:
        """What is updated in place is bound by its address, and not staged."""
        return profile, *shapes, *[inputs[i].data_ptr() for i in self._updated]

    def _launch(
        self, inputs: list[Any], shapes: Sequence[Shape], profile: int, stream: int
    ) -> list[torch.Tensor]:
        seen = None
        if self._uses_graphs and not cuda.is_green(stream):
            seen = self._graphs.visit(self._key(inputs, shapes, profile))
            if seen.graph:
                return self._replay(seen.graph, inputs, _UNPADDED, stream)
        workspace = self._workspace
        if self._renews_contexts and self.plan.is_due_for_renewal(profile):
            with cuda.beside_captures():
                workspace.fence.mark(stream)
                workspace.fence.synchronize()
                self.plan.renew(profile, workspace.side_stream)
        scratch = workspace.scratch(self.plan.scratch_size(profile))
        scratch.use_on(stream)
        outputs = self._enqueue(inputs, profile, scratch, stream)
        if seen and seen.wants_capture and _has_work(outputs):

            def capture() -> None:
                seen.is_settled = True
                seen.graph = self._capture(inputs, outputs, profile, scratch)

            try:
                unless_synchronizing(capture)
            except TensorRTError as error:
                log.warning("%s runs this shape without a CUDA graph: %s", self._spec.name, error)
        return outputs

    @cuda.beside_captures()
    def _enqueue(
        self, inputs: list[Any], profile: int, scratch: Block, stream: int
    ) -> list[torch.Tensor]:
        # On the default stream TensorRT would synchronize, so take a detour through our own.
        enqueue_stream = self._workspace.side_stream.handle if cuda.is_default(stream) else stream
        context = self.plan.context(profile, self._workspace.side_stream)
        context.handle.nvtx_verbosity = trt.ProfilingVerbosity(self.nvtx_verbosity)
        outputs = self._allocate(inputs, self.plan.set_shapes(context, inputs))
        if not _has_work(outputs):
            return outputs
        addresses = {name: x.data_ptr() for name, x in self._bindings(inputs, outputs).items()}
        self._hand_over(stream, enqueue_stream)
        if self._fences_inputs:  # or TensorRT may read an input that is still being written
            cuda.clear_word(scratch.address, enqueue_stream)
        self.plan.enqueue(context, addresses, scratch.address, enqueue_stream)
        self._hand_over(enqueue_stream, stream)
        return outputs

    def _hand_over(self, source: int, target: int) -> None:
        if source != target:
            self._workspace.fence.mark(source)
            self._workspace.fence.wait(target)

    def _capture(
        self, inputs: list[Any], outputs: list[torch.Tensor], profile: int, scratch: Block
    ) -> _Replay | None:
        """Records the call that was just enqueued again, this time on staging memory."""
        bindings = self._bindings(inputs, outputs)
        in_place = {self._spec.table.inputs[i].name for i in self._updated}
        in_place |= {spec.name for spec in self._spec.outputs if spec.updates is not None}
        offsets, size = {}, 0
        for name, tensor in bindings.items():
            if name not in in_place:
                offsets[name] = size
                size += (tensor.nbytes // ALIGNMENT + 1) * ALIGNMENT
        if size > MAX_STAGED_BYTES:
            return None
        staging = self._workspace.staging(size)
        addresses = {
            name: staging.address + offsets[name] if name in offsets else tensor.data_ptr()
            for name, tensor in bindings.items()
        }

        def staged(specs: Sequence[Any]) -> dict[int, torch.Tensor]:
            named = ((i, spec.name) for i, spec in enumerate(specs) if spec.name in offsets)
            return {i: staging.view(offsets[name], bindings[name]) for i, name in named}

        enqueue_stream = self._workspace.side_stream.handle
        context = self.plan.context(profile, self._workspace.side_stream)
        return _Replay(
            Graph(
                enqueue_stream,
                lambda: self.plan.enqueue(context, addresses, scratch.address, enqueue_stream),
            ),
            context.lease,
            (scratch, staging),
            staged(self._spec.table.inputs),
            staged(self._spec.outputs),
        )

    def _replay(
        self, replay: _Replay, inputs: Sequence[Any], padding: EnginePadding, stream: int
    ) -> list[torch.Tensor]:
        values = {index: value for index, _, value in padding.grown}
        for index, staged in replay.inputs.items():
            given = inputs[index]
            if index in values:
                staged.fill_(values[index])
                staged.as_strided(given.shape, staged.stride()).copy_(given.detach())
            else:
                cuda.copy(staged.data_ptr(), given.data_ptr(), staged.nbytes, stream)
        replay.graph.launch(stream)
        self.replays += 1
        # All that follows overlaps with the GPU's work.
        kept = dict(replay.outputs)
        for index, axis, size in padding.cuts:
            kept[index] = kept[index].narrow(axis, 0, size)
        for block in replay.blocks:
            block.use_on(stream)
        return [
            kept[index].clone(memory_format=torch.contiguous_format)
            if spec.updates is None
            else inputs[spec.updates]
            for index, spec in enumerate(self._spec.outputs)
        ]

    def _allocate(self, inputs: list[Any], shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
        return [
            torch.empty(shape, dtype=spec.dtype, device=self._device)
            if spec.updates is None
            else inputs[spec.updates]
            for spec, shape in zip(self._spec.outputs, shapes, strict=True)
        ]

    def _bindings(self, inputs: list[Any], outputs: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        specs: Any = (*self._spec.table.inputs, *self._spec.outputs)
        values = (*inputs, *outputs)
        return {spec.name: x for spec, x in zip(specs, values, strict=True) if spec.dtype}


def _why_no_graph(plan: LoadedPlan, target: Target) -> str | None:
    if plan.shape_tensors and target.has(Quirk.SHAPE_TENSOR_USE_AFTER_FREE):
        return (
            "would write to freed memory, because its plan takes a shape tensor. Compile it again"
        )
    return "cannot stream weights. Raise the weight budget" if plan.streams else None


def _has_work(outputs: list[torch.Tensor]) -> bool:
    """A run with only empty outputs would do nothing but wait for kernels to compile."""
    return any(output.numel() for output in outputs)


def _close(process: int, plan: LoadedPlan, workspace: Workspace) -> None:
    if os.getpid() != process:
        return
    with workspace.on_device, cuda.beside_captures():
        workspace.fence.synchronize()  # TensorRT frees weights that running kernels may still read
        plan.close()


def _is_bindable(x: torch.Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0 and not x.is_neg()


def _bindable(x: torch.Tensor) -> torch.Tensor:
    return x if _is_bindable(x) else x.detach().clone(memory_format=torch.contiguous_format)
