"""A deserialized plan and its execution contexts, through TensorRT's Python bindings."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.errors import TensorRTError
from trtcompile.library import IS_RTX, LOGGER, VERSION, checked, trt
from trtcompile.profiles.input import Shape
from trtcompile.runtime import cuda
from trtcompile.runtime.spec import EngineSpec


def refusal(cause: str, device: torch.device) -> TensorRTError:
    return TensorRTError(
        f"{VERSION} could not load the engine on {torch.cuda.get_device_name(device)}: {cause}\n"
        "An engine must be intact, and built by this TensorRT version for this kind of GPU. "
        "Compile the model again here; if that fails too, this TensorRT does not support the GPU."
    )


class LoadedPlan:
    """Binds and enqueues. The caller makes the device current, and makes one call at a time."""

    def __init__(
        self, spec: EngineSpec, plan: bytes, device: torch.device, specialize: bool, kernels: bytes
    ) -> None:
        self._spec = spec
        self._contexts: dict[int, Any] = {}
        self._sizes = [ctypes.c_int64() for _ in spec.table.inputs]
        try:
            with checked("deserialize it"):
                self._runtime = trt.Runtime(LOGGER)
                self.engine = self._runtime.deserialize_cuda_engine(plan)
                _require(self.engine, "deserialize it")
        except TensorRTError as error:
            raise refusal(str(error), device) from None
        self.scratch_size: int = self.engine.device_memory_size_v2
        self._config = self.engine.create_runtime_config()
        self._config.set_execution_context_allocation_strategy(
            trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._kernels = None
        if IS_RTX:
            # The default strategy specializes in the background, and a graph captured meanwhile
            # would keep the generic kernels for good.
            strategies = trt.DynamicShapesKernelSpecializationStrategy
            self._config.dynamic_shapes_kernel_specialization_strategy = (
                strategies.EAGER if specialize else strategies.NONE
            )
            self._kernels = self._config.create_runtime_cache()
            if kernels:
                self._kernels.deserialize(kernels)  # a stale cache is refused, and stays empty
            self._config.set_runtime_cache(self._kernels)

    def close(self) -> None:
        """Frees each object before the ones that it points into."""
        self._contexts.clear()
        self._config = self._kernels = self.engine = self._runtime = None

    def kernels(self) -> bytes:
        return bytes(self._kernels.serialize()) if self._kernels else b""

    def context(self, profile: int, idle: cuda.Stream) -> Any:
        """Each profile has a context of its own, which makes switching free."""
        if profile not in self._contexts:
            with checked(f"create a context for profile {profile}"):
                context = self.engine.create_execution_context(self._config)
                _require(context, "create a context")
                accepted = context.set_optimization_profile_async(profile, idle.handle)
                _require(accepted, "set a profile")
            idle.synchronize()  # setting a profile may queue copies
            self._contexts[profile] = context
        return self._contexts[profile]

    def set_shapes(self, context: Any, inputs: Sequence[Any]) -> list[Shape]:
        """Tells the context the inputs' shapes, and returns those of the outputs."""
        with checked("accept the input shapes"):
            for spec, value, size in zip(self._spec.table.inputs, inputs, self._sizes, strict=True):
                if spec.dtype:
                    _require(context.set_input_shape(spec.name, value.shape), "set a shape")
                else:
                    size.value = value
                    _require(context.set_tensor_address(spec.name, ctypes.addressof(size)), "bind")
            return [tuple(context.get_tensor_shape(spec.name)) for spec in self._spec.outputs]

    def enqueue(self, context: Any, addresses: dict[str, int], scratch: int, stream: int) -> None:
        with checked(f"run {self._spec.name}"):
            context.set_device_memory(scratch, self.scratch_size)
            for name, address in addresses.items():
                # An empty tensor has no address, but TensorRT wants one.
                _require(context.set_tensor_address(name, address or scratch), f"bind {name}")
            _require(context.execute_async_v3(stream), f"run {self._spec.name}")


def _require(result: object, action: str) -> None:
    if result is None or result is False:
        raise TensorRTError(f"TensorRT could not {action}.")
