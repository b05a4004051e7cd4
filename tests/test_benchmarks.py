"""The benchmarks time alone and keep what they have measured, and the docs say just that."""

import functools
import importlib
import os
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def run_on(card, rows):
    return {"setup": {"commit": "c0ffee", "card": card, "versions": {"torch": "2"}}, "rows": rows}


def test_the_docs_are_up_to_date(load):
    publish = load("publish")
    for page in publish.PAGES:
        text = page.read_text()
        assert len(publish.REGION.findall(text)) == len(re.findall("^<!-- results", text, re.M))
        assert publish.rewritten(text) == text, f"Run benchmarks/publish.py for {page.name}."


def test_a_region_is_replaced_once_it_has_been_measured(load, tmp_path):
    publish, records = load("publish"), load("rig.records")
    page = "Before\n<!-- results: cpp_call -->\nOld figures\n<!-- /results -->\nAfter\n"
    assert publish.rewritten(page, tmp_path) == page
    records.add(
        tmp_path / "cpp_call.json", run_on("H", {"bert": {"model_us": 230, "bare_us": 200}})
    )
    new = publish.rewritten(page, tmp_path)
    assert "Old figures" not in new and new.startswith("Before") and new.endswith("After\n")
    assert "| 1.10 | at most 1.03: **missed** |" in new and "commit c0ffee on an H" in new


def test_a_region_names_only_the_runs_that_it_shows(load, tmp_path):
    add = functools.partial(load("rig.records").add, tmp_path / "latency.json")
    add(run_on("H100", {"mlp/eager": {"us 8x64": 70}}))
    add(run_on("H200", {"bert-pair/bare": {"us 128": 400}}))
    page = load("publish").rewritten("<!-- results: latency.pair -->\n<!-- /results -->", tmp_path)
    assert "on an H200" in page and "H100" not in page


def test_every_benchmark_has_tasks_and_shows_nothing_unmeasured(load):
    run, nothing = load("run"), load("rig.records").Rows([])
    for name in run.NAMES:
        assert run.selected(run.parser().parse_args([name])), name
        assert load(name).table(nothing) == "", name


def test_the_mean_is_of_right_results_at_an_optimum_on_one_card(load, tmp_path):
    records, path = load("rig.records"), tmp_path / "wide.json"
    labels = ("b1", "b32", "odd b13")
    for name in ("vit", "swin"):
        theirs = {f"{name}/inductor-best/{x}": {f"us {x}": 100} for x in labels}
        records.add(path, run_on("first", theirs))
    ours = {"us b1": 50, "us b32": 800, "us odd b13": 900}
    wrong = ours | {"is_wrong": True}
    records.add(path, run_on("first", {"vit/trtcompile": ours, "swin/trtcompile": wrong}))
    late = {"vit/trtcompile-tuned": ours, "vit/trtcompile": {"failure": "timed out"}}
    records.add(path, run_on("second", late))
    text = load("wide").headline(records.Rows(records.read(path)))
    assert "| Default / frozen Inductor | 2.00 | 8.00 (vit, b32) | 2 of 26 |" in text
    assert "| Tuned / frozen Inductor | not measured |" in text


def test_each_call_of_the_wide_suite_lies_where_it_says(load):
    for name, workload in load("wide").SUITE.items():
        assert any(map(workload.is_odd, workload.calls)) == bool(workload.profiles), name
        for label, make in workload.calls.items() if workload.profiles else ():
            shape = tuple(make()[0].shape)
            corners = [
                zip(p["min_shape"], shape, p["max_shape"], strict=True) for p in workload.profiles
            ]
            assert any(all(low <= n <= high for low, n, high in axes) for axes in corners), name
            is_optimum = any(shape == profile["opt_shape"] for profile in workload.profiles)
            assert is_optimum != workload.is_odd(label), (name, label)


def test_the_traffic_has_hundreds_of_shapes_that_the_buckets_hold(load):
    traffic = load("traffic")
    batches, lengths = zip(*(shapes := set(traffic.trace())), strict=True)
    assert len(shapes) > 250
    assert (max(batches), max(lengths)) <= (traffic.BUCKETS[0][-1], traffic.BUCKETS[1][-1])


def test_a_model_with_a_heavy_op_in_pytorch_fails_the_sweep(load):
    row = {"engines": 2, "in_pytorch": {"aten.conv2d.default": "a reason"}}
    assert not load("model_sweep").passes(row)


TASKS = """
import os, time
from rig.processes import Task, alone, note

def ticking(path):
    note(begun=True)
    while True:
        with path.open("a") as file:
            file.write(".")
        time.sleep(0.01)

def timing(path):
    while not path.exists():
        time.sleep(0.01)
    with alone():
        time.sleep(0.2)
        before = path.stat().st_size
        time.sleep(0.2)
        note(ticks=path.stat().st_size - before)
    while path.stat().st_size == before:
        time.sleep(0.01)
    with alone(0.2):
        time.sleep(600)

def crashing(path):
    note(begun=True)
    os._exit(7)

def first(path):
    time.sleep(1)
    os.makedirs(os.environ["TRTCOMPILE_CACHE_DIR"])

def second(path):
    note(finds_it=os.path.isdir(os.environ["TRTCOMPILE_CACHE_DIR"]))

def find(path, key):
    cache = f"{path}-cache" if key in ("first", "second") else ""
    return Task(lambda: globals()[key](path), cores=0, cache=cache)
"""


def test_tasks_are_stopped_while_one_times_and_outlive_its_failure(load, tmp_path, monkeypatch):
    (tmp_path / "made_up_tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    find = functools.partial(load("made_up_tasks").find, tmp_path / "ticks")
    rows = {key: {} for key in ("ticking", "timing", "crashing", "first", "second")}
    for key, noted, _ in load("rig.processes").run({k: find(k) for k in rows}, find, 99, 300):
        rows[key] |= noted
        if "failure" in rows["timing"] and "failure" in rows["crashing"] and rows["second"]:
            break
    assert rows == {
        "ticking": {"begun": True},
        "timing": {"ticks": 0, "failure": "timed out"},
        "crashing": {"begun": True, "failure": "its process ended with status 7"},
        "first": {},
        "second": {"finds_it": True},
    }
