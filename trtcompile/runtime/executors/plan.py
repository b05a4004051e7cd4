"""A deserialized plan and its execution contexts, through TensorRT's Python bindings."""

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.bindings import int_input_shape
from trtcompile.errors import TensorRTError
from trtcompile.options import Options
from trtcompile.profiles.input import Shape
from trtcompile.runtime import cuda
from trtcompile.runtime.executors.workspace import ALIGNMENT
from trtcompile.target.library import (
    checked,
    library,
    logger,
    trt,
)

#: A context of TensorRT-RTX 1.6 leaks host memory at each change of shape, until it is destroyed.
MAX_SHAPE_CHANGES = 512


class Lease:
    """Each CUDA graph holds one, which keeps alive the context that it was captured from."""


@dataclass
class Context:
    """An `IExecutionContext`, and how often its input shapes have changed."""

    handle: Any
    profile: int
    #: Non-blocking, unlike the auxiliary streams that TensorRT would create. While a blocking
    #: stream is being captured, work on the default stream fails in every thread.
    aux_streams: list[cuda.Stream]
    lease: Lease = field(default_factory=Lease)
    shapes: list[Any] | None = None
    shape_changes: int = 0


def refusal(cause: str, device: torch.device) -> TensorRTError:
    return TensorRTError(
        f"{library()} could not load the engine on {torch.cuda.get_device_name(device)}: {cause}\n"
        "An engine must be intact, and built by this TensorRT version for this kind of GPU. "
        "Compile the model again here; if that fails too, this TensorRT does not support the GPU."
    )


class LoadedPlan:
    """Binds and enqueues. The caller makes the device current, and makes one call at a time.

    A `profile` here is one of the plan's, as `EngineSpec.plan_profile` gives it.
    """

    def __init__(self, artifact: EngineArtifact, device: torch.device, options: Options) -> None:
        self._spec = spec = artifact.spec
        self._contexts: dict[int, Context] = {}
        self._retired: list[tuple[Any, weakref.ref[Lease]]] = []
        try:
            with checked("deserialize it"):
                self._runtime = trt.Runtime(logger())
                self.engine = self._runtime.deserialize_cuda_engine(artifact.plan)
                _require(self.engine, "deserialize it")
        except TensorRTError as error:
            raise refusal(str(error), device) from None
        budget = options.weight_budget
        #: Whether some weights stay on the host. Enqueueing then waits, which rules out graphs.
        self.streams = budget is not None and budget < self.engine.streamable_weights_size
        if self.streams:
            with checked("keep to the weight budget"):  # first, since it adds to the scratch
                self.engine.weight_streaming_budget_v2 = int(budget or 0)
        ints = [x.name for x in spec.table.inputs if not x.dtype]
        self._empty_ints = [name for name in ints if len(self.engine.get_tensor_shape(name)) == 2]
        #: The memory of each int that the plan takes as a shape tensor, which rules out graphs.
        self.shape_tensors = {
            name: ctypes.c_int64() for name in ints if name not in self._empty_ints
        }
        size_for = self.engine.get_device_memory_size_for_profile_v2
        self._engine_scratch = list(map(size_for, range(self.engine.num_optimization_profiles)))
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._kernels = None
        if library().is_rtx:
            # The default strategy specializes in the background, and a graph captured meanwhile
            # would keep the generic kernels for good.
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                strategies.EAGER if options.specialize_kernels else strategies.NONE
            )
            self._kernels = self._config.create_runtime_cache()
            self.add_kernels(artifact.kernels)
            self._config.set_runtime_cache(self._kernels)

    def close(self) -> None:
        """Frees each object before the ones that it points into."""
        self._contexts.clear()
        self._retired.clear()
        self._config = self._kernels = self.engine = self._runtime = None

    def scratch_size(self, profile: int) -> int:
        """After TensorRT's own part comes a slot for each binding that may bring no memory."""
        return self._spare_slots(profile) + ALIGNMENT * self.engine.num_io_tensors

    def kernels(self) -> bytes:
        return bytes(self._kernels.serialize()) if self._kernels else b""

    def add_kernels(self, kernels: bytes) -> None:
        if self._kernels and kernels:
            self._kernels.deserialize(kernels)  # this merges, and refuses those of another GPU

    def context(self, profile: int, idle: cuda.Stream) -> Context:
        """Each profile has a context of its own, which makes switching free."""
        if profile not in self._contexts:
            self._contexts[profile] = self._create(profile, idle)
        return self._contexts[profile]

    def is_due_for_renewal(self, profile: int) -> bool:
        context = self._contexts.get(profile)
        return context is not None and context.shape_changes >= MAX_SHAPE_CHANGES

    def renew(self, profile: int, idle: cuda.Stream) -> None:
        """Replaces a context, and then frees old ones with no lease. The GPU must be done."""
        old, self._contexts[profile] = self._contexts[profile], self._create(profile, idle)
        self._retired.append((old.handle, weakref.ref(old.lease)))
        del old
        self._retired = [(handle, lease) for handle, lease in self._retired if lease()]

    def set_shapes(self, context: Context, inputs: Sequence[Any]) -> list[Shape]:
        """Tells the context the inputs' shapes, and returns those of the outputs."""
        handle, shapes = context.handle, [getattr(value, "shape", value) for value in inputs]
        context.shape_changes += shapes != context.shapes
        context.shapes = shapes
        with checked("accept the input shapes"):
            for spec, shape in zip(self._spec.table.inputs, shapes, strict=True):
                if (size := self.shape_tensors.get(spec.name)) is not None:
                    size.value = shape
                    _require(handle.set_tensor_address(spec.name, ctypes.addressof(size)), "bind")
                else:
                    extents = shape if spec.dtype else int_input_shape(spec, shape)
                    _require(handle.set_input_shape(spec.name, extents), "set a shape")
            return [tuple(handle.get_tensor_shape(spec.name)) for spec in self._spec.outputs]

    def enqueue(
        self, context: Context, addresses: dict[str, int], scratch: int, stream: int
    ) -> None:
        handle = context.handle
        with checked(f"run {self._spec.name}"):
            handle.set_device_memory(scratch, self._engine_scratch[context.profile])
            slots = scratch + self._spare_slots(context.profile)
            bindings = addresses | dict.fromkeys(self._empty_ints, 0)
            for index, (name, address) in enumerate(bindings.items()):
                # An empty tensor has no address, but TensorRT wants one.
                address = address or slots + ALIGNMENT * index
                _require(handle.set_tensor_address(name, address), f"bind {name}")
            if context.aux_streams:
                handle.set_aux_streams([x.handle for x in context.aux_streams])
            _require(handle.execute_async_v3(stream), f"run {self._spec.name}")

    def _spare_slots(self, profile: int) -> int:
        return -(-self._engine_scratch[profile] // ALIGNMENT) * ALIGNMENT

    def _create(self, profile: int, idle: cuda.Stream) -> Context:
        with checked(f"create a context for profile {profile}"):
            handle = self.engine.create_execution_context(self._config)
            _require(handle, "create a context")
            _require(handle.set_optimization_profile_async(profile, idle.handle), "set a profile")
        idle.synchronize()  # setting a profile may queue copies
        return Context(handle, profile, [cuda.Stream() for _ in range(self.engine.num_aux_streams)])


def _require(result: object, action: str) -> None:
    if result is None or result is False:
        raise TensorRTError(f"TensorRT could not {action}.")
