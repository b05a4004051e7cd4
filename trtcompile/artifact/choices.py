"""`Choices`: which of several equivalent networks each op gets, and which ops leave the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trtcompile.errors import TrtCompileError

#: Each decision that the compiler makes, and the names of its forms. The first is the plainest.
FORMS = {
    "fusion": ("allowed", "barrier"),
    "optimum": ("ranged", "fixed"),
    "projections": ("apart", "joined"),
    "matmul.batch": ("whole", "chunks"),
    "linear.rank": ("batched", "flattened"),
    "linear.rows": ("exact", "padded"),
    "linear.one_row": ("matmul", "reduction"),
    "linear.one_row_input": ("fused", "barrier"),
    "linear.one_row_outputs": ("single", "groups"),
    "linear.split_k": ("whole", "split"),
    "linear.bias": ("half", "float32"),
    "linear.int8_operands": ("rows_first", "weights_first"),
    "linear.quantized_input": ("float", "quantized"),
    "linear.fp8_input": ("float", "terms"),
    "linear.many_rows": ("fused", "dequantized"),
    "attention.one_query": ("matmul", "reduction"),
    "attention.one_query_heads": ("repeated", "grouped"),
    "attention.heads": ("repeated", "grouped"),
    "attention.split_k": ("whole", "split"),
    "attention.mask": ("selected", "added"),
    "rotation.one_token": ("gather", "skipped"),
    "experts.few_rows": ("blocks", "reduction"),
    "convolution.stem": ("direct", "space_to_depth"),
    "convolution.depthwise": ("layer", "shifts"),
    "convolution.sum": ("whole", "parts"),
    "max_pool": ("layer", "slices"),
    "convolution.one_pixel": ("layer", "linear"),
    "gelu": ("erf", "tanh"),
    "layer_norm.rank": ("batched", "flattened"),
    "mean": ("reduction", "pool"),
    "mean.one_image": ("same", "reduction"),
    "group_norm": ("means", "layer"),
    "recurrence": ("loop", "unrolled"),
}


class Site(NamedTuple):
    """An op at which a decision is made."""

    #: The name of its node.
    node: str
    #: The operator with its operands' types and shapes, which a repeated layer shares.
    signature: str


@dataclass(frozen=True)
class Choices:
    """Departures from the compiler's defaults, as plain data."""

    #: By decision and place. A place is a site's node or signature, or "" for everywhere.
    forms: Mapping[tuple[str, str], str] = field(default_factory=dict)
    #: By node, why it stays in PyTorch although it would convert.
    in_torch: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for (decision, _), form in self.forms.items():
            if form not in FORMS.get(decision, ()):
                raise TrtCompileError(f"The decision {decision!r} has no form {form!r}.")

    def takes(self, decision: str, form: str, by_default: bool, site: Site | None = None) -> bool:
        """Whether the site gets this form. The narrowest place that holds the site decides."""
        for place in (*(site or ()), ""):
            if given := self.forms.get((decision, place)):
                return given == form
        return by_default

    def __or__(self, other: "Choices") -> "Choices":
        return Choices({**self.forms, **other.forms}, {**self.in_torch, **other.in_torch})
