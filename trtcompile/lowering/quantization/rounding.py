"""Quantizes a float model's weights and activations, for `weight_dtype` and `activation_dtype`."""

import fnmatch
import math
import re
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from trtcompile.artifact.low_bit import LowBit, limits, pack_int4, rounded
from trtcompile.artifact.ops import low_bit_linear
from trtcompile.graph import editing, facts, kinds, origins
from trtcompile.graph.kinds import aten
from trtcompile.lowering.quantization.sites import (
    MIN_GROUP_SIZE,
    identity,
    input_peak,
    matrix_of,
    note_in_floats,
    sites,
)
from trtcompile.options import Options
from trtcompile.target.target import INT4

#: Inputs saturate at this multiple of the largest in calibration. In fp8, room costs no precision.
_HEADROOM = 2


def is_within(path: str, names: Collection[str]) -> bool:
    """Whether a module is, or is inside, one whose name ends in one of these, as `mlp.gate`."""
    return any(fnmatch.fnmatchcase(f".{path}.", f"*.{name}.*") for name in names)


def quantize_weights(graph: fx.Graph, options: Options, keep: kinds.Predicate) -> None:
    """Of linear layers, and of an embedding table that is tied to one."""
    found = []
    for site in sites(graph):
        if (value := facts.constant(site.weight)) is not None and not keep(site.node):
            found.append((site, value.t() if site.transposed else value))
    tables = {identity(weight) for site, weight in found if site.is_lookup}
    chosen = [(site, weight) for site, weight in found if not _is_spared(site.node, options)]
    # Another constant in a bare matmul may be no weight at all, but a filter bank or a rotation.
    layers = {
        identity(weight)
        for site, weight in chosen
        if site.node.target in (aten.linear.default, aten.addmm.default)
        or (not site.is_lookup and identity(weight) in tables)
    }
    made: dict[Any, LowBit | str] = {}
    for site, weight in reversed(chosen):  # so that no site's input has been replaced yet
        if (key := identity(weight)) in layers:
            matrix = made[key] = made.get(key) or quantized(weight, options)
            if isinstance(matrix, str):
                note_in_floats(site.node, f"its weight is stored in floats: {matrix}")
            else:
                site.replace(matrix)
    editing.remove_dead(graph)


def quantize_inputs(graph: fx.Graph, options: Options) -> None:
    """Of the matmuls whose weights have the activations' type."""
    for node in graph.find_nodes(op="call_function", target=low_bit_linear):
        if facts.arguments(node)["input_scale"] is not None or _is_spared(node, options):
            continue
        matrix, peak = matrix_of(node), input_peak(node)
        is_plain = matrix.scale.shape[1] == 1 and matrix.offset is None
        if matrix.dtype != options.activation_dtype or not is_plain:
            reason = "its weight has another type, or groups"
            note_in_floats(node, f"its input stays in floats: {reason}")
        elif not peak:
            note_in_floats(node, "its input stays in floats: no calibration call gave it a range")
        else:
            position = list(facts.arguments(node)).index("input_scale")
            node.update_arg(position, _HEADROOM * peak / limits(matrix.dtype)[1])


def _is_spared(node: fx.Node, options: Options) -> bool:
    # Dynamo writes a path as an expression, such as L['self'].layers[0].
    path = ".".join(re.findall(r"[^.\[\]']+", origins.module_path(node).replace("._modules", "")))
    return is_within(path, options.unquantized_modules)


def quantized(weight: torch.Tensor, options: Options) -> LowBit | str:
    """Rounded to the nearest level, or why it cannot be."""
    dtype: Any = options.weight_dtype
    columns = weight.shape[1]
    size = math.gcd(columns, options.weight_group_size) if dtype == INT4 else columns
    if dtype == INT4 and size < MIN_GROUP_SIZE:
        return f"int4 needs a multiple of {MIN_GROUP_SIZE} inputs, not {columns}"
    groups = weight.unflatten(1, (-1, size))
    low, high = (x.float() for x in groups.aminmax(dim=-1))
    if not (low.isfinite() & high.isfinite()).all():
        return "it is not finite"
    if dtype != INT4:
        scale = high.maximum(-low).div_(limits(dtype)[1]).clamp_min_(torch.finfo().tiny)
        return LowBit(rounded(weight / scale, dtype).contiguous(), scale)
    # The least scale that leaves each value within half a step of -8..7.
    scale = (high / 7.5).maximum(low / -8.5).to(weight.dtype)
    scale = scale.clamp_min_(torch.finfo(weight.dtype).tiny)
    steps = (groups / scale.float()[..., None]).round_().clamp_(-8, 7)
    return LowBit(pack_int4(steps.to(torch.int8).flatten(1)), scale)
