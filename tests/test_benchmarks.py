"""The benchmarks' workloads fit their profiles, and their tables say what was measured."""

import importlib
import json
from pathlib import Path

import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def row(peer, us, calls=("a", "b", "odd"), **more):
    return {"workload": "m", "peer": peer, "calls": calls, "off_optimum": ["odd"], "us": us} | more


def test_the_mean_leaves_out_calls_off_the_optimum(load):
    rows = [
        row("inductor-best", {"a": 100, "b": 100, "odd": 1}),
        row("trtcompile", {"a": 50, "b": 800, "odd": 9}),
    ]
    text = load("tables").tables(rows)
    assert "| Geometric mean | 2.00 over 2 of 2 |" in text
    assert "| m odd, off the optimum | 9.00 |" in text


def test_the_mean_shows_that_a_call_is_missing(load):
    rows = [
        row("inductor-best", {"a": 100}, ["a"]),
        row("inductor-best", {}, ["b"], status="crashed"),
        row("trtcompile", {"a": 50, "b": 800, "odd": 9}),
    ]
    text = load("tables").tables(rows)
    assert "| Geometric mean | 0.50 over 1 of 2 |" in text and "| m b | crashed | 800 |" in text


def test_each_call_of_the_wide_suite_lies_where_it_says(load):
    for name, workload in load("wide").suite().items():
        assert bool(workload.off_optimum) == bool(workload.profiles), name
        for label, make in workload.calls.items() if workload.profiles else ():
            shape = tuple(make()[0].shape)
            corners = [
                zip(p["min_shape"], shape, p["max_shape"], strict=True) for p in workload.profiles
            ]
            assert any(all(low <= n <= high for low, n, high in axes) for axes in corners), name
            is_optimum = any(shape == profile["opt_shape"] for profile in workload.profiles)
            assert is_optimum != (label in workload.off_optimum), (name, label)


def test_the_traffic_has_hundreds_of_shapes_that_the_buckets_hold(load):
    traffic = load("traffic")
    batches, lengths = zip(*(shapes := set(traffic.trace())), strict=True)
    assert len(shapes) > 250
    assert (max(batches), max(lengths)) <= (traffic.BUCKETS[0][-1], traffic.BUCKETS[1][-1])


def test_the_table_of_models_is_that_of_the_sweep(load):
    sweep = load("model_sweep")
    results = json.loads(sweep.RESULTS.read_text())
    assert sweep.table(results) in sweep.PAGE.read_text()
    assert not sweep.passes({"engines": 2, "in_pytorch": {"aten.conv2d.default": "a reason"}})
