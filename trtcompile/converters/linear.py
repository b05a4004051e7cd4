"""Matrix products."""

import functools
import math

from trtcompile.converters.forms.few_rows import (
    SplitK,
    as_reduction,
    by_row_count,
    computed_once,
    row_groups,
)
from trtcompile.converters.forms.many_rows import in_whole_tiles
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.network.size import always_at_most
from trtcompile.network.tensor import HALF_TYPES, Scalar, Tensor
from trtcompile.target.quirks import Quirk

#: With this many input features or weights, a barrier before one row costs less than it saves.
_BARRIER_MIN_FEATURES, _BARRIER_MIN_WEIGHTS = 4096, 1 << 25
#: Row groups share the ops that a reduction inlines, so with them it takes this many weights.
_BARRIER_MIN_GROUPED = 3 << 24
#: Split-K pays for up to this many rows of at least this many features, in this many parts.
_SPLIT_K_MAX_ROWS, _SPLIT_K_MIN_FEATURES, _SPLIT_K_PARTS = 512, 1536, 4


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    net, weight = x.net, weight.with_rank(2)
    saves_copies = net.target.has(Quirk.WEIGHTS_PER_PROFILE)
    if x.ndim > 2 and not net.takes("linear.rank", "flattened", by_default=saves_copies):
        return biased(x.matmul(weight, transpose=True), bias, out)
    x = flattened(x)
    parts = split_k(x, weight)
    weight = parts.split(weight)  # for both branches alike, or the plan would hold it twice

    def one_row(row: Tensor) -> Tensor:
        groups = row_groups(weight)
        is_long = groups == 1 and always_at_most(_BARRIER_MIN_FEATURES, row.shape[1])
        least = _BARRIER_MIN_WEIGHTS if groups == 1 else _BARRIER_MIN_GROUPED
        is_large = always_at_most(least, weight.numel())
        row = computed_once(row, pays=is_long or is_large)
        return parts.total(as_reduction(parts.split(row), weight, groups)).to(x.dtype)

    def several_rows(rows: Tensor) -> Tensor:
        return parts.total(parts.split(rows).matmul(weight, transpose=True)).to(x.dtype)

    tiled = functools.partial(in_whole_tiles, several_rows, out.is_viewed)
    result = by_row_count("linear.one_row", x, one_row, tiled, pays=x.dtype in HALF_TYPES)
    return biased(result, bias, out)


@converter(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, out: Result) -> Tensor:
    return (a.with_rank(2) @ (b.unsqueeze(1) if b.ndim == 1 else b)).reshape(out.shape)


@converter(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def flattened(x: Tensor) -> Tensor:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def split_k(x: Tensor, weight: Tensor, is_possible: bool = True) -> SplitK:
    rows, features = x.shape
    few_rows = rows != 1 and always_at_most(rows, _SPLIT_K_MAX_ROWS)
    few_outputs = few_rows and always_at_most(weight.shape[0], features)
    is_long = always_at_most(_SPLIT_K_MIN_FEATURES, features)
    is_risky = not isinstance(rows, int) and x.net.target.has(Quirk.SPLIT_K_AFTER_MATMUL)
    pays = few_outputs and is_long and weight.value is not None
    pays = pays and not (is_risky and follows_matmul(x))
    return SplitK("linear.split_k", x, _SPLIT_K_PARTS if is_possible else 1, pays)


def follows_matmul(x: Tensor) -> bool:
    """Whether `x` is a matmul's result, but for pointwise ops that read no other variable."""
    pointwise = ("shuffle", "cast", "activation", "unary", "elementwise")
    return x.net.recorder.sources(x, through=pointwise) == ["matrix_multiply"]


def biased(rows: Tensor, bias: Tensor | None, out: Result) -> Tensor:
    if bias is None:
        return rows.reshape(out.shape)
    if bias.ndim > 1:
        return rows.reshape(out.shape) + bias
    # Added in float32, the bias stays in the matmul's kernel. But with a varying number of rows,
    # TensorRT-RTX then stops fusing the activation that follows.
    pays = isinstance(rows.shape[0], int) and out.net.target.has(Quirk.UNFUSED_HALF_BIAS)
    is_unaligned = not isinstance(width := rows.shape[1], int) or width % 8 != 0
    pays = pays and not (is_unaligned and out.net.target.has(Quirk.ODD_WIDTH_BIAS))
    if rows.dtype in HALF_TYPES and out.net.takes("linear.bias", "float32", by_default=pays):
        rows = rows.precise()
    return (rows + bias.to(rows.dtype)).to(out.dtype).reshape(out.shape)
