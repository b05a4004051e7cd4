"""Builds a network into a serialized engine, unless the cache has that engine."""

import contextlib
import logging
import os
import re
import tempfile
import time
from typing import Any

import torch
import xxhash

from trtcompile import __version__
from trtcompile.diagnostics.progress import monitored
from trtcompile.errors import TensorRTError
from trtcompile.library import COMPUTE_CAPABILITIES, IS_RTX, checked, trt
from trtcompile.network.network import Network
from trtcompile.options import BUILDER_OPTIONS, Options
from trtcompile.runtime.spec import carrier_shape
from trtcompile.storage.cache import Cache, key
from trtcompile.storage.container import tensor_bytes

log = logging.getLogger(__name__)

#: In the journal: a NumPy array, whose text is abridged, or an object that shows only its address.
_OPAQUE = re.compile(r"\barray\(| at 0x")
_LARGE_BYTES = 256 << 20


def build(net: Network, options: Options) -> bytes:
    cache = Cache.of(options)
    name = cache and _key(net, options)
    # A build log needs a build.
    if cache and name and options.debug_dir is None and (plan := cache.get(name)):
        log.info("Found the engine in %s", cache.folder / name)
        return plan
    start = time.perf_counter()
    plan = _build(net, options, cache)
    log.info("Built an engine in %.1f s", time.perf_counter() - start)
    if cache and name:
        cache.put(name, plan)
    return plan


def allows_tf32(net: Network) -> bool:
    """Whether torch's flags allow TF32 for every kind of layer in the network.

    TensorRT has one switch, where torch has one for matrix products and one for convolutions.
    """
    kinds = {net.definition.get_layer(i).type.name for i in range(net.definition.num_layers)}
    backends = torch.backends
    flags = []
    if kinds & {"MATRIX_MULTIPLY", "EINSUM", "ATTENTION_INPUT"}:
        flags.append(backends.cuda.matmul.fp32_precision)
    if kinds & {"CONVOLUTION", "DECONVOLUTION"}:
        flags.append(backends.cudnn.conv.fp32_precision)  # type: ignore[attr-defined]
    return bool(flags) and all(flag == "tf32" for flag in flags)


def _key(net: Network, options: Options) -> str | None:
    """Covers all that the builder is given, and so whatever any converter did.

    There is none if a converter went around `Network.layer`, or gave it opaque arguments.
    """
    layers = [net.definition.get_layer(i) for i in range(net.definition.num_layers)]
    journal = "\n".join(net.journal)
    # TensorRT adds two layers for an attention, and names them itself.
    named = {x.name for x in layers if not x.type.name.startswith("ATTENTION_")}
    if _OPAQUE.search(journal) or not named <= {line.partition(" [")[0] for line in net.journal}:
        log.info("Not caching an engine whose converters call TensorRT directly")
        return None
    digest = xxhash.xxh128(journal.encode())
    for held in net.weights.values():
        for weights in held:
            digest.update(tensor_bytes(weights))
    settings = {name: getattr(options, name) for name in BUILDER_OPTIONS}
    # Only a detailed plan holds source lines, so others survive edits that move the model's code.
    sources = [x.metadata for x in layers]
    tf32 = allows_tf32(net), os.environ.get("NVIDIA_TF32_OVERRIDE")
    network = digest.hexdigest(), len(layers), net.symbols.names, sources
    return key("engine", network, settings, tf32, __version__, _gpu())


def _gpu() -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _build(net: Network, options: Options, cache: Cache | None) -> bytes:
    # RTX times no kernels. For standard TensorRT, the timings of one build speed up the next.
    timed = None if IS_RTX else cache
    with monitored() as monitor, checked("build the engine"):
        config = _configure(net, options)
        config.progress_monitor = monitor
        if timed:
            timings = _attach_timings(config, timed.get(name := key("timing", _gpu())))
        plan = _serialized(net, config)
    if plan is None:
        raise TensorRTError("TensorRT could not build the engine, and logged no reason.")
    if timed and (measured := config.get_timing_cache().serialize()) is not None:
        timed.put(name, bytes(measured))
        del timings  # which had to outlive the build
    return plan


def _serialized(net: Network, config: Any) -> bytes | None:
    is_large = sum(x.nbytes for held in net.weights.values() for x in held) >= _LARGE_BYTES
    if is_large and hasattr(net.builder, "build_serialized_network_to_stream"):
        try:
            return _by_way_of_a_file(net, config)
        except OSError as error:
            log.warning("Building again in memory, since a temporary file failed: %s", error)
    plan = net.builder.build_serialized_network(net.definition, config)
    return None if plan is None else bytes(plan)


def _by_way_of_a_file(net: Network, config: Any) -> bytes | None:
    """The plan takes no memory until the builder has freed its own copy of the weights."""
    failures: list[OSError] = []

    class Writer(trt.IStreamWriter):
        def write(self, data: bytes) -> int:
            try:
                file.write(data)
            except OSError as error:  # TensorRT would drop it
                failures.append(error)
            return len(data)

    with tempfile.TemporaryFile() as file:
        built = net.builder.build_serialized_network_to_stream(net.definition, config, Writer())
        if failures:
            raise failures[0]
        file.seek(0)
        return file.read() if built else None


def _attach_timings(config: Any, saved: bytes | None) -> Any:
    """Starts afresh if TensorRT refuses the saved ones, as it does after a change of CUDA."""
    with contextlib.suppress(TensorRTError), checked("read the timing cache"):
        timings = config.create_timing_cache(saved or b"")
        if timings is not None and config.set_timing_cache(timings, False):
            return timings
    timings = config.create_timing_cache(b"")
    config.set_timing_cache(timings, False)
    return timings


def _configure(net: Network, options: Options) -> Any:
    config = net.builder.create_builder_config()
    config.profiling_verbosity = getattr(
        trt.ProfilingVerbosity, options.profiling_verbosity.upper()
    )
    if not allows_tf32(net):
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.workspace_size:  # as in Torch-TensorRT, 0 sets no limit
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_size)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.compute_capabilities:
        config.num_compute_capabilities = len(options.compute_capabilities)
        for index, target in enumerate(options.compute_capabilities):
            if not config.set_compute_capability(COMPUTE_CAPABILITIES[target], index):
                raise TensorRTError(f"TensorRT refused the compute capability {target}.")
    for index in range(len(net.symbols.names)):
        profile = net.builder.create_optimization_profile()
        for spec in net.inputs:
            corners = [[axis[corner] for axis in spec.ranges[index]] for corner in range(3)]
            shapes = corners if spec.dtype else [carrier_shape(spec, *value) for value in corners]
            profile.set_shape(spec.name, *shapes)
        config.add_optimization_profile(profile)
    return config
