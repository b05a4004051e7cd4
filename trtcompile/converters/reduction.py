"""Ops that combine the elements along axes. Half-precision types accumulate in float32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtcompile.converters.forms import image_means
from trtcompile.converters.registry import Result, aten, converter, prims
from trtcompile.network.size import Dim, always_at_most
from trtcompile.network.tensor import Tensor, iota, where

#: No axes at all stand for every axis.
Dims = Sequence[int] | int | None


def _axes(x: Tensor, dims: Dims) -> Sequence[int]:
    return [dims] if isinstance(dims, int) else dims or range(x.ndim)


def _count(x: Tensor, dims: Dims) -> Dim:
    return math.prod(x.shape[axis] for axis in _axes(x, dims)) if x.ndim else 1


def _fold(name: str, x: Tensor, dims: Dims) -> Tensor:
    """Keeps the axes, so that the result broadcasts against `x`."""
    if x.dtype == torch.bool:
        return _fold(name, x.to(torch.int32), dims) > 0
    return x.reduce(name, _axes(x, dims), keepdim=True)


def _finish(x: Tensor, out: Result) -> Tensor:
    return x.to(out.dtype).reshape(out.shape)


def _mean(x: Tensor, dims: Dims) -> Tensor:
    count = _count(x, dims)
    return _fold("AVG", x, dims) if always_at_most(1, count) else _fold("SUM", x, dims) / count


def _extreme(name: str, x: Tensor, dims: Dims) -> Tensor:
    """TensorRT's MAX and MIN may drop a NaN, which torch's keep."""
    if not x.dtype.is_floating_point:
        return _fold(name, x, dims)
    return where(_fold("MAX", x.isnan(), dims), math.nan, _fold(name, x, dims))


def _shift(x: Tensor, dims: Dims) -> Tensor:
    """What to subtract so that no exponential overflows."""
    largest = _fold("MAX", x, dims)
    return where(largest.isinf(), 0.0, largest)


@converter(aten.sum.default, aten.sum.dim_IntList)
def sum_(x: Tensor, dims: Dims = None, *_: Any, out: Result, **__: Any) -> Tensor:
    return _finish(_fold("SUM", x.to(out.dtype).precise(), dims), out)


@converter(aten.prod.default, aten.prod.dim_int)
def prod(x: Tensor, dims: Dims = None, *_: Any, out: Result, **__: Any) -> Tensor:
    return _finish(_fold("PROD", x.to(out.dtype).precise(), dims), out)


@converter(aten.mean.default, aten.mean.dim)
def mean(x: Tensor, dims: Dims = None, *_: Any, out: Result, **__: Any) -> Tensor:
    if x.dtype == out.dtype and image_means.applies(x, _axes(x, dims)):
        return image_means.mean(x).reshape(out.shape)
    return _finish(_mean(x.to(out.precise_dtype), dims), out)


@converter(aten.amax, aten.max.default)
def amax(x: Tensor, dims: Dims = None, *_: Any, out: Result) -> Tensor:
    return _finish(_extreme("MAX", x, dims), out)


@converter(aten.amin, aten.min.default)
def amin(x: Tensor, dims: Dims = None, *_: Any, out: Result) -> Tensor:
    return _finish(_extreme("MIN", x, dims), out)


@converter(aten.any.default, aten.any.dim, aten.any.dims)
def any_(x: Tensor, dims: Dims = None, *_: Any, out: Result) -> Tensor:
    truth = x.to(torch.bool)
    return _finish(truth if dims == [] else _fold("MAX", truth, dims), out)


@converter(aten.all.default, aten.all.dim, aten.all.dims)
def all_(x: Tensor, dims: Dims = None, *_: Any, out: Result) -> Tensor:
    truth = x.to(torch.bool)
    return _finish(truth if dims == [] else ~_fold("MAX", ~truth, dims), out)


@converter(aten.count_nonzero)
def count_nonzero(x: Tensor, dims: Dims = None, *, out: Result) -> Tensor:
    return sum_(x.to(torch.bool), dims, out=out)


def _primitive(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For prims, no axes mean none."""

    def convert(x: Tensor, dims: Sequence[int], *, out: Result, **_: Any) -> Tensor:
        return function(x, dims, out=out) if dims else x.to(out.dtype)

    return convert


