"""Tuning keeps the fastest candidate that is right. A made-up clock says which is the fastest."""

import math
import signal
import threading
import time
import uuid

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, RUNTIME, assert_matches, check, compile_model, ranged, stand_in
from torch import nn

import trtcompile
from trtcompile import Input, TrtCompileWarning
from trtcompile.converters.interpreter import translate
from trtcompile.runtime import worker
from trtcompile.trials.tuning import bench, building, candidates, results, search
from trtcompile.trials.tuning.threads import side_by_side

INPUTS = [ranged((1, (1, 1, 1), 8), (1, (2, 4, 16), 8))]
CALLS = [(torch.randn(1, length, 8),) for length in (1, 4, 7)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 8)

    def forward(self, x):
        x = F.gelu(self.up(x))[:, None]
        return F.scaled_dot_product_attention(x, x, x).relu()


class Clock:
    """Scales a time of 100 by the factor of each change that the candidate's description names."""

    def __init__(self, monkeypatch, factors):
        self.timed = []
        measure, changes = search._Search._measure, candidates.single_changes

        def scripted(tuner, candidate, built):
            self.timed.append(candidate.description)
            timings = measure(tuner, candidate, built)
            for profile, timing in timings.items():
                for words, by_profile in factors.items():
                    if words in candidate.description and not isinstance(timing, str):
                        time = timings[profile].microseconds * by_profile[profile]
                        timings[profile] = timing._replace(microseconds=time)
            return timings

        def fewer(*args):
            return [x for x in changes(*args) if any(words in x.description for words in factors)]

        monkeypatch.setattr(search, "can_time", lambda job: True)
        monkeypatch.setattr(results, "gpu_name", uuid.uuid4().__str__)  # for the cache
        monkeypatch.setattr(bench, "median_microseconds", lambda *_: 100.0)
        monkeypatch.setattr(search._Search, "_measure", scripted)
        monkeypatch.setattr(candidates, "single_changes", fewer)
        if "all of it in Inductor" not in factors:  # it takes seconds
            monkeypatch.setattr(candidates, "all_in_inductor", lambda *_: candidates.Candidate())
        monkeypatch.setattr(search, "affordable_workers", lambda *_: 1)


@pytest.fixture
def clock(monkeypatch):
    return lambda factors: Clock(monkeypatch, factors)


def kept(fast):
    return [tuning.candidates[tuning.kept][0] for tuning in fast.report.tunings]


def test_gains_are_combined_and_a_second_time_nothing_is_timed(clock, tmp_path):
    gains = {"attention in": (0.8, 0.8), "activations": (1, 0.9), "matmuls in": (0.5, 1.1)}
    timed, model = clock(gains).timed, Block()
    options = {"tune": True, "max_variant_bytes": 0, "cache": True, "cache_dir": tmp_path}
    fast = check(model, *CALLS, inputs=INPUTS, engines=2, fallbacks=1, **options)
    assert kept(fast) == ["attention in PyTorch; activations apart from the op before"] * 2
    assert "matmuls in PyTorch" in str(fast.report) and "of it in TensorRT" in str(fast.report)
    timed.clear()
    again = compile_model(model, INPUTS, engines=2, fallbacks=1, **options)
    assert not timed and again.report.tunings == fast.report.tunings


def test_a_search_under_other_limits_times_only_what_is_new(clock, tmp_path):
    timed = clock({"attention in": (0.5, 0.5), "activations": (0.9, 0.9)}).timed
    model, apart = Block(), "activations apart from the op before"
    options = {"tune": True, "max_variant_bytes": 0, "cache": True, "cache_dir": tmp_path}
    pure = options | {"require_full_compilation": True}
    assert kept(compile_model(model, INPUTS, **pure)) == [apart] * 2
    timed.clear()
    mixed = compile_model(model, INPUTS, engines=2, fallbacks=1, **options)
    assert timed == ["the default", "attention in PyTorch", kept(mixed)[0]]
    again = check(model, *CALLS, inputs=INPUTS, tuning_budget=99, **pure)
    assert kept(again) == [apart] * 2 and "in PyTorch" not in str(again.report.tunings)


