"""The torch.compile backend matches eager, and composes with the rest of PyTorch."""

import copy
import gc
import subprocess
import sys
import warnings

import pytest
import torch
from backend_harness import ROWS, Net, lazy, rows
from hard_cases import CASES
from harness import DEVICE, assert_close, compile_model, on_device

from trtcompile import TrtCompileError, TrtCompileWarning, optimization_profile

pytestmark = pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning")


def test_the_backend_needs_no_import():
    script = (
        "import sys, torch; assert 'trtcompile' not in sys.modules;"
        "torch.compile(lambda x: x, backend='trtcompile'); assert 'trtcompile' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("name", CASES)
def test_hard_case(watch, name):
    case = CASES[name]()
    model = case.module.to(DEVICE)
    eager, fast = copy.deepcopy(model), lazy(model)
    for call in case.calls:
        ours, theirs = on_device(call), on_device(call)
        watch.runs.clear()
        assert_close(fast(*ours), eager(*theirs))
        assert_close((ours, model.state_dict()), (theirs, eager.state_dict()))
        assert watch.runs or not call[0].numel()


def test_ints_that_vary_are_inputs_of_the_engine(watch):
    def model(x, step):
        return x * step + 1

    fast = lazy(model)
    for step in (3, 4, 0, 1, 16, -2, 100, -9):
        watch.check(fast, model, rows(3), step)
    assert len(watch.builds) <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_floats_that_vary_are_inputs_of_the_engine(watch, dtype):
    def model(x, temperature):
        return (x / temperature).softmax(-1) - temperature

    fast = lazy(model)
    for temperature in (0.5, 0.7, 1.3, 2.0):
        watch.check(fast, model, rows(3).to(dtype), temperature)
    assert len(watch.builds) == 2


def test_other_floats_are_fixed_by_a_guard(watch):
    model = torch.nn.Sequential(torch.nn.LayerNorm(4), torch.nn.LeakyReLU(0.1)).to(DEVICE)
    fast = lazy(model, dynamic=True, require_full_compilation=True)
    for model[1].negative_slope in (0.1, 0.4):
        watch.check(fast, model, rows(3))


def test_a_call_that_needs_gradients_runs_in_torch_with_one_warning(watch):
    model, x = Net(), rows(3)
    fast = lazy(model)
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for given in (x, x, rows(5)):
            ours, theirs = (
                torch.autograd.grad(f(given).sum(), model.linear.weight) for f in (fast, model)
            )
            assert_close(ours, theirs)
    [warning] = [w for w in caught if w.category is TrtCompileWarning]
    assert "needs gradients" in str(warning.message)
    assert not watch.builds
    watch.check(fast, model, x)
    with torch.enable_grad():
        with pytest.raises(TrtCompileError, match=r"require_full_compilation.*needs gradients"):
            lazy(model, require_full_compilation=True)(x)
        watch.check(fast, model.requires_grad_(False), x)


def test_a_model_that_is_unfrozen_later_gets_its_gradients(watch):
    model = Net().requires_grad_(False)
    fast = lazy(model)
    with torch.enable_grad():
        watch.check(fast, model, rows(3))
        model.requires_grad_(True)
        with pytest.warns(TrtCompileWarning, match="graph of Net in PyTorch.*needs gradients"):
            assert fast(rows(3)).requires_grad


def test_grad_mode_is_followed_and_left_as_eager_leaves_it(watch):
    net = Net()

    def model(x):
        torch.set_grad_enabled(False)
        return net(x)

    for _ in range(2):
        with torch.enable_grad():
            actual = lazy(model)(x := rows(3))
            assert not torch.is_grad_enabled()
        assert_close(actual, net(x))
    assert len(watch.runs) == 2


def test_a_graph_that_cannot_be_built_runs_in_torch_with_one_warning(watch):
    def model(x):
        return x.t().view(-1) + 1  # valid for the strides of this call alone

    x = rows(4).t()
    with pytest.warns(TrtCompileWarning, match="did not compile") as caught:
        for _ in range(2):
            assert_close(lazy(model)(x), model(x))
    assert len([w for w in caught if w.category is TrtCompileWarning]) == 1
    with pytest.raises(TrtCompileError, match="require_full_compilation"):
        lazy(model, require_full_compilation=True)(x)


def test_inputs_that_share_written_memory_run_in_torch(watch):
    def model(a, b):
        return a.add_(1) * b

    x = rows(4)
    y = x.clone()
    with pytest.warns(TrtCompileWarning, match="shares memory"):
        assert_close((lazy(model)(x[:3], x[1:]), x), (model(y[:3], y[1:]), y))


def test_options_reach_the_pipeline(watch):
    model = Net()
    watch.check(lazy(model, torch_executed_ops={"aten.relu"}), model, rows(3))
    [fallback] = watch.builds[0]().report.fallbacks
    assert fallback.op == "aten.relu.default"
    assert "backend_harness.py" in fallback.source
    with pytest.raises(TrtCompileError, match="mode='fast' is unknown"):
        torch.compile(model, backend="trtcompile", mode="fast")(rows(3))


def test_a_wider_graph_frees_the_build_that_it_replaces(watch):
    model = Net()
    fast = torch.compile(model, backend="trtcompile", mode="reduce-overhead")
    for count in (3, 5, 1, 3):
        watch.check(fast, model, rows(count))
    gc.collect()
    assert [module() is not None for module in watch.builds] == [False, True, True]


def test_a_freed_build_that_is_still_needed_returns_and_stays(watch):
    model = Net()
    fast = lazy(lambda x, sign: model(x).neg() if sign == "-" else model(x))
    for count, sign in ((3, "-"), (5, "+"), (3, "-"), (5, "+"), (3, "-")):
        watch.check(fast, lambda x, sign: model(x) * int(sign + "1"), rows(count), sign)
    gc.collect()
    assert [module() is not None for module in watch.builds] == [False, True, True]


def test_autocast_and_inference_mode(watch):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).to(DEVICE)
    half = torch.autocast(DEVICE.type, torch.bfloat16)
    fast = lazy(model)
    for mode in (half, torch.inference_mode(), torch.no_grad(), half):
        with mode:
            watch.check(fast, model, rows(3))

    def inside(x):
        with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
            y = model(x)
        return y, x.sin()

    watch.check(lazy(inside), inside, rows(3))


