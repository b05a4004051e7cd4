"""The ops that can read a quantized matrix, and the edits that make them do so."""

from typing import Any, NamedTuple

import torch
from torch import fx

from trtcompile.artifact.low_bit import LowBit
from trtcompile.artifact.ops import low_bit_embedding, low_bit_linear
from trtcompile.artifact.report import Fallback
from trtcompile.graph import editing, facts, origins
from trtcompile.graph.kinds import aten
from trtcompile.torch_internals import storage_id

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
#: With shorter groups, the scales would take about as much room as the weights.
MIN_GROUP_SIZE = 16

#: On a matmul: the largest magnitude that its input had in the calibration calls.
input_peak = facts.Fact[float]("input_peak")
_in_floats = facts.Fact[tuple[Fallback, ...]]("in_floats")


class Site(NamedTuple):
    """A matmul with a matrix, or a lookup of its rows."""

    node: fx.Node
    #: The matmul's input, or the indices.
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    #: Whether the matrix is [inputs, outputs], and not [outputs, inputs] as in `linear`.
    transposed: bool = False

    @property
    def is_lookup(self) -> bool:
        return self.node.target is aten.embedding.default

    @classmethod
    def of(cls, node: fx.Node) -> "Site | None":
        op, named = node.target, facts.arguments(node)
        if op is aten.linear.default:
            site = cls(node, named["input"], named["weight"], named["bias"])
        elif op is aten.embedding.default:
            site = cls(node, named["indices"], named["weight"])
        elif op in (aten.mm.default, aten.matmul.default):
            site = cls(node, *named.values(), transposed=True)  # type: ignore[misc]
        elif op is aten.addmm.default and named["beta"] == named["alpha"] == 1:
            site = cls(node, named["mat1"], named["mat2"], named["self"], transposed=True)
        else:
            return None
        matrix = facts.traced(site.weight)
        is_matrix = matrix.ndim == 2 and all(isinstance(n, int) and n for n in matrix.shape)
        return site if is_matrix and matrix.dtype in FLOAT_TYPES else None

    def replace(self, matrix: LowBit, input_scale: float | None = None) -> None:
        node = self.node
        if self.is_lookup:
            weight, scale, offset = _constants(node, matrix)
            arguments = weight, self.x, scale, offset, facts.traced(node).dtype
            new = editing.insert_call(node, low_bit_embedding, *arguments)
        else:
            new = insert_linear(node, self.x, matrix, self.bias, input_scale)
        if (peak := input_peak(node)) is not None:
            input_peak[new] = peak
        editing.replace(node, new)


def sites(graph: fx.Graph) -> list[Site]:
    return [site for site in map(Site.of, facts.calls(graph)) if site]


def insert_linear(
    before: fx.Node, x: fx.Node, matrix: LowBit, bias: Any, input_scale: float | None = None
) -> fx.Node:
    stored = _constants(before, matrix)
    return editing.insert_call(before, low_bit_linear, x, *stored, bias, input_scale, False)


def matrix_of(node: fx.Node) -> LowBit:
    """Of a `low_bit_linear` or a `low_bit_embedding`."""
    named = facts.arguments(node)
    weight, scale = facts.constant[named["weight"]], facts.constant[named["scale"]]
    return LowBit(weight, scale, facts.constant(named["offset"]))


def _low_bit_calls(graph: fx.Graph) -> list[fx.Node]:
    return [x for x in facts.calls(graph) if x.target in (low_bit_linear, low_bit_embedding)]


def stored_types(graph: fx.Graph) -> set[torch.dtype]:
    return {matrix_of(node).dtype for node in _low_bit_calls(graph)}


def identity(x: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied weights, which may be separate nodes and separate tensor objects."""
    return storage_id(x), x.storage_offset(), x.shape, x.stride(), x.dtype


def note_in_floats(node: fx.Node, reason: str) -> None:
    """For the report. It is kept on the graph's output, since the node may be folded away."""
    note = Fallback(origins.op_name(node), reason, origins.source_line(node))
    _in_floats[node.graph.output_node()] = (*in_floats(node.graph), note)


def note_refittable_int8(graph: fx.Graph) -> None:
    for node in _low_bit_calls(graph):
        if matrix_of(node).dtype == torch.int8:
            note_in_floats(node, "a refittable plan stores its int8 weight in float16")


def in_floats(graph: fx.Graph) -> tuple[Fallback, ...]:
    return _in_floats(graph.output_node()) or ()


def _constants(before: fx.Node, matrix: LowBit) -> list[fx.Node | None]:
    return [None if x is None else editing.insert_constant(before, x) for x in matrix]
