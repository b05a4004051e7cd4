"""Makes a network of a stage and an engine of that, with errors that point at the user's line."""

import dataclasses
import functools
import logging
import os
import time
from collections.abc import Iterable, Sequence

import sympy
import torch
import xxhash

from trtcompile import __version__
from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format.container import rereader, tensor_bytes
from trtcompile.cache.store import Cache, gpu_name, key
from trtcompile.compiler.builder import Settings
from trtcompile.compiler.job import Job
from trtcompile.compiler.remote_build import build_isolated
from trtcompile.converters.interpreter.translate import declare, origin, translate
from trtcompile.errors import TensorRTError, TrtCompileError, Unsupported
from trtcompile.graph import origins, provenance
from trtcompile.network.network import Network
from trtcompile.network.recipe import AddLayer, Step
from trtcompile.network.recorder import Recorder
from trtcompile.partition.split import Stage
from trtcompile.profiles.formula import inputs_of
from trtcompile.profiles.input import Shape
from trtcompile.profiles.points import shape_at
from trtcompile.profiles.symbols import Point, evaluate
from trtcompile.reference.evaluator import Evaluator
from trtcompile.runtime.refitting import refitted_plan
from trtcompile.target.library import checked
from trtcompile.target.quirks import Quirk

log = logging.getLogger(__name__)


class Draft:
    """A stage as a network that is ready to be built."""

    def __init__(self, job: Job, choices: Choices, stage: Stage, name: str) -> None:
        self.job, self.stage, self.name = job, stage, name
        self._inputs = stage.inputs
        net = self._convert(choices, [])
        # Ints become inputs as converters meet them, which need not be in the order of the call.
        if (ordered := sorted(net.size_inputs, key=self._position)) != net.size_inputs:
            net = self._convert(choices, ordered)
        if job.options.refittable and not net.recorder.is_complete:
            raise Unsupported("a refit cannot follow a converter that calls TensorRT directly")
        self.net = net
        self._sources = [provenance.sources(x) for x in net.recorder.weights]
        self.spec = EngineSpec(name, net.table, tuple(net.outputs), self._fixed_shapes(choices))
        self._settings = _settings(job, net, dataclasses.replace(self.spec, name=""))

    def _position(self, size: sympy.Expr) -> list[int]:
        return sorted(inputs_of(self.job.symbols.formula(size)))

    def _convert(self, choices: Choices, sizes: list[sympy.Expr]) -> Network:
        job, stage, inputs = self.job, self.stage, self._inputs
        net, verbosity = Network(job.symbols, job.target, choices), job.options.profiling_verbosity
        with checked("define the network"):
            values = declare(net, inputs)
            for size in sizes:
                net.size(size)
            for node in stage.calls:
                try:
                    translate(net, node, values, stage.expansions, verbosity)
                except TrtCompileError as error:
                    raise type(error)(f"At {origins.describe(node)}: {error}") from error
            in_place = stage.in_place
            for node in stage.outputs:
                updates = inputs.index(node.all_input_nodes[0]) if node in in_place else None
                with net.converting(origin(node, verbosity)):
                    net.output(node.name, values[node], updates)
        return net

    @functools.cached_property
    def key(self) -> str | None:
        """Covers all that the builder is given, and so whatever any converter did."""
        if not self.net.recorder.is_complete:
            log.info("Not caching an engine whose converters call TensorRT directly")
            return None
        return self._key_of(range(len(self._sources)))

    @functools.cached_property
    def family(self) -> str:
        """For a refittable plan, a key that leaves out the values that a refit sets."""
        literals = [index for index, sources in enumerate(self._sources) if not sources]
        return self._key_of(literals) if self._settings.is_refittable else ""

    def _key_of(self, weights: Iterable[int]) -> str:
        recorder = self.net.recorder
        digest = xxhash.xxh128(repr((recorder.steps, [x.dtype for x in recorder.weights])).encode())
        for index in weights:
            digest.update(str(index).encode())
            digest.update(tensor_bytes(recorder.weights[index]))
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        return key("engine", digest.hexdigest(), self._settings, override, __version__, gpu_name())

    def build(self) -> EngineArtifact:
        job, recorder = self.job, self.net.recorder
        try:
            engine = self._cached_engine()
        except TensorRTError as error:
            if blamed := _named_in(str(error), self.stage, self.net):
                raise TensorRTError(f"At {blamed}: {error}") from error
            raise
        if not job.runs_on_reference:
            return engine
        has_tf32, rebuild = job.target.may_have_tf32, None
        if job.options.refittable:
            rebuild = functools.partial(
                _rebuilt, recorder.steps, self._settings, job.device, has_tf32
            )
        return dataclasses.replace(engine, evaluate=_evaluator(recorder, has_tf32), rebuild=rebuild)

    def shapes_at(self, point: Point) -> tuple[Shape, ...]:
        """Of the engine's inputs."""
        tensors = (shape_at(node.meta["val"], self.job.symbols, point) for node in self._inputs)
        return (*tensors, *((evaluate(size, point),) for size in self.net.size_inputs))

    def _fixed_shapes(self, choices: Choices) -> tuple[tuple[Shape, ...], ...]:
        job, table = self.job, self.net.table
        pays = job.target.has(Quirk.SLOW_RANGED_PROFILES)
        if not job.table.has_buckets and not choices.takes("optimum", "fixed", pays):
            return ()
        wanted = (
            self.shapes_at(point)
            for profile, point in job.fixed_points
            if table.corner(profile, "min") != table.corner(profile, "max")
        )
        return tuple(dict.fromkeys(wanted))

    def _cached_engine(self) -> EngineArtifact:
        job, recorder, cache = self.job, self.net.recorder, Cache.of(self.job.options)
        name = cache and (self.family or self.key)
        # A build log needs a build.
        plan = cache.get(name) if cache and name and job.options.debug_dir is None else None
        if cache and name and plan and (plan := self._with_our_weights(plan)):
            log.info("Found the engine in %s", cache.folder / name)
        else:
            start = time.perf_counter()
            plan = build_isolated(recorder, self._settings, cache, job.device)
            log.info("Built an engine in %.1f s", time.perf_counter() - start)
            if cache and name:
                cache.put(name, plan)
        reread = rereader(cache.folder / name, plan) if cache and name else None
        return EngineArtifact(self.spec, plan, reread=reread, family=self.family)

    def _with_our_weights(self, plan: bytes) -> bytes | None:
        """A refittable plan in the cache may hold another model's."""
        if not self.family:
            return plan
        needed = {index: min(sources) for index, sources in enumerate(self._sources) if sources}
        try:
            return refitted_plan(plan, self.net.recorder.weights, needed, self.job.device)
        except TrtCompileError as error:  # it would be blamed on the ops, and those be repaired
            log.info("Building an engine, since the cached one cannot be refitted. %s", error)
            return None


