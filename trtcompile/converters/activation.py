"""Activations. The common ones are native layers in the tensor's own type, so that they fuse."""

from trtcompile.converters.linear import flattened, follows_matmul
from trtcompile.converters.pointwise import clamp
from trtcompile.converters.registry import aten, converter, elementwise, prims
from trtcompile.converters.transcendental import expm1, log1p
from trtcompile.network.tensor import HALF_TYPES, Tensor, where
from trtcompile.target.quirks import Quirk


@converter(aten.relu)
def relu(x: Tensor) -> Tensor:
    return x.activation("RELU")


@converter(aten.sigmoid)
def sigmoid(x: Tensor) -> Tensor:
    return x.floating().activation("SIGMOID")


@converter(aten.tanh, prims.tanh)
def tanh(x: Tensor) -> Tensor:
    return x.floating().activation("TANH")


@converter(aten.gelu)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x.activation("GELU_TANH")
    pays = x.net.target.has(Quirk.SLOW_FUSED_ERF)
    if x.dtype not in HALF_TYPES or not x.net.takes("gelu", "tanh", by_default=pays):
        return x.activation("GELU_ERF")
    # The builder fuses these layers into a matmul only if they have the shape of its result.
    y = (flattened(x) if x.ndim > 2 and follows_matmul(x) else x).precise()
    square = (y * y).binary("MIN", 50)  # tanh is 1 from here on, and the polynomial would turn
    inner = y * (0.797507884 + square * (0.037005646 + square * -0.000351516789))
    return (y * 0.5 * (inner.activation("TANH") + 1)).to(x.dtype).reshape(x.shape)


@converter(aten.silu)
def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


@converter(aten.hardtanh)
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    if x.dtype.is_floating_point and low < high:
        clipped = x.activation("CLIP", alpha=low, beta=high)
        return clipped if x.dtype in HALF_TYPES else _keeping_nans(x, clipped)
    return clamp(x, x.net.tensor(low, x.dtype), x.net.tensor(high, x.dtype))


@converter(aten.relu6)
def relu6(x: Tensor) -> Tensor:
    return hardtanh(x, 0, 6)


@converter(aten.hardsigmoid)
def hardsigmoid(x: Tensor) -> Tensor:
    return _keeping_nans(x, _ramp(x))


@converter(aten.hardswish)
def hardswish(x: Tensor) -> Tensor:
    return x * _ramp(x)


def _ramp(x: Tensor) -> Tensor:
    return x.activation("HARD_SIGMOID", alpha=1 / 6, beta=0.5)


def _keeping_nans(x: Tensor, result: Tensor) -> Tensor:
    """TensorRT-RTX 1.6 turns a NaN into a bound in a float32 clip and in a hard sigmoid."""
    return where(x.isnan(), x, result)


@converter(aten.leaky_relu)
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return x.activation("LEAKY_RELU", alpha=slope)


@converter(aten.prelu)
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.reshape([weight.numel() if axis == 1 else 1 for axis in range(x.ndim)])
    return where(x > 0, x, x * slopes)


@converter(aten.elu)
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    y = x.precise()
    return where(y > 0, y * scale, expm1(y * input_scale) * (alpha * scale)).to(x.dtype)


@converter(aten.softplus)
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    y = x.precise() * beta  # TensorRT's own has no threshold, and overflows
    return where(y > threshold, x, (log1p(y.unary("EXP")) / beta).to(x.dtype))


@elementwise(aten.mish)
def mish(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


@elementwise(aten.log_sigmoid)
def log_sigmoid(x: Tensor) -> Tensor:
    return -softplus(-x)
