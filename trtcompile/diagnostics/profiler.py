"""`trtcompile.profile`: times the layers of a compiled model's engines on the GPU."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcompile.diagnostics.attribution import LayerProfile, Measurement, attribute
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.library import trt
from trtcompile.profiles.pinning import PINS
from trtcompile.profiles.table import AUTO, ProfileTable
from trtcompile.runtime import cuda
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.module import CompiledModule
from trtcompile.runtime.plan import LoadedPlan
from trtcompile.runtime.workspace import Block

_UNTIMED_RUNS = 3


def profile(
    module: CompiledModule,
    inputs: Sequence[Any] | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    profile: int | str = "auto",
    runs: int = 20,
) -> LayerProfile:
    """Times each layer for one call, or without inputs for the optimum shapes of `profile`.

    It changes neither the inputs nor the model's buffers.
    """
    return attribute(measure(module, inputs, kwarg_inputs, profile, runs))


@torch.no_grad()
def measure(
    module: CompiledModule, inputs: Any, kwarg_inputs: Any, which: int | str, runs: int
) -> list[Measurement]:
    if not isinstance(module, CompiledModule):
        raise TrtCompileError(
            "profile() takes what trtcompile.compile() or trtcompile.load() returned, "
            f"not a {type(module).__name__}."
        )
    if type(runs) is not int or runs < 1:
        raise TrtCompileError(f"runs must be an int of 1 or more, not {runs!r}.")
    placement, device = module._placement, module._placement.device
    if (index := module._table.index(which)) == AUTO:
        index = PINS.get().get(module, AUTO)
    if inputs is None and kwarg_inputs is None:
        values = made_up(module._table, index := max(index, 0), "opt", device)
    else:
        args = [inputs] if isinstance(inputs, torch.Tensor) else inputs or ()
        values = list(module._signature.flatten(args, kwarg_inputs or {}))
    index = module._select(values, index)
    if not module.engines:
        raise TrtCompileError("The model has no engine to profile. Its report says why.")
    if placement.options.profiling_verbosity != "detailed":
        raise TrtCompileError(
            "TensorRT tells which ops are in a kernel only for engines that were built to. "
            'Compile with profiling_verbosity="detailed".'
        )
    if device.type != "cuda":
        raise TrtCompileError("Layers are timed only on a GPU. Move the model with .to('cuda').")
    timers = [_Timer(engine, runs) for engine in module.engines]
    values += [owner[name] for owner, name in module._state]
    with torch.cuda.device(device), cuda.OnDevice(device.index), torch._C._DisableAutocast():
        module._program.code.forward(timers, index, *map(_copy, values))
    return [timer.measurement for timer in timers]


def made_up(table: ProfileTable, profile: int, corner: str, device: torch.device) -> list[Any]:
    """Flat inputs at a profile's "min", "opt" or "max". Integers are 0, the safest index."""
    values, generator = [], torch.Generator().manual_seed(0)
    for spec in table.inputs:
        shape = [getattr(axis, corner) for axis in spec.ranges[profile]]
        if spec.dtype is None:
            values.append(shape[0])
        elif spec.dtype.is_floating_point:
            noise = torch.randn(shape, generator=generator, device="cpu")
            values.append(noise.to(device, spec.dtype))
        else:
            values.append(torch.full(shape, spec.dtype == torch.bool, device=device).to(spec.dtype))
    return values


class _Listener(trt.IProfiler):
    def __init__(self) -> None:
        super().__init__()
        self.times: list[tuple[str, float]] = []

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.times.append((name, milliseconds))


class _Timer:
    """Stands in for an engine. It loads the plan again, because a profiler slows its context."""

    measurement: Measurement

    def __init__(self, engine: Engine, runs: int) -> None:
        self._engine, self._runs, self._listener = engine, runs, _Listener()

    def _run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        engine, placement = self._engine, self._engine._placement
        kernels, specialize = engine._compiled_kernels(), placement.options.specialize_kernels
        plan = LoadedPlan(engine._spec, engine.plan, placement.device, specialize, kernels)
        try:
            return self._time(plan, list(map(_copy, inputs)), profile, inputs)
        finally:
            torch.cuda.synchronize()
            plan.close()

    def _time(
        self, plan: LoadedPlan, inputs: list[Any], profile: int, originals: Sequence[Any]
    ) -> list[torch.Tensor]:
        spec, device, stream = self._engine._spec, self._engine._placement.device, cuda.Stream()
        context = plan.context(profile, stream)
        outputs = [
            torch.empty(shape, dtype=out.dtype, device=device)
            if out.updates is None
            else inputs[out.updates]
            for out, shape in zip(spec.outputs, plan.set_shapes(context, inputs), strict=True)
        ]
        bindings: Any = zip((*spec.table.inputs, *spec.outputs), (*inputs, *outputs), strict=True)
        addresses = {binding.name: x.data_ptr() for binding, x in bindings if binding.dtype}
        scratch = Block(plan.scratch_size, device)
        torch.cuda.synchronize()
        context.handle.profiler, runs = self._listener, []
        for _ in range(_UNTIMED_RUNS + self._runs):
            self._listener.times = []
            plan.enqueue(context, addresses, scratch.address, stream.handle)
            stream.synchronize()
            runs.append(self._listener.times)
        if not any(runs):
            raise TensorRTError(f"TensorRT reported the time of no layer of {spec.name}.")
        inspector = plan.engine.create_engine_inspector()
        inspector.execution_context = context.handle  # which knows the kernels for these shapes
        description = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        self.measurement = Measurement(spec.name, description, runs[_UNTIMED_RUNS:])
        return [
            x if out.updates is None else originals[out.updates].copy_(x)
            for out, x in zip(spec.outputs, outputs, strict=True)
        ]


def _copy(value: Any) -> Any:
    """A copy is also dense and aligned, as TensorRT needs."""
    is_tensor = isinstance(value, torch.Tensor)
    return value.clone(memory_format=torch.contiguous_format) if is_tensor else value
