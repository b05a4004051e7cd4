"""Ranges of derived sizes are sound and tight, in theory and across graph breaks."""

import itertools
import operator

import pytest
import torch
from harness import check, ranged
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from trtcompile.profiles import domain as module
from trtcompile.profiles import formula
from trtcompile.profiles.input import Range
from trtcompile.profiles.symbols import Symbols
from trtcompile.profiles.table import InputSpec, ProfileTable


def traced(*profiles):
    """The tracer's sizes a and b, and their symbols under these pairs of ranges."""
    env = ShapeEnv()
    sizes = [
        env.create_symintnode(
            env.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC), hint=hint
        )
        for name, hint in (("a", 11), ("b", 5))
    ]
    ranges = tuple(tuple(Range(*axis) for axis in profile) for profile in profiles)
    table = ProfileTable((None,) * len(profiles), (InputSpec("x", torch.float32, ranges),))
    return sizes, Symbols(table, [sizes])


def compute(tree, a, b):
    if isinstance(tree, tuple):
        return tree[0](compute(tree[1], a, b), compute(tree[2], a, b))
    return {"a": a, "b": b}.get(tree, tree)


trees = st.recursive(
    st.sampled_from("abab") | st.integers(0, 7),
    lambda sub: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), sub, sub)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), sub, st.integers(1, 5))
        | st.tuples(st.sampled_from([torch.sym_min, torch.sym_max]), sub, sub)
    ),
    max_leaves=6,
)
ranges = st.lists(st.integers(1, 12), min_size=3, max_size=3).map(sorted)


@pytest.mark.parametrize("grid", [0, 4096], ids=["intervals", "enumerated"])
@settings(max_examples=150)
@given(trees, st.lists(st.tuples(ranges, ranges), min_size=1, max_size=3))
def test_every_reachable_size_lies_in_the_range(grid, tree, profiles):
    sizes, symbols = traced(*profiles)
    size = compute(tree, *sizes)
    assume(isinstance(size, torch.SymInt))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_GRID_LIMIT", grid)
        expr = symbols.expr(size)
        found = symbols.range(expr)
    for (a, b), (low, best, high) in zip(profiles, found, strict=True):
        points = list(itertools.product(range(a[0], a[2] + 1), range(b[0], b[2] + 1)))
        values = [compute(tree, *point) for point in points]
        assert values == [formula.evaluate(symbols.formula(expr), [point]) for point in points]
        assert low <= min(values) and max(values) <= high
        assert best == compute(tree, a[1], b[1])


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (lambda a, b: 4 * a, (32, 40, 64)),
        (lambda a, b: a + 1, (9, 11, 17)),
        (lambda a, b: a - b, (4, 7, 15)),
        (lambda a, b: a // 2, (4, 5, 8)),
        (lambda a, b: a * b, (8, 30, 64)),
        (lambda a, b: a - a // 2, (4, 5, 8)),
    ],
)
def test_ranges_are_tight(size, expected):
    sizes, symbols = traced([(8, 10, 16), (1, 3, 4)])
    assert symbols.range(symbols.expr(size(*sizes))) == (expected,)


def test_every_engine_after_two_breaks_gets_every_profile():
    def model(x, y):
        a, b = x.shape[0], y.shape[0]
        parts = (x.repeat(4), x[b:] * 2, x[: a // 2] * 2, torch.outer(x, y).flatten())
        first = [torch.lgamma(part.abs() + 1) for part in parts]
        joined = torch.cat([first[1], y]) + x + sum(part.sum() for part in first) / (a * b)
        return torch.lgamma(joined.abs().mean() + 1).expand(a - b) * 2

    inputs = [ranged(((4, 5, 6),), ((8, 10, 16),)), ranged((1,), ((2, 3, 4),))]
    sizes = [(4, 1), (5, 1), (6, 1), (8, 2), (10, 3), (16, 4), (13, 2), (8, 4), (16, 2)]
    calls = [(torch.randn(a), torch.randn(b)) for a, b in sizes]
    fast = check(model, *calls, inputs=inputs, engines=3, fallbacks=5)
    assert [engine.num_optimization_profiles for engine in fast.engines] == [2, 2, 2]
    assert [engine.active_profile_index for engine in fast.engines] == [1, 1, 1]
    second, third = (engine.profile_table.inputs for engine in fast.engines[1:])
    declared = {spec.ranges[1][0] for spec in second}
    assert declared >= {(32, 40, 64), (4, 7, 14), (4, 5, 8), (16, 30, 64)}
    assert [spec.dtype for spec in third] == [torch.float32, None, None]
