"""Reads a quantized matrix off the arithmetic that dequantizes it, however that is written."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trtcompile.artifact.low_bit import LowBit, pack_int4
from trtcompile.graph import facts, kinds, provenance
from trtcompile.graph.editing import ANY_STRIDES
from trtcompile.lowering.quantization.sites import FLOAT_TYPES, MIN_GROUP_SIZE
from trtcompile.profiles.symbols import SYMBOLIC
from trtcompile.torch_internals import pytree

STORED_TYPES = (torch.int8, torch.uint8, torch.float8_e4m3fn)
CASTS = kinds.packets("to _to_copy type_as")
#: These keep the order of the elements.
RESHAPES = kinds.packets(
    "view _unsafe_view reshape flatten unflatten squeeze unsqueeze contiguous clone detach alias"
)
_MOVES = RESHAPES | kinds.packets("t numpy_T transpose permute slice select")
_ARITHMETIC = kinds.packets("add sub mul div")


class Affine(NamedTuple):
    """`steps * scale + offset`. The last two broadcast over the first."""

    steps: Tensor
    scale: Tensor
    offset: Tensor

    def moved(self, move: Any) -> "Affine":
        """With its elements rearranged. What was broadcast stays so where that is a view."""
        return Affine(
            move(self.steps), *(_compact(move(x.expand_as(self.steps))) for x in self[1:])
        )

    def matrix(self, has_int4: bool) -> LowBit | None:
        """None unless the scales are constant along runs of columns."""
        steps, scale, offset = self
        columns = steps.shape[1]
        factors = [torch.atleast_2d(x) for x in self[1:]]
        with provenance.unobserved():  # in other weights, other neighbours happen to be equal
            edges = ((x[:, 1:] != x[:, :-1]).any(0).nonzero() + 1 for x in factors)
            size = math.gcd(columns, *(n for found in edges for n in found.flatten().tolist()))
        runs = (x.unflatten(1, (-1, size)) for x in factors if x.shape[1] > 1)
        if size < min(MIN_GROUP_SIZE, columns) or not all((x == x[..., :1]).all() for x in runs):
            return None
        scale, offset = (x.expand_as(steps)[:, ::size].contiguous() for x in (scale, offset))
        if not steps.is_floating_point():
            low, high = (x.long() for x in steps.aminmax())
            fits = ((low >= -8) & (high < 8)) | ((low >= 0) & (high < 16))
            is_int4 = has_int4 and not size % 2 and bool(fits)
            shift = 8 * bool(high >= 8) if is_int4 else 128 * (steps.dtype == torch.uint8)
            if shift or steps.dtype != torch.int8:
                steps, offset = (steps.short() - shift).to(torch.int8), offset + shift * scale
            steps = pack_int4(steps) if is_int4 else steps
        return LowBit(steps, scale, offset if offset.any() else None)


class Constants:
    """The part of a graph that depends on constants alone. Unlike folding, it keeps no result."""

    def __init__(self, graph: fx.Graph, keep: kinds.Predicate) -> None:
        self._nodes = {node for node in graph.nodes if facts.constant(node) is not None}
        for node in facts.calls(graph):
            is_pure = kinds.is_core(node) and not kinds.has_effects(node) and not keep(node)
            if is_pure and self._nodes.issuperset(node.all_input_nodes):
                leaves = pytree.tree_leaves((node.args, node.kwargs))
                is_fixed = not any(isinstance(x, SYMBOLIC) for x in leaves)
                if is_fixed and isinstance(facts.traced(node), Tensor):
                    self._nodes.add(node)

    def __contains__(self, argument: Any) -> bool:
        return not isinstance(argument, fx.Node) or argument in self._nodes

    def value(self, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return argument
        if (known := facts.constant(argument)) is not None:
            return known
        return self._call(argument, *fx.node.map_arg(argument.args, self.value))

    def affine(self, node: Any) -> Affine | None:
        """The node's value, if it is an 8-bit tensor that is only moved, scaled and shifted."""
        if not isinstance(node, fx.Node) or node not in self:
            return None
        dtype, op = facts.traced(node).dtype, kinds.packet(node.target)
        if dtype in STORED_TYPES:
            steps = self.value(node)
            return Affine(steps, *(torch.tensor(x, device=steps.device) for x in (1.0, 0.0)))
        if dtype not in FLOAT_TYPES or node.target is kinds.aten.view.dtype:
            return None
        if op in CASTS:
            return self.affine(node.args[0])
        if op in _MOVES and (inner := self.affine(node.args[0])):
            return inner.moved(lambda x: self._call(node, x, *node.args[1:]))
        return self._combined(node) if op in _ARITHMETIC and not node.kwargs else None

    def _combined(self, node: fx.Node) -> Affine | None:
        op, aten, shape = kinds.packet(node.target), kinds.aten, facts.traced(node).shape
        for ours, other in (node.args[:2], node.args[1::-1])[: 1 + (op in (aten.add, aten.mul))]:
            if len(node.args) == 2 and (inner := self.affine(ours)) and inner.steps.shape == shape:
                steps, scale, offset = inner
                number = torch.as_tensor(self.value(other), device=steps.device).float()
                if op in (aten.add, aten.sub):
                    return Affine(steps, scale, op(offset, number))
                return Affine(
                    steps, op(scale, number), op(offset, number) if offset.any() else offset
                )
        return None

    def _call(self, node: fx.Node, *args: Any) -> Tensor:
        kwargs: Any = fx.node.map_arg(node.kwargs, self.value)
        return ANY_STRIDES.get(node.target, node.target)(*args, **kwargs)


def _compact(x: Tensor) -> Tensor:
    return x[tuple(slice(None) if stride else slice(1) for stride in x.stride())]
