"""Serves the calls of one Dynamo graph: from its engines, by building them, or in PyTorch."""

import logging
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from trtcompile.errors import (
    HarmfulPadding,
    Mismatch,
    OutOfRangeError,
    TensorRTError,
    TrtCompileError,
    TrtCompileWarning,
)
from trtcompile.frontend.compile import checked_target
from trtcompile.frontend.dynamo.build import Build
from trtcompile.frontend.dynamo.capture import Capture, shape_of
from trtcompile.frontend.dynamo.gradients import Gradients
from trtcompile.frontend.dynamo.ranges import Ranges
from trtcompile.frontend.dynamo.request import Request
from trtcompile.frontend.dynamo.weights import WeightCache
from trtcompile.profiles.table import AUTO
from trtcompile.runtime.placement import Placement
from trtcompile.torch_internals import compile_lock

log = logging.getLogger(__package__)

_NEEDS_GRADIENTS = (
    "The call needs gradients, which engines do not compute. "
    "Make it under torch.no_grad() or torch.inference_mode()."
)
#: Lets Python's filters show a warning once, however many graphs a function yields.
_WARNED: dict[Any, Any] = {}
#: Those whose builds a wider graph may free.
_REPLACEABLE: "weakref.WeakSet[Runner]" = weakref.WeakSet()