for _op, _function in {"sum": sum_, "prod": prod, "amax": amax, "amin": amin}.items():
    converter(getattr(prims, _op))(_primitive(_function))


def _best(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    def convert(x: Tensor, dim: int | None = None, *_: Any, out: Result) -> tuple[Tensor, Tensor]:
        """The extreme and its first position; TensorRT's top-k promises no order among equals."""
        x, dim = (x.reshape([x.numel()]), 0) if dim is None or not x.ndim else (x, dim)
        length, best = x.shape[dim], _fold(name, x, dim)
        positions = iota(x.net, length).to(torch.int32).along(dim, x.ndim)
        candidates = where(x == best, positions, length - 1)
        if x.dtype.is_floating_point:  # a NaN beats every number, so it counts from the end
            first = _fold("MIN", where(x.isnan(), positions - length, candidates), dim)
            best, first = where(first < 0, math.nan, best), where(first < 0, first + length, first)
        else:
            first = _fold("MIN", candidates, dim)
        return best.reshape(out.shape), first.to(torch.int64).reshape(out.shape)

    return convert


max_dim = converter(aten.max.dim)(_best("MAX"))
min_dim = converter(aten.min.dim)(_best("MIN"))
converter(aten.argmax)(lambda *args, out: max_dim(*args, out=out)[1])
converter(aten.argmin)(lambda *args, out: min_dim(*args, out=out)[1])


def _moments(x: Tensor, dims: Dims, correction: float | None) -> tuple[Tensor, Tensor]:
    """In two passes, since the mean of the squares cancels against the square of the mean."""
    x = x.precise()
    center = _mean(x, dims)
    deviation = x - center
    freedom = x.net.tensor(_count(x, dims), x.dtype) - (1 if correction is None else correction)
    return _fold("SUM", deviation * deviation, dims) / where(freedom < 0, 0.0, freedom), center


def _spread(*, root: bool, with_mean: bool) -> Callable[..., Any]:
    def convert(
        x: Tensor, dims: Dims = None, *, correction: float | None = None, out: Result, **_: Any
    ) -> Any:
        variance, center = _moments(x, dims, correction)
        spread = _finish(variance.unary("SQRT") if root else variance, out)
        return (spread, _finish(center, out)) if with_mean else spread

    return convert


converter(aten.var.correction)(_spread(root=False, with_mean=False))
converter(aten.std.correction)(_spread(root=True, with_mean=False))
converter(aten.var_mean.correction)(_spread(root=False, with_mean=True))
converter(aten.std_mean.correction)(_spread(root=True, with_mean=True))


@converter(aten.linalg_vector_norm)
def vector_norm(
    x: Tensor, order: float = 2, dims: Dims = None, *_: Any, out: Result, **__: Any
) -> Tensor:
    x = x.to(out.precise_dtype)
    if order == 2:
        norm = _fold("SUM", x * x, dims).unary("SQRT")
    elif order in (0, 1):
        norm = _fold("SUM", abs(x) if order else (x != 0).to(x.dtype), dims)
    elif math.isinf(order):
        norm = _extreme("MAX" if order > 0 else "MIN", abs(x), dims)
    else:
        norm = _fold("SUM", abs(x) ** order, dims) ** (1 / order)
    return _finish(norm, out)


@converter(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: Dims, *_: Any, out: Result) -> Tensor:
    x = x.to(out.precise_dtype)
    shift = _shift(x, dims)
    return _finish(_fold("SUM", (x - shift).unary("EXP"), dims).unary("LOG") + shift, out)


@converter(aten.softmax.int, aten._softmax)
def softmax(x: Tensor, dim: int, *_: Any, out: Result) -> Tensor:
    return x.to(out.dtype).softmax(dim)


@converter(aten._safe_softmax)
def safe_softmax(x: Tensor, dim: int, *_: Any, out: Result) -> Tensor:
    return where(_fold("MAX", x != -math.inf, dim), softmax(x, dim, out=out), 0.0)


@converter(aten.log_softmax.int, aten._log_softmax)
def log_softmax(x: Tensor, dim: int, *_: Any, out: Result) -> Tensor:
    x = x.to(out.dtype).precise()
    shifted = x - _fold("MAX", x, dim)
    return (shifted - _fold("SUM", shifted.unary("EXP"), dim).unary("LOG")).to(out.dtype)
