"""Measures how much rounding alone can change a computation's results."""

import math
from typing import Any

import torch

from trtcompile.graph import kinds
from trtcompile.target.target import Precision
from trtcompile.torch_internals import OpOverload, TorchDispatchMode, pytree, schema


def precision_of(op: Any, result: torch.Tensor, allowed: Precision) -> float:
    """The relative error with which a right kernel may compute this result."""
    if not result.is_floating_point():
        return 1.0
    is_tf32 = (allowed.tf32_convolution and kinds.packet(op) in kinds.CONVOLUTIONS) or (
        allowed.tf32_matmul and kinds.packet(op) in kinds.MATMULS
    )
    # Long sums in float32 lose more units than half types, which accumulate in float32.
    least = 2**-10 if is_tf32 else 2**-16
    return max(torch.finfo(result.dtype).eps, least)


class Jitter(TorchDispatchMode):
    """Adds a random error of the size of rounding to every float that an op computes."""

    supports_higher_order_operators = True

    def __init__(self, seed: int, allowed: Precision) -> None:
        super().__init__()
        self._allowed = allowed
        self._seeds = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not isinstance(op, OpOverload) or op.is_view or schema(op).is_mutable:
            return result
        if not any(map(is_float, pytree.tree_leaves(args))):
            return result
        return pytree.tree_map_only(is_float, lambda x: self._shaken(op, x), result)

    def _shaken(self, op: Any, x: torch.Tensor) -> torch.Tensor:
        seed = int(torch.randint(2**31, (), generator=self._seeds, device="cpu"))
        generator, error = (
            torch.Generator(x.device).manual_seed(seed),
            precision_of(op, x, self._allowed),
        )
        factor = torch.empty_like(x, dtype=torch.float32)
        shaken = (x * factor.uniform_(1 - error, 1 + error, generator=generator)).to(x.dtype)
        return shaken.where(shaken.isfinite(), x)  # masks hold the largest finite number


def distance(actual: Any, expected: Any) -> float:
    """The largest relative error among floats, and the number of errors among integers.

    A small element is measured against the tensor's typical size, because the rounding error of a
    sum follows the size of its terms and not of the sum.
    """
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        comparable = type(actual) is type(expected) and isinstance(actual, int | float)
        return abs(actual - expected) if comparable else math.inf
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return math.inf
    actual = actual.to(expected.device)
    unequal = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not (expected.is_floating_point() or expected.is_complex()) or not unequal.any():
        return int(unequal.sum())
    wide = torch.promote_types(expected.dtype, torch.float32)
    ours, theirs = actual[unequal].to(wide), expected[unequal].to(wide)
    error = ((ours - theirs).abs() / theirs.abs().clamp_min(typical_size(expected))).max().item()
    return math.inf if math.isnan(error) else error


def typical_size(x: torch.Tensor) -> float:
    """About the largest magnitude in `x`, leaving out masked values and other outliers.

    It is read from the distinct magnitudes at 8 bits of precision. Masked positions may be most of
    a tensor, but they hold one or two of those.
    """
    magnitudes = x.to(torch.promote_types(x.dtype, torch.float32)).abs().nan_to_num(0, 0, 0)
    distinct = magnitudes.clamp_max(2.0**127).bfloat16().unique()
    return min(4 * distinct[(len(distinct) - 1) * 3 // 4].item(), distinct[-1].item())


def is_float(value: Any) -> bool:
    """Whether this is a dense tensor of floats with 16 bits or more."""
    is_dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_dense and value.is_floating_point() and value.itemsize > 1
