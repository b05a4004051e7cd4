"""`trtcompile.profile`: times the layers of a compiled model's engines on the GPU."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.options import Options
from trtcompile.profiles.examples import made_up
from trtcompile.profiles.pinning import PINS
from trtcompile.profiles.table import AUTO, shapes_of
from trtcompile.runtime.executors.python import PythonExecutor
from trtcompile.runtime.executors.workspace import Workspace
from trtcompile.runtime.module import CompiledModule
from trtcompile.target.library import trt
from trtcompile.tools.attribution import LayerProfile, Measurement, attribute
from trtcompile.torch_internals import autocast_disabled, pytree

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
    module = getattr(module, "__self__", module)  # a compiled method
    if not isinstance(module, CompiledModule):
        raise TrtCompileError(
            "profile() takes what trtcompile.compile() or trtcompile.load() returned, "
            f"not a {type(module).__name__}."
        )
    if type(runs) is not int or runs < 1:
        raise TrtCompileError(f"runs must be an int of 1 or more, not {runs!r}.")
    artifact, table = module.artifact, module.profile_table
    device, options = artifact.device, artifact.options
    if (index := table.index(which)) == AUTO:
        index = PINS.get().get(module, AUTO)
    if inputs is None and kwarg_inputs is None:
        values = made_up(table, table.corner(index := max(index, 0), "opt"), device)
    else:
        args = [inputs] if isinstance(inputs, torch.Tensor) else inputs or ()
        values = list(artifact.signature.flatten(args, kwarg_inputs or {}))
    route = module.route(values, index)
    variant, engines = route.destination.runner.variant, route.destination.runner.engines
    if not engines:
        raise TrtCompileError("The model has no engine to profile. Its report says why.")
    if options.profiling_verbosity != "detailed":
        raise TrtCompileError(
            "TensorRT tells which ops are in a kernel only for engines that were built to. "
            'Compile with profiling_verbosity="detailed".'
        )
    if device.type != "cuda":
        raise TrtCompileError("Layers are timed only on a GPU. Move the model with .to('cuda').")
    workspace, options = Workspace(device), dataclasses.replace(options, cuda_graphs=False)
    timers = [_Timer(engine.artifact, options, workspace, runs) for engine in engines]
    values = route.padding.pad(values) if route.padding else values
    state = [artifact.state[name] for name in variant.program.state]
    copies = pytree.tree_map_only(torch.Tensor, torch.clone, [*values, *state])
    with torch.cuda.device(device), workspace.on_device, autocast_disabled():
        variant.program.run(timers, route.destination.call.profile, copies)
    return [timer.measurement for timer in timers]


@dataclasses.dataclass
class _Timer:
    """A `Runnable` that times an engine. It loads the plan anew: a profiler slows its context."""

    engine: EngineArtifact
    options: Options
    workspace: Workspace
    runs: int
    measurement: Measurement = dataclasses.field(init=False)

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        runs: list[list[tuple[str, float]]] = []

        class Listener(trt.IProfiler):
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                runs[-1].append((name, milliseconds))

        name, listener = self.engine.spec.name, Listener()
        executor = PythonExecutor(self.engine, self.options, self.workspace)
        in_plan = self.engine.spec.plan_profile(profile, shapes_of(inputs))
        context = executor.plan.context(in_plan, self.workspace.side_stream).handle
        context.profiler = listener
        for _ in range(_UNTIMED_RUNS + self.runs):
            runs.append([])
            outputs = executor.run(inputs, profile)
            self.workspace.fence.synchronize()
        if not any(runs):
            raise TensorRTError(f"TensorRT reported the time of no layer of {name}.")
        inspector = executor.plan.engine.create_engine_inspector()
        inspector.execution_context = context  # which knows the kernels for these shapes
        description = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
        self.measurement = Measurement(name, description, runs[_UNTIMED_RUNS:])
        return outputs
