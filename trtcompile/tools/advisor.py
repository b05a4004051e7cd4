"""`ProfileAdvisor`: turns the shapes of real calls into optimization profiles."""

import collections
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from trtcompile.errors import ProfileError
from trtcompile.profiles.input import Input
from trtcompile.profiles.points import MAX_BUCKETS
from trtcompile.tools.bucket_search import best_buckets, padded
from trtcompile.torch_internals import pytree

#: Groups of calls get a profile each only if their typical sizes differ by this factor.
_WORTH_A_PROFILE = 1.5


class ProfileAdvisor:
    """Records calls, from any thread, and suggests `Input`s for them. It keeps no tensor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._structure: pytree.TreeSpec | None = None
        self._names: list[str] = []
        self._kinds: list[Any] = []
        #: How often each combination of sizes, over all axes of all tensors, was seen.
        self._counts: collections.Counter[tuple[int, ...]] = collections.Counter()

    def record(self, /, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of one call of the model."""
        call = {"args": list(args), "kwargs": kwargs}
        with self._lock:
            if self._structure is None:
                named, structure = pytree.tree_flatten_with_path(call)
                self._names = [path[0].key + pytree.keystr(path[1:]) for path, _ in named]  # type: ignore[attr-defined]
                self._kinds = list(map(_kind, self._names, [leaf for _, leaf in named]))
                self._structure = structure
            try:
                leaves = self._structure.flatten_up_to(call)
            except ValueError as error:
                raise _unlike(f"Its arguments are arranged differently ({error})") from None
            for name, leaf, first in zip(self._names, leaves, self._kinds, strict=True):
                if (kind := _kind(name, leaf)) != first:
                    raise _unlike(f"{name} is {_describe(kind)}, but was {_describe(first)}")
            self._counts[tuple(n for x in leaves if torch.is_tensor(x) for n in x.shape)] += 1

    def suggest(self, max_profiles: int = 2) -> tuple[list[Any], dict[str, Any]]:
        """The `inputs` and `kwarg_inputs` for `compile`, with the busiest profile first.

        Each recorded call fits exactly one profile, and each optimum is a recorded call.
        """
        if type(max_profiles) is not int or max_profiles < 1:
            raise ProfileError(f"max_profiles must be an int of 1 or more, not {max_profiles!r}.")
        sizes, counts = self._traffic()
        # Speed follows the ratio of sizes. Tied axes count once.
        points = np.log(np.unique(sizes, axis=1) + 0.5) if sizes.size else sizes
        groups = sorted(_cluster(points, counts, max_profiles), key=lambda g: -counts[g].sum())
        boxes = [_box(sizes[group], points[group], counts[group]) for group in groups]

        def declare(dtype: torch.dtype, axes: slice) -> Input:
            profiles = [{key: shape[axes].tolist() for key, shape in x.items()} for x in boxes]
            return Input(profiles=profiles, dtype=dtype)

        return self._call(declare)

    def suggest_buckets(
        self, max_buckets: int = 16, pad_value: float = 0
    ) -> tuple[list[Any], dict[str, Any], float]:
        """The `inputs` and `kwarg_inputs` for `compile`, with one range and buckets in it.

        The third result is the share of the padded inputs' elements that are padding.
        """
        if type(max_buckets) is not int or not 1 <= max_buckets <= MAX_BUCKETS:
            raise ProfileError(
                f"max_buckets must be an int in 1..{MAX_BUCKETS}, not {max_buckets!r}."
            )
        sizes, counts = self._traffic()
        varying = np.flatnonzero(sizes.min(0) < sizes.max(0))
        # Axes that were always equal get the same buckets, and count once.
        distinct, tied = np.unique(sizes[:, varying], axis=1, return_inverse=True)

        def elements(columns: np.ndarray) -> float:
            every = sizes.astype(float)
            every[:, varying] = columns[:, tied]
            return sum(counts @ every[:, axes].prod(1) for axes in self._axes() if axes)

        ladders = best_buckets(distinct, counts, max_buckets, elements)
        by_axis = {int(axis): ladders[index] for axis, index in zip(varying, tied, strict=True)}
        box = _box(sizes, np.log(distinct + 0.5), counts)

        def declare(dtype: torch.dtype, axes: slice) -> Input:
            own = {i - axes.start: x for i, x in by_axis.items() if axes.start <= i < axes.stop}
            shapes = {key: shape[axes].tolist() for key, shape in box.items()}
            return Input(**shapes, dtype=dtype, buckets=own, pad_value=pad_value)

        total = elements(padded(distinct, ladders))
        return *self._call(declare), float(1 - elements(distinct) / total) if total else 0.0

    def _traffic(self) -> tuple[np.ndarray, np.ndarray]:
        """A row of sizes for each distinct call, and how often it was made."""
        with self._lock:
            if self._structure is None:
                raise ProfileError("No call has been recorded. Pass each one to record() first.")
            calls, times = zip(*sorted(self._counts.items()), strict=True)
        return np.array(calls, dtype=np.int64), np.array(times)

    def _axes(self) -> Iterator[slice | None]:
        """For each leaf that is a tensor, its columns in the traffic."""
        end = 0
        for kind, rank in self._kinds:
            yield slice(end, end := end + rank) if isinstance(kind, torch.dtype) else None

    def _call(
        self, declare: Callable[[torch.dtype, slice], Input]
    ) -> tuple[list[Any], dict[str, Any]]:
        assert self._structure is not None
        pairs = zip(self._kinds, self._axes(), strict=True)
        leaves = [declare(kind, axes) if axes else value for (kind, value), axes in pairs]
        call = self._structure.unflatten(leaves)
        return call["args"], call["kwargs"]