def test_an_optimum_gets_a_variant_that_serves_its_whole_bucket(clock, tmp_path):
    clock({"alone": (0.5,)})
    rows = Input(min_shape=(1, 8), opt_shape=(6, 8), max_shape=(16, 8), buckets={0: [4, 8, 16]})
    model, calls = nn.Linear(8, 4), [(torch.randn(n, 8),) for n in (4, 5, 8, 9)]
    fast = check(model, *calls, inputs=[rows], engines=2, tune=True, require_full_compilation=True)
    assert kept(fast) == ["built for this shape alone"] and len(fast.report.variants) == 1
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc", runtime=RUNTIME)
    for engine, original in zip(loaded.engines, fast.engines, strict=True):
        stand_in(engine, original.artifact.evaluate)
    assert_matches(loaded, model, *calls)
    runners = [loaded.route([x.to(DEVICE)], -1).destination.runner for (x,) in calls]
    assert [runner.engines[0] is loaded.engines[0] for runner in runners] == [0, 1, 1, 0]
    assert loaded.report.tunings == fast.report.tunings


@pytest.mark.parametrize("change", ["attention in", "matmuls in"])
def test_ops_in_pytorch_bring_no_second_copy_of_a_tied_weight(clock, change):
    clock({change: (0.5,)})
    model = nn.Sequential(nn.Embedding(1 << 16, 8), Block(), nn.Linear(8, 1 << 16, bias=False))
    model[2].weight = model[0].weight
    options = {"tune": True, "max_variant_bytes": 0, "cache": False}
    fast = check(model, (torch.tensor([[1, 2, 3]]),), engines=None, fallbacks=None, **options)
    assert kept(fast)[0].startswith(change)
    held = fast.serving_stats()["bytes"]["tensors"] + sum(len(x.plan) for x in fast.engines)
    assert 1 < held / model[0].weight.nbytes < 1.5


def test_inductor_may_take_the_ops_between_engines(clock, tmp_path):
    clock({"attention in": (0.9,), "ops in Inductor": (0.5,)})
    fast = check(model := Block(), CALLS[1], engines=2, fallbacks=1, tune=True)
    assert kept(fast) == ["attention in PyTorch; the PyTorch ops in Inductor"]
    assert fast.artifact.program.uses_inductor
    trtcompile.save(fast, tmp_path / "model.trtc")
    assert trtcompile.load(tmp_path / "model.trtc").artifact.program.uses_inductor
    with torch.inference_mode():
        assert_matches(fast, model, (torch.randn(1, 8, 4).mT,))


def test_inductor_may_take_a_whole_optimum(clock):
    clock({"all of it in Inductor": (0.5,)})
    model, inputs = nn.Linear(8, 8), [ranged((1, (2, 4, 16), 8))]
    fast = check(model, *CALLS[1:], inputs=inputs, fallbacks=1, tune=True, tuning_budget=math.inf)
    assert kept(fast) == ["all of it in Inductor"] and fast.report.tunings[0].tensorrt_share == 0


