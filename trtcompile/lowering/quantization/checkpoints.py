"""Keeps quantized the weights that arrive so, and notes what must be computed in floats."""

from typing import Any

import torch
from torch import fx

from trtcompile.artifact.low_bit import LowBit, limits, pack_int4
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.tracing import insert_trace
from trtcompile.lowering.quantization.dialects import FP8, Rounding, is_dialect, spell_out
from trtcompile.lowering.quantization.reading import CASTS, RESHAPES, STORED_TYPES, Constants
from trtcompile.lowering.quantization.sites import (
    MIN_GROUP_SIZE,
    insert_linear,
    note_in_floats,
    sites,
)
from trtcompile.torch_internals import is_erased

#: Matmuls with int4 weights in a layout of their own: (x, weight, group size, scales and offsets).
_PACKED = kinds.packets("_weight_int4pack_mm _weight_int4pack_mm_for_cpu")
#: The same, of torchao's default int4 format: (x, weight, scales, offsets).
_MSLK = "mslk.bf16i4bf16_rowwise.default"
_SCALED = kinds.packets("_scaled_mm")

_WIDENED = (
    "its weight is stored in floats: only matmuls and embeddings read quantized ones, with a "
    f"scale for each output or each {MIN_GROUP_SIZE} or more inputs"
)
_ROUNDED_IN_FLOATS = (
    "its input is rounded, but stays in floats: that takes a matmul with weights of the same "
    "8-bit type, one fixed scale, and no groups or zero points"
)


def keep_quantized(graph: fx.Graph, has_int4: bool, keep: kinds.Predicate) -> None:
    """Must precede folding, which would dequantize the weights."""
    if not any(map(_may_be_quantized, graph.nodes)):
        return
    roundings = {rounding.node: rounding for rounding in spell_out(graph, keep)}
    constants = Constants(graph, keep)
    for site in reversed(sites(graph)):  # so that no site's input has been replaced yet
        if keep(site.node) or not (affine := constants.affine(site.weight)):
            continue
        if matrix := (affine.moved(torch.t) if site.transposed else affine).matrix(has_int4):
            rounding = roundings.get(site.x)
            scale = _input_scale(rounding, matrix, constants) if rounding else None
            if rounding and scale:
                site = site._replace(x=_unrounded(site.node, rounding, scale))
            site.replace(matrix, scale)
    for node in facts.calls(graph):
        op = kinds.packet(node.target)
        if op in _SCALED and not keep(node):
            _replace_scaled_mm(node, constants)
        elif (op in _PACKED or str(node.target) == _MSLK) and has_int4 and not keep(node):
            _replace_packed_mm(node, constants)
    editing.remove_dead(graph)
    for node in roundings:
        if not is_erased(node) and node not in constants:
            note_in_floats(_reader(node, constants), _ROUNDED_IN_FLOATS)
    widening = [node for node in facts.calls(graph) if node in constants and _widens_weight(node)]
    for reader in dict.fromkeys(_reader(node, constants) for node in widening):
        note_in_floats(reader, _WIDENED)
    for node in widening:  # TensorRT lets nothing but a dequantize layer read such a constant
        editing.replace(node, editing.insert_constant(node, constants.value(node)))
    editing.remove_dead(graph)


def _may_be_quantized(node: fx.Node) -> bool:
    if node.op == "get_attr":
        return any(x.dtype in STORED_TYPES and x.ndim > 1 for x in facts.tensors(node))
    return is_dialect(node) or kinds.packet(node.target) in _PACKED


def _input_scale(rounding: Rounding, matrix: LowBit, constants: Constants) -> float | None:
    """The one scale of a rounding that the matmul can do itself, if it is such."""
    numbers = (*rounding.scales, *rounding.zero_points, rounding.low, rounding.high)
    if not all(x in constants for x in numbers) or rounding.dtype != matrix.dtype:
        return None

    def distinct(arguments: tuple[Any, ...]) -> set[float]:
        given = (constants.value(x) for x in arguments if x is not None)
        return {n for x in given for n in (x.flatten().tolist() if torch.is_tensor(x) else [x])}

    scales, is_symmetric = distinct(rounding.scales), distinct(rounding.zero_points) <= {0}
    is_plain = matrix.offset is None and matrix.scale.shape[1] == 1
    return scales.pop() if len(scales) == 1 and is_symmetric and is_plain else None