def _box(sizes: np.ndarray, points: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    typical = sizes[_typical(points, counts)]
    return {"min_shape": sizes.min(0), "opt_shape": typical, "max_shape": sizes.max(0)}


def _cluster(points: np.ndarray, counts: np.ndarray, limit: int) -> list[np.ndarray]:
    """Groups of row indices. Each cut is along one axis, so the groups' boxes never overlap."""
    weights = np.log1p(counts)  # so that a rare regime is not drowned by a busy one
    groups = [np.arange(len(points))]
    while len(groups) < limit:
        cuts = [(*_best_cut(points[g], weights[g]), i) for i, g in enumerate(groups)]
        gain, below, index = max(cuts, key=lambda cut: cut[0])
        if not gain:
            break
        groups[index : index + 1] = groups[index][below], groups[index][~below]
    return groups


def _best_cut(points: np.ndarray, weights: np.ndarray) -> tuple[float, Any]:
    """How much variance the best cut removes, and which points lie below it."""
    best: tuple[float, Any] = (0.0, None)
    if len(points) < 2:
        return best
    for axis in points.T:
        order = axis.argsort()
        mass, moment = weights[order].cumsum(), (points * weights[:, None])[order].cumsum(0)
        low, high = mass[:-1], mass[-1] - mass[:-1]
        gap = moment[:-1] / low[:, None] - (moment[-1] - moment[:-1]) / high[:, None]
        allowed = (np.diff(axis[order]) > 0) & (abs(gap).max(1) >= math.log(_WORTH_A_PROFILE))
        gains = allowed * low * high / mass[-1] * (gap**2).sum(1)
        if gains.max() > best[0]:
            best = gains.max(), axis <= axis[order][gains.argmax()]
    return best


def _typical(points: np.ndarray, counts: np.ndarray) -> int:
    """The call that is nearest to the median of the traffic on every axis."""
    order = points.argsort(0)
    middle = (counts[order].cumsum(0) * 2 >= counts.sum()).argmax(0)
    median = np.take_along_axis(np.sort(points, 0), middle[None], 0)
    return int(abs(points - median).sum(1).argmin())


def _kind(name: str, leaf: Any) -> tuple[Any, Any]:
    """What must be the same in every call: a dtype and a rank, or a type and a value."""
    if isinstance(leaf, torch.Tensor):
        return leaf.dtype, leaf.ndim
    if type(leaf) not in (type(None), bool, int, float, str):
        raise ProfileError(
            f"{name} is a {type(leaf).__name__}. A compiled model takes tensors, plain constants, "
            "and lists, tuples or dicts of those."
        )
    return type(leaf), leaf


def _describe(kind: tuple[Any, Any]) -> str:
    is_tensor = isinstance(kind[0], torch.dtype)
    return f"a {kind[0]} tensor of rank {kind[1]}" if is_tensor else repr(kind[1])


def _unlike(problem: str) -> ProfileError:
    return ProfileError(
        f"This call cannot share a compiled model with the first one recorded. {problem}. "
        "Use one advisor for each kind of call."
    )
