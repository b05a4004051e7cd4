"""Forms of a matmul that keep the GPU busy when it has few rows."""

from collections.abc import Callable

import torch

from trtcompile.network.size import Dim, larger, splits_at_one
from trtcompile.network.tensor import Tensor, concat, replace, where
from trtcompile.target.quirks import Quirk

Form = Callable[[Tensor], Tensor]

#: From this many weights on, a one-row matmul is bound by reading them, and row groups pay.
_GROUPS_MIN_WEIGHTS = 1 << 22


def by_row_count(
    decision: str, x: Tensor, one_row: Form, several_rows: Form, pays: bool = True, axis: int = -2
) -> Tensor:
    """Uses `one_row` in each profile that fixes the axis at one, and `several_rows` in the others.

    For one row, the kernels that TensorRT-RTX generates for a multiply and a reduction beat its
    matmul kernels, and absorb the neighbouring ops.
    """
    net, rows = x.net, x.shape[axis]
    pays = pays and net.target.has(Quirk.SLOW_ONE_ROW_MATMUL)
    if not splits_at_one(rows) or not net.takes(decision, "reduction", by_default=pays):
        return several_rows(x)
    if rows == 1:
        return one_row(x)
    single = larger(2 - rows, 0)  # 1 where there is one row, else 0
    return branched(x, axis, single, one_row, several_rows)


def branched(x: Tensor, axis: int, count: Dim, first: Form, second: Form) -> Tensor:
    """`count` is the axis's whole size in the profiles that use `first`, and 0 in the others.

    Both branches go into the network, and in each profile the builder drops the empty one.
    """
    rows = x.shape[axis]
    parts = [first(x.narrow(axis, 0, count)), second(x.narrow(axis, 0, rows - count))]
    return x.net.either(parts, axis).reshape(replace(parts[0].shape, parts[0].axis(axis), rows))


def as_reduction(a: Tensor, b: Tensor, groups: int = 1) -> Tensor:
    """`a @ b.mT` as a multiply and a sum, both in float32, which the builder makes one kernel.

    With `groups`, the rows of `b` are summed in that many reductions. The builder fuses those too,
    so that each load of `a` serves several rows.
    """
    rows, columns = a.unsqueeze(-2), b.unsqueeze(-3)
    if columns.value is not None and columns.dtype != torch.float32:
        # The builder would fold a cast of the weights, and store them in float32. This makes them
        # depend on the input, and changes no result: a NaN there gives a NaN either way.
        columns = where(rows.isnan(), rows, columns)
    products, size = rows.precise() * columns.precise(), b.shape[-2] // groups
    if groups == 1:
        return products.reduce("SUM", [-1])
    # Slices of the weights, unlike these of the products, would be copies in the plan.
    parts = (products.narrow(-2, index * size, size) for index in range(groups))
    return concat([part.reduce("SUM", [-1]) for part in parts], -1)


def row_groups(weight: Tensor) -> int:
    """The `groups` of `as_reduction` for this matrix. One-byte weights gain from twice as many."""
    net, outputs, count = weight.net, weight.shape[-2], 4 if weight.dtype.itemsize == 1 else 2
    if weight.value is None or int(outputs) % count:
        return 1
    pays = weight.value.numel() >= _GROUPS_MIN_WEIGHTS and net.target.has(Quirk.RELOADED_OPERAND)
    return count if net.takes("linear.one_row_outputs", "groups", by_default=pays) else 1


def computed_once(x: Tensor, pays: bool = True) -> Tensor:
    """A fusion barrier before a reduction.

    TensorRT-RTX inlines the ops that produce `x` into the next reduction, and reruns them for each
    of its outputs. Averaging 64 copies forces `x` into memory; fewer would be unrolled.
    """
    pays = pays and x.net.target.has(Quirk.INLINED_PRODUCERS)
    if not x.net.takes("linear.one_row_input", "barrier", by_default=pays):
        return x
    copies = x.precise().unsqueeze(-1).expand((*x.shape, 64))
    return copies.reduce("AVG", [-1]).to(x.dtype)


class SplitK:
    """Turns a matmul into a batch of shorter ones, which run side by side, and a sum.

    It stays whole unless the inner axis of `x` divides evenly, and torch allows partial sums to be
    rounded.
    """

    def __init__(self, decision: str, x: Tensor, count: int, pays: bool = True) -> None:
        target, length = x.net.target, x.shape[-1]
        divides = isinstance(length, int) and length % (64 * count) == 0
        is_possible = count > 1 and divides and x.dtype in target.precision.rounded_partial_sums
        pays = pays and target.has(Quirk.NO_SPLIT_K)
        is_split = is_possible and x.net.takes(decision, "split", by_default=pays)
        self._count = count if is_split else 1

    def split(self, x: Tensor, dim: int = -1) -> Tensor:
        """Divides an operand's inner axis, `dim`, among a new batch axis at -3."""
        if self._count == 1:
            return x
        axis = x.axis(dim)
        shares = (*x.shape[:axis], self._count, x.shape[axis] // self._count, *x.shape[axis + 1 :])
        return x.reshape(shares).transpose(axis, -3)

    def total(self, products: Tensor) -> Tensor:
        return products if self._count == 1 else products.precise().reduce("SUM", [-3])