@pytest.mark.parametrize("wrong_at", [4, 16], ids=["the optimum", "elsewhere"])
def test_a_fast_candidate_that_is_wrong_is_dropped(clock, monkeypatch, wrong_at):
    def spoilt(x):
        return x + x.net.tensor(x.shape[1] // wrong_at, x.dtype)

    monkeypatch.setattr(translate, "unfused", spoilt)
    clock({"activations": (0.5, 0.5)})
    options = {"tune": True, "max_variant_bytes": 0, "verify": True}
    fast = check(Block(), *CALLS, inputs=INPUTS, **options)
    assert kept(fast) == ["the default"] * 2
    assert "gives" in fast.report.tunings[1].candidates[1][1]


def test_state_is_neither_changed_nor_copied_by_tuning(clock):
    class Counting(Block):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            return super().forward(x + self.count.add_(1))

    clock({"alone": (0.5, 1)})
    fast = check(Counting(), *CALLS, inputs=INPUTS, engines=2, tune=True)
    assert kept(fast) == ["built for this shape alone", "the default"]


def test_an_optimum_gets_the_changes_that_lose_at_another(clock):
    clock({"activations": (0.5, 2), "matmuls in": (0.8, 2)})
    fast = check(Block(), *CALLS, inputs=INPUTS, engines=None, fallbacks=1, tune=True)
    both = "activations apart from the op before; matmuls in PyTorch; built for this shape alone"
    assert kept(fast) == [both, "the default"]


def test_the_default_serves_the_other_shapes_once_every_optimum_has_its_own_build(clock):
    clock({"attention in": (0.9,), "alone": (0.5,)})
    model, inputs = Block(), [ranged((1, (2, 4, 16), 8))]
    fast = check(model, *CALLS[1:], inputs=inputs, engines=3, fallbacks=1, tune=True)
    runners = [fast.route([x.to(DEVICE)], -1).destination.runner for (x,) in CALLS[1:]]
    assert [len(runner.engines) for runner in runners] == [2, 1]


def test_a_form_whose_time_depends_on_the_mask_is_not_tried(clock):
    def attend(q, k, visible):
        return F.scaled_dot_product_attention(q, k, k, visible, enable_gqa=True)

    timed = clock({"attention.one_query": (0.5,)}).timed
    call = torch.randn(1, 4, 1, 8), torch.randn(1, 2, 16, 8), torch.arange(16)[None] < 3
    check(attend, call, tune=True)
    assert "attention.one_query as matmul" in timed and "one_query_heads" not in str(timed)


def test_ctrl_c_keeps_the_best_so_far(clock, monkeypatch):
    clock({"activations": (0.5, 0.5)})
    monkeypatch.setattr(search, "_combinations", lambda _: signal.default_int_handler(0, None))
    with pytest.warns(TrtCompileWarning, match="interrupted"):
        fast = check(Block(), *CALLS, inputs=INPUTS, tune=True)
    assert kept(fast) == ["activations apart from the op before"] * 2


def test_a_budget_for_no_candidate_gives_the_default(clock):
    clock({"activations": (0.5, 0.5)})
    with pytest.warns(TrtCompileWarning, match="too small for one candidate"):
        assert not check(Block(), CALLS[0], tune=True, tuning_budget=0.001).report.tunings


def test_no_gpu_gives_the_default():
    with pytest.warns(TrtCompileWarning, match="needs a GPU"):
        assert not check(Block(), CALLS[0], tune=True, runtime="reference").report.tunings


def test_a_task_that_runs_late_loses_its_worker_and_holds_up_no_other():
    def late():
        with worker.borrowed() as process:
            process.call(time.sleep, 600)

    tasks = [late, lambda: 7, lambda: 1 / 0]
    late_result, result, error = side_by_side(tasks, 2, DEVICE, time.monotonic() + 1)
    assert (late_result, result, type(error)) == (None, 7, ZeroDivisionError)


def test_the_engines_of_one_candidate_are_built_side_by_side(clock, monkeypatch):
    both, rehearsed = threading.Barrier(2, timeout=60), building.Rehearsals.of

    def meeting(rehearsals, draft):
        with worker.borrowed() as process, worker.WHILE_WAITING.get()(process):
            both.wait()
        return rehearsed(rehearsals, draft)

    clock({"attention in": (0.5, 0.5)})
    monkeypatch.setattr(search, "affordable_workers", lambda *_: 2)
    monkeypatch.setattr(building.Rehearsals, "of", meeting)
    options = {"tune": True, "max_variant_bytes": 0, "tuning_budget": math.inf, "verify": True}
    fast = check(Block(), *CALLS, inputs=INPUTS, engines=2, fallbacks=1, **options)
    assert [x.plan_bytes for x in fast.report.engines] == [len(x.plan) for x in fast.engines]


def test_a_default_that_cannot_be_timed_is_kept(clock, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("no room")

    clock({})
    monkeypatch.setattr(bench, "median_microseconds", full)
    with pytest.warns(TrtCompileWarning, match="no room"):
        assert not check(Block(), CALLS[0], tune=True).report.tunings


@pytest.mark.gpu
def test_with_a_real_clock():
    fast = check(Block(), *CALLS, inputs=INPUTS, engines=None, fallbacks=None, tune=True)
    for tuning in fast.report.tunings:
        times = [time for _, time in tuning.candidates]
        assert len(times) > 4 and all(isinstance(time, float) for time in times), fast.report
        assert times[tuning.kept] <= 1.02 * times[0]
