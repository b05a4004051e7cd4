"""What cannot run in TensorRT falls back with a reason, in order, around the fewest engines."""

import pytest
import torch
from harness import assert_close, assert_matches, check, compile_model, on_device, ranged

import trtcompile
from trtcompile import TrtCompileError, TrtCompileWarning, Unsupported
from trtcompile.converters.registry import CONVERTERS

aten = torch.ops.aten
X = (torch.rand(3, 4) + 1,)
LOG = []


@torch.library.custom_op("split_tests::logged", mutates_args=())
def logged(x: torch.Tensor, tag: int) -> torch.Tensor:
    LOG.append(tag)
    return x * tag


@torch.library.custom_op("split_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


logged.register_fake(lambda x, tag: torch.empty_like(x))


@pytest.fixture
def _registry():
    before = dict(CONVERTERS)
    yield
    CONVERTERS.clear()
    CONVERTERS.update(before)


def broken(x):
    return torch.lgamma(x.sin().cos().exp()) + 1


def test_independent_breaks_share_their_engines():
    def model(x):
        return sum(torch.lgamma(x * k).sin() for k in (1.5, 2, 3)) + torch.lgamma(x)

    fast = check(model, X, engines=2, fallbacks=4)
    assert fast.report.fallback_ops == ["aten.lgamma.default"] * 4


def test_small_blocks_stay_in_pytorch():
    fast = check(broken, X, fallbacks=2, min_block_size=None)
    assert "fewer ops than min_block_size, 3" in fast.report.fallbacks[1].reason
    compile_model(broken, X, engines=0, fallbacks=5, min_block_size=4)
    check(torch.sin, X, min_block_size=None)  # by default, a model that converts whole does


@pytest.mark.parametrize(
    "op", [aten.cos.default, aten.cos, "aten.cos", "torch.ops.aten.cos.default"]
)
def test_torch_executed_ops(op):
    fast = check(lambda x: x.sin().cos().exp(), X, engines=2, fallbacks=1, torch_executed_ops={op})
    assert fast.report.fallbacks[0].reason == "it is in torch_executed_ops"


@pytest.mark.parametrize(
    ("layer", "op"),
    [(torch.nn.Conv1d(3, 3, 1), aten.convolution.default), (torch.nn.Linear(4, 4), aten.addmm)],
    ids=["conv", "linear"],
)
def test_torch_executed_ops_knows_an_op_by_its_core_aten_name(layer, op):
    check(torch.nn.Sequential(layer, torch.nn.Tanh()), X, fallbacks=1, torch_executed_ops={op})


def test_require_full_compilation_names_the_op_and_its_line():
    with pytest.raises(TrtCompileError, match=r"aten.lgamma.default: .*harness.py:\d+"):
        compile_model(broken, X, require_full_compilation=True)


def test_a_dry_run_reports_engines_and_builds_none():
    fast = compile_model(broken, X, engines=0, fallbacks=1, dryrun=True)
    assert [(e.num_ops, e.plan_bytes) for e in fast.report.engines] == [(3, None), (1, None)]
    assert_matches(fast, broken, X)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda y: y[y > 0.5], "depends on tensor data"),
        (lambda y: y.nonzero().float(), "depends on tensor data"),
        (lambda y: y * y.gt(0.5).sum().item(), "depends on tensor data"),
        (lambda y: y.double().sqrt().float(), "no torch.float64"),
        (lambda y: torch.complex(y, y).sin().abs(), "no torch.complex64"),
        (lambda y: y.view(*[1] * 8, -1).neg().flatten(), "rank 8"),
        (
            lambda y: torch.cond(
                y.sum() > 0, lambda z: z.view(-1).i0(), lambda z: z.view(-1) * z.new_tensor(3), (y,)
            ),
            "no converter",
        ),
        (lambda y: (y.t() * 2).as_strided((2, 2), (1, 2), 1), "strides"),
        (lambda y: (bump(y), y)[1], "no converter"),
    ],
)
def test_what_tensorrt_lacks_falls_back(function, reason):
    calls = [(torch.rand(rows, 4) * sign,) for rows, sign in ((3, 1), (5, -1))]
    inputs = [ranged(((2, 3, 5), 4))]
    fast = check(
        lambda x: function(x.sin()).cos(), *calls, inputs=inputs, engines=None, fallbacks=None
    )
    assert any(reason in fallback.reason for fallback in fast.report.fallbacks), fast.report


def test_random_and_custom_ops_keep_their_order():
    def model(x):
        late = torch.rand_like(logged(torch.lgamma(x.exp()).sin(), 1))
        torch.rand(5, device=x.device)  # unused, but it advances the generator
        return late + torch.rand_like(x) + logged(x, 2)

    fast, results = compile_model(model, X, engines=3, fallbacks=6), []
    for run in (fast, fast, fast, model):
        torch.manual_seed(3)
        LOG.clear()
        results.append((run(*on_device(X)), LOG[:]))
    assert_close(results[:3], results[3:] * 3)


def test_a_registered_converter_takes_a_custom_op_or_declines(_registry):
    @trtcompile.converter(torch.ops.split_tests.logged)
    def convert(x, tag):
        if tag == 2:
            raise Unsupported("two is special")
        return x * tag

    fast = check(lambda x: logged(logged(x, 3), 2), X, fallbacks=1)
    assert fast.report.fallbacks[0].reason == "two is special"


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda x, tag: x.to(torch.int32), "its converter gave Tensor(torch.int32"),
        (lambda x, tag: x.unsqueeze(0), "its converter gave Tensor(torch.float32, (1, 3, 4))"),
        (lambda x, tag: x + x.transpose(0, 1), "TensorRT could not convert"),
    ],
    ids=["dtype", "rank", "logged error"],
)
def test_a_faulty_converter_is_caught_before_the_build(_registry, wrong, reason):
    trtcompile.converter(torch.ops.split_tests.logged)(wrong)
    fast = check(lambda x: logged(x, 3).sin(), X, fallbacks=1)
    assert reason in fast.report.fallbacks[0].reason


def test_a_part_that_does_not_build_falls_back(_registry):
    @trtcompile.converter(aten.cos)
    def unbuildable(x):
        """TensorRT notices only in the build that this assertion can never hold."""
        x.net.layers("assertion", x.net.layer("shape", x) == 0, "never")
        return x

    with pytest.warns(TrtCompileWarning, match="repaired 1 fault"):
        check(broken, X, engines=3, fallbacks=2, repairs=True)
    with pytest.raises(TrtCompileError, match=r"no form of .cos.*it does not build"):
        compile_model(torch.cos, X, require_full_compilation=True)


def test_a_model_without_an_engine_warns_and_says_why():
    with pytest.warns(TrtCompileWarning, match="No op of this model(.|\n)*lgamma.*no converter"):
        check(torch.lgamma, (torch.rand(3),), engines=0, fallbacks=1)