class Runner:
    """What Dynamo calls for one graph. It keeps a build for each set of weights that it meets."""

    def __init__(self, module: fx.GraphModule, values: Sequence[Any], request: Request) -> None:
        name, self._line = request.callee()
        self._name = f"a graph of {name}"
        self._request = request
        self._capture = capture = Capture(module, values, request.specs_by_id())
        self._ranges, self._gradients = Ranges(capture), Gradients(module, values)
        self._cache: WeightCache[Build] = WeightCache(
            [] if capture.why_unsupported else capture.weights, values
        )
        self._why_in_torch = capture.why_unsupported
        self._has_built = False
        self._has_warned: set[str] = set()
        self._was_replaced = False
        if not self._why_in_torch:
            # Options that cannot be met are an error, where a failed build is only a warning.
            checked_target(Placement(capture.device, request.options))

    def run(self, *values: Any) -> Any:
        gradients = self._gradients
        if gradients.enabled and gradients.needed(values):
            return self._run_in_torch(values, _NEEDS_GRADIENTS)
        outputs = self._run_as_before(values)
        if outputs is None:
            outputs = self._run_anew(values)
        if gradients.mode_left is not None:
            torch.set_grad_enabled(gradients.mode_left)
        return outputs

    def _run_as_before(self, values: Sequence[Any]) -> Any:
        """The outputs, or None unless an earlier build serves this call."""
        cache = self._cache
        if (entry := cache.guess(values)) is None:
            return None
        build, pin = entry.built, self._pin()
        if pin != AUTO and pin not in build.profiles:
            return None
        try:
            if build.writes:
                return build.run(values, pin) if cache.confirm(entry, values) else None
            # Checking hundreds of weights is free while the GPU works.
            outputs = build.run(values, pin)
            return outputs if cache.confirm(entry, values) else None
        except OutOfRangeError:
            if cache.confirm(entry, values):
                raise
            return None  # the index may have come from weights that have changed since
        except TensorRTError:
            raise
        except TrtCompileError:  # the inputs were turned down, and nothing has run
            return None

    def _run_anew(self, values: Sequence[Any]) -> Any:
        if self._why_in_torch:
            return self._run_in_torch(values, self._why_in_torch)
        self._request.check(self._request.pin())
        with compile_lock:  # tracing is not safe in several threads at once
            build = self._prepare(values)
        if build is None:
            return self._run_in_torch(values, self._why_in_torch)
        try:
            return build.run(values, self._pin())
        except (OutOfRangeError, TensorRTError):
            raise
        except TrtCompileError as error:
            return self._run_in_torch(values, f"Its engines cannot take some calls: {error}")

    def _pin(self) -> int:
        return self._request.pin() if self._ranges.declared else AUTO

    def _prepare(self, values: Sequence[Any]) -> Build | None:
        """A build for these weights and sizes, or None if there can be none."""
        entry = self._cache.find(values)
        if entry and self._covers(entry.built.by_profile, values):
            return entry.built
        self._ranges.grow(values)
        if not self._covers(self._ranges.by_profile(values), values):
            # The call fits its declaration, so this graph also serves tensors that have none.
            self._ranges.declared = []
            self._cache = WeightCache(self._cache.indices, values)
            self._ranges.grow(values)
        options, modules = self._request.options, list(self._request.modules())
        stale = None if entry else self._cache.take_stale(values, next(iter(modules), None))
        state = self._cache.mutated_buffers(values)
        if stale and options.refittable and not state and self._refit(stale, values):
            self._cache.add(stale, values, modules, is_refittable=True)
            return stale
        del stale  # frees its engines before new ones need the memory
        self._announce(values, outgrown=entry is not None)
        for runner in list(_REPLACEABLE):
            runner.give_way(self._capture, self._line, self._cache.weights_in(values))
        while True:
            if state:
                self._cache = WeightCache(
                    [i for i in self._cache.indices if i not in state], values
                )
            try:
                build = Build(
                    self._capture, self._ranges, self._cache.indices, values, self._request.options
                )
            except (Warning, Mismatch, HarmfulPadding):
                raise  # the user has asked for an error
            except Exception as error:  # whatever went wrong, PyTorch can run the graph
                log.debug("Compiling %s failed", self._name, exc_info=True)
                self._why_in_torch = f"It did not compile. {type(error).__name__}: {error}"
                return None
            if not (state := build.state):
                break
        if self._request.options.dryrun:
            log.warning("%s: %s", self._name, build.module.report)
        self._cache.add(build, values, modules, options.refittable)
        (_REPLACEABLE.discard if self._was_replaced else _REPLACEABLE.add)(self)
        return build

    def _refit(self, build: Build, values: Sequence[Any]) -> bool:
        if not self._covers(build.by_profile, values):
            return False
        arguments = self._capture.arguments
        try:
            build.module.refit({arguments[i].name: values[i] for i in self._cache.indices})
        except (TrtCompileError, torch.OutOfMemoryError) as error:  # a build needs one copy less
            log.warning("Cannot refit %s. %s", self._name, error)
            return False
        log.info("Refitted %s with new weights.", self._name)
        return True

    def give_way(self, newer: Capture, line: tuple[str, int], weights: frozenset[int]) -> None:
        """Frees the build for these weights, if Dynamo will now send its calls to the newer graph.

        Other guards may still lead here. Then it is built again, and kept from there on.
        """
        if weights and line == self._line and newer.widens(self._capture):
            for addresses in list(self._cache.entries):
                if frozenset(addresses) == weights:
                    self._cache.drop(addresses)
                    self._was_replaced = True

    def _covers(self, by_profile: dict[int, Any], values: Sequence[Any]) -> bool:
        usable = (sizes for profile, sizes in by_profile.items() if self._pin() in (AUTO, profile))
        return any(self._ranges.fits(values, sizes) for sizes in usable)

    def _announce(self, values: Sequence[Any], outgrown: bool) -> None:
        inputs = (i for i in self._capture.arguments if i not in self._cache.indices)
        shapes = ", ".join(str(tuple(shape_of(values[i]))) for i in inputs)
        if outgrown:
            log.warning(
                "Rebuilding %s with wider ranges, to take %s. To avoid this, declare the ranges "
                "in options={'inputs': ...} or with mark_dynamic(max=...).",
                *(self._name, shapes),
            )
        elif self._has_built:
            log.warning("Building %s again, for other weights.", self._name)
        else:
            log.info("Building %s, called with %s.", self._name, shapes)
        self._has_built = True

    def _run_in_torch(self, values: Sequence[Any], reason: str) -> Any:
        if self._request.options.require_full_compilation:
            raise TrtCompileError(
                f"require_full_compilation is set, but {self._name} must run in PyTorch. {reason}"
            )
        if (kind := reason.partition(":")[0]) not in self._has_warned:
            message = f"Running {self._name} in PyTorch. {reason}"
            warnings.warn_explicit(message, TrtCompileWarning, *self._line, registry=_WARNED)
            self._has_warned.add(kind)
        return self._capture.original.forward(*values)
