"""`Dispatcher`: the policy above the executors. Which variant runs, how padded, and who waits."""

import collections
import math
import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from trtcompile.artifact.layouts import laid_out
from trtcompile.artifact.overlap import overlap
from trtcompile.artifact.padding import EnginePadding, Padding
from trtcompile.errors import ProfileError, TrtCompileError
from trtcompile.profiles.input import Shape
from trtcompile.profiles.table import ProfileTable, Shapes, as_scalar
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.variant import VariantRunner


@dataclass(eq=False, slots=True)
class Destination:
    """Shapes that an engine is really called with: a bucket, or a shape that is not padded."""

    runner: VariantRunner
    #: With the index of the profile among the variant's.
    call: Shapes
    is_prepared: bool = False
    calls: int = 0
    #: The input elements that its calls brought, which is fewer than it takes if they were padded.
    given_elements: int = 0


@dataclass(frozen=True, slots=True)
class Route:
    """All that follows from a call's shapes and pin."""

    destination: Destination
    padding: Padding | None
    #: The same, if the variant's one engine can do it.
    engine_padding: EnginePadding | None
    elements: int


class Routes:
    """Finds the route of a call, and keeps one destination for all calls that end up alike."""

    def __init__(self, runners: Sequence[VariantRunner]) -> None:
        self._runners = runners
        self.destinations: dict[tuple[VariantRunner, Shapes], Destination] = {}

    def find(self, declared: int, shapes: Sequence[Shape]) -> Route:
        runners = [runner for runner in self._runners if declared in runner.variant.profiles]
        for runner in runners:
            variant = runner.variant
            if variant.table.accepts(shapes, profile := variant.profiles.index(declared)):
                break
        else:
            # Conditions begin with the branches that led to a trace, so the closest tells most.
            tables = [runner.variant.table for runner in runners]
            for table in sorted(tables, key=lambda table: -table.conditions_met(shapes)):
                table.check_conditions(shapes)
            raise ProfileError(f"No trace of the model takes the shapes {_text(shapes)}.")
        call = Shapes(profile, bucket := variant.table.padded(shapes, profile))
        padding = engine_padding = None
        if bucket != tuple(shapes):
            written = variant.program.mutated_inputs
            padding = Padding(variant.table.inputs, shapes, bucket, variant.cuts, written)
            engine_padding = padding.of_engine(runner.wiring) if runner.wiring else None
        destination = self.destinations.setdefault((runner, call), Destination(runner, call))
        return Route(destination, padding, engine_padding, _elements(variant.table, shapes))


