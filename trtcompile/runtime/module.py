"""`CompiledModule`: what `compile` and `load` return."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd import profiler

from trtcompile.diagnostics.report import Report
from trtcompile.errors import TrtCompileError
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO, ProfileTable
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.program import Program
from trtcompile.runtime.replay import ModelGraphs
from trtcompile.runtime.signature import Signature
from trtcompile.runtime.traced import call_while_tracing


class CompiledModule(Profiled):
    """Is called like the original model, and holds the buffers that calls change."""

    _graphs: ModelGraphs | None
    _replays: bool

    def __init__(
        self,
        signature: Signature,
        table: ProfileTable,
        program: Program,
        state: Sequence[torch.Tensor],
        engines: Sequence[Engine],
        report: Report,
        placement: Placement,
    ) -> None:
        super().__init__()
        self._signature, self._table, self._program, self._report = (
            signature,
            table,
            program,
            report,
        )
        self._engines = tuple(engines)
        self._parts = nn.ModuleList(engines)  # where `optimization_profile` finds them
        self._state = [self._adopt(*pair) for pair in zip(program.state, state, strict=True)]
        self._is_one_engine = program.is_one_engine
        self._place(placement)
        self.eval()

    @property
    def engines(self) -> list[Engine]:
        """In execution order."""
        return list(self._engines)

    @property
    def report(self) -> Report:
        """What runs where, and why."""
        placement = self._placement
        return dataclasses.replace(
            self._report, runtime=placement.runtime, runtime_reason=placement.reason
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
            outputs = self._program.code.forward(self._engines, profile, *inputs, *state)
        elif profiler._is_profiler_enabled:  # a replay does not pass through the engines
            with profiler.record_function("trtcompile::model"):
                outputs = self._run_mixed(inputs, state, profile)
        else:
            outputs = self._run_mixed(inputs, state, profile)
        return self._signature.unflatten(outputs)

    def warmup(self) -> None:
        """Prepares every profile at its optimum shape, so that no call there has to wait.

        It changes no buffer. To prepare other shapes, call the model on them.
        """
        for engine in self._engines:
            engine._warm_up()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_select": None, "_graphs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self._placement)

    def _run_mixed(
        self, inputs: Sequence[Any], state: list[torch.Tensor], profile: int
    ) -> list[Any]:
        engines, placement = self._engines, self._placement

        def call(values: Sequence[Any]) -> list[Any]:
            return self._program.code.forward(engines, profile, *values, *state)

        # Neither may reach the PyTorch ops alone: the engines would not follow.
        with torch.no_grad(), torch._C._DisableAutocast():
            if not self._replays:
                return call(inputs)
            if self._graphs is None:
                capacity = placement.options.max_cuda_graphs
                self._graphs = ModelGraphs(engines, placement.device, capacity)
            profiles = [engine._follow(profile) for engine in engines]
            outputs = self._graphs.run(call, inputs, (*profiles, *[x.data_ptr() for x in state]))
        for engine, used in zip(engines, profiles, strict=True):
            engine._load().last_profile = used  # a replay does not pass through the engines
        return outputs

    def _check_unshared(self, inputs: Sequence[Any]) -> None:
        specs = self._table.inputs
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
        """Registers a buffer under its original name, and returns where to look it up."""
        owner: nn.Module = self
        *path, leaf = name.split(".")
        for part in path:
            part += "_" * (part not in owner._modules and hasattr(owner, part))
            if part not in owner._modules:
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        leaf += "_" * hasattr(owner, leaf)
        owner.register_buffer(leaf, value)
        return owner._buffers, leaf

    def _place(self, placement: Placement) -> None:
        self._placement = placement
        self._select = self._table.selector(placement.device)
        self._graphs = None
        on_gpu = placement.runtime != "reference" and bool(self._engines)
        self._replays = on_gpu and placement.options.cuda_graphs and self._program.capturable
        for engine in self._engines:
            engine._place(placement)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Serves `.to()`, `.cuda()` and the like."""
        source = self._placement.device
        floats = {
            spec.dtype for spec in self._table.inputs if spec.dtype and spec.dtype.is_floating_point
        }
        for dtype in floats or {torch.float32}:
            if (moved := fn(torch.empty(0, dtype=dtype, device=source))).dtype != dtype:
                raise TrtCompileError(
                    f"An engine's types are fixed. Convert to {moved.dtype} before compiling."
                )
        if moved.device != source:
            self._place(Placement(moved.device, self._placement.options))
            self._program.move(source, moved.device)
            for owner, name in self._state:
                owner[name] = owner[name].to(moved.device)
        return self


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the two spans of memory meet, whatever the gaps within them."""

    def end(x: torch.Tensor) -> int:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        return x.data_ptr() + (last + 1) * x.element_size()

    return bool(a.numel() and b.numel()) and a.data_ptr() < end(b) and b.data_ptr() < end(a)
