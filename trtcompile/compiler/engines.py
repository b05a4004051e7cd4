"""Makes a network of a stage and an engine of that, with errors that point at the user's line."""

import dataclasses
import functools
import logging
import os
import time

import sympy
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
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.graph import origins
from trtcompile.network.network import Network
from trtcompile.network.recipe import AddLayer
from trtcompile.partition.split import Stage
from trtcompile.profiles.formula import inputs_of
from trtcompile.profiles.input import Shape
from trtcompile.profiles.points import shape_at
from trtcompile.profiles.symbols import Point, evaluate
from trtcompile.reference.evaluator import Evaluator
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
        self.net = net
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
        recorder = self.net.recorder
        if not recorder.is_complete:
            log.info("Not caching an engine whose converters call TensorRT directly")
            return None
        digest = xxhash.xxh128(repr(recorder.steps).encode())
        for weights in recorder.weights:
            digest.update(str(weights.dtype).encode())
            digest.update(tensor_bytes(weights))
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        return key("engine", digest.hexdigest(), self._settings, override, __version__, gpu_name())

    def build(self) -> EngineArtifact:
        net, evaluator = self.net, None
        try:
            plan = self._cached_plan()
        except TensorRTError as error:
            if blamed := _named_in(str(error), self.stage, net):
                raise TensorRTError(f"At {blamed}: {error}") from error
            raise
        if self.job.runs_on_reference:
            network, weights = net.recorder.definition.network, net.recorder.weights_by_layer()
            evaluator = Evaluator(network, weights, self.job.target.may_have_tf32)
        cache = Cache.of(self.job.options)
        reread = rereader(cache.folder / self.key, plan) if cache and self.key else None
        return EngineArtifact(self.spec, plan, evaluate=evaluator, reread=reread)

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

    def _cached_plan(self) -> bytes:
        cache = Cache.of(self.job.options)
        name = cache and self.key
        # A build log needs a build.
        if cache and name and self.job.options.debug_dir is None and (plan := cache.get(name)):
            log.info("Found the engine in %s", cache.folder / name)
            return plan
        start = time.perf_counter()
        plan = build_isolated(self.net.recorder, self._settings, cache, self.job.device)
        log.info("Built an engine in %.1f s", time.perf_counter() - start)
        if cache and name:
            cache.put(name, plan)
        return plan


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
    )


def _named_in(message: str, stage: Stage, net: Network) -> str:
    """The ops whose layers a message names. For a fused group it names the first and the last."""
    layers = (step.name for step in net.recorder.steps if isinstance(step, AddLayer))
    named = {name.rpartition("/")[0].rpartition(".")[2] for name in layers if name in message}
    return " and ".join(origins.describe(node) for node in stage.calls if node.name in named)
