"""Finds out whether TensorRT can build a refittable engine here, by building one."""

import functools

import torch

from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.choices import Choices
from trtcompile.compiler.builder import Settings
from trtcompile.compiler.remote_build import build_isolated
from trtcompile.errors import TensorRTError, TrtCompileError
from trtcompile.network.network import Network
from trtcompile.profiles.symbols import Symbols
from trtcompile.profiles.table import ProfileTable
from trtcompile.target.target import Target

REQUIREMENT = (
    "A refittable engine needs a GPU, and a TensorRT whose CUDA is no newer than the driver's. "
    "With an older driver, install the build for CUDA 12:\n"
    "  pip uninstall -y tensorrt-rtx tensorrt-rtx-cu13{,-libs,-bindings}\n"
    "  pip install 'tensorrt-rtx-cu12>=1.6,<1.7'"
)


@functools.cache
def check_refit_support(device: torch.device, compute_capabilities: tuple[str, ...]) -> None:
    """A failure in the model's own build would be blamed on its ops, and all would be repaired."""
    target = Target.for_building(device, compute_capabilities)
    net = Network(Symbols(ProfileTable((None,), ()), []), target, Choices())
    x = net.input("x", torch.float16, (16, 16))
    net.output("y", x @ net.constant(torch.eye(16, dtype=torch.float16, device="cpu")))
    spec = EngineSpec("", net.table, tuple(net.outputs))
    gpus = target.compute_capabilities
    settings = Settings(spec, gpus, False, None, None, "none", is_refittable=True)
    try:
        build_isolated(net.recorder, settings, None, device)
    except TensorRTError as error:
        raise TrtCompileError(f"{error}\n{REQUIREMENT}") from None
