"""Compiles one Dynamo graph for one set of weights and profiles, and calls the result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from trtcompile.artifact.choices import Choices
from trtcompile.frontend.compile import compile_declared
from trtcompile.frontend.declaration import Declaration
from trtcompile.frontend.dynamo.capture import Capture
from trtcompile.frontend.dynamo.ranges import Ranges, SizeRanges
from trtcompile.frontend.dynamo.weights import picker
from trtcompile.options import Options
from trtcompile.profiles.pinning import PINS
from trtcompile.profiles.table import AUTO, InputSpec
from trtcompile.runtime.placement import Placement


class Build:
    """A compiled module, and the mapping from the graph's arguments to its inputs."""

    def __init__(
        self,
        capture: Capture,
        ranges: Ranges,
        weights: Sequence[int],
        values: Sequence[Any],
        options: Options,
    ) -> None:
        self.by_profile = ranges.by_profile(values)
        distinct: list[SizeRanges] = []  # a static graph, for one, narrows all profiles to the same
        for sizes in self.by_profile.values():
            if sizes not in distinct:
                distinct.append(sizes)
        #: The module's profile for each declared one that can reach this graph.
        self.profiles = {
            declared: distinct.index(sizes) for declared, sizes in self.by_profile.items()
        }

        inputs = [index for index in capture.arguments if index not in weights]
        specs = {}
        for index in inputs:
            name, dtype, _ = capture.arguments[index]
            shapes = tuple(ranges.shape(index, sizes) for sizes in distinct)
            specs[name] = InputSpec(name, dtype, shapes, capture.buckets(index))
        self._inputs, self._device = picker(inputs), capture.device
        self._floats = [inputs.index(index) for index in capture.floats]
        self.module = compile_declared(
            capture.module(inputs, {index: values[index] for index in weights}),
            Declaration(tuple(specs), {}, specs, len(specs)),
            Placement(capture.device, dataclasses.replace(options, auto_select_profiles=True)),
            Choices(),
            strict=False,  # what a guard excludes, Dynamo sends to another graph
            calibration_calls=[self._operands(values)],
        )
        if self.module.profile_table.has_buckets and not options.dryrun:
            self.module.warmup()  # the user has no handle on this module to do so
        program = self.module.variants[-1].program
        #: The weights that the graph turned out to write to.
        self.state = {i for i in weights if capture.arguments[i].name in program.state}
        written = [inputs[position] for position in program.mutated_inputs]
        self.writes = bool(written)
        self._written = picker(written)

    def _operands(self, values: Sequence[Any]) -> Sequence[Any]:
        inputs = self._inputs(values)
        if self._floats:
            inputs = list(inputs)
            for i in self._floats:  # a copy to the GPU would wait for it
                inputs[i] = torch.full((), inputs[i].item(), dtype=torch.float, device=self._device)
        return inputs

    def run(self, values: Sequence[Any], pin: int) -> Any:
        inputs = self._operands(values)
        if pin == AUTO:
            outputs = self.module.forward(*inputs)
        else:
            token = PINS.set({self.module: self.profiles[pin]} | dict(PINS.get()))
            try:
                outputs = self.module.forward(*inputs)
            finally:
                PINS.reset(token)
        if self.writes:
            # An engine writes behind torch's back, and another graph may have frozen these.
            torch.autograd.graph.increment_version(self._written(values))
        return outputs
