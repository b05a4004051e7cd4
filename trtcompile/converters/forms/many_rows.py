"""Gives some profiles another form of a matmul than the rest, by their numbers of rows."""

from trtcompile.converters.forms.few_rows import Form, branched
from trtcompile.network.size import larger, ranges, smaller
from trtcompile.network.tensor import HALF_TYPES, Tensor, concat
from trtcompile.profiles.input import Range
from trtcompile.target.quirks import Quirk

#: From this optimum on, a matmul's time goes to arithmetic, and not to reading its weights.
_MANY_ROWS = 256
#: The rows that a matmul's kernel takes at a time, and below how many a part of that matters.
_TILE, _MAX_PADDED_ROWS = 128, 256


def by_row_range(decision: str, form: str, x: Tensor, few: Form, many: Form, pays: bool) -> Tensor:
    """With `form`, the profiles with the most rows use `many`, and the others use `few`.

    Profiles whose ranges overlap cannot be told apart, and so take the same branch.
    """
    rows = x.shape[0]
    spans = [r for r in ranges(rows) if r.max]
    gaps = sorted(r.max for r in spans if not any(s.min <= r.max < s.max for s in spans))
    limit = max((n for n in gaps[:-1] if n < _MANY_ROWS), default=0)
    pays = pays and bool(spans) and all(r.opt >= _MANY_ROWS for r in spans if r.max > limit)
    if not x.net.takes(decision, form, by_default=pays):
        return few(x)
    if all(r.max > limit for r in spans):
        return many(x)
    count = rows * smaller(larger(limit + 1 - rows, 0), 1)  # all up to the limit, else none
    return branched(x, 0, count, few, many)


def in_whole_tiles(product: Form, is_viewed: bool, x: Tensor) -> Tensor:
    """Pads the rows of the smallest profile, if it fixes them and no other profile reaches them."""
    rows = x.shape[0]
    first, *others = sorted(set(ranges(rows))) or [Range(0, 0, 0)]
    count, spare = first.max, -first.max % _TILE
    is_apart = first.min == count and all(count < r.min for r in others)
    if not (is_apart and spare and _TILE < count < _MAX_PADDED_ROWS):
        return product(x)
    pays = x.dtype in HALF_TYPES and x.net.target.has(Quirk.SLOW_RAGGED_ROWS)
    # The builder lays weights out to suit the views of a product, but not those of a padded one.
    # With both kinds of profile, the plan would hold them twice.
    if not x.net.takes("linear.rows", "padded", by_default=pays and not (others and is_viewed)):
        return product(x)
    added = spare * larger(count + 1 - rows, 0)  # in every other profile, none
    zeros = x.net.tensor(0, x.dtype).expand((added, x.shape[1]))
    return product(concat([x, zeros], 0)).narrow(0, 0, rows)
