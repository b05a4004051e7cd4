"""Prepares a model's optima and buckets, and the further calls that the user names."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from trtcompile.artifact.signature import Signature
from trtcompile.errors import Mismatch, ProfileError, TrtCompileError
from trtcompile.profiles.examples import zeros
from trtcompile.profiles.pinning import PINS
from trtcompile.profiles.table import AUTO, ProfileTable, Shapes
from trtcompile.runtime.bars import shown
from trtcompile.runtime.dispatch import Dispatcher, Route
from trtcompile.runtime.engine import Engine
from trtcompile.torch_internals import pytree

_PHASE = "Warming up"


def flat_calls(
    given: Any, signature: Signature, table: ProfileTable, device: torch.device
) -> list[list[Any]]:
    """The flat inputs of each call among `given`, which may also be one call."""
    if isinstance(given, torch.Tensor | Mapping) or _is_shape(given):
        given = [given]
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise TrtCompileError(f"warmup() takes a list of calls or shapes, not {given!r}.")
    given = list(given)
    try:
        return [_flat_call(call, signature, table, device) for call in given]
    except TrtCompileError as error:
        try:
            return [_flat_call(given, signature, table, device)]
        except TrtCompileError:
            raise error from None


def _flat_call(
    call: Any, signature: Signature, table: ProfileTable, device: torch.device
) -> list[Any]:
    """A call is a dict of keywords, a tuple of arguments, or the only argument.

    A shape may stand for a tensor, and one shape alone stands for every input.
    """
    if _is_shape(call):
        leaves: Sequence[Any] = [call] * len(table.inputs)
    elif isinstance(call, Mapping):
        leaves = signature.flatten((), call)
    else:
        leaves = signature.flatten(call if isinstance(call, list | tuple) else [call], {})
    return [
        torch.zeros(x, dtype=spec.dtype, device=device) if spec.dtype and _is_shape(x) else x
        for spec, x in zip(table.inputs, leaves, strict=True)
    ]


def _is_shape(value: Any) -> bool:
    is_sequence = isinstance(value, list | tuple) and len(value) > 0
    return is_sequence and all(type(size) is int and size >= 0 for size in value)


def warm_up(
    dispatcher: Dispatcher, calls: Sequence[tuple[Sequence[Any], int]], state: Mapping[str, Any]
) -> None:
    """Each call is flat inputs and a pin. This changes no input, buffer or active profile."""
    given = [(dispatcher.route(inputs, pin), inputs) for inputs, pin in calls]
    engines = [engine for runner in dispatcher.runners for engine in runner.engines]
    with contextlib.ExitStack() as stack:
        stack.callback(PINS.reset, PINS.set(dict.fromkeys(engines, AUTO)))
        bars, mismatches = stack.enter_context(shown()), []
        bars.report("start", _PHASE, sum(len(engine.optima) + len(given) for engine in engines))
        advance = functools.partial(bars.advance, _PHASE)
        for engine in engines:
            executor = engine.executor()
            stack.callback(setattr, executor, "last_profile", executor.last_profile)
            try:
                engine.check_once()
            except Mismatch as mismatch:
                mismatches.append(mismatch)
            engine.warm_up(engine.optima, advance)
        if mismatches:
            for runner in dispatcher.runners:
                runner.graphs = None  # their replays would not pass through the engines
            raise mismatches[0]
        _prepare_routes(dispatcher, given, state, advance)


def _prepare_routes(
    dispatcher: Dispatcher,
    given: Sequence[tuple[Route, Sequence[Any]]],
    state: Mapping[str, Any],
    advance: Callable[[], None],
) -> None:
    """What engines alone do not cover: whole-model graphs, Inductor, padding, and given calls."""
    table, device = dispatcher.table, dispatcher.placement.device
    own = _own_routes(dispatcher)
    if dispatcher.placement.runtime != "reference":
        for runner in dispatcher.runners:
            routed = [call for call in given if call[0].destination.runner is runner]
            for engine in runner.engines:
                engine.warm_up([_reaching(engine, *call, state) for call in routed], advance)
        for route, shapes in own:
            runner = route.destination.runner
            program = runner.variant.program
            adds_work = route.padding or not runner.is_one_engine
            is_safe = runner.is_one_engine or program.takes_any_values or program.uses_inductor
            if adds_work and is_safe and not program.state:
                _rehearse(route, zeros(table, shapes, device), state)
        for route, inputs in given:
            _rehearse(route, inputs, state)
    for route, _ in (*own, *given):
        route.destination.is_prepared = True


def _own_routes(dispatcher: Dispatcher) -> list[tuple[Route, Any]]:
    """Each bucket or optimum, and a padded call, so that torch loads its kernels for that."""
    found = []
    for variant in (runner.variant for runner in dispatcher.runners):
        calls = [*variant.prepared]
        for profile in range(len(variant.profiles)):
            calls.append(Shapes(profile, tuple(variant.table.corner(profile, "min"))))
        for number, (profile, shapes) in enumerate(calls):
            with contextlib.suppress(ProfileError):  # a corner may break a condition
                route = dispatcher.routes.find(variant.profiles[profile], shapes)
                is_bucket = route.padding and route.destination.call in variant.prepared
                if number < len(variant.prepared) or is_bucket:
                    found.append((route, shapes))
    return found


def _copies(route: Route, inputs: Sequence[Any], state: Mapping[str, Any]) -> tuple[Any, Any]:
    buffers = [state[name] for name in route.destination.runner.variant.program.state]
    return pytree.tree_map_only(torch.Tensor, torch.clone, (list(inputs), buffers))


def _rehearse(route: Route, inputs: Sequence[Any], state: Mapping[str, Any]) -> None:
    destination, padding = route.destination, route.padding
    for _ in range(2):  # the second call captures the CUDA graph
        copies, buffers = _copies(route, inputs, state)
        padded = padding.pad(copies) if padding else copies
        outputs = destination.runner.run(padded, buffers, destination.call.profile)
        if padding:
            padding.cut(copies, padded, outputs)


class _Reached(Exception):
    """Ends a run before the engine whose input shapes were wanted."""


def _reaching(
    engine: Engine, route: Route, inputs: Sequence[Any], state: Mapping[str, Any]
) -> Shapes:
    """The shapes with which this call reaches the engine."""

    def stop(reached: Engine, call: Shapes) -> None:
        if reached is engine:
            raise _Reached(call)

    copies, buffers = _copies(route, inputs, state)
    values = (*(route.padding.pad(copies) if route.padding else copies), *buffers)
    try:
        route.destination.runner.run_watched(values, route.destination.call.profile, stop)
    except _Reached as reached:
        return reached.args[0]
    raise TrtCompileError(f"The program never runs {engine.spec.name}.")
