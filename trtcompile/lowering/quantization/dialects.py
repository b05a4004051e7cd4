"""Spells out the quantize and dequantize ops of PT2E, torchao and ModelOpt as aten arithmetic.

They are known by name, so none of those packages is imported, and no saved file needs them.
"""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from trtcompile.artifact.low_bit import limits
from trtcompile.graph import editing, facts, kinds
from trtcompile.graph.tracing import insert_trace

FP8 = torch.float8_e4m3fn

_AFFINE = re.compile(
    r"(?:quantized_decomposed|torchao)\.(?P<way>quantize|dequantize)_(?P<layout>per_tensor|"
    r"per_channel|per_token|per_channel_group|affine|affine_float8_non_decomposed)\.\w+"
)
_MODELOPT = "tensorrt.quantize_op.default"
_FP8_SCALE = "torchao.choose_scale_float8.default"
#: ModelOpt takes a range up to this for an empty one.
_EMPTY_RANGE = 2.0**-24


class Rounding(NamedTuple):
    """A quantize op with its dequantize op. Scales and zero points are numbers or nodes."""

    #: The dequantized result.
    node: fx.Node
    source: fx.Node
    dtype: torch.dtype
    low: Any
    high: Any
    #: Those of both ops.
    scales: tuple[Any, ...]
    zero_points: tuple[Any, ...]


class _Grid(NamedTuple):
    """The arguments that the affine ops share, under whichever names."""

    x: Any
    scale: Any
    zero_point: Any
    low: Any
    high: Any
    dtype: torch.dtype
    #: For each axis, how many elements share a scale. None if the scale just broadcasts.
    block: list[Any] | None


def is_dialect(node: fx.Node) -> bool:
    name = str(node.target)
    return name in (_MODELOPT, _FP8_SCALE) or bool(_AFFINE.fullmatch(name))


def spell_out(graph: fx.Graph, keep: kinds.Predicate) -> list[Rounding]:
    found: list[Rounding] = []
    #: For the result of a quantize op: the same values while they are still floats.
    quantized: dict[fx.Node, tuple[fx.Node, _Grid]] = {}
    for node in filter(is_dialect, facts.calls(graph)):
        named, match = facts.arguments(node), _AFFINE.fullmatch(str(node.target))
        if keep(node) or not all(_is_plain(source) for source in node.all_input_nodes):
            continue
        dtype = facts.traced(node).dtype
        if match and match["way"] == "quantize":
            grid = _grid(named, match["layout"], dtype)
            steps = insert_trace(node, _quantize, *grid)
            new = editing.insert_call(node, kinds.aten.to.dtype, steps, dtype)
            quantized[new] = steps, grid
        elif match:
            grid = _grid(named, match["layout"], facts.traced(node.args[0]).dtype)
            steps, first = quantized.get(grid.x, (grid.x, None))
            steps = steps if _skips_the_cast(steps, grid.dtype) else grid.x
            scaling = grid.scale, grid.zero_point, grid.block
            new = insert_trace(node, _dequantize, steps, *scaling, dtype)
            if first:
                both = (first.scale, grid.scale), (first.zero_point, grid.zero_point)
                # PT2E rounds to whole numbers even in fp8, which TensorRT's layer would not.
                kind = torch.int32 if grid.dtype == FP8 and first.block is not None else grid.dtype
                found.append(Rounding(new, first.x, kind, first.low, first.high, *both))
        elif str(node.target) == _MODELOPT:
            if not (rounding := _spell_out_modelopt(node, named)):
                continue
            found.append(rounding)
            new = rounding.node
        elif named["scale_dtype"] in (torch.float32, 6):  # a schema's default is the type's number
            bounds = named["hp_value_lb"], named["hp_value_ub"]
            kind = named["float8_dtype"] if isinstance(named["float8_dtype"], torch.dtype) else FP8
            new = insert_trace(
                node, _fp8_scale, named["tensor"], named["block_size"], kind, *bounds
            )
        else:
            continue
        editing.replace(node, new)
    return found


def _is_plain(source: fx.Node) -> bool:
    return isinstance(facts.traced(source), Tensor) and not facts.unknown_shape(source)


def _skips_the_cast(steps: fx.Node, dtype: torch.dtype) -> bool:
    """Whole numbers in range need no cast to bytes and back. A weight keeps it, to be stored so."""
    pending, seen = [steps], set()
    while pending and not dtype.is_floating_point:
        if (node := pending.pop()).op == "placeholder" or facts.is_state(node):
            return True
        seen.add(node)
        pending += (source for source in node.all_input_nodes if source not in seen)
    return False


