"""`Deployment`: an artifact in service on one device, with one set of weights."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trtcompile.artifact.artifact import Artifact, EngineArtifact
from trtcompile.artifact.report import Report
from trtcompile.runtime.dispatch import Dispatcher
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.variant import VariantRunner


class Deployment:
    """All that a refit replaces. Whoever holds one sees either the old weights or the new."""

    def __init__(self, outline: Artifact, engines: Sequence[Engine], placement: Placement) -> None:
        #: The artifact without its plans and buffers, which change with use.
        self.outline = outline
        self.engines, self.placement = tuple(engines), placement
        for engine in engines:
            engine.place(placement)
        remaining = iter(engines)
        runners = [
            VariantRunner(x, list(itertools.islice(remaining, len(x.engines))), placement)
            for x in outline.variants
        ]
        self.dispatcher = Dispatcher(outline.table, runners, placement)

    @classmethod
    def of(cls, artifact: Artifact, placement: Placement) -> "Deployment":
        total, names = sum(len(x.plan) for x in artifact.engines) or 1, artifact.table.names
        engines = [
            Engine(engine, placement, names, variant.profiles, len(engine.plan) / total)
            for variant in artifact.variants
            for engine in variant.engines
        ]
        stubs = (EngineArtifact(engine.spec, b"") for engine in artifact.engines)
        return cls(dataclasses.replace(artifact.with_engines(stubs), state={}), engines, placement)

    def __reduce__(self) -> tuple[Any, ...]:
        return Deployment, (self.outline, self.engines, self.placement)

    def artifact(self, state: Mapping[str, torch.Tensor]) -> Artifact:
        """With the kernels that have been compiled so far."""
        whole = self.outline.with_engines(engine.artifact for engine in self.engines)
        return dataclasses.replace(whole, state=state, options=self.placement.options)

    def moved(self, device: torch.device) -> "Deployment":
        """It takes over the engines."""
        placement = Placement(device, self.placement.options)
        return Deployment(self.outline.to(placement.device), self.engines, placement)

    def successor(self, artifact: Artifact) -> "Deployment":
        """For the same model with other weights. Its engines are loaded, and have our settings."""
        new = Deployment.of(artifact, Placement(self.placement.device, self.placement.options))
        for engine, older in zip(new.engines, self.engines, strict=True):
            engine.succeed(older)
            if new.placement.runtime != "reference":
                engine.executor()
        new.dispatcher.succeed(self.dispatcher)
        return new

    @property
    def report(self) -> Report:
        report, placement = self.outline.report, self.placement
        checked_on = {engine.spec.name: engine.checked_on for engine in self.engines}
        engines = (
            dataclasses.replace(x, checked_on=checked_on.get(x.name, "")) for x in report.engines
        )
        inputs = [spec.name for spec in self.outline.table.inputs]
        programs = (variant.program for variant in self.outline.variants)
        copied = dict.fromkeys([*inputs, *x.state][i] for x in programs for i in x.copied)
        report = dataclasses.replace(report, copied=(*copied,))
        return dataclasses.replace(
            report, engines=(*engines,), runtime=placement.runtime, runtime_reason=placement.reason
        )

    def stats(self, state: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        memory = collections.Counter({"engines": 0, "scratch": self.placement.scratch_bytes})
        for engine in self.engines:
            memory.update(engine.memory)
        constants = (x for variant in self.outline.variants for x in variant.program.code.buffers())
        memory["tensors"] = sum(x.nbytes for x in (*constants, *state.values()))
        if weights := self.outline.weights:
            memory["host"] += sum(x.nbytes for x in weights.values.values())
        kinds = ("engines", "scratch", "tensors", "host")
        return self.dispatcher.counters() | {"bytes": {kind: memory[kind] for kind in kinds}}
