"""Warming up, new shapes beside replays, counters, and what a model holds."""

import copy
import threading

import pytest
import torch
from contract import Dense, build, check, every_runtime, gpu_runtimes, models, repeat, rows
from harness import DEVICE, RUNTIME, compile_model, ranged, stand_in
from torch import nn

import trtcompile
from trtcompile import ProfileError, TrtCompileError
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.format import container
from trtcompile.profiles.table import Shapes
from trtcompile.runtime import kernels
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.graph_cache import GraphCache


def test_a_range_gets_a_fixed_profile_at_its_optimum():
    inputs = [ranged((1, 8), ((2, 4, 9), 8), ((3, 4, 20), 8), ((2, 12, 20), 8))]
    (engine,) = compile_model(nn.Linear(8, 8), inputs).engines
    assert engine.spec.fixed == (((4, 8),), ((12, 8),))
    assert [engine.spec.plan_profile(1, [(n, 8)]) for n in (3, 4)] == [1, 4]
    assert engine.num_optimization_profiles == 4
    assert b"trtcompile: 4 declared profiles" in engine.plan  # which the C++ runtime reads
    plain = compile_model(nn.Linear(8, 8), inputs, choices=Choices({("optimum", ""): "ranged"}))
    assert not plain.engines[0].spec.fixed


@every_runtime
@models
def test_only_prepared_shapes_are_served_on_request(runtime, kind):
    model, fast = build(kind, runtime, refuse_new_shapes=True)
    with pytest.raises(ProfileError, match="shapes 2x8 have not been prepared"):
        fast(rows(2, runtime))
    fast.warmup([(7, 8), (rows(9, runtime),), {"x": (11, 8)}, rows(13, runtime)])
    for count in (2, 16, 7, 9, 11, 13):
        check(model, fast, rows(count, runtime))
    with pytest.raises(ProfileError, match="shapes 3x8 have not"):
        fast(rows(3, runtime))
    stats = fast.serving_stats()
    assert (stats["calls_by_profile"], stats["stalls"]) == ({"small": 1, "large": 5}, 0)
    assert stats["replays"] >= 6 or runtime == "reference"


def test_one_call_or_one_shape_needs_no_list():
    pair = [ranged(((1, 2, 9), 8))] * 2
    fast = compile_model(torch.add, pair, refuse_new_shapes=True)
    x = torch.ones(5, 8, device=DEVICE)
    for count, given in [(3, (3, 8)), (4, [(4, 8), (4, 8)]), (5, (x, x)), (6, torch.Size([6, 8]))]:
        fast.warmup(given)
        assert fast(*[torch.ones(count, 8, device=DEVICE)] * 2).shape == (count, 8)
    for given, message in [([(10, 8)], "fits no profile"), (7, "a list of calls"), (x, "args_1")]:
        with pytest.raises(TrtCompileError, match=message):
            fast.warmup(given)


@every_runtime
@models
def test_a_new_shape_delays_only_its_own_call(runtime, kind, monkeypatch):
    model, fast = build(kind, runtime)
    repeat(model, fast, 2, runtime)
    is_compiling, may_finish, compile_aside = (
        threading.Event(),
        threading.Event(),
        Engine.compile_aside,
    )

    def slowly(engine, call):
        is_compiling.set()
        assert may_finish.wait(60)
        compile_aside(engine, call)

    monkeypatch.setattr(Engine, "compile_aside", slowly)
    results, x = [], rows(7, runtime)
    (thread := threading.Thread(target=lambda: results.append(fast(x)))).start()
    assert is_compiling.wait(60)
    repeat(model, fast, 2, runtime)
    assert not results
    may_finish.set()
    thread.join()
    torch.testing.assert_close(results, [model(x)], rtol=0, atol=0)
    assert fast.serving_stats()["stalls"] == 2
    plans = sum(len(engine.plan) for engine in fast.engines)
    assert fast.serving_stats()["bytes"]["engines"] == 2 * plans * (runtime != "reference")