class Dispatcher:
    """Serves flat calls from any thread, and counts them."""

    def __init__(
        self, table: ProfileTable, runners: Sequence[VariantRunner], placement: Placement
    ) -> None:
        self.table, self.runners, self.placement = table, tuple(runners), placement
        self.routes = Routes(self.runners)
        self.route = table.router(placement.device, self.routes.find)
        written = {i for runner in runners for i in runner.variant.program.mutated_inputs}
        self._scalars = {i for i, x in enumerate(table.inputs) if not x.ranges[0]} - written
        self._stalls = self._earlier_replays = 0
        #: For a caller that knows which of its calls are alike, their routes by its own keys.
        self.known_routes: dict[Hashable, Route] = {}
        self._first_thread: int | None = None
        self._has_threads = False

    def run(self, inputs: Sequence[Any], pin: int, state: Mapping[str, torch.Tensor]) -> list[Any]:
        if self._scalars:
            specs, device = self.table.inputs, self.placement.device
            inputs = [
                as_scalar(specs[i], x, device) if i in self._scalars else x
                for i, x in enumerate(inputs)
            ]
        route = self.route(inputs, pin)
        if written := route.destination.runner.variant.program.mutated_inputs:
            self._check_unshared(inputs, written)
        return self.follow(route, inputs, state)

    def follow(
        self, route: Route, inputs: Sequence[Any], state: Mapping[str, torch.Tensor]
    ) -> list[Any]:
        """For inputs that are known to take this route, and to share no memory that is written."""
        destination, padding = route.destination, route.padding
        runner, profile = destination.runner, destination.call.profile
        program = runner.variant.program
        if (thread := threading.get_ident()) != self._first_thread:
            self._has_threads = self._first_thread is not None
            self._first_thread = self._first_thread or thread
        buffers = [state[name] for name in program.state] if state else ()
        outputs = None
        if route.engine_padding and destination.is_prepared:
            outputs = runner.replay_padded((*inputs, *buffers), profile, route.engine_padding)
        if outputs is None:
            padded = padding.pad(inputs) if padding else inputs
            if destination.is_prepared:
                outputs = runner.run(padded, buffers, profile)
            else:
                outputs = self._run_unprepared(destination, padded, buffers)
            if padding:
                outputs = padding.cut(inputs, padded, outputs)
        destination.calls += 1
        destination.given_elements += route.elements
        return laid_out(outputs, layouts) if (layouts := runner.variant.layouts) else outputs

    def counters(self) -> dict[str, Any]:
        by_profile = dict.fromkeys(range(len(self.table.names)), 0)
        by_bucket: collections.Counter[str] = collections.Counter()
        given = taken = 0
        for destination in list(self.routes.destinations.values()):
            variant, (profile, shapes) = destination.runner.variant, destination.call
            by_profile[variant.profiles[profile]] += destination.calls
            if specs := [i for i, spec in enumerate(variant.table.inputs) if spec.buckets]:
                by_bucket[_text(dict.fromkeys(shapes[i] for i in specs))] += destination.calls
            given += destination.given_elements
            taken += destination.calls * _elements(self.table, shapes)
        launchers: list[Any] = [x for r in self.runners for x in (r.graphs, *r.engines) if x]
        return {
            "calls": sum(by_profile.values()),
            "calls_by_profile": {self.table.names[i] or str(i): n for i, n in by_profile.items()},
            "calls_by_bucket": dict(by_bucket),
            "replays": self._earlier_replays + sum(launcher.replays for launcher in launchers),
            "stalls": self._stalls,
            "input_elements": given,
            "padding_elements": taken - given,
        }

    def succeed(self, older: "Dispatcher") -> None:
        """Before its first call, takes over the counters, and which shapes are prepared."""
        ours = dict(zip(older.runners, self.runners, strict=True))
        for (runner, call), destination in list(older.routes.destinations.items()):
            self.routes.destinations[ours[runner], call] = replace(destination, runner=ours[runner])
        counted = older.counters()
        self._stalls, self._earlier_replays = counted["stalls"], counted["replays"]

    def _run_unprepared(
        self, destination: Destination, inputs: Sequence[Any], state: Sequence[torch.Tensor]
    ) -> list[Any]:
        runner, (profile, shapes) = destination.runner, destination.call
        if self.placement.options.refuse_new_shapes:
            raise ProfileError(
                f"refuse_new_shapes is set, and the shapes {_text(shapes)} have not been prepared. "
                "Call warmup(), and pass it each shape that is no bucket and no optimum."
            )
        self._stalls += 1
        if self._has_threads:
            outputs = runner.run_watched((*inputs, *state), profile, Engine.compile_aside)
        else:
            outputs = runner.run(inputs, state, profile)
        destination.is_prepared = True
        return outputs

    def _check_unshared(self, inputs: Sequence[Any], mutated: Sequence[int]) -> None:
        specs = self.table.inputs
        storages = [x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)]
        if len(set(storages)) == len(storages):
            return  # spares a model with many caches the comparison of every pair
        for written in mutated:
            for index, other in enumerate(inputs):
                if index != written and specs[index].dtype and overlap(inputs[written], other):
                    raise TrtCompileError(
                        f"The model writes to input {specs[written].name!r}, which shares memory "
                        f"with input {specs[index].name!r}. Pass a clone of one of them."
                    )


def _elements(table: ProfileTable, shapes: Sequence[Shape]) -> int:
    return sum(math.prod(shape) for x, shape in zip(table.inputs, shapes, strict=True) if x.dtype)


def _text(shapes: Any) -> str:
    return ", ".join("x".join(map(str, shape)) or "()" for shape in shapes)