def _grid(named: dict[str, Any], layout: str, dtype: torch.dtype) -> _Grid:
    x = next(iter(named.values()))
    shape = list(facts.traced(x).shape)
    ones = [1] * (len(shape) - 1)
    block: Any = named.get("block_size")
    if layout == "per_tensor":
        block = shape
    elif layout == "per_channel":
        block = [1 if axis == named["axis"] % len(shape) else n for axis, n in enumerate(shape)]
    elif layout == "per_token":
        block = [*ones, shape[-1]]
    elif layout == "per_channel_group":
        block = [*ones, min(named["group_size"], shape[-1])]
    given = named.get("quant_min"), named.get("quant_max")
    low, high = (a if b is None else b for a, b in zip(limits(dtype), given, strict=True))
    scale = named.get("scale", named.get("scales"))
    return _Grid(
        x, scale, named.get("zero_point", named.get("zero_points")), low, high, dtype, block
    )


def _spell_out_modelopt(node: fx.Node, named: dict[str, Any]) -> Rounding | None:
    """Its one op both quantizes and dequantizes, and takes the largest magnitude for a scale."""
    bits, x = named["num_bits"], named["input"]
    if (bits, named["exponent_bits"]) == (8, 4):
        dtype, (low, high) = FP8, limits(FP8)
    elif bits <= 8 and not named["exponent_bits"]:
        dtype = torch.uint8 if named["unsigned"] else torch.int8
        high = 2 ** (bits - 1 + named["unsigned"]) - 1
        low = 0 if named["unsigned"] else -high - (not named["narrow_range"])
    else:
        return None

    def scale_of(amax: Tensor) -> Tensor:
        if dtype == FP8:
            return amax.float().masked_fill(amax <= _EMPTY_RANGE, 1) / high
        return amax.float().clamp_min(_EMPTY_RANGE) / high

    scale = insert_trace(node, scale_of, named["amax"])
    steps = insert_trace(node, _quantize, x, scale, None, low, high, dtype, None)
    if not _skips_the_cast(steps, dtype):
        steps = editing.insert_call(node, kinds.aten.to.dtype, steps, dtype)
    result = insert_trace(node, _dequantize, steps, scale, None, None, facts.traced(node).dtype)
    return Rounding(result, x, dtype, low, high, (scale,), ())


def _quantize(
    x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any, dtype: torch.dtype, block: Any
) -> Tensor:
    """All but the last cast."""
    steps = x.float() * (1.0 / _spread(scale, x, block))
    if block is not None or not dtype.is_floating_point:
        steps = steps.round()
    if _may_shift(zero_point):
        steps = steps + _spread(zero_point, x, block)
    return steps.clamp(low, high)


def _dequantize(x: Tensor, scale: Any, zero_point: Any, block: Any, dtype: torch.dtype) -> Tensor:
    steps = x.float() - _spread(zero_point, x, block) if _may_shift(zero_point) else x.float()
    return (steps * _spread(scale, x, block)).to(dtype)


def _fp8_scale(x: Tensor, block: list[Any], dtype: torch.dtype, low: Any, high: Any) -> Tensor:
    counts = _block_counts(x, block)
    blocks = x.reshape([n for pair in zip(counts, block, strict=True) for n in pair])
    peak = blocks.abs().amax(list(range(1, blocks.ndim, 2)))
    peak = peak if low is None and high is None else peak.clamp(low, high)
    return (peak / limits(dtype)[1]).float()


def _may_shift(zero_point: Any) -> bool:
    return zero_point.numel() > 0 if isinstance(zero_point, Tensor) else bool(zero_point)


def _block_counts(x: Tensor, block: list[Any]) -> list[Any]:
    """Sizes are compared as text, which adds no guard."""
    return [1 if str(b) == str(n) else n // b for n, b in zip(x.shape, block, strict=True)]


def _spread(values: Any, x: Tensor, block: list[Any] | None) -> Any:
    """Scales or zero points, so that they broadcast over `x`."""
    if not isinstance(values, Tensor):
        return values
    values = values.float()
    if block is None:
        return values
    values = values.reshape(counts := _block_counts(x, block))
    for axis, (count, size) in enumerate(zip(counts, block, strict=True)):
        if "1" not in (str(count), str(size)):
            values = values.repeat_interleave(size, axis)
    return values
