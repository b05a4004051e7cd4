"""Chooses the buckets that waste the least work on given traffic."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

#: Above this many elements, a bucket is a multiple of it, which suits tensor cores.
_ALIGNMENT = 8


def best_buckets(
    sizes: np.ndarray, counts: np.ndarray, limit: int, work: Callable[[np.ndarray], float]
) -> list[list[int]]:
    """For each column of `sizes`. Their numbers multiply to `limit` at most."""
    options = []
    for axis, column in enumerate(sizes.T):
        others = np.delete(sizes, axis, 1).prod(1, dtype=float)
        options.append(_ladders(column, counts * others, limit))
    return min(_choices(options, limit), key=lambda ladders: work(padded(sizes, ladders)))


def padded(sizes: np.ndarray, ladders: Sequence[Sequence[int]]) -> np.ndarray:
    grown = sizes.copy()
    for axis, ladder in enumerate(ladders):
        grown[:, axis] = np.take(ladder, np.searchsorted(ladder, sizes[:, axis]))
    return grown


def _ladders(column: np.ndarray, weights: np.ndarray, limit: int) -> list[list[int]]:
    """The best one bucket, the best two and so on, by dynamic programming."""
    aligned = np.where(column > _ALIGNMENT, -(-column // _ALIGNMENT) * _ALIGNMENT, column)
    ends, groups = np.unique(aligned.clip(1, column.max()), return_inverse=True)
    below = np.bincount(groups, weights).cumsum()
    # What the calls above bucket i cost in bucket j, for i before j.
    step = (below - below[:, None]) * ends
    step[np.tril_indices(len(ends))] = np.inf
    costs, paths = below * ends, [[int(end)] for end in ends]
    found = [paths[-1]]
    for _ in range(min(limit, len(ends)) - 1):
        totals = costs[:, None] + step
        paths = [[*paths[i], int(end)] for i, end in zip(totals.argmin(0), ends, strict=True)]
        costs = totals.min(0)
        found.append(paths[-1])
    return found


def _choices(options: Sequence[list[list[int]]], limit: int) -> Iterator[list[list[int]]]:
    """Each way to pick one ladder for every axis, with `limit` combinations of buckets at most."""
    if not options:
        yield []
        return
    for ladder in options[0][:limit]:
        yield from ([ladder, *rest] for rest in _choices(options[1:], limit // len(ladder)))