def _evaluator(recorder: Recorder, has_tf32: bool) -> Evaluator:
    return Evaluator(recorder.definition.network, recorder.weights_by_layer(), has_tf32)


def _rebuilt(
    steps: Sequence[Step],
    settings: Settings,
    device: torch.device,
    has_tf32: bool,
    weights: Sequence[torch.Tensor],
) -> tuple[bytes, Evaluator]:
    with checked("define the network"):
        recorder = Recorder.replayed(steps, weights)
    return build_isolated(recorder, settings, None, device), _evaluator(recorder, has_tf32)


def _settings(job: Job, net: Network, spec: EngineSpec) -> Settings:
    """TensorRT has one TF32 switch, where torch has one for matmuls and one for convolutions."""
    network, precision = net.recorder.definition.network, job.target.precision
    kinds = {network.get_layer(i).type.name for i in range(network.num_layers)}
    tf32 = []
    if kinds & {"MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT"}:
        tf32.append(precision.tf32_matmul)
    if kinds & {"CONVOLUTION", "DECONVOLUTION"}:
        tf32.append(precision.tf32_convolution)
    return Settings(
        spec,
        job.target.compute_capabilities,
        allows_tf32=bool(tf32) and all(tf32),
        workspace_size=job.options.workspace_size,
        optimization_level=job.options.optimization_level,
        profiling_verbosity=job.options.profiling_verbosity,
        is_refittable=job.options.refittable and not job.runs_on_reference,
        streams_weights=job.options.stream_weights,
    )


def _named_in(message: str, stage: Stage, net: Network) -> str:
    """The ops whose layers a message names. For a fused group it names the first and the last."""
    layers = (step.name for step in net.recorder.steps if isinstance(step, AddLayer))
    named = {name.rpartition("/")[0].rpartition(".")[2] for name in layers if name in message}
    return " and ".join(origins.describe(node) for node in stage.calls if node.name in named)
