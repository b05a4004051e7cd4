"""Mixtures of experts, at shapes that do not depend on the routing."""

import torch

from trtcompile.artifact import ops
from trtcompile.converters.forms.few_rows import as_reduction
from trtcompile.converters.indexing import bounded
from trtcompile.converters.registry import Result, aten, converter
from trtcompile.converters.scan import cumsum
from trtcompile.converters.scatter import scatter
from trtcompile.errors import Unsupported
from trtcompile.network.size import Dim, Size, always_at_most, ceil_div, larger, smaller
from trtcompile.network.tensor import Tensor, concat, iota, where

#: `histc` compares each element with each bin, up to this many times.
_MAX_COMPARISONS = 1 << 24


@converter(ops.expert_linear)
def expert_linear(x: Tensor, weights: Tensor, experts: Tensor, *, out: Result) -> Tensor:
    """Up to the number of blocks, a row reads no more weights alone than it would in a block."""
    rows, limit = x.shape[0], 2 * int(weights.shape[0])
    experts = bounded((experts, weights.shape[0]))
    ranges = rows.symbols.range(rows.expr) if isinstance(rows, Size) else ()
    straddles = any(sizes.min <= limit < sizes.max for sizes in ranges)
    has_few = any(sizes.max <= limit for sizes in ranges) or always_at_most(rows, limit)
    if (
        straddles
        or not has_few
        or not x.net.takes("experts.few_rows", "reduction", by_default=True)
    ):
        return _in_blocks(x, weights, experts)
    if always_at_most(rows, limit):
        return _row_by_row(x, weights, experts)
    # As in `by_row_count`: in each profile one branch is empty, and the builder drops it.
    few = rows * smaller(larger(limit + 1 - rows, 0), 1)
    parts = [
        form(x.narrow(0, 0, count), weights, experts.narrow(0, 0, count))
        for form, count in ((_row_by_row, few), (_in_blocks, rows - few))
    ]
    return concat(parts, 0).reshape(out.shape)


def _row_by_row(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """A gather, a multiply and a sum, which read only the chosen experts."""
    products = as_reduction(x.unsqueeze(1), weights.gather(0, experts))
    return products.to(x.dtype).reshape((x.shape[0], weights.shape[1]))


def _in_blocks(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """Packs each expert's rows into blocks of the mean load, and multiplies the blocks as a batch.

    An expert leaves at most one block unfilled, so there are at most twice as many as experts.
    """
    net, (rows, features), count = x.net, x.shape, weights.shape[0]
    size, blocks = larger(ceil_div(rows, count), 1), smaller(rows, 2 * count)
    chosen = (experts.unsqueeze(1) == iota(net, count)).to(torch.int32)
    needed = (chosen.reduce("SUM", [0]) + (size - 1)).binary("FLOOR_DIV", size)
    ends = _running_sum(needed)
    places = (chosen * ((ends - needed) * size + _running_sum(chosen) - 1)).reduce("SUM", [1])
    places = where(experts < count, places, blocks * size)  # where a gather reads zeros
    unused = net.tensor(0, torch.int32).expand((blocks * size,))
    sources = scatter(unused, 0, places, iota(net, rows))
    owners = (iota(net, blocks).unsqueeze(1) >= ends).to(torch.int32).reduce("SUM", [1])
    packed = x.gather(0, sources).reshape((blocks, size, features))
    products = packed.matmul(weights.gather(0, owners.binary("MIN", count - 1)), transpose=True)
    return products.reshape((blocks * size, weights.shape[1])).gather(0, places)


def _running_sum(x: Tensor) -> Tensor:
    return cumsum(x, 0, out=x)  # type: ignore[arg-type]


@converter(aten.histc.default)
def histc(x: Tensor, bins: Dim = 100, low: float = 0, high: float = 0) -> Tensor:
    """Routers count each expert's rows with it."""
    if low == high:
        raise Unsupported("it takes its range from the data")
    if not always_at_most(x.numel() * bins, _MAX_COMPARISONS):
        raise Unsupported("TensorRT cannot count so many elements efficiently")
    values = x.reshape((x.numel(), 1)).floating().precise()
    found = ((values - low) * bins / (high - low)).unary("FLOOR").binary("MIN", bins - 1)
    hits = (values >= low) & (values <= high) & (found == iota(x.net, bins))
    return hits.to(torch.int32).reduce("SUM", [0]).to(x.dtype)
