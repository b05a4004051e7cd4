"""`CompiledModule`: what `compile` and `load` return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler

from trtcompile.artifact.artifact import Artifact
from trtcompile.artifact.overlap import overlap
from trtcompile.artifact.report import Report
from trtcompile.errors import FrozenWeights, Mismatch, TrtCompileError
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.model_graphs import ModelGraphs
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.traced import call_while_tracing
from trtcompile.torch_internals import autocast_disabled, is_profiling, own_buffers


class CompiledModule(Profiled):
    """Is called like the original model, and holds the buffers that calls change."""

    _graphs: ModelGraphs | None
    _replays: bool
    placement: Placement

    def __init__(self, artifact: Artifact, placement: Placement) -> None:
        super().__init__()
        # The engines and the buffers change with use, so they are kept apart from the rest.
        self._artifact = dataclasses.replace(artifact, engines=(), state=())
        self._signature, self._program = artifact.signature, artifact.program
        self.profile_table = artifact.table
        self._engines = tuple(Engine(engine, placement) for engine in artifact.engines)
        self.placement = placement
        self._parts = nn.ModuleList(self._engines)  # where `optimization_profile` finds them
        state = zip(artifact.program.state, artifact.state, strict=True)
        self._state = [self._adopt(name, value.detach().clone()) for name, value in state]
        self._is_one_engine = artifact.program.is_one_engine
        self._place(placement)
        self.register_load_state_dict_pre_hook(_refuse_weights)
        self.eval()

    @property
    def artifact(self) -> Artifact:
        """The model as it is now: with its buffers' values, and the kernels compiled so far."""
        return dataclasses.replace(
            self._artifact,
            engines=tuple(engine.artifact for engine in self._engines),
            state=tuple(owner[name] for owner, name in self._state),
            options=self.placement.options,
        )

    @property
    def engines(self) -> list[Engine]:
        """In execution order."""
        return list(self._engines)

    @property
    def report(self) -> Report:
        """What runs where, and why."""
        report, placement = self._artifact.report, self.placement
        checked_on = {engine.spec.name: engine.checked_on for engine in self._engines}
        engines = (
            dataclasses.replace(x, checked_on=checked_on.get(x.name, "")) for x in report.engines
        )
        return dataclasses.replace(
            report, engines=(*engines,), runtime=placement.runtime, runtime_reason=placement.reason
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_while_tracing(self.forward, args, kwargs)
        inputs = self._signature.flatten(args, kwargs)
        profile = self._select(inputs, PINS.get().get(self, AUTO))
        state = [owner[name] for owner, name in self._state]
        if self._program.mutated_inputs:
            self._check_unshared(inputs)
        if self._is_one_engine:
            outputs = self._program.run(self._engines, profile, (*inputs, *state))
        elif is_profiling():  # a replay does not pass through the engines
            with profiler.record_function("trtcompile::model"):
                outputs = self._run_mixed(inputs, state, profile)
        else:
            outputs = self._run_mixed(inputs, state, profile)
        return self._signature.unflatten(outputs)

    def warmup(self) -> None:
        """Prepares every profile at its optimum shape, so that no call there has to wait.

        It changes no buffer. To prepare other shapes, call the model on them. An engine that has
        not been checked on this kind of GPU is checked first. If it fails, this raises, and so do
        later calls on that profile.
        """
        mismatches = []
        for engine in self._engines:
            try:
                engine.warm_up()
            except Mismatch as mismatch:
                mismatches.append(mismatch)
                self._graphs = None  # their replays would not pass through the engine
        if mismatches:
            raise mismatches[0]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_select": None, "_graphs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self.placement)

    def _run_mixed(
        self, inputs: Sequence[Any], state: list[torch.Tensor], profile: int
    ) -> list[Any]:
        engines, placement = self._engines, self.placement

        def call(values: Sequence[Any]) -> list[Any]:
            return self._program.run(engines, profile, (*values, *state))

        # Engines ignore autograd and autocast, so the PyTorch ops between them must too.
        with torch.no_grad(), autocast_disabled():
            if not self._replays:
                return call(inputs)
            if self._graphs is None:
                capacity = placement.options.max_cuda_graphs
                self._graphs = ModelGraphs(engines, placement.device, capacity)
            profiles = [engine.profile_for(profile) for engine in engines]
            outputs = self._graphs.run(call, inputs, (*profiles, *[x.data_ptr() for x in state]))
        for engine, used in zip(engines, profiles, strict=True):
            engine.executor().last_profile = used  # a replay does not pass through the engines
        return outputs

    def _check_unshared(self, inputs: Sequence[Any]) -> None:
        specs = self.profile_table.inputs
        storages = [x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)]
        if len(set(storages)) == len(storages):
            return  # spares a model with many caches the comparison of every pair
        for written in self._program.mutated_inputs:
            for index, other in enumerate(inputs):
                if index != written and specs[index].dtype and overlap(inputs[written], other):
                    raise TrtCompileError(
                        f"The model writes to input {specs[written].name!r}, which shares memory "
                        f"with input {specs[index].name!r}. Pass a clone of one of them."
                    )

    def _adopt(self, name: str, value: torch.Tensor) -> tuple[dict[str, Any], str]:
        """Registers a buffer under its original name, and returns where to look it up.

        A name that an attribute of this class has, such as `report`, gets a trailing underscore.
        """
        owner: nn.Module = self
        *path, leaf = name.split(".")
        for part in path:
            children = dict(owner.named_children())
            if part not in children and hasattr(owner, part):
                part += "_"
            if part not in children:
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        if hasattr(owner, leaf):
            leaf += "_"
        owner.register_buffer(leaf, value)
        return own_buffers(owner), leaf

    def _place(self, placement: Placement) -> None:
        self.placement = placement
        self._select = self.profile_table.selector(placement.device)
        self._graphs = None
        on_gpu = placement.runtime != "reference" and bool(self._engines)
        self._replays = on_gpu and placement.options.cuda_graphs and self._program.capturable
        for engine in self._engines:
            engine.place(placement)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Serves `.to()`, `.cuda()` and the like."""
        source = self.placement.device
        floats = {
            spec.dtype
            for spec in self.profile_table.inputs
            if spec.dtype and spec.dtype.is_floating_point
        }
        for dtype in floats or {torch.float32}:
            if (moved := fn(torch.empty(0, dtype=dtype, device=source))).dtype != dtype:
                raise TrtCompileError(
                    f"An engine's types are fixed. Convert to {moved.dtype} before compiling."
                )
        if moved.device != source:
            self._place(Placement(moved.device, self.placement.options))
            self._artifact = self._artifact.to(self.placement.device)
            self._program = self._artifact.program
            for owner, name in self._state:
                owner[name] = owner[name].to(moved.device)
        return self


def _refuse_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """With `strict=False`, torch would skip them in silence."""
    buffers = {prefix + name for name, _ in module.named_buffers()}
    if others := [key for key in state_dict if key.startswith(prefix) and key not in buffers]:
        raise FrozenWeights(
            f"Cannot load {others[0]!r}: a compiled model's weights are frozen into its engines. "
            "Load them into the original model, and compile that again."
        )
