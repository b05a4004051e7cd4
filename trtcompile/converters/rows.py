"""Forms of a matrix product that keep the GPU busy when there are few rows."""

from collections.abc import Callable

import torch

from trtcompile.network.size import larger, splits_at_one
from trtcompile.network.tensor import Tensor, concat, replace, where

Form = Callable[[Tensor], Tensor]


def by_row_count(x: Tensor, one_row: Form, several_rows: Form) -> Tensor:
    """Gives a profile that fixes the rows, axis -2, at one a computation of its own.

    For one row, TensorRT-RTX 1.6 generates faster kernels from sums than its library has for
    products, and fuses the neighbouring ops into them. Both forms go into the network. In each
    profile one of them has no rows, and the builder drops it.
    """
    rows = x.shape[-2]
    if not splits_at_one(rows):
        return several_rows(x)
    if rows == 1:
        return one_row(x)
    few = larger(2 - rows, 0)
    parts = [one_row(x.narrow(-2, 0, few)), several_rows(x.narrow(-2, 0, rows - few))]
    return concat(parts, -2).reshape(replace(parts[0].shape, parts[0].ndim - 2, rows))


def as_sums(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.mT` with no matrix product, multiplied, summed and returned in float32."""
    rows, columns = a.unsqueeze(-2), b.unsqueeze(-3)
    if columns.value is not None and columns.dtype != torch.float32:
        # The builder would fold a cast of the weights, and store them in float32. This makes them
        # depend on the input, and changes no result: a NaN there gives a NaN either way.
        columns = where(rows.isnan(), rows, columns)
    return (rows.precise() * columns.precise()).reduce("SUM", [-1])


def computed_once(x: Tensor) -> Tensor:
    """Ends a kernel. The ops before a sum would else be repeated for each of its results."""
    copies = x.precise().unsqueeze(-1).expand((*x.shape, 64))  # fewer would be unrolled
    return copies.reduce("AVG", [-1]).to(x.dtype)


class Pieces:
    """Turns a product into a sum of shorter ones, which the GPU computes side by side.

    It stays whole unless the rows of `x` divide evenly, and torch allows rounding partial sums.
    """

    def __init__(self, x: Tensor, count: int) -> None:
        flags, length = torch.backends.cuda.matmul, x.shape[-1]
        allowed = {
            torch.float16: flags.allow_fp16_reduced_precision_reduction,
            torch.bfloat16: flags.allow_bf16_reduced_precision_reduction,
        }
        divides = isinstance(length, int) and length % (64 * count) == 0
        self._count = count if divides and allowed.get(x.dtype) else 1

    def cut(self, x: Tensor, dim: int = -1) -> Tensor:
        """Each matrix as a stack of those that have a share of its columns, or of its rows."""
        if self._count == 1:
            return x
        axis = x.axis(dim)
        shares = (*x.shape[:axis], self._count, x.shape[axis] // self._count, *x.shape[axis + 1 :])
        return x.reshape(shares).transpose(axis, -3)

    def total(self, products: Tensor) -> Tensor:
        return products if self._count == 1 else products.precise().reduce("SUM", [-3])
