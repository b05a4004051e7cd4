"""What a refittable model keeps: its weights by name, and how its constants derive from those."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import xxhash
from torch import fx

from trtcompile.artifact.format.container import tensor_bytes
from trtcompile.artifact.program import moved
from trtcompile.errors import FrozenWeights

_LIBRARY = torch.library.Library("trtcompile", "FRAGMENT")
_LIBRARY.define("require_unchanged(Tensor x, str digest, str weights) -> ()")


class WeightSpec(NamedTuple):
    """An entry of the original model's state dict."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The name that its value goes by, which tied weights share. None if a refit ignores it.
    source: str | None


@dataclass(frozen=True)
class Weights:
    specs: Mapping[str, WeightSpec]
    #: By source, copies on the host. They complete a refit that brings only some weights.
    #: A file without weights has none.
    values: Mapping[str, torch.Tensor] = field(repr=False)
    #: By source, of the values that the plans and the checks were made for.
    digests: Mapping[str, str] = field(repr=False)
    #: If the model was compiled with PEFT's adapters in it, a digest of their settings.
    adapters: str = ""

    @property
    def are_absent(self) -> bool:
        return len(self.values) < len(self.digests)


class Destination(NamedTuple):
    """Where a derived tensor goes."""

    #: An index among the variant's engines, or None for its program.
    engine: int | None
    #: Among that engine's weights, or among the program's attributes.
    position: int
    #: The sources that it depends on.
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Derivations:
    """Repeats on other weights what the compiler did to the first: fold, join, cast, quantize."""

    #: Takes the `sources`, and returns a tensor for each of the `destinations`.
    code: fx.GraphModule
    sources: tuple[str, ...]
    destinations: tuple[Destination, ...]

    def run(self, values: Mapping[str, torch.Tensor]) -> dict[Destination, torch.Tensor]:
        with torch.no_grad():
            derived = self.code.forward(*(values[name] for name in self.sources))
        return dict(zip(self.destinations, derived, strict=True))

    def moved(self, source: torch.device, target: torch.device) -> "Derivations":
        return dataclasses.replace(self, code=moved(self.code, source, target))


def digest(x: torch.Tensor) -> str:
    return xxhash.xxh128_hexdigest(tensor_bytes(x))


def name_in_plan(index: int) -> str:
    """What TensorRT's refitter calls this one of a network's weights."""
    return f"weights_{index}"


@torch.library.impl(_LIBRARY, "require_unchanged", "CompositeExplicitAutograd")
def _require_unchanged(x: torch.Tensor, expected: str, weights: str) -> None:
    if digest(x) != expected:
        raise FrozenWeights(
            f"The engines were shaped by the first values of {weights}, and do not suit the new "
            "ones. That happens if those are not finite, have another range, or serve as sizes or "
            "indices. Compile the model again with the new weights."
        )


#: Raises unless `x` has this digest. It stands wherever the compiler read a value and branched.
require_unchanged = torch.ops.trtcompile.require_unchanged.default
