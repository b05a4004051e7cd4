"""Reductions, scans and sorts: NaNs, ties, empty and dynamic axes, and accumulation."""

import dataclasses
import math

import pytest
import torch
from harness import check, ranged

from trtcompile.reference.rules import RULES

NAN, INF = math.nan, math.inf
ROWS = torch.tensor(
    [
        [1, NAN, 3, NAN, INF],
        [2, 7, 7, -1, -1],
        [-INF, -INF, -INF, -INF, -INF],
        [INF, 0, INF, -INF, 5],
        [NAN, NAN, NAN, NAN, NAN],
    ]
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "names",
    [
        "amax amin logsumexp any all",
        "max min argmax argmin",
        "cummax cummin",
        "log_softmax softmax",
    ],
)
def test_nans_infinities_and_ties(names, dtype):
    check(lambda x: [getattr(x, name)(1) for name in names.split()], (ROWS.to(dtype),))


@pytest.mark.parametrize("descending", [False, True])
def test_nans_sort_above_infinity(descending):
    check(lambda x: (x.sort(1, descending)[0], x.topk(2, 1, descending)[0]), (ROWS,))


@pytest.mark.parametrize("length", [7, 100, 3000])
def test_a_stable_sort_keeps_the_order_of_equals(monkeypatch, length):
    rule = RULES["TOPK"]

    def last_of_equals_first(x, k, *, axes, **settings):
        """Another order that TensorRT's documentation allows."""
        axis = axes.bit_length() - 1
        values, indices = rule.function(x.flip(axis), k, axes=axes, **settings)
        return values, x.shape[axis] - 1 - indices

    monkeypatch.setitem(RULES, "TOPK", dataclasses.replace(rule, function=last_of_equals_first))

    def model(x):
        return (
            x.sort(stable=True),
            (x / x).sort(stable=True, descending=True),
            x.T.argsort(dim=0, stable=True),
        )

    check(model, (torch.randint(3, (2, length)),))


def test_a_sort_that_may_be_too_long_falls_back():
    inputs = [ranged([(2, 8, 5000)])]
    check(lambda x: (x + 1).sort(), (torch.randn(9),), inputs=inputs, fallbacks=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    def model(x):
        return (x / 64).sum(), x.mean(), x.var(), x.norm(), (x / 64).cumsum(0)[-1]

    check(model, ((torch.randn(8192) * 8 + 300).to(dtype),))


def test_a_variance_survives_a_large_mean():
    check(lambda x: x.var(1), (torch.randn(3, 64) + 1000,))


def totals(x):
    return x.sum(1), x.prod(1), x.mean(1), x.any(1), x.all(1), x.norm(dim=1), x.count_nonzero(1)


def test_an_axis_may_be_empty():
    check(totals, (torch.zeros(3, 0),))
    check(totals, *[(torch.randn(3, n),) for n in (4, 0, 1)], inputs=[ranged([3, (0, 4, 8)])])


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_the_reduced_axis_may_be_dynamic():
    def model(x):
        return x.std(1), x.argmin(), x.max(1), x.sort(), x.cumprod(1), x.cummax(1), x.cumsum(1)

    calls = [(torch.randn(2, n),) for n in (1, 6, 9)]
    check(model, *calls, inputs=[ranged([2, (1, 4, 9)])])


def test_a_total_after_a_short_reduction():
    check(
        lambda x, y: ((x - x.sum(1, keepdim=True)) * y).sum(), (torch.randn(2, 3), torch.rand(2, 3))
    )
