"""`CompiledModule`: what `compile` and `load` return."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trtcompile.artifact.artifact import Artifact, EngineArtifact, Variant
from trtcompile.artifact.report import Report
from trtcompile.errors import FrozenWeights, TrtCompileError
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO, as_scalar, shapes_of
from trtcompile.runtime import traced
from trtcompile.runtime.dispatch import Dispatcher
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.given_weights import matched, read
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.refitting import refitted, weights_of
from trtcompile.runtime.variant import VariantRunner
from trtcompile.runtime.warmup import flat_calls, warm_up
from trtcompile.torch_internals import is_tracing_with_fakes, needs_one_graph, own_buffers, pytree


class CompiledModule(Profiled):
    """Is called like the original model, and holds the buffers that calls change."""

    placement: Placement
    #: Torch-TensorRT's scripts call `module()` on what they load.
    was_loaded = False

    def __init__(self, artifact: Artifact, placement: Placement) -> None:
        super().__init__()
        self._signature, self.profile_table = artifact.signature, artifact.table
        self._artifact, self._engines = _without_plans(artifact), _engines_of(artifact, placement)
        self.placement = placement
        self._parts = nn.ModuleList(self._engines)  # where `optimization_profile` finds them
        self._has_variants = len(artifact.variants) > 1 and bool(self._engines)
        self._state = {
            name: self._adopt(name, value.detach().clone())
            for name, value in artifact.state.items()
        }
        names = {id(buffer): name for name, buffer in self.named_buffers()}
        self._buffer_paths = [tuple(names[id(x)].split(".")) for x in self._buffers_now().values()]
        #: By their shapes and pin, the further calls that `warmup` has had. None before the first.
        self._warmed: dict[Any, tuple[Sequence[Any], int]] | None = None
        self._place(placement)
        self._borrowed: dict[str, Any] = {"dtype": _float_type(artifact)}
        self.register_load_state_dict_pre_hook(_take_weights)
        self.eval()

    @property
    def artifact(self) -> Artifact:
        """The model as it is now: with its buffers' values, and the kernels compiled so far."""
        artifact = self._artifact.with_engines(engine.artifact for engine in self._engines)
        return dataclasses.replace(
            artifact, state=self._buffers_now(), options=self.placement.options
        )

    @property
    def stateless_artifact(self) -> Artifact:
        """With empty buffers, for a caller that brings its own."""
        artifact = self._artifact.with_engines(engine.artifact for engine in self._engines)
        state = {name: torch.empty(0) for name in self._state}
        return dataclasses.replace(artifact, state=state, options=self.placement.options)

    @property
    def variants(self) -> tuple[Variant, ...]:
        """Those of `artifact` without their plans, which may have to be read from a file."""
        return self._artifact.variants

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
        inputs = [spec.name for spec in self.profile_table.inputs]
        programs = (variant.program for variant in self.variants)
        copied = dict.fromkeys([*inputs, *x.state][i] for x in programs for i in x.copied)
        report = dataclasses.replace(report, copied=(*copied,))
        return dataclasses.replace(
            report, engines=(*engines,), runtime=placement.runtime, runtime_reason=placement.reason
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not needs_one_graph():  # outside the graph, results keep their views
                return traced.call_untraced(self.forward, args, kwargs)
            return self._forward_traced(args, kwargs)
        if is_tracing_with_fakes():
            return self._forward_traced(args, kwargs)
        inputs = self._signature.flatten(args, kwargs)
        return self._signature.unflatten(self.run_flat(inputs, self._pin(), self._buffers_now()))

    def call_flat(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> list[Any]:
        """What a traced graph calls. `state`, if there is any, takes the place of the buffers."""
        buffers = dict(zip(self._state, state, strict=True)) if state else self._buffers_now()
        return self.run_flat(inputs, self._pin(), buffers)

    def _forward_traced(self, args: Any, kwargs: Any) -> Any:
        state = [functools.reduce(getattr, path, self) for path in self._buffer_paths]
        given = zip(self.profile_table.inputs, self._signature.flatten(args, kwargs), strict=True)
        device = self.placement.device
        inputs = [x if torch.is_tensor(x) else as_scalar(spec, x, device) for spec, x in given]
        outputs = traced.call_traced(self._key, inputs, state)  # type: ignore[arg-type]
        return pytree.tree_unflatten(outputs, self._signature.output)

    def warmup(self, calls: Any = ()) -> None:
        """Prepares every bucket or optimum, and these `calls`, so that none of them has to wait.

        A call is a tuple of arguments or a dict of keywords, in which a shape may stand for a
        tensor. One shape alone stands for every input. No buffer changes.

        An engine that has not been checked on this kind of GPU is checked first. If it fails, this
        raises, and so do later calls on that profile.
        """
        flat = flat_calls(calls, self._signature, self.profile_table, self.placement.device)
        pinned = [(inputs, self._pin()) for inputs in flat]
        with self._changing:
            warm_up(self._dispatcher, pinned, self._buffers_now())
            if self._artifact.weights:
                self._warmed = (self._warmed or {}) | {(shapes_of(x), n): (x, n) for x, n in pinned}

    def refit(self, weights: Any) -> None:
        """Takes new weights from a model, a state dict, or a safetensors file.

        A model must bring all of them, and the others may bring some. Each call in another thread
        sees either the old weights or the new. If this raises, nothing has changed.
        """
        with self.refitting(weights, whole=isinstance(weights, nn.Module)):
            pass

    @contextlib.contextmanager
    def refitting(self, weights: Any, *, whole: bool) -> Iterator[None]:
        """Prepares new engines beside the old, which take over unless the block raises."""
        known = weights_of(self._artifact)
        given = matched(known, read(weights, known.specs), whole=whole)
        with self._changing:
            old = self.stateless_artifact
            if (new := refitted(old, given)) is old:
                yield
                return
            placement = Placement(self.placement.device, self.placement.options)
            engines = _engines_of(new, placement)
            for engine, older in zip(engines, self._engines, strict=True):
                engine.succeed(older)
                if placement.runtime != "reference":
                    engine.executor()
            dispatcher = _dispatcher(new := _without_plans(new), engines, placement)
            dispatcher.succeed(self._dispatcher)
            del old
            if self._warmed is not None:
                warm_up(dispatcher, list(self._warmed.values()), self._buffers_now())
            yield
            self._artifact, self._engines, self._parts = new, engines, nn.ModuleList(engines)
            self._serve_from(dispatcher)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Sets the buffers, and refits a refittable model with the weights among the rest."""
        buffers = dict(self.named_buffers())
        weights = {name: x for name, x in state_dict.items() if name not in buffers}
        if not weights or self._artifact.weights is None:
            return super().load_state_dict(state_dict, strict, assign)
        own = {name: state_dict[name] for name in buffers.keys() & state_dict.keys()}
        with self.refitting(weights, whole=strict):
            loaded = super().load_state_dict(own, False, assign)
        return type(loaded)([], [])

    def serving_stats(self) -> dict[str, Any]:
        """Counters for a server's metrics, and the bytes that the model holds."""
        memory = collections.Counter({"engines": 0, "scratch": self.placement.scratch_bytes})
        for engine in self._engines:
            memory.update(engine.memory)
        constants = (
            x for variant in self._artifact.variants for x in variant.program.code.buffers()
        )
        memory["tensors"] = sum(x.nbytes for x in (*constants, *self._buffers_now().values()))
        if weights := self._artifact.weights:
            memory["host"] += sum(x.nbytes for x in weights.values.values())
        kinds = ("engines", "scratch", "tensors", "host")
        return self._dispatcher.counters() | {"bytes": {kind: memory[kind] for kind in kinds}}

    def stand_in_for(self, attributes: Mapping[str, Any]) -> None:
        """Answers with these where it has no attribute, buffer or part of that name."""
        self._borrowed |= attributes

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if (borrowed := vars(self).get("_borrowed")) is None:
                raise
            if name == "device":
                return self.placement.device
            if name == "module" and self.was_loaded:
                return lambda: self
            if name not in borrowed:
                raise
            return borrowed[name]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(
            ("_dispatcher", "run_flat", "route", "_changing")
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._place(self.placement)

    def _pin(self) -> int:
        pin = PINS.get().get(self, AUTO)
        # A pin on the engines must reach the choice between variants too.
        return self._engines[0].pin if pin == AUTO and self._has_variants else pin

    def _buffers_now(self) -> dict[str, torch.Tensor]:
        return {name: owner[key] for name, (owner, key) in self._state.items()}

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
        self._changing = threading.RLock()  # held while engines are prepared or replaced
        self._signature.fill_caches()
        for engine in self._engines:
            engine.place(placement)
        self._serve_from(_dispatcher(self._artifact, self._engines, placement))

    def _serve_from(self, dispatcher: Dispatcher) -> None:
        """A call reads `run_flat` once, and so runs wholly on one dispatcher's engines."""
        self._dispatcher, self.placement = dispatcher, dispatcher.placement
        self._key = secrets.token_hex(16)
        traced.MODULES[self._key] = self
        #: `(inputs, pin, state)` gives the flat outputs.
        self.run_flat = self._dispatcher.run
        #: `(inputs, pin)` gives the `Route` of such a call.
        self.route = self._dispatcher.route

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
            placement = Placement(moved.device, self.placement.options)
            self._artifact, self._warmed = self._artifact.to(placement.device), None
            self._place(placement)
            for owner, name in self._state.values():
                owner[name] = owner[name].to(moved.device)
        return self


def _without_plans(artifact: Artifact) -> Artifact:
    """The engines and the buffers change with use, so a module keeps them apart from the rest."""
    stubs = (EngineArtifact(engine.spec, b"") for engine in artifact.engines)
    return dataclasses.replace(artifact.with_engines(stubs), state={})


def _engines_of(artifact: Artifact, placement: Placement) -> tuple[Engine, ...]:
    total = sum(len(engine.plan) for engine in artifact.engines) or 1
    return tuple(
        Engine(engine, placement, artifact.table.names, variant.profiles, len(engine.plan) / total)
        for variant in artifact.variants
        for engine in variant.engines
    )


def _dispatcher(artifact: Artifact, engines: Sequence[Engine], placement: Placement) -> Dispatcher:
    remaining = iter(engines)
    runners = [
        VariantRunner(variant, list(itertools.islice(remaining, len(variant.engines))), placement)
        for variant in artifact.variants
    ]
    return Dispatcher(artifact.table, runners, placement)


def _float_type(artifact: Artifact) -> torch.dtype:
    outputs = [x for engine in artifact.engines for x in engine.spec.outputs]
    types = [x.dtype for x in artifact.table.inputs] + [x.dtype for x in outputs]
    return next((x for x in types if x and x.is_floating_point), torch.float32)


def _take_weights(module: CompiledModule, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """From a parent's state dict too. With `strict=False`, torch would skip them in silence."""
    buffers = {prefix + name for name, _ in module.named_buffers()}
    if others := [key for key in state_dict if key.startswith(prefix) and key not in buffers]:
        try:
            module.refit({key.removeprefix(prefix): state_dict[key] for key in others})
        except FrozenWeights as error:
            raise FrozenWeights(f"Cannot load {others[0]!r}. {error}") from None
        for key in others:
            del state_dict[key]  # which is torch's own copy
