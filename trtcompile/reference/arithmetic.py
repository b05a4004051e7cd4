"""Rules for pointwise layers, reductions, products, normalization and quantization.

Where some of TensorRT's kernels for a layer lose a NaN, its rule does.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from trtcompile.reference.rounding import factor, summed
from trtcompile.reference.rules import along, bits, require, rule

_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "SUB": torch.sub,
    "PROD": torch.mul,
    "DIV": lambda x, y: x / y if x.is_floating_point() else x.div(y, rounding_mode="trunc"),
    # The floor of the rounded quotient: 1 // 0.1 is 10, where torch gives 9.
    "FLOOR_DIV": lambda x, y: (x / y).floor() if x.is_floating_point() else x // y,
    "POW": torch.pow,
    "MAX": torch.fmax,
    "MIN": torch.fmin,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}

_ACTIVATIONS: dict[str, Callable[[Tensor, float, float], Tensor]] = {
    "RELU": lambda x, a, b: x.relu(),
    "SIGMOID": lambda x, a, b: x.sigmoid(),
    "TANH": lambda x, a, b: x.tanh(),
    "LEAKY_RELU": lambda x, a, b: x.where(x >= 0, a * x),
    "ELU": lambda x, a, b: x.where(x >= 0, a * x.expm1()),
    "SELU": lambda x, a, b: b * x.where(x > 0, a * x.expm1()),
    "SOFTSIGN": lambda x, a, b: x / (1 + x.abs()),
    "SOFTPLUS": lambda x, a, b: a * (b * x).exp().log1p(),  # no threshold, so it can overflow
    "CLIP": lambda x, a, b: x.clamp(max=b).clamp(min=a).to(x.dtype),
    "HARD_SIGMOID": lambda x, a, b: (a * x + b).clamp(0, 1).nan_to_num(1),
    "SCALED_TANH": lambda x, a, b: a * (b * x).tanh(),
    "THRESHOLDED_RELU": lambda x, a, b: x.where(x > a, 0),
    "GELU_ERF": lambda x, a, b: F.gelu(x),
    "GELU_TANH": lambda x, a, b: F.gelu(x, approximate="tanh"),
}


@rule("ELEMENTWISE", "IElementWiseLayer", fp32=True)
def elementwise(x: Tensor, y: Tensor, *, op: str) -> Tensor:
    return _BINARY[op](x, y)


@rule("UNARY", "IUnaryLayer", fp32=True)
def unary(x: Tensor, *, op: str) -> Tensor:
    return getattr(torch, {"RECIP": "reciprocal", "NOT": "logical_not"}.get(op, op.lower()))(x)


@rule("ACTIVATION", "IActivationLayer", fp32=True)
def activation(x: Tensor, *, type: str, alpha: float, beta: float, dtype: torch.dtype) -> Tensor:
    if type == "CLIP" and dtype == torch.float32:
        x = x.masked_fill(x.isnan(), alpha)
    return _ACTIVATIONS[type](x, alpha, beta)


@rule("PARAMETRIC_RELU", "IParametricReLULayer", fp32=True)
def parametric_relu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.where(x >= 0, x * slopes.expand_as(x))


@rule("REDUCE", "IReduceLayer", fp32=True)
def reduce(x: Tensor, *, op: str, axes: int, keep_dims: bool) -> Tensor:
    reduced = bits(axes)
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    count = math.prod(x.shape[axis] for axis in reduced)
    rows = x.permute(kept + reduced).reshape(*(x.shape[axis] for axis in kept), count)
    if op == "SUM":
        result = rows.sum(-1, dtype=x.dtype)
    elif op == "PROD":
        result = rows.prod(-1, dtype=x.dtype)
    elif op == "AVG":
        result = _BINARY["DIV"](rows.sum(-1, dtype=x.dtype), x.new_tensor(count))
    elif count == 0:
        result = x.new_full(rows.shape[:-1], extremes(x.dtype)[op == "MIN"])
    else:
        result = extreme(rows, op)
    if keep_dims:
        return result.reshape([1 if axis in reduced else n for axis, n in enumerate(x.shape)])
    return result


def extremes(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and the highest value: the identities of MAX and of MIN."""
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def extreme(rows: Tensor, op: str) -> Tensor:
    """The MAX or MIN of the numbers along the last axis."""
    numbers = rows.masked_fill(rows.isnan(), extremes(rows.dtype)[op == "MIN"])
    return numbers.amax(-1) if op == "MAX" else numbers.amin(-1)


