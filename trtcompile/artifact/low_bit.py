"""`LowBit`: the one form that every quantized matrix takes, whoever quantized it."""

from typing import NamedTuple

import torch

from trtcompile.target.target import INT4


class LowBit(NamedTuple):
    """The matrix `weight * scale + offset`, with a scale for each group of columns in each row."""

    #: int8, float8_e4m3fn, or uint8 with two int4 values to a byte, the first in the low bits.
    weight: torch.Tensor
    #: Both have the shape [rows, groups]. Symmetric quantization has no offset.
    scale: torch.Tensor
    offset: torch.Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        return INT4 if self.weight.dtype == torch.uint8 else self.weight.dtype

    def dequantized(self, dtype: torch.dtype) -> torch.Tensor:
        values = unpack_int4(self.weight) if self.dtype == INT4 else self.weight
        groups = values.float().unflatten(-1, (self.scale.shape[-1], -1)) * self.scale[..., None]
        return (
            (groups if self.offset is None else groups + self.offset[..., None])
            .flatten(-2)
            .to(dtype)
        )


def pack_int4(values: torch.Tensor) -> torch.Tensor:
    """From int8 values in -8..7, of which each row has an even number."""
    return (values[..., ::2] & 15 | values[..., 1::2] << 4).view(torch.uint8).contiguous()


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    signed = packed.to(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)


def limits(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As TensorRT's quantize layer rounds: to the nearest, ties to even, and saturating."""
    return (x if dtype.is_floating_point else x.round()).clamp(*limits(dtype)).to(dtype)
