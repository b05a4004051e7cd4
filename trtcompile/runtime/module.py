"""`CompiledModule`: what `compile` and `load` return."""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from trtcompile.artifact.artifact import Artifact, Variant
from trtcompile.artifact.report import Report
from trtcompile.errors import FrozenWeights, TrtCompileError
from trtcompile.profiles.pinning import PINS, Profiled
from trtcompile.profiles.table import AUTO, as_scalar, shapes_of
from trtcompile.runtime import traced
from trtcompile.runtime.deployment import Deployment
from trtcompile.runtime.dispatch import Route
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.given_weights import left_out, matched
from trtcompile.runtime.placement import Placement
from trtcompile.runtime.refitting import refitted, weights_of
from trtcompile.runtime.warmup import flat_calls, warm_up
from trtcompile.torch_internals import (
    constant_for_dynamo,
    is_tracing_with_fakes,
    needs_one_graph,
    own_buffers,
    pytree,
)


class CompiledModule(Profiled):
    """Is called like the original model, and holds the buffers that calls change."""

    #: Torch-TensorRT's scripts call `module()` on what they load.
    was_loaded = False
    #: Finds it for an exported program. After a refit, that loads the copy which it holds.
    export_key: str

    def __init__(self, artifact: Artifact, placement: Placement) -> None:
        super().__init__()
        self._signature, self.profile_table = artifact.signature, artifact.table
        self._serve_from(Deployment.of(artifact, placement))
        self._has_variants = len(artifact.variants) > 1 and bool(artifact.engines)
        self._state = {
            name: self._adopt(name, value.detach().clone())
            for name, value in artifact.state.items()
        }
        names = {id(buffer): name for name, buffer in self.named_buffers()}
        self._buffer_paths = [tuple(names[id(x)].split(".")) for x in self._buffers_now().values()]
        #: By their shapes and pin, the further calls that `warmup` has had. None before the first.
        self._warmed: dict[Any, tuple[Sequence[Any], int]] | None = None
        self._set_up()
        self._borrowed: dict[str, Any] = {"dtype": _float_type(artifact)}
        self.register_load_state_dict_pre_hook(_take_weights)
        self.eval()

    @property
    def artifact(self) -> Artifact:
        """The model as it is now: with its buffers' values, and the kernels compiled so far."""
        return self._serving.artifact(self._buffers_now())

    @property
    def stateless_artifact(self) -> Artifact:
        """With empty buffers, for a caller that brings its own."""
        return self._serving.artifact({name: torch.empty(0) for name in self._state})

    @property
    def outline(self) -> Artifact:
        """`artifact` without its buffers and its plans, which may have to be read from a file."""
        return self._serving.outline

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.outline.variants

    @property
    def engines(self) -> list[Engine]:
        """In execution order."""
        return list(self._serving.engines)

    @property
    def placement(self) -> Placement:
        return self._serving.placement

    @property
    def report(self) -> Report:
        """What runs where, and why."""
        return self._serving.report

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not needs_one_graph():  # outside the graph, results keep their views
                return traced.call_untraced(self.forward, args, kwargs)
            return self._forward_traced(args, kwargs)
        if is_tracing_with_fakes():
            return self._forward_traced(args, kwargs)
        inputs = self._signature.flatten(args, kwargs)
        serving = self._serving
        outputs = serving.dispatcher.run(inputs, self._pin(serving), self._buffers_now())
        return self._signature.unflatten(outputs)

    def run_flat(self, inputs: Sequence[Any], pin: int, state: Mapping[str, Any]) -> list[Any]:
        return self._serving.dispatcher.run(inputs, pin, state)

    def run_alike(self, key: Hashable, inputs: Sequence[torch.Tensor]) -> Any:
        """Runs on flat inputs, and checks and routes them only at the first call with this key.

        Calls with one key must have the same shapes, types and devices, and no overlapping inputs.
        """
        dispatcher = self._serving.dispatcher
        if (route := dispatcher.known_routes.get(key)) is None:
            route = dispatcher.known_routes[key] = dispatcher.route(inputs, AUTO)
        return self._signature.unflatten(dispatcher.follow(route, inputs, self._buffers_now()))

    def route(self, inputs: Sequence[Any], pin: int) -> Route:
        return self._serving.dispatcher.route(inputs, pin)

    def call_flat(self, inputs: Sequence[Any], state: Sequence[torch.Tensor]) -> list[Any]:
        """What a traced graph calls. `state`, if there is any, takes the place of the buffers."""
        buffers = dict(zip(self._state, state, strict=True)) if state else self._buffers_now()
        serving = self._serving
        return serving.dispatcher.run(inputs, self._pin(serving), buffers)

    def _forward_traced(self, args: Any, kwargs: Any) -> Any:
        state = [functools.reduce(getattr, path, self) for path in self._buffer_paths]
        given = zip(self.profile_table.inputs, self._signature.flatten(args, kwargs), strict=True)
        device = self.placement.device
        inputs = [x if torch.is_tensor(x) else as_scalar(spec, x, device) for spec, x in given]
        outputs = traced.call_traced(_key_to_trace(self._key), inputs, state)  # type: ignore[arg-type]
        return pytree.tree_unflatten(outputs, self._signature.output)

    def warmup(self, calls: Any = ()) -> None:
        """Prepares every bucket or optimum, and these `calls`, so that none of them has to wait.

        A call is a tuple of arguments or a dict of keywords, in which a shape may stand for a
        tensor. One shape alone stands for every input. No buffer changes.

        An engine that has not been checked on this kind of GPU is checked first. If it fails, this
        raises, and so do later calls on that profile.
        """
        flat = flat_calls(calls, self._signature, self.profile_table, self.placement.device)
        pinned = [(inputs, self._pin(self._serving)) for inputs in flat]
        with self._changing:
            warm_up(self._serving.dispatcher, pinned, self._buffers_now())
            if self.outline.weights:
                self._warmed = (self._warmed or {}) | {(shapes_of(x), n): (x, n) for x, n in pinned}

    def refit(self, weights: Any) -> None:
        """Takes new weights from a model, a state dict, or a safetensors file.

        A model must bring all of them, and the others may bring some. Each call in another thread
        sees either the old weights or the new. If this raises, nothing has changed.
        """
        with self.refitting(weights, whole=isinstance(weights, nn.Module)):
            pass

    @contextlib.contextmanager
    def refitting(self, weights: Any, *, whole: bool) -> Iterator[dict[str, torch.Tensor]]:
        """Prepares new engines beside the old, which take over unless the block raises.

        Yields the given tensors, by the names of the original model.
        """
        known = weights_of(self.outline)
        given = matched(known, weights, whole=whole)
        with self._changing:
            successor = self._successor(given)
            yield given
            # A parameter that calls write to is among the buffers.
            self._set_buffers({known.specs[name].source: x for name, x in given.items()})
            if successor:
                traced.MODULES.pop(self.export_key, None)
                self.export_key = self._new_key()
                self._serve_from(successor)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Sets the buffers, and refits a refittable model with the weights among the rest."""
        known, buffers = self.outline.weights, dict(self.named_buffers())
        if known is None or state_dict.keys() <= buffers.keys():
            return super().load_state_dict(state_dict, strict, assign)
        own = {k: x for k, x in state_dict.items() if k in buffers and k not in known.specs}
        rest = {name: x for name, x in state_dict.items() if name not in own}
        with self.refitting(rest, whole=strict) as given:
            loaded = super().load_state_dict(own, False, assign)
            self._set_buffers(given)
        return type(loaded)(left_out(known, given), [])

    def serving_stats(self) -> dict[str, Any]:
        """Counters for a server's metrics, and the bytes that the model holds."""
        return self._serving.stats(self._buffers_now())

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
        return super().__getstate__() | {"_changing": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_up()

    def _pin(self, serving: Deployment) -> int:
        pin, engines = (pins := PINS.get()).get(self, AUTO), serving.engines
        if self in pins and engines and engines[0] not in pins and serving.outline.weights:
            # A refit has replaced the engines that the block pinned. Its end undoes this too.
            PINS.set(dict.fromkeys(engines, pin) | dict(pins))
        # A pin on the engines must reach the choice between variants too.
        return engines[0].pin if pin == AUTO and self._has_variants else pin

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

    @torch.no_grad()
    def _set_buffers(self, given: Mapping[Any, torch.Tensor]) -> None:
        for name, buffer in self._buffers_now().items():
            if name in given:
                buffer.copy_(given[name])

    def _successor(self, given: Mapping[str, torch.Tensor]) -> Deployment | None:
        """None if these are the weights that it has."""
        old = self.stateless_artifact
        if (new := refitted(old, given)) is old:
            return None
        del old  # whose plans may have been read from a file
        successor = self._serving.successor(new)
        if self._warmed is not None:
            warm_up(successor.dispatcher, list(self._warmed.values()), self._buffers_now())
        return successor

    def _set_up(self) -> None:
        self._changing = threading.RLock()  # held while engines are prepared or replaced
        self._signature.fill_caches()
        self._key = self._new_key()
        self.export_key = self._new_key()

    def _new_key(self) -> str:
        traced.MODULES[key := secrets.token_hex(16)] = self
        return key

    def _serve_from(self, deployment: Deployment) -> None:
        self._parts = nn.ModuleList(deployment.engines)  # where `optimization_profile` finds them
        self._serving = deployment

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
            with self._changing:
                self._serve_from(self._serving.moved(moved.device))
                self._warmed, self._key = None, self._new_key()  # Dynamo must trace it again
                for owner, name in self._state.values():
                    owner[name] = owner[name].to(moved.device)
        return self


@constant_for_dynamo
def _key_to_trace(key: str) -> str:
    return traced.MODULES[key].export_key if torch.compiler.is_exporting() else key


def _float_type(artifact: Artifact) -> torch.dtype:
    outputs = [x for engine in artifact.engines for x in engine.spec.outputs]
    types = [x.dtype for x in artifact.table.inputs] + [x.dtype for x in outputs]
    return next((x for x in types if x and x.is_floating_point), torch.float32)


def _take_weights(
    module: CompiledModule, state_dict: dict[str, Any], prefix: str, *more: Any
) -> None:
    """From a parent's state dict too. With `strict=False`, torch would skip them in silence."""
    _metadata, _strict, missing, *_ = more
    ours = {key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)}
    buffers = dict(module.named_buffers())
    if others := [prefix + name for name in ours if name not in buffers]:
        try:
            weights_of(module.outline)
        except FrozenWeights as error:
            raise FrozenWeights(f"Cannot load {others[0]!r}. {error}") from None
        missing += [prefix + name for name in module.load_state_dict(ours, False).missing_keys]
        for key in others:
            del state_dict[key]  # which is torch's own copy