def test_a_shape_seen_once_evicts_no_graph():
    cache = GraphCache(2)
    for key in "aabb":
        cache.visit(key).graph = key
    for key in range(100):
        assert not cache.visit(key).wants_capture
    assert sorted(cache.graphs()) == ["a", "b"]
    assert cache.visit(99).wants_capture and list(cache.graphs()) == ["b"]


@pytest.mark.parametrize(
    ("seconds", "farmed"), [([0.1] * 8, []), ([0.1, 9] + [9] * 6, [2, 4, 5, 6, 7])]
)
def test_workers_compile_kernels_only_once_a_call_is_slow(monkeypatch, seconds, farmed):
    now, given = [0.0], []
    monkeypatch.setattr(kernels.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(kernels.KernelFarm, "compile", lambda _, calls: given.extend(calls))
    calls = [None if index == 3 else Shapes(index, ()) for index in range(8)]
    for index in kernels.KernelFarm(None, torch.device("cuda"), None, None).assisting(calls):
        now[0] += seconds[index]
    assert [call.profile for call in given] == farmed


def test_workers_compile_the_fixed_shapes_during_a_first_call_that_will_be_slow(monkeypatch):
    events, begun = [], threading.Event()

    def kernels_of(_, calls, busy_workers):
        assert begun.wait(10)
        return [call.profile for call in calls]

    monkeypatch.setattr(kernels.KernelFarm, "_kernels_of", kernels_of)
    farm = kernels.KernelFarm(None, torch.device("cuda"), None, events.append)
    for index in farm.assisting([None, Shapes(1, ()), Shapes(2, ()), Shapes(1, ())], is_slow=True):
        events.append(f"call {index}")
        begun.set()
    assert events == ["call 0", 1, 2, "call 1", "call 2", "call 3"]


@gpu_runtimes
def test_workers_hand_back_their_kernels(runtime):
    _, fast = build(Dense, runtime, cache=False)
    (engine,), delivered = fast.engines, []
    farm = kernels.KernelFarm(
        lambda: engine.artifact, DEVICE, fast.placement.options, delivered.append
    )
    farm.compile([Shapes(1, ((count, 8),)) for count in (5, 6, 7)])
    assert len(delivered) > 1 and all(delivered)


@gpu_runtimes
def test_scratch_is_sized_for_the_profiles_in_use(runtime):
    model = nn.Sequential(nn.Linear(256, 4096), nn.Softmax(-1), nn.Linear(4096, 256)).half()
    inputs = [ranged((8, 256), ((9, 64, 65536), 256), dtype=torch.float16)]
    fast = compile_model(model, inputs, runtime=runtime, verify=False)
    fast(torch.ones(8, 256, dtype=torch.float16, device=DEVICE))
    assert 0 < fast.serving_stats()["bytes"]["scratch"] < 50e6


@pytest.mark.parametrize("external", [False, True])
def test_a_plan_that_can_be_read_again_leaves_the_host(monkeypatch, tmp_path, external):
    monkeypatch.setattr(container, "_MIN_REREAD_BYTES", 0)
    _, fast = build(Dense, "reference" if DEVICE.type == "cpu" else RUNTIME)
    plan, x = fast.engines[0].plan, torch.ones(2, 8, device=DEVICE)
    trtcompile.save(fast, path := tmp_path / "model.trtc", external_data=external)
    loaded, other = (trtcompile.load(path, runtime=RUNTIME) for _ in range(2))
    for module in (loaded, other):
        stand_in(module.engines[0], fast.engines[0].artifact.evaluate)
        module.engines[0].place(module.placement)
    for module in (fast, loaded, other):
        module(x)
        assert module.serving_stats()["bytes"]["host"] == len(module.engines[0]._artifact.kernels)
        assert module.engines[0].plan == plan
    holder = next(tmp_path.glob("*.data")) if external else path
    copied = copy.deepcopy(loaded)
    with holder.open("r+b") as file:
        holder.unlink()
        assert loaded.engines[0].plan == plan
        file.truncate(100)
    with pytest.raises(TrtCompileError, match="has been overwritten"):
        trtcompile.save(other, path)
    assert copied.engines[0].plan == plan and torch.equal(other(x), fast(x))
