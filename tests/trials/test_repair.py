"""A faulty engine is found and mended, and the rest of the model stays in TensorRT."""

import json
import os
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_close, assert_matches, check, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError, TrtCompileWarning
from trtcompile.compiler import engines
from trtcompile.converters import linear
from trtcompile.converters.registry import CONVERTERS
from trtcompile.network import loops
from trtcompile.network.recipe import AddLayer
from trtcompile.runtime import isolation, worker
from trtcompile.target.target import Target
from trtcompile.trials.baseline import Baseline
from trtcompile.trials.blame import Suspect
from trtcompile.trials.indices import CheckedIndices
from trtcompile.trials.probes import Probe

aten = torch.ops.aten
ROWS = [ranged((1, 8), ((2, 6, 12), 8))]
CALLS = [(torch.randn(rows, 8),) for rows in (1, 5, 12)]
pytestmark = [
    pytest.mark.usefixtures("live"),
    pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning"),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.first(x).tanh().sin() * x).relu()


def repaired(model, inputs, *calls, **options):
    """Compiles with exactly one warning, compares the calls, and returns the module."""
    with pytest.warns(TrtCompileWarning, match="repaired") as caught:
        fast = compile_model(model, inputs, **{"min_block_size": None, "repairs": True} | options)
    (warning,) = (x for x in caught if x.category is TrtCompileWarning)
    assert_matches(fast, model, *calls)
    for repair in fast.report.repairs:
        assert str(repair) in str(warning.message)
    return fast


def kill_the_worker_for(monkeypatch, is_fatal):
    """The worker dies in the build of each network of which this is true."""
    build = engines.build_isolated

    def dying(recorder, *rest):
        if is_fatal([step for step in recorder.steps if isinstance(step, AddLayer)]):
            with worker.borrowed() as process:
                process.call(signal.raise_signal, signal.SIGSEGV)
        return build(recorder, *rest)

    monkeypatch.setattr(engines, "build_isolated", dying)


def test_only_the_op_of_a_wrong_converter_goes_to_pytorch(wrong_sine, tmp_path):
    wrong_sine()
    fast = repaired(Model(), ROWS, *CALLS, engines=2, fallbacks=1)
    assert fast.report.fallback_ops == ["aten.sin.default"]
    (repair,) = json.loads(fast.report.to_json())["repairs"]
    assert __file__ in repair["ops"] and "differs from PyTorch" in repair["problem"]
    assert "runs in PyTorch" in str(fast.report)
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc")
    assert loaded.report.repairs == fast.report.repairs
    assert loaded.artifact.choices == fast.artifact.choices


@pytest.mark.parametrize("rows", [1, 2, 5, 6, 12], ids=["one", "min", "between", "opt", "max"])
def test_a_fault_at_one_size_is_found(wrong_sine, rows):
    wrong_sine(lambda x: (x.net.tensor(x.shape[0], torch.int64) == rows).to(x.dtype))
    repaired(lambda x: x.sin().exp(), ROWS, (torch.randn(rows, 8),), fallbacks=1)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_fault_where_only_one_axis_is_1_is_found(wrong_sine, axis):
    def error(x):
        one, other = (x.net.tensor(x.shape[i], torch.int64) for i in (axis, 1 - axis))
        return ((one == 1) & (other > 1)).to(x.dtype)

    wrong_sine(error)
    call = (torch.randn(1, 3, 8).transpose(0, axis).contiguous(),)
    repaired(lambda x: x.sin().exp(), [ranged(((1, 4, 4), (1, 9, 12), 8))], call, fallbacks=1)


def test_another_form_keeps_the_model_in_one_engine(monkeypatch):
    as_reduction = linear.as_reduction
    monkeypatch.setattr(linear, "as_reduction", lambda *args: as_reduction(*args) * 1.5)
    inputs = [ranged((1, 8), ((2, 6, 12), 8), dtype=torch.half)]
    calls = [(x.half(),) for (x,) in CALLS]
    fast = repaired(Model().half(), inputs, *calls, require_full_compilation=True)
    assert len(fast.report.repairs) == 1  # which covers both layers
    assert set(fast.artifact.choices.forms.values()) == {"matmul"}


def test_a_cached_repair_in_pytorch_does_not_end_the_search_for_a_form(wrong_sine, tmp_path):
    wrong_sine()
    model, options = Model(), {"cache": True, "cache_dir": tmp_path}
    repaired(model, CALLS[1], CALLS[1], engines=2, fallbacks=1, **options)
    with pytest.raises(TrtCompileError, match="no form of"):
        compile_model(model, CALLS[1], require_full_compilation=True, **options)


def test_a_fault_that_repeats_in_every_layer_takes_one_repair(wrong_sine):
    wrong_sine()
    model = nn.Sequential(*(Model() for _ in range(3)))
    assert len(repaired(model, CALLS[1], CALLS[1], engines=4, fallbacks=3).report.repairs) == 1


def test_a_worker_that_dies_in_the_builder_costs_one_op(monkeypatch):
    kill_the_worker_for(monkeypatch, lambda layers: any("sin/" in x.name for x in layers))
    fast = repaired(lambda x: x.exp().sin(), ROWS, *CALLS, fallbacks=1, cache=False)
    assert "crashed its process (Segmentation fault)" in fast.report.repairs[0].problem


def test_a_crash_that_takes_two_ops_is_mended_by_a_barrier(monkeypatch):
    def is_fatal(layers):
        names = " ".join(x.name for x in layers)
        return "exp/" in names and "sin/" in names and "exp/gather" not in names

    kill_the_worker_for(monkeypatch, is_fatal)
    fast = repaired(lambda x: x.exp().sin(), CALLS[1], CALLS[1], cache=False)
    assert fast.artifact.choices.forms == {("fusion", "exp"): "barrier"}


@pytest.mark.gpu
def test_a_worker_that_dies_in_a_first_run_costs_one_op(monkeypatch):
    load = isolation.RemoteTrial.__init__

    def dying(self, process, engine, *rest):
        load(self, process, engine, *rest)
        if b"Sin" in engine.plan:  # in the name of a kernel
            process.submit(os.abort)

    monkeypatch.setattr(isolation.RemoteTrial, "__init__", dying)
    fast = repaired(lambda x: x.exp().sin(), CALLS[1], CALLS[1], fallbacks=1, cache=False)
    assert "Aborted" in fast.report.repairs[0].problem


def test_an_op_that_does_not_build_costs_only_itself(monkeypatch):
    def fits_only_one_size(x):
        return x.net.layer("slice", x, (0, 0), (40, 8), (1, 1), shape=x.shape)

    monkeypatch.setitem(CONVERTERS, aten.sin.default, fits_only_one_size)
    inputs = [ranged(((2, 6, 12), 8))]
    with pytest.warns(TrtCompileWarning):
        fast = compile_model(Model(), inputs, engines=2, fallbacks=1, repairs=True, verify=False)
    assert fast.report.fallback_ops == ["aten.sin.default"]


def test_what_no_form_repairs_is_an_error_under_full_compilation(wrong_sine):
    wrong_sine()
    with pytest.raises(TrtCompileError, match=r"no form of 'sin', aten.sin.default \(.*\) works"):
        compile_model(Model(), ROWS, require_full_compilation=True)


def test_verify_false_checks_nothing(wrong_sine):
    wrong_sine()
    (x,) = CALLS[1]
    fast = compile_model(torch.sin, [x], verify=False)
    torch.testing.assert_close(fast(x.to(DEVICE)).cpu(), x.sin() + 0.05)
    assert not fast.engines[0].artifact.checks


def test_verdicts_and_repairs_are_cached(wrong_sine, monkeypatch, tmp_path):
    wrong_sine()
    model = Model()
    first = repaired(model, ROWS, engines=2, fallbacks=1, cache_dir=tmp_path)
    monkeypatch.delattr(Suspect, "fails")
    monkeypatch.delattr("trtcompile.trials.loop.checked_engine")
    again = repaired(model, ROWS, *CALLS, engines=2, fallbacks=1, cache_dir=tmp_path)
    assert again.report == first.report
    assert again.engines[0].artifact.checks == first.engines[0].artifact.checks != ()


def test_torch_compile_repairs_too(wrong_sine):
    wrong_sine()
    torch.compiler.reset()
    model, x = Model().to(DEVICE), CALLS[1][0].to(DEVICE)
    with torch.no_grad(), pytest.warns(TrtCompileWarning, match="at 'sin', it runs in PyTorch"):
        torch.testing.assert_close(torch.compile(model, backend="trtcompile")(x), model(x))


def left_padded(x, mask):
    """A row that sees no key is uniform in eager, where a mask of -65,504 swallows its scores."""
    allowed = mask[:, None, :] & torch.ones(9, 9, dtype=torch.bool, device=x.device).tril()
    bias = torch.where(allowed, 0, torch.finfo(x.dtype).min).to(x.dtype)
    return (x @ x.mT + bias).softmax(-1) @ x


QUIET = {
    "ties": (lambda x: x.relu().topk(7), [-torch.rand(8, 32)]),
    "integer ties": (lambda x: x.sort(), [torch.randint(3, (8, 40))]),
    "argmax": (lambda x: (x @ x.T).tanh().argmax(-1), [torch.randn(200, 64).half() / 8]),
    "routing": (
        lambda x: x[(x @ x.T).sin().topk(2).indices].sum(1),
        [torch.randn(200, 16).bfloat16()],
    ),
    "rounding to steps": (lambda x: (x.exp() * 30).round() * x, [torch.randn(64, 64).half()]),
    "cancellation": (lambda x: (x + 300).sum(1) - 300 * 64, [torch.randn(64, 64)]),
    "masked rows": (left_padded, [torch.randn(4, 9, 16).half(), torch.arange(9).expand(4, 9) > 2]),
    "NaNs": (lambda x: (x - 0.5).log() * (-x).sqrt(), [torch.randn(8, 8)]),
    "division by a mask": (
        lambda x, n: x // n,
        [torch.arange(8).view(2, 4), torch.ones(2, 4).long()],
    ),
    "scatter": (
        lambda x, i: x.scatter(1, i, x * 2),
        [torch.randn(2, 6), torch.arange(6).repeat(2, 1)],
    ),
}


@pytest.mark.parametrize("name", QUIET)
def test_no_false_alarm(name):
    model, inputs = QUIET[name]
    (engine,) = compile_model(model, inputs).report.engines
    assert engine.checked_on


LOUD = {
    "masked logits": lambda x: F.pad(x.sin(), (0, 99), value=-1e9),
    "one huge channel": lambda x: torch.cat([x.sin(), x[:, :1] * 1e6], 1),
    "beside a tie": lambda x: (x.sin(), x.relu().topk(7).indices),
    "behind an argmax": lambda x: (x * 3).sin().argmax(-1) + (x.sin() > 0).sum(-1),
    "in one row": lambda x: torch.cat([x.repeat(200, 1), x[:1].sin()]),
}


@pytest.mark.parametrize("name", LOUD)
def test_no_error_is_hidden(wrong_sine, name):
    wrong_sine()
    x = torch.randn(64, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TrtCompileWarning)
        fast = compile_model(LOUD[name], [x], engines=None, fallbacks=None, repairs=True)
    assert "aten.sin.default" in fast.report.fallback_ops


def test_the_check_runs_no_op_that_stays_in_pytorch():
    calls = []

    @torch.library.custom_op("repair_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x + 1

    counted.register_fake(torch.empty_like)
    state = torch.get_rng_state()
    fast = compile_model(lambda x: counted(x.exp()).cos(), CALLS[1], engines=2, fallbacks=1)
    assert not calls and all(engine.checked_on for engine in fast.engines)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_cache_write_is_checked_and_leaves_the_buffer_alone(wrong_sine):
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = nn.Buffer(torch.zeros(1, 2, 8, 4))

        def forward(self, x, position):
            self.cache.index_copy_(2, position, x.sin())
            return x + 1

    model, call = Cached(), (torch.randn(1, 2, 1, 4), torch.tensor([3]))
    check(model, call)
    assert not model.cache.any()
    wrong_sine()
    repaired(model, call, call, fallbacks=1)


def test_a_query_that_sees_no_key_may_give_anything(monkeypatch):
    """Eager's kernels on a GPU do differ there, and a norm then magnifies the difference."""

    def attention(x, mask):
        return F.layer_norm(F.scaled_dot_product_attention(x, x, x, mask.tril(-1)), (64,))

    def call(node, args, kwargs):
        result = node.target(*args, **kwargs)
        if node.target is torch.ops.aten.scaled_dot_product_attention.default:
            result[:, :, 0] = args[2].mean(2)
        return result

    monkeypatch.setattr("trtcompile.trials.jitter.call", call)
    monkeypatch.setattr(Probe._run, "__defaults__", (call,))
    inputs = [torch.randn(2, 2, 12, 64).bfloat16(), torch.ones(12, 12, dtype=torch.bool)]
    assert compile_model(attention, inputs).report.engines[0].checked_on


@pytest.mark.parametrize("length", [(2, 5, 30), 17], ids=["to_pytorch", "unrolled"])
def test_a_faulty_loop_is_replaced(monkeypatch, length):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rnn, self.last = nn.Linear(8, 8), nn.RNN(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.last(self.rnn(self.first(x))[0])

    loop, varies = loops._loop, length != 17
    monkeypatch.setattr(loops, "_loop", lambda step, rows, state: loop(step, rows * 2, state))
    inputs, call = [ranged((length, 8), dtype=torch.half)], (torch.randn(17, 8).half(),)
    fast = repaired(Tagger().half().eval(), inputs, call, engines=1 + varies, fallbacks=None)
    assert fast.report.fallback_ops == ["aten.rnn_tanh.input"] * varies


def test_any_value_may_stay_where_the_indices_of_an_unpooling_repeat():
    args = torch.tensor([[[1.0, 3, 2, 5]]]), torch.tensor([[[0, 0, 0, 2]]]), [1, 4]
    node = torch.fx.Graph().call_function(aten.max_unpool2d.default, args)
    allowed = Target.for_building(cpu := torch.device("cpu"), ()).precision
    with CheckedIndices():
        baseline = Baseline([node.target(*args)], lambda step: [step(node, args, {})], allowed, cpu)
    for kept in (1.0, 2.0, 3.0):
        assert not baseline.violation([torch.tensor([[[kept, 0, 5, 0]]])])
        assert baseline.violation([torch.tensor([[[kept, 0, 4, 0]]])])


@pytest.mark.gpu  # the reference runtime refuses to write twice to one place
def test_repeated_indices_of_an_unpooling_raise_no_alarm():
    def unpool(x, indices):
        return F.max_unpool2d(x, indices, 2) * 2

    call = F.max_pool2d(torch.randn(2, 3, 4, 4), 2, return_indices=True)
    inputs = [ranged(((1, 2, 4), 3, 2, 2), dtype=y.dtype) for y in call]
    fast = check(unpool, call, tuple(y[:1] for y in call), inputs=inputs)
    assert fast.report.engines[0].checked_on


def test_an_overflow_within_a_float16_kernel_of_eager_raises_no_alarm():
    x, signs = torch.linspace(-30, 30, 64).half(), torch.linspace(-1, 1, 64).sign().half()
    assert F.soft_margin_loss(x, -signs).isinf()
    fast = compile_model(F.soft_margin_loss, [x, signs])
    assert fast.report.engines[0].checked_on
    exact = F.soft_margin_loss(x.float(), -signs.float()).half()
    assert_close(fast(x.to(DEVICE), -signs.to(DEVICE)).cpu(), exact)
