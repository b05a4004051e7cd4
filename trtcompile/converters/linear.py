"""Matrix products."""

import math

import torch

from trtcompile.artifact import ops
from trtcompile.converters.forms.few_rows import SplitK, as_reduction, by_row_count, computed_once
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.network.size import always_at_most, splits_at_one
from trtcompile.network.tensor import HALF_TYPES, Scalar, Tensor
from trtcompile.target.library import trt_dtype
from trtcompile.target.quirks import Quirk

#: What one int8 step is dequantized to: small, so that float16 sums do not overflow.
_INT8_STEP = 2.0**-10
#: From this many input features on, a fusion barrier before one row costs less than it saves.
_BARRIER_MIN_FEATURES = 4096
#: Split-K pays for up to this many rows of at least this many features, in this many parts.
_SPLIT_K_MAX_ROWS, _SPLIT_K_MIN_FEATURES, _SPLIT_K_PARTS = 512, 1536, 4


@converter(aten.linear)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Result) -> Tensor:
    net, weight = x.net, weight.with_rank(2)
    saves_copies = net.target.has(Quirk.WEIGHTS_PER_PROFILE)
    if x.ndim > 2 and not net.takes("linear.rank", "flattened", by_default=saves_copies):
        return _biased(x.matmul(weight, transpose=True), bias, out)
    x = _flattened(x)
    parts = _split_k(x, weight)
    weight = parts.split(weight)  # for both branches alike, or the plan would hold it twice

    def one_row(row: Tensor) -> Tensor:
        row = computed_once(row, pays=always_at_most(_BARRIER_MIN_FEATURES, row.shape[1]))
        return parts.total(as_reduction(parts.split(row), weight)).to(x.dtype)

    def several_rows(rows: Tensor) -> Tensor:
        return parts.total(parts.split(rows).matmul(weight, transpose=True)).to(x.dtype)

    result = by_row_count("linear.one_row", x, one_row, several_rows, pays=x.dtype in HALF_TYPES)
    return _biased(result, bias, out)


@converter(ops.quantized_linear)
def quantized_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, *, out: Result
) -> Tensor:
    """int8 values convert to float exactly.

    So this dequantizes by a fixed power of two, which TensorRT fuses into the matmul, and applies
    each row's own scale to the result.
    """
    net, x = x.net, _flattened(x)
    parts = _split_k(x, weight)
    weight = parts.split(weight)
    stored = net.layer("constant", weight.shape, weight.value)

    def dequantized(dtype: torch.dtype) -> Tensor:
        return net.layer("dequantize", stored, net.tensor(_INT8_STEP, dtype), trt_dtype(dtype))

    def one_row(row: Tensor) -> Tensor:
        row = parts.split(computed_once(row))
        return parts.total(as_reduction(row, dequantized(torch.float32)))

    def several_rows(rows: Tensor) -> Tensor:
        saves_a_copy = splits_at_one(x.shape[0]) and net.target.has(Quirk.WEIGHTS_PER_PROFILE)
        if net.takes("linear.int8_operands", "weights_first", by_default=saves_a_copy):
            swapped = dequantized(x.dtype).matmul(parts.split(rows), transpose=True)
            products = swapped.transpose(-1, -2)
        else:
            products = parts.split(rows).matmul(dequantized(x.dtype), transpose=True)
        return parts.total(products).precise()

    result = by_row_count("linear.one_row", x, one_row, several_rows)
    return _biased((result * (scale.precise() / _INT8_STEP)).to(x.dtype), bias, out)


@converter(aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, out: Result) -> Tensor:
    return (a.with_rank(2) @ (b.unsqueeze(1) if b.ndim == 1 else b)).reshape(out.shape)


@converter(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar = 1, alpha: Scalar = 1) -> Tensor:
    product = a @ b if alpha == 1 else (a @ b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _flattened(x: Tensor) -> Tensor:
    return x.reshape((math.prod(x.shape[:-1]), x.shape[-1]))


def _split_k(x: Tensor, weight: Tensor) -> SplitK:
    rows, features = x.shape
    few_rows = rows != 1 and always_at_most(rows, _SPLIT_K_MAX_ROWS)
    few_outputs = few_rows and always_at_most(weight.shape[0], features)
    is_long = always_at_most(_SPLIT_K_MIN_FEATURES, features)
    is_risky = not isinstance(rows, int) and x.net.target.has(Quirk.SPLIT_K_AFTER_MATMUL)
    pays = few_outputs and is_long and weight.value is not None
    pays = pays and not (is_risky and _follows_matmul(x))
    return SplitK("linear.split_k", x, _SPLIT_K_PARTS, pays)


def _follows_matmul(x: Tensor) -> bool:
    """Whether `x` is a matmul's result, but for pointwise ops that read no other variable."""
    for kind, operands in x.net.recorder.ancestors(x):
        if kind not in ("shuffle", "cast", "activation", "unary", "elementwise") or operands[1:]:
            return kind == "matrix_multiply"
    return False


def _biased(rows: Tensor, bias: Tensor | None, out: Result) -> Tensor:
    if bias is None:
        return rows.reshape(out.shape)
    if bias.ndim > 1:
        return rows.reshape(out.shape) + bias
    # Added in float32, the bias stays in the matmul's kernel. But with a varying number of rows,
    # TensorRT-RTX then stops fusing the activation that follows.
    pays = isinstance(rows.shape[0], int) and out.net.target.has(Quirk.UNFUSED_HALF_BIAS)
    if rows.dtype in HALF_TYPES and out.net.takes("linear.bias", "float32", by_default=pays):
        rows = rows.precise()
    return (rows + bias.to(rows.dtype)).to(out.dtype).reshape(out.shape)