def _unrounded(before: fx.Node, rounding: Rounding, scale: float) -> fx.Node:
    def prepared(x: torch.Tensor, low: Any, high: Any) -> torch.Tensor:
        is_whole_range = (low, high) == limits(rounding.dtype)
        x = x if is_whole_range else x.clamp(low * scale, high * scale)
        return x.to(facts.traced(rounding.node).dtype)

    return insert_trace(before, prepared, rounding.source, rounding.low, rounding.high)


def _replace_scaled_mm(node: fx.Node, constants: Constants) -> None:
    """torchao's fp8 activations. The graph has divided them by their scales, and cast them."""
    named = facts.arguments(node)
    x, weight, x_scale, weight_scale = list(named.values())[:4]
    rows, columns = facts.traced(node).shape
    if not (affine := constants.affine(weight)) or weight_scale not in constants:
        return
    scale = constants.value(weight_scale)
    is_fp8 = facts.traced(x).dtype == affine.steps.dtype == FP8 != facts.traced(node).dtype
    is_by_row = facts.traced(x_scale).shape[-1:] in ((), (1,))
    is_by_column = scale.numel() == 1 or scale.shape == (1, columns)
    if not (is_fp8 and is_by_row and is_by_column) or named["scale_result"] is not None:
        return
    source = x
    while kinds.packet(source.target) in RESHAPES | CASTS and facts.traced(source).dtype == FP8:
        source = source.args[0]
    if facts.traced(source).itemsize == 1 and facts.traced(source).dtype != FP8:
        return  # a view of other bytes
    shape = rows, len(affine.steps)
    floats = insert_trace(node, lambda x: x.float().reshape(shape), source)
    matrix = LowBit(affine.steps.t(), scale.reshape(-1, 1).expand(columns, 1).contiguous())

    def finished(product: torch.Tensor, scale: torch.Tensor, bias: Any) -> torch.Tensor:
        product = product * scale.reshape(-1, 1)
        return (product if bias is None else product + bias).to(facts.traced(node).dtype)

    product = insert_linear(node, floats, matrix, None, 1.0)
    editing.replace(node, insert_trace(node, finished, product, x_scale, named["bias"]))


def _replace_packed_mm(node: fx.Node, constants: Constants) -> None:
    """The layout differs by GPU, so the op itself unpacks it, from an identity matrix."""
    x, *rest = node.args
    if node.kwargs or not all(argument in constants for argument in rest):
        return
    weight, *others = map(constants.value, rest)
    if kinds.packet(node.target) in _PACKED:
        scale, offset = others[1].unbind(-1)
        unit = others[0], torch.stack([torch.ones_like(scale), torch.zeros_like(offset)], -1)
    else:
        scale, offset = others
        unit = torch.ones_like(scale), torch.zeros_like(offset)
    like = facts.traced(x)
    identity = torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    steps = node.target(identity, weight, *unit).t().to(torch.int8)  # type: ignore[operator]
    matrix = LowBit(pack_int4(steps), scale.t().contiguous(), offset.t().contiguous())
    editing.replace(node, insert_linear(node, x, matrix, None))  # type: ignore[arg-type]


def _widens_weight(node: fx.Node) -> bool:
    if kinds.packet(node.target) not in CASTS or facts.traced(node).itemsize == 1:
        return False
    stored = facts.traced(node.args[0])
    is_weight = stored.dtype in (torch.int8, FP8) and sum(n > 1 for n in stored.shape) > 1
    return is_weight and facts.traced(node).is_floating_point()


def _reader(node: fx.Node, constants: Constants) -> fx.Node:
    """The op that the value is for."""
    user = next(iter(node.users))
    if user.op == "output":
        return node
    return _reader(user, constants) if user in constants else user