@rule("CUMULATIVE", "ICumulativeLayer", fp32=True)
def cumulative(x: Tensor, axis: Tensor, *, exclusive: bool, reverse: bool) -> Tensor:
    x = x.movedim(int(axis), -1)
    sums = (x.flip(-1) if reverse else x).cumsum(-1, dtype=x.dtype)
    if exclusive:
        sums = F.pad(sums, (1, 0))[..., :-1]
    return (sums.flip(-1) if reverse else sums).movedim(-1, int(axis))


@rule("SOFTMAX", "ISoftMaxLayer", fp32=True)
def softmax(x: Tensor, *, axes: int) -> Tensor:
    (axis,) = bits(axes)
    return x.softmax(axis)


@rule("MATRIX_MULTIPLY", "IMatrixMultiplyLayer", fp32=True)
def matrix_multiply(x: Tensor, y: Tensor, *, op0: str, op1: str, dtype: torch.dtype) -> Tensor:
    x, y = factor(x, dtype), factor(y, dtype)
    x = x.unsqueeze(-2) if op0 == "VECTOR" else x.mT if op0 == "TRANSPOSE" else x
    y = y.unsqueeze(-1) if op1 == "VECTOR" else y.mT if op1 == "TRANSPOSE" else y
    product = summed(lambda part: x[..., part] @ y[..., part, :], x.shape[-1], dtype)
    return product.squeeze([axis for axis, op in ((-2, op0), (-1, op1)) if op == "VECTOR"])


@rule("EINSUM", "IEinsumLayer", fp32=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)


@rule("NORMALIZATION", "INormalizationLayer", fp32=True)
def normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    axes: int,
    epsilon: float,
    num_groups: int,
    is_v2: bool | None,
) -> Tensor:
    grouped, reduced = x, bits(axes)
    if num_groups != 1:
        require(reduced == [*range(2, x.ndim)], "groups need exactly the axes after the channels")
        channels = x.shape[1] // num_groups
        grouped, reduced = x.unflatten(1, (num_groups, channels)), [*range(2, x.ndim + 1)]
        if not is_v2:
            scale, bias = scale.repeat_interleave(channels, 1), bias.repeat_interleave(channels, 1)
    centered = grouped - grouped.mean(reduced, keepdim=True)
    normal = centered / (centered.square().mean(reduced, keepdim=True) + epsilon).sqrt()
    return normal.reshape(x.shape) * scale.expand_as(x) + bias.expand_as(x)


@rule("QUANTIZE", "IQuantizeLayer", fp32=True)
def quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor | None, *, axis: int, dtype: torch.dtype
) -> Tensor:
    scaled = x / _scales(x, scale, zero_point, axis)
    if dtype.is_floating_point:
        return scaled.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    return scaled.round().clamp(*extremes(dtype)).to(dtype)


@rule("DEQUANTIZE", "IDequantizeLayer", fp32=True)
def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, *, axis: int) -> Tensor:
    return x.float() * _scales(x, scale, zero_point, axis)


def _scales(x: Tensor, scale: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    require(zero_point is None or not zero_point.float().any(), "the zero point must be 0")
    require((scale > 0).all(), "scales must be positive")
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.ndim == x.ndim > 1:  # a scale for each block along the axis
        spread = scale.repeat_interleave(x.shape[axis] // scale.shape[axis], axis)
        require(spread.shape == x.shape, f"the blocks must divide axis {axis}, and no other")
        return spread
    require(scale.shape == (x.shape[axis],), f"the scale must be a scalar or run along axis {axis}")
    return along(scale, axis, x.ndim)
