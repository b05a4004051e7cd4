"""`Artifact`: what the compiler returns, a saved file holds, and a compiled module runs."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.checks import Check
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.program import Program
from trtcompile.artifact.report import Report
from trtcompile.artifact.signature import Signature
from trtcompile.options import Options
from trtcompile.profiles.table import ProfileTable
from trtcompile.target.selection import Library

#: Maps a network's inputs, by name, to its outputs.
Evaluate = Callable[[Mapping[str, torch.Tensor]], list[torch.Tensor]]


@dataclass(frozen=True)
class EngineArtifact:
    spec: EngineSpec
    #: The serialized TensorRT engine.
    plan: bytes = field(repr=False)
    #: TensorRT-RTX's cache of kernels that were compiled for the plan.
    kernels: bytes = field(default=b"", repr=False)
    #: The network behind the plan, if it was kept for the reference runtime. It is never saved.
    evaluate: Evaluate | None = None
    checks: tuple[Check, ...] = field(default=(), repr=False)
    #: The GPU and driver on which it last matched PyTorch, if any.
    checked_on: str = ""


@dataclass(frozen=True)
class Artifact:
    """A compiled model as data: it holds no execution context, CUDA graph or scratch memory."""

    signature: Signature
    table: ProfileTable
    program: Program
    #: In execution order.
    engines: tuple[EngineArtifact, ...]
    #: The values of the buffers that `program.state` names.
    state: tuple[torch.Tensor, ...]
    #: Where the tensors are, and where calls pass theirs.
    device: torch.device
    library: Library
    options: Options
    choices: Choices
    report: Report

    def to(self, device: torch.device) -> "Artifact":
        program = self.program.moved(self.device, device)
        state = tuple(x.to(device) for x in self.state)
        return dataclasses.replace(self, program=program, state=state, device=device)
