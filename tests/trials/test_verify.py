"""`verify=True` finds a wrong op, and accepts rounding."""

import inspect
import weakref

import pytest
import torch
from harness import DEVICE, assert_matches, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError, TrtCompileWarning
from trtcompile.trials.baseline import Baseline

aten = torch.ops.aten
ROWS = [ranged((1, 8), ((2, 4, 9), 8))]
pytestmark = pytest.mark.filterwarnings("error::trtcompile.TrtCompileWarning")


class Gate(nn.Module):
    def forward(self, x):
        return x.sin() * x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(8, 8), Gate(), nn.Linear(8, 8)

    def forward(self, x):
        return self.last(self.gate(self.first(x).lgamma().tanh())).sin()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(8))
        self.register_buffer("cache", torch.zeros(1, 1, 16, 8))

    def forward(self, x):
        self.cache[:, :, : x.shape[0]] = x[None, None]
        self.total += x.sin().sum(0)
        return x.mul_(2) + self.cache.sum(2)[0]


def blocks(depth):
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True) for _ in range(depth)]
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize("kind", ["module", "program", "mixed precision"])
def test_names_the_first_wrong_node_and_its_line(wrong_sine, kind):
    wrong_sine()
    model, x = Model().to(DEVICE), torch.randn(4, 8, device=DEVICE)
    model = torch.export.export(model, (x,)) if kind == "program" else model
    precision = torch.float16 if kind == "mixed precision" else None
    line = inspect.getsourcelines(Gate.forward)[1] + 1
    named = rf"'sin' in module 'gate', aten.sin.default \(.*test_verify.py:{line}\)"
    with pytest.raises(TrtCompileError, match=named):
        compile_model(model, [x], engines=2, fallbacks=1, verify=True, precision=precision)


def test_reaches_the_last_corner_of_the_last_profile(wrong_sine):
    wrong_sine(lambda x: x.net.tensor(x.shape[0] // 9, x.dtype))
    with pytest.raises(TrtCompileError, match=r"the max of profile 1, with args_0 \(9, 8\)"):
        compile_model(torch.sin, ROWS, verify=True, auto_select_profiles=False)


@pytest.mark.parametrize("masked", [-1e4, -1e9, 1e30, -torch.inf])
def test_a_masked_output_hides_no_error(wrong_sine, masked):
    wrong_sine()
    with pytest.raises(TrtCompileError, match=r"aten\.sin"):
        compile_model(
            lambda x: nn.functional.pad(x.sin(), (0, 24), value=masked), ROWS, verify=True
        )


def test_checks_buffers_and_leaves_them_alone(wrong_sine):
    model = Counter()
    fast = compile_model(model, ROWS, verify=True)
    assert model.total.eq(1).all() and not model.cache.any()
    assert fast.engines[0].active_profile_index == 0
    assert_matches(fast, model, (torch.randn(3, 8),))
    wrong_sine()
    with pytest.raises(TrtCompileError, match=r"aten\.sin"):
        compile_model(model, ROWS, verify=True)


def test_works_under_torch_compile(wrong_sine):
    options = {"verify": True, "arg_inputs": [trtcompile.Input((4, 8))]}
    x = torch.randn(4, 8, device=DEVICE)
    torch.compiler.reset()
    right = torch.compile(Gate(), backend="trtcompile", options=options)
    torch.testing.assert_close(right(x), Gate()(x))
    torch.compiler.reset()
    wrong_sine()
    with pytest.raises(TrtCompileError, match=r"aten.sin.default \(.*test_verify.py"):
        torch.compile(Gate(), backend="trtcompile", options=options)(x)


@pytest.mark.parametrize(
    ("depth", "dtype", "options"),
    [
        (8, torch.float16, {}),
        (2, torch.float32, {"precision": torch.bfloat16}),
        (2, torch.float16, {"weight_dtype": torch.int8}),
    ],
)
def test_accepts_rounding(depth, dtype, options):
    x = torch.randn(1, 8, 32, dtype=dtype)
    compile_model(blocks(depth).to(dtype), [x], verify=True, **options)


def test_accepts_a_model_that_amplifies_rounding(wrong_sine):
    wrong_sine(lambda x: x.unary("SIN") * 2**-11)

    def chaotic(x):
        for _ in range(8):
            x = nn.functional.layer_norm(torch.sin(3 * x), (64,))
        return x

    compile_model(chaotic, [torch.randn(4, 64).half()], verify=True)


def test_equal_elements_may_come_in_any_order():
    compile_model(lambda x: x.relu().topk(7), [-torch.rand(8, 32)], verify=True)


def test_random_ops_draw_the_same_numbers():
    compile_model(lambda x: x.exp() + torch.rand_like(x), ROWS, fallbacks=1, verify=True)


def test_names_an_op_that_overflows():
    with pytest.raises(TrtCompileError, match=r"aten.matmul.default .* overflows in torch.float16"):
        compile_model(
            lambda x: x @ x, [torch.full((8, 8), 200.0)], verify=True, precision=torch.float16
        )


def test_says_when_it_cannot_check():
    with pytest.warns(TrtCompileWarning, match="verify skipped"):
        inputs = [torch.randn(3, 2), trtcompile.Input((2,), dtype=torch.int64)]
        compile_model(lambda x, i: x[i - 100], inputs, verify=True)


def test_the_check_holds_few_of_pytorchs_results_at_a_time(monkeypatch):
    alive, most, create = weakref.WeakSet(), [], Baseline.__init__

    def counting(baseline, *args):
        create(baseline, *args)
        alive.add(baseline)
        most.append(len(alive))

    monkeypatch.setattr(Baseline, "__init__", counting)
    fast = compile_model(torch.sin, [ranged(*[(n, 4) for n in range(1, 7)])], verify=True)
    assert len(most) >= 6 and max(most) <= 2
    spec = fast.engines[0].spec
    assert spec.if_fixed(2, [(3, 4)]), "its kernels may be compiled beside the others'"
