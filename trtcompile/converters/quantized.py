"""Matmuls and embeddings that read a quantized matrix."""

import math

import torch

from trtcompile.artifact import ops
from trtcompile.converters.forms.eight_bits import (
    FP8,
    dequantized,
    product_in_terms,
    rounded,
    rounded_product,
)
from trtcompile.converters.forms.few_rows import (
    as_reduction,
    by_row_count,
    computed_once,
    row_groups,
)
from trtcompile.converters.forms.many_rows import by_row_range
from trtcompile.converters.indexing import bounded
from trtcompile.converters.linear import biased, flattened, split_k
from trtcompile.converters.registry import Result, converter
from trtcompile.graph import provenance
from trtcompile.network.recipe import PackedInt4
from trtcompile.network.size import smaller, splits_at_one
from trtcompile.network.tensor import HALF_TYPES, Tensor, where
from trtcompile.target.library import trt_dtype
from trtcompile.target.quirks import Quirk

_INT4_PAIRS = torch.uint8

#: What one unit of each stored type is dequantized to. It is a power of two, so that the values
#: stay exact, and small, so that float16 sums do not overflow.
_UNITS = {torch.int8: 2.0**-10, FP8: 2.0**-12, _INT4_PAIRS: 2.0**-6}


@converter(ops.low_bit_linear)
def low_bit_linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    bias: Tensor | None,
    input_scale: float | None,
    tied: bool,
    *,
    out: Result,
) -> Tensor:
    net, x = x.net, flattened(x)
    if input_scale is not None:
        scaled = x.precise() * (1 / input_scale)
        if net.takes("linear.quantized_input", "quantized", by_default=True):
            product = rounded_product(scaled, _stored(weight), weight.dtype)
            return biased((product * _row_factors(scale, input_scale)).to(x.dtype), bias, out)
        x = (rounded(scaled, weight.dtype) * input_scale).to(x.dtype)
    result = _product(x, weight, scale, tied)
    if offset is not None:  # it multiplies the sum of each group of inputs
        size = x.shape[1] // (count := offset.shape[1])
        means = x.reshape((x.shape[0], count, size)).precise().reduce("AVG", [-1]).to(x.dtype)
        result = result + means.matmul(offset.to(x.dtype), transpose=True).precise() * size
    return biased(result.to(x.dtype), bias, out)


