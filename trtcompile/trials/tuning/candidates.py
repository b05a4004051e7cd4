"""The ways to build a model that are worth timing."""

import collections
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from trtcompile.artifact.choices import FORMS, Choices
from trtcompile.compiler.engines import Draft
from trtcompile.compiler.job import Job
from trtcompile.compiler.passes import lower
from trtcompile.compiler.pipeline import partition
from trtcompile.graph import facts, kinds
from trtcompile.lowering.quantization.sites import Site, identity
from trtcompile.partition.split import Stage

_UNTUNED = (
    # These serve to make a result right, and not to make it faster.
    *("fusion", "matmul.batch", "convolution.depthwise", "convolution.sum"),
    # Fused attention skips what a mask hides, so one timing says nothing of a fuller KV cache.
    "attention.one_query_heads",
)
_ACTIVATIONS = kinds.packets("gelu silu mish")
_VIEWS = kinds.packets("view reshape _unsafe_view permute transpose")
_FOR_PYTORCH = {
    "attention": kinds.ATTENTIONS,
    "matmuls": kinds.MATMULS - kinds.ATTENTIONS,
    "convolutions": kinds.CONVOLUTIONS,
    "group norms": kinds.packets("group_norm native_group_norm instance_norm"),
}
_WHY = "PyTorch ran it faster"


@dataclass(frozen=True)
class Candidate:
    description: str = "the default"
    #: Added to those of the default build.
    choices: Choices = dataclasses.field(default_factory=Choices)
    #: The profile whose optimum is all that it serves, with a copy of the weights, if any.
    only_for: int | None = None
    uses_inductor: bool = False

    @property
    def needs_pytorch(self) -> bool:
        return self.uses_inductor or bool(self.choices.in_torch)

    def __or__(self, other: "Candidate") -> "Candidate":
        if self == Candidate():
            return other
        return dataclasses.replace(
            other,
            description=f"{self.description}; {other.description}",
            choices=self.choices | other.choices,
        )


def single_changes(job: Job, base: Choices) -> list[Candidate]:
    """Each changes one thing. Those that change the most come first."""
    stages, _ = partition(job, base, lower(job, base))
    stages = [stage for stage in stages if stage.in_engine]
    ops = [node for stage in stages for node in stage.ops]
    found = [] if job.options.require_full_compilation else list(_to_pytorch(ops))
    if fused := [node for node in ops if _feeds_activation(node)]:
        barriers = Choices({("fusion", node.name): "barrier" for node in fused})
        found.append(Candidate("activations apart from the op before", barriers))
    return found + list(_other_forms(job, base, stages))


def alone(profile: int) -> Candidate:
    return Candidate("built for this shape alone", only_for=profile)


def all_in_inductor(job: Job) -> Candidate:
    """Projections stay apart, since Inductor would copy each slice of a joined result."""
    apart = Choices({("projections", ""): "apart"})
    names = (node.name for node in facts.calls(lower(job, apart)))
    choices = apart | Choices(in_torch=dict.fromkeys(names, "Inductor ran the whole model faster"))
    return Candidate("all of it in Inductor", choices, uses_inductor=True)


def between_engines_in_inductor(only_for: int | None) -> Candidate:
    return Candidate("the PyTorch ops in Inductor", only_for=only_for, uses_inductor=True)


def _to_pytorch(ops: list[fx.Node]) -> Iterator[Candidate]:
    groups = {
        name: [node for node in ops if kinds.packet(node.target) in kind]
        for name, kind in _FOR_PYTORCH.items()
    }
    grouped = [node for node in groups["convolutions"] if facts.arguments(node)["groups"] != 1]
    if grouped != groups["convolutions"]:
        groups["grouped convolutions"] = grouped
    tied = dict.fromkeys(_sharing_weights(ops), "each engine would hold a copy of its tied weight")
    for name, nodes in groups.items():
        if nodes:
            in_torch = tied | dict.fromkeys((node.name for node in nodes), _WHY)
            yield Candidate(f"{name} in PyTorch", Choices(in_torch=in_torch))


def _sharing_weights(ops: list[fx.Node]) -> list[str]:
    readers = collections.defaultdict(list)
    for site in filter(None, map(Site.of, ops)):
        if (weight := facts.constant(site.weight)) is not None:
            readers[identity(weight)].append(site.node.name)
    return [name for names in readers.values() if names[1:] for name in names]


def _feeds_activation(node: fx.Node) -> bool:
    def reaches(user: fx.Node) -> bool:
        op = kinds.packet(user.target)
        return op in _ACTIVATIONS or (op in _VIEWS and any(map(reaches, user.users)))

    is_heavy = kinds.packet(node.target) in kinds.MATMULS | kinds.CONVOLUTIONS
    return is_heavy and any(map(reaches, node.users))


def _other_forms(job: Job, base: Choices, stages: list[Stage]) -> Iterator[Candidate]:
    """Each form wherever it applies, and then for each kind and size of op alone."""
    counts: dict[tuple[str, str], collections.Counter[str]] = {}
    for stage in stages:
        for (decision, site), taken in Draft(job, base, stage, "engine").net.decisions.items():
            for form in FORMS[decision]:
                if site and form != taken and decision not in _UNTUNED:
                    counts.setdefault((decision, form), collections.Counter())[site.signature] += 1
    by_size = []
    for (decision, form), signatures in counts.items():
        forms = {(decision, signature): form for signature in signatures}
        yield Candidate(f"{decision} as {form}", Choices(forms))
        for signature, count in signatures.items() if len(signatures) > 1 else ():
            choices = Choices({(decision, signature): form})
            by_size.append((count, Candidate(f"{decision} as {form} in {signature}", choices)))
    yield from (candidate for _, candidate in sorted(by_size, key=lambda entry: -entry[0]))
