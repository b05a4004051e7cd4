"""`Artifact`: what the compiler returns, a saved file holds, and a compiled module runs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from trtcompile.artifact.bindings import EngineSpec
from trtcompile.artifact.checks import Check
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.layouts import Layout
from trtcompile.artifact.padding import Cut
from trtcompile.artifact.program import Program
from trtcompile.artifact.report import Report
from trtcompile.artifact.signature import Signature
from trtcompile.artifact.weights import Derivations, Weights
from trtcompile.options import Options
from trtcompile.profiles.table import ProfileTable, Shapes
from trtcompile.target.selection import Library

#: Maps a network's inputs, by name, to its outputs.
Evaluate = Callable[[Mapping[str, torch.Tensor]], list[torch.Tensor]]
#: Maps a network's weights to its plan and its evaluator.
Rebuild = Callable[[Sequence[torch.Tensor]], tuple[bytes, Evaluate]]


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
    #: Reads the plan again from a file, so that it need not stay in memory once it is on a GPU.
    reread: Callable[[], bytes] | None = field(default=None, compare=False)
    #: Takes the place of TensorRT's refitter, where the network was kept. It is never saved.
    rebuild: Rebuild | None = field(default=None, compare=False)
    #: Of a refittable plan: what all of its refits have in common, and so share kernels by.
    family: str = ""


@dataclass(frozen=True)
class Variant:
    """One program with its engines, and the calls that it serves. Most models have one."""

    #: The declared profile behind each profile of `table`, and so of the engines.
    profiles: tuple[int, ...]
    #: Its ranges and conditions may be narrower than the declared ones.
    table: ProfileTable
    program: Program
    #: In execution order.
    engines: tuple[EngineArtifact, ...]
    #: The buckets, or else the optima: what `warmup()` prepares.
    prepared: tuple[Shapes, ...]
    cuts: tuple[Cut, ...] = ()
    layouts: tuple[Layout, ...] = ()
    #: Of a refittable model.
    derivations: Derivations | None = None


@dataclass(frozen=True)
class Artifact:
    """A compiled model as data: it holds no execution context, CUDA graph or scratch memory."""

    signature: Signature
    table: ProfileTable
    #: A call goes to the first that takes it.
    variants: tuple[Variant, ...]
    #: The buffers that calls change, by the names that the programs have for them.
    state: Mapping[str, torch.Tensor]
    #: Where the tensors are, and where calls pass theirs.
    device: torch.device
    library: Library
    options: Options
    choices: Choices
    report: Report
    #: Of a refittable model.
    weights: Weights | None = None

    @property
    def engines(self) -> tuple[EngineArtifact, ...]:
        return tuple(engine for variant in self.variants for engine in variant.engines)

    @property
    def program(self) -> Program:
        """That of the last variant, which in most models is the only one."""
        return self.variants[-1].program

    @property
    def has_refittable_plans(self) -> bool:
        """Whether a refit needs nothing but what a file holds."""
        return self.weights is not None and all(engine.family for engine in self.engines)

    def with_engines(self, engines: Iterable[EngineArtifact]) -> "Artifact":
        """With these in place of `engines`."""
        remaining = iter(engines)
        variants = (
            dataclasses.replace(x, engines=tuple(itertools.islice(remaining, len(x.engines))))
            for x in self.variants
        )
        return dataclasses.replace(self, variants=tuple(variants))

    def to(self, device: torch.device) -> "Artifact":
        variants = tuple(
            dataclasses.replace(
                x,
                program=x.program.moved(self.device, device),
                derivations=x.derivations and x.derivations.moved(self.device, device),
            )
            for x in self.variants
        )
        state = {name: x.to(device) for name, x in self.state.items()}
        return dataclasses.replace(self, variants=variants, state=state, device=device)