@converter(ops.low_bit_embedding)
def low_bit_embedding(
    weight: Tensor, indices: Tensor, scale: Tensor, offset: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, unit = bounded((indices, weight.shape[0])), _UNITS[weight.dtype]
    picked = dequantized(_stored(weight), weight.net.tensor(unit, dtype)).gather(0, rows)
    offsets = None if offset is None else offset.gather(0, rows)
    return _scaled(picked, scale.gather(0, rows).precise() / unit, offsets).to(dtype)


def _product(x: Tensor, weight: Tensor, scale: Tensor, tied: bool) -> Tensor:
    """In float32. A scale for a whole row goes on the result, which keeps the weights exact."""
    net, has_groups, unit = x.net, scale.shape[1] != 1, _UNITS[weight.dtype]
    is_int4 = weight.dtype == _INT4_PAIRS
    would_fold = weight.dtype == FP8 and net.target.has(Quirk.FOLDED_FP8_WEIGHTS)
    has_terms = weight.dtype == FP8 and x.dtype in HALF_TYPES and not has_groups
    if has_terms and net.takes("linear.fp8_input", "terms", by_default=would_fold):
        return product_in_terms(x, _stored(weight)) * _row_factors(scale, 1)
    parts = split_k(x, weight, is_possible=not (has_groups or tied or is_int4))
    stored = _stored(parts.split(weight))
    would_fold |= _comes_as_floats(weight)

    def matrix(dtype: torch.dtype, at_run_time: bool = would_fold) -> Tensor:
        if has_groups and not at_run_time and _is_positive(scale.to(dtype)):
            return dequantized(stored, scale.to(dtype), axis=1)
        one = net.tensor(unit, dtype)
        if at_run_time or has_groups:
            one = where(_never(x), 2 * unit, one)
        values = dequantized(stored, one)
        return _scaled(values, _times(scale, 1 / unit)).to(dtype) if has_groups else values

    def one_row(row: Tensor) -> Tensor:
        row, groups = parts.split(computed_once(row)), row_groups(weight)
        if has_groups or would_fold:
            return parts.total(as_reduction(row, matrix(torch.float32), groups))
        # Scaling the sums, and not the weights, saves a multiply for each weight.
        steps = dequantized(stored, net.tensor(1, torch.float32))
        return parts.total(as_reduction(row, steps, groups)) * unit

    def fused(rows: Tensor) -> Tensor:
        rows, has_other_reader = parts.split(rows), tied or splits_at_one(x.shape[0])
        saves_a_copy = has_other_reader and net.target.has(Quirk.WEIGHTS_PER_PROFILE)
        can_swap = not is_int4  # with int4 weights first, the builder crashes
        if can_swap and net.takes("linear.int8_operands", "weights_first", by_default=saves_a_copy):
            products = matrix(x.dtype).matmul(rows, transpose=True).transpose(-1, -2)
        else:
            products = rows.matmul(matrix(x.dtype), transpose=True)
        return parts.total(products).precise()

    def dequantized_first(rows: Tensor) -> Tensor:
        """A factor that is known only at run time keeps the dequantizing out of the matmul.

        Weights that the builder would fold have such a factor already.
        """
        floats = matrix(x.dtype)
        floats = floats if would_fold else floats * where(_never(x), 2, net.tensor(1, x.dtype))
        return parts.total(parts.split(rows).matmul(floats, transpose=True)).precise()

    def several_rows(rows: Tensor) -> Tensor:
        pays = is_int4 and not tied and net.target.has(Quirk.SLOW_INT4_MATMUL)
        return by_row_range("linear.many_rows", "dequantized", rows, fused, dequantized_first, pays)

    result = by_row_count("linear.one_row", x, one_row, several_rows, pays=not is_int4)
    return result if has_groups else result * _row_factors(scale, 1 / unit)


def _stored(weight: Tensor) -> Tensor:
    """A constant layer. Unlike the weight itself, nothing folds it or casts it."""
    assert weight.value is not None
    if _comes_as_floats(weight):
        floats, one = weight.net.constant(weight.value.half()), weight.net.tensor(1, torch.half)
        return weight.net.layer("quantize", floats, one, trt_dtype(weight.dtype))
    if weight.dtype != _INT4_PAIRS:
        return weight.net.layer("constant", weight.shape, weight.value)
    rows, pairs = weight.shape
    return weight.net.layer("constant", (rows, 2 * pairs), PackedInt4(weight.value))


def _comes_as_floats(weight: Tensor) -> bool:
    is_refittable = weight.value is not None and bool(provenance.sources(weight.value))
    has_bytes = weight.dtype != _INT4_PAIRS
    return is_refittable and has_bytes and weight.net.target.has(Quirk.REFITTABLE_BYTES)


def _scaled(values: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    """Each group along the last axis times its scale, in float32."""
    groups = values.reshape((*scale.shape, values.shape[-1] // scale.shape[-1]))
    groups = groups.precise() * scale.unsqueeze(-1)
    return (groups if offset is None else groups + offset.unsqueeze(-1)).reshape(values.shape)


def _times(constant: Tensor, factor: float) -> Tensor:
    assert constant.value is not None
    return constant.net.constant(constant.value.float() * factor)


def _row_factors(scale: Tensor, factor: float) -> Tensor:
    return _times(scale, factor).reshape(scale.shape[:1])


def _is_positive(scale: Tensor) -> bool:
    """As the dequantize layer demands."""
    return scale.value is not None and bool((scale.value > 0).all())


def _never(x: Tensor) -> Tensor:
    """False, but the builder does not see that, and so cannot fold what depends on it."""
    first = x.slice((0, 0), (smaller(x.shape[0], 1), 1), (1, 1))
    return first.precise().reduce("SUM", [0, 1]) > math.inf
