"""Runs TensorRT's builder on a network."""

import contextlib
import logging
import tempfile
from dataclasses import dataclass
from typing import Any

from trtcompile.artifact.bindings import EngineSpec, int_input_shape
from trtcompile.cache.store import Cache, gpu_name, key
from trtcompile.errors import TensorRTError
from trtcompile.network.recipe import Definition
from trtcompile.options import Verbosity
from trtcompile.profiles.input import CORNERS
from trtcompile.target.library import checked, library, named_gpus, trt

log = logging.getLogger(__name__)

_LARGE_BYTES = 256 << 20


@dataclass(frozen=True)
class Settings:
    """All that the builder is given beside the network."""

    spec: EngineSpec
    compute_capabilities: tuple[str, ...]
    allows_tf32: bool
    workspace_size: int | None
    optimization_level: int | None
    profiling_verbosity: Verbosity
    is_refittable: bool = False
    streams_weights: bool = False


def build_plan(
    definition: Definition, settings: Settings, cache: Cache | None, monitor: Any
) -> bytes:
    # RTX times no kernels. For standard TensorRT, the timings of one build speed up the next.
    timed = None if library().is_rtx else cache
    with checked("build the engine"):
        config = _configure(definition, settings)
        if monitor:
            config.progress_monitor = monitor
        if timed:
            timings = _attach_timings(config, timed.get(name := key("timing", gpu_name())))
        plan = _serialized(definition, config)
    if plan is None:
        raise TensorRTError("TensorRT could not build the engine, and logged no reason.")
    if timed and (measured := config.get_timing_cache().serialize()) is not None:
        timed.put(name, bytes(measured))
        del timings  # which had to outlive the build
    return plan


def _serialized(definition: Definition, config: Any) -> bytes | None:
    is_large = sum(x.nbytes for x in definition.weights) >= _LARGE_BYTES
    if is_large and hasattr(definition.builder, "build_serialized_network_to_stream"):
        try:
            return _by_way_of_a_file(definition, config)
        except OSError as error:
            log.warning("Building again in memory, since a temporary file failed: %s", error)
    plan = definition.builder.build_serialized_network(definition.network, config)
    return None if plan is None else bytes(plan)


def _by_way_of_a_file(definition: Definition, config: Any) -> bytes | None:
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
        build = definition.builder.build_serialized_network_to_stream
        built = build(definition.network, config, Writer())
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


def _configure(definition: Definition, settings: Settings) -> Any:
    config = definition.builder.create_builder_config()
    verbosity = settings.profiling_verbosity.upper()
    config.profiling_verbosity = getattr(trt.ProfilingVerbosity, verbosity)
    if not settings.allows_tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.is_refittable:
        config.set_flag(trt.BuilderFlag.REFIT)
        definition.name_weights()
    if settings.streams_weights:
        config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    if settings.workspace_size:  # as in Torch-TensorRT, 0 sets no limit
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace_size)
    if settings.optimization_level is not None:
        config.builder_optimization_level = settings.optimization_level
    if settings.compute_capabilities:
        config.num_compute_capabilities = len(settings.compute_capabilities)
        for index, name in enumerate(settings.compute_capabilities):
            if not config.set_compute_capability(named_gpus()[name], index):
                raise TensorRTError(f"TensorRT refused the compute capability {name}.")
    table, fixed = settings.spec.table, settings.spec.fixed
    if fixed:  # by which the C++ runtime tells the declared profiles of a bare plan
        definition.network.name = f"trtcompile: {len(table.names)} declared profiles"
    declared: list[Any] = [
        [table.corner(i, which) for which in CORNERS] for i in range(len(table.names))
    ]
    for by_corner in (*declared, *([shapes] * 3 for shapes in fixed)):
        profile = definition.builder.create_optimization_profile()
        for spec, *corners in zip(table.inputs, *by_corner, strict=True):
            if spec.dtype:
                profile.set_shape(spec.name, *corners)
            elif len(definition.tensors[spec.name].shape):
                profile.set_shape(spec.name, *(int_input_shape(spec, *n) for n in corners))
            else:
                profile.set_shape_input(spec.name, *corners)
        config.add_optimization_profile(profile)
    return config
