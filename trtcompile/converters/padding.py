"""Padding, which is a slice that reaches outside its tensor. Negative amounts crop."""

from collections.abc import Sequence

from trtcompile.converters.registry import aten, converter
from trtcompile.network.size import Dim, larger, smaller
from trtcompile.network.tensor import Scalar, Tensor

_MODES = {"constant": "FILL", "reflect": "REFLECT", "replicate": "CLAMP", "circular": "WRAP"}


def padded_to(x: Tensor, shape: Sequence[Dim], value: Scalar) -> Tensor:
    """Extended at the end of each axis."""
    pairs = reversed(list(zip(x.shape, shape, strict=True)))
    return constant_pad(x, [amount for old, new in pairs for amount in (0, new - old)], value)


@converter(aten.pad)
def pad(
    x: Tensor, amounts: Sequence[Dim], mode: str = "constant", value: Scalar | None = None
) -> Tensor:
    if all(amount == 0 for amount in amounts):
        return x
    if mode == "circular":  # the one mode that wraps around what cropping leaves
        x = pad(x, [smaller(amount, 0) for amount in amounts])
        amounts = [larger(amount, 0) for amount in amounts]
    amounts = [*amounts, *[0] * (2 * x.ndim - len(amounts))]
    before, after = amounts[-2::-2], amounts[::-2]
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    fill = x.net.tensor(0 if value is None else value, x.dtype)
    if 0 in x.shape:
        return fill.expand(shape)
    starts, sampling = [-amount for amount in before], _MODES[mode]
    return x.slice(starts, shape, [1] * x.ndim, sampling, fill if mode == "constant" else None)


@converter(aten.constant_pad_nd)
def constant_pad(x: Tensor, amounts: Sequence[Dim], value: Scalar = 0) -> Tensor:
    return pad(x, amounts, "constant", value)


@converter(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
def reflection_pad(x: Tensor, amounts: Sequence[Dim]) -> Tensor:
    return pad(x, amounts, "reflect")


@converter(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def replication_pad(x: Tensor, amounts: Sequence[Dim]) -> Tensor:
    return pad(x, amounts, "replicate")
