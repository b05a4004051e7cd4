"""`VariantRunner`: one variant of a model on a device, with its engines and its CUDA graphs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import profiler

from trtcompile.artifact.artifact import Variant
from trtcompile.artifact.padding import EnginePadding
from trtcompile.profiles.table import Shapes, shapes_of
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.inductor import with_inductor
from trtcompile.runtime.model_graphs import ModelGraphs
from trtcompile.runtime.placement import Placement
from trtcompile.torch_internals import autocast_disabled, is_profiling


class _Watched(NamedTuple):
    """A `Runnable` that announces each call of an engine before it makes it."""

    engine: Engine
    listener: Callable[[Engine, Shapes], None]

    def run(self, inputs: Sequence[Any], profile: int) -> list[torch.Tensor]:
        self.listener(self.engine, Shapes(self.engine.profile_for(profile), shapes_of(inputs)))
        return self.engine.run(inputs, profile)


class VariantRunner:
    """Takes inputs that are checked and padded, and an index among the variant's own profiles."""

    def __init__(self, variant: Variant, engines: Sequence[Engine], placement: Placement) -> None:
        self.variant, self.engines, self._placement = variant, tuple(engines), placement
        self._program = program = variant.program
        if program.uses_inductor:
            self._program = dataclasses.replace(program, code=with_inductor(program.code))
        self.is_one_engine, self.wiring = program.is_one_engine, program.wiring
        on_gpu = placement.runtime != "reference" and (bool(engines) or program.uses_inductor)
        options = placement.options
        allows_graphs = options.cuda_graphs and options.weight_budget is None
        self._wants_graphs = on_gpu and allows_graphs and program.capturable
        self.graphs: ModelGraphs | None = None

    def run(self, inputs: Sequence[Any], state: Sequence[torch.Tensor], profile: int) -> list[Any]:
        if self.is_one_engine:
            return self._program.run(self.engines, profile, (*inputs, *state))
        if is_profiling():  # a replay does not pass through the engines
            with profiler.record_function("trtcompile::model"):
                return self._run_mixed(inputs, state, profile)
        return self._run_mixed(inputs, state, profile)

    def replay_padded(
        self, values: Sequence[Any], profile: int, padding: EnginePadding
    ) -> list[Any] | None:
        """On unpadded inputs and then the state. None if the engine declines to run."""
        assert self.wiring
        inputs = [values[index] for index in self.wiring.inputs]
        outputs = self.engines[0].replay_padded(inputs, profile, padding)
        return outputs and [outputs[index] for index in self.wiring.outputs]

    def run_watched(
        self, values: Sequence[Any], profile: int, listener: Callable[[Engine, Shapes], None]
    ) -> list[Any]:
        """On the inputs and then the state. It holds no lock while the listener works."""
        with torch.no_grad(), autocast_disabled():
            return self._program.run([_Watched(x, listener) for x in self.engines], profile, values)

    def _run_mixed(
        self, inputs: Sequence[Any], state: Sequence[torch.Tensor], profile: int
    ) -> list[Any]:
        engines, placement = self.engines, self._placement

        def call(values: Sequence[Any]) -> list[Any]:
            return self._program.run(engines, profile, (*values, *state))

        # Engines ignore autograd and autocast, so the PyTorch ops between them must too.
        with torch.no_grad(), autocast_disabled():
            if not self._wants_graphs:
                return call(inputs)
            if self.graphs is None:
                capacity = placement.options.max_cuda_graphs
                self.graphs = ModelGraphs(engines, placement.device, capacity)
            profiles = [engine.profile_for(profile) for engine in engines]
            outputs = self.graphs.run(call, inputs, (*profiles, *[x.data_ptr() for x in state]))
        for engine, used in zip(engines, profiles, strict=True):
            engine.executor().last_profile = used  # a replay does not pass through the engines
        return outputs
