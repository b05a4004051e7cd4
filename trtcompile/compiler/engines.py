"""Makes a network of a stage and an engine of that, with errors that point at the user's line."""

import logging
import os
import time
from collections.abc import Sequence

import xxhash
from torch import fx

from trtcompile import __version__
from trtcompile.artifact.artifact import EngineArtifact
from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format.container import tensor_bytes
from trtcompile.cache.store import Cache, gpu_name, key
from trtcompile.compiler.builder import Settings, build_plan
from trtcompile.compiler.job import Job
from trtcompile.converters.interpreter.translate import declare, origin, translate
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.graph import origins
from trtcompile.network.network import Network
from trtcompile.network.recipe import AddLayer
from trtcompile.partition.split import Stage
from trtcompile.reference.evaluator import Evaluator
from trtcompile.target.library import checked

log = logging.getLogger(__name__)


def convert(job: Job, choices: Choices, stage: Stage, outputs: Sequence[fx.Node]) -> Network:
    net, verbosity = Network(job.symbols, job.target, choices), job.options.profiling_verbosity
    with checked("define the network"):
        values = declare(net, inputs := stage.inputs)
        for node in stage.calls:
            try:
                translate(net, node, values, stage.expansions, verbosity)
            except TrtCompileError as error:
                raise type(error)(f"At {origins.describe(node)}: {error}") from error
        in_place = stage.in_place
        for node in outputs:
            updates = inputs.index(node.all_input_nodes[0]) if node in in_place else None
            with net.converting(origin(node, verbosity)):
                net.output(node.name, values[node], updates)
    return net


def build_engine(job: Job, name: str, stage: Stage, net: Network) -> EngineArtifact:
    try:
        plan = _cached_plan(job, net)
    except TensorRTError as error:
        if blamed := _named_in(str(error), stage, net):
            raise TensorRTError(f"At {blamed}: {error}") from error
        raise
    evaluator = None
    if job.runs_on_reference:
        evaluator = Evaluator(net.recorder.definition.network, net.recorder.weights_by_layer())
    return EngineArtifact(EngineSpec(name, net.table, tuple(net.outputs)), plan, evaluate=evaluator)


def _cached_plan(job: Job, net: Network) -> bytes:
    cache, settings = Cache.of(job.options), _settings(job, net)
    name = cache and _key(net, settings)
    # A build log needs a build.
    if cache and name and job.options.debug_dir is None and (plan := cache.get(name)):
        log.info("Found the engine in %s", cache.folder / name)
        return plan
    start = time.perf_counter()
    plan = build_plan(net.recorder.filled(), settings, cache)
    log.info("Built an engine in %.1f s", time.perf_counter() - start)
    if cache and name:
        cache.put(name, plan)
    return plan


def _settings(job: Job, net: Network) -> Settings:
    """TensorRT has one TF32 switch, where torch has one for matmuls and one for convolutions."""
    network, precision = net.recorder.definition.network, job.target.precision
    kinds = {network.get_layer(i).type.name for i in range(network.num_layers)}
    tf32 = []
    if kinds & {"MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT"}:
        tf32.append(precision.tf32_matmul)
    if kinds & {"CONVOLUTION", "DECONVOLUTION"}:
        tf32.append(precision.tf32_convolution)
    return Settings(
        net.table,
        job.target.compute_capabilities,
        allows_tf32=bool(tf32) and all(tf32),
        workspace_size=job.options.workspace_size,
        optimization_level=job.options.optimization_level,
        profiling_verbosity=job.options.profiling_verbosity,
    )


def _key(net: Network, settings: Settings) -> str | None:
    """Covers all that the builder is given, and so whatever any converter did."""
    if not net.recorder.is_complete:
        log.info("Not caching an engine whose converters call TensorRT directly")
        return None
    digest = xxhash.xxh128(repr(net.recorder.steps).encode())
    for weights in net.recorder.weights:
        digest.update(str(weights.dtype).encode())
        digest.update(tensor_bytes(weights))
    override = os.environ.get("NVIDIA_TF32_OVERRIDE")
    return key("engine", digest.hexdigest(), settings, override, __version__, gpu_name())


def _named_in(message: str, stage: Stage, net: Network) -> str:
    """The ops whose layers a message names. For a fused group it names the first and the last."""
    layers = (step.name for step in net.recorder.steps if isinstance(step, AddLayer))
    named = {name.rpartition("/")[0].rpartition(".")[2] for name in layers if name in message}
    return " and ".join(origins.describe(node) for node in stage.calls if node.name in named)