@pytest.mark.parametrize("backend", ["trtcompile", "aot_eager"])
def test_a_compiled_module_inside_a_compiled_function(watch, backend):
    net = Net()
    inner = compile_model(net, [ROWS], specialize_kernels=False)

    def around(module):
        return lambda x: module(x.sin()) * 2

    outer = torch.compile(around(inner), backend=backend)
    for n in (5, 10):
        watch.check(outer, around(net), rows(n))
    with torch.compiler.set_stance("fail_on_recompile"):
        for profile in (1, 0):
            with optimization_profile(inner, profile):
                watch.check(outer, around(net), rows(12))
            assert inner.engines[0].active_profile_index == profile


def test_dynamo_never_traces_the_insides_of_a_compiled_module(watch):
    net, graphs = Net(), []
    inner = compile_model(net, [ROWS], torch_executed_ops={"aten.relu"}, engines=2, fallbacks=1)
    outer = torch.compile(inner, backend=lambda graph, _: graphs.append(graph) or graph)
    for n in (5, 10, 1):
        watch.check(outer, net, rows(n))
    assert not graphs


def test_a_failed_rebuild_leaves_the_earlier_engine_in_service(watch, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("no room")

    model = Net()
    fast = lazy(model, dynamic=True, require_full_compilation=True)
    watch.check(fast, model, rows(3))
    monkeypatch.setattr("trtcompile.frontend.dynamo.build.compile_declared", fail)
    with pytest.raises(TrtCompileError, match="no room"):
        fast(rows(100))
    watch.check(fast, model, rows(5))


@pytest.mark.gpu
def test_a_graph_with_inputs_on_two_devices_runs_in_torch(watch):
    x, scale = rows(3), torch.tensor([2.0])
    with pytest.warns(TrtCompileWarning, match="one device"):
        assert_close(lazy(lambda x, scale: (x * 2, scale * 2))(x, scale), (x * 2, scale * 2))
