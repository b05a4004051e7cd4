"""Builds a network into a serialized engine."""

from typing import Any

import torch

from trtcompile.errors import TensorRTError
from trtcompile.library import checked, trt
from trtcompile.network.network import Network
from trtcompile.options import Options


def build(net: Network, options: Options) -> bytes:
    with checked("build the engine"):
        config = _configure(net, options)
        plan = net.builder.build_serialized_network(net.definition, config)
    if plan is None:
        raise TensorRTError("TensorRT could not build the engine, and logged no reason.")
    return bytes(plan)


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


def _configure(net: Network, options: Options) -> Any:
    config = net.builder.create_builder_config()
    config.profiling_verbosity = getattr(
        trt.ProfilingVerbosity, options.profiling_verbosity.upper()
    )
    if not allows_tf32(net):
        config.clear_flag(trt.BuilderFlag.TF32)
    if options.workspace_size is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_size)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    for index in range(len(net.symbols.names)):
        profile = net.builder.create_optimization_profile()
        for spec in net.inputs:
            corners = [[axis[corner] for axis in spec.ranges[index]] for corner in range(3)]
            (profile.set_shape if spec.dtype else profile.set_shape_input)(spec.name, *corners)
        config.add_optimization_profile(profile)
    return config
