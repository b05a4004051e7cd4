"""Models that arrive quantized match eager, and stay quantized in the plan."""

import re

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from harness import (
    DEVICE,
    assert_close,
    assert_matches,
    beyond_torch_2_11,
    check,
    compile_model,
    ranged,
)
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.compiler.engines import Draft
from trtcompile.network.recipe import AddLayer, WeightsView

FP8 = torch.float8_e4m3fn
PT2E = torch.ops.quantized_decomposed


@pytest.fixture
def stored(monkeypatch):
    """Tells the types of the matrices in the last network, and whether it quantizes an input."""
    recorders, build = [], Draft.build
    monkeypatch.setattr(Draft, "build", lambda x: recorders.append(x.net.recorder) or build(x))

    def read():
        layers = [step for step in recorders[-1].steps if isinstance(step, AddLayer)]
        views = [x for layer in layers for x in layer.args if isinstance(x, WeightsView)]
        held = [(x, recorders[-1].weights[x.index]) for x in views if x.index is not None]
        types = {torch.int4 if x.is_int4 else y.dtype for x, y in held if y.numel() >= 2048}
        return types, any(layer.kind == "quantize" for layer in layers)

    return read


@pytest.fixture
def ao():
    """Its configurations would otherwise change the process's matmul precision."""
    before = torch.get_float32_matmul_precision()
    yield pytest.importorskip("torchao.quantization")
    torch.set_float32_matmul_precision(before)


class Gated(nn.Module):
    def __init__(self, width=128, bias=True):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(width, width, bias) for _ in range(3))

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def quantized(ao, model, kind):
    asymmetric = {"mapping_type": ao.MappingType.ASYMMETRIC}
    config = {
        "int8": lambda: ao.Int8WeightOnlyConfig(set_inductor_config=False),
        "int8 groups": lambda: ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32)),
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "int4 asymmetric": lambda: ao.IntxWeightOnlyConfig(
            torch.int4, ao.PerGroup(64), **asymmetric
        ),
        "fp8": lambda: ao.Float8WeightOnlyConfig(set_inductor_config=False),
    }[kind]()
    ao.quantize_(model.to(DEVICE), config, lambda x, _: isinstance(x, nn.Linear | nn.Embedding))
    return model


def type_of(kind):
    return {"int8": torch.int8, "int4": torch.int4, "fp8": FP8}[kind.split()[0]]


@pytest.mark.parametrize("kind", ["int8", "int4 asymmetric", "fp8"])
def test_torchao_weights_are_refitted(ao, stored, kind):
    model, other = (quantized(ao, Gated(), kind) for _ in range(2))
    fast = compile_model(model, [x := torch.randn(3, 128)], refittable=True)
    # Bytes reach the builder as floats. On a GPU, test_refit.py sees what the plan makes of them.
    assert stored()[0] == {torch.int4 if "int4" in kind else torch.float16}
    assert bool(fast.report.in_floats) == (kind == "int8")
    fast.refit(other)
    assert_matches(fast, other, (x,))
    with pytest.raises(TrtCompileError, match=r"no weight 'gate.weight'"):
        fast.refit(Gated())


@pytest.mark.parametrize("kind", ["int8", "int8 groups", "int4", "int4 asymmetric", "fp8"])
def test_torchao_weights(ao, stored, kind, tmp_path):
    model = quantized(ao, nn.Sequential(nn.Embedding(32, 128), Gated()), kind)
    tokens = ranged((1, 1), (1, (2, 4, 8)), dtype=torch.int64)
    calls = [(torch.randint(32, (1, n)),) for n in (1, 7)]
    fast = check(model, *calls, inputs=[tokens])
    assert stored() == ({type_of(kind)}, False) and not fast.report.in_floats
    trtcompile.save(fast, tmp_path / "model.trtc")
    assert b"torchao::" not in (tmp_path / "model.trtc").read_bytes()


def test_torchao_projections_keep_one_copy(ao):
    model = quantized(ao, Gated(3072, bias=False).bfloat16(), "int8")
    rows = ranged((1, 1, 3072), (1, (2, 8, 64), 3072), dtype=torch.bfloat16)
    fast = compile_model(model, [rows], verify=False)
    assert len(fast.engines[0].plan) < 1.15 * 3 * 3072**2


def test_an_exported_torchao_model(ao, stored):
    model, x = quantized(ao, Gated(), "int8"), torch.randn(4, 128, device=DEVICE)
    assert_matches(compile_model(torch.export.export(model, (x,))), model, (x,))
    assert stored() == ({torch.int8}, False)


@torch.no_grad()
def test_torch_compile_tells_torchao_weights_apart(ao, stored):
    """Their tensors have no address, and here no bias tells the models apart."""
    first, second = (quantized(ao, Gated(bias=False), "int8") for _ in range(2))
    x, options = torch.randn(4, 128, device=DEVICE), {"require_full_compilation": True}
    for model in (first, second, first):
        assert_close(torch.compile(model, backend="trtcompile", options=options)(x), model(x))
    first.load_state_dict(second.state_dict())
    assert_close(torch.compile(first, backend="trtcompile", options=options)(x), second(x))
    assert stored() == ({torch.int8}, False)


ROW_SCALES = [beyond_torch_2_11("the CPU takes one scale for a tensor")] * (DEVICE.type == "cpu")


@pytest.mark.parametrize("granularity", [pytest.param("PerRow", marks=ROW_SCALES), "PerTensor"])
def test_torchao_fp8_activations(ao, stored, granularity):
    """As `Float8DynamicActivationFloat8WeightConfig` makes them, which asks for a GPU."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    model, granularity = nn.Linear(128, 64).to(DEVICE).bfloat16(), getattr(ao, granularity)()
    weight = ao.Float8Tensor.from_hp(
        model.weight.detach(),
        granularity=granularity,
        mm_config=Float8MMConfig(),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=granularity),
    )
    model.weight = nn.Parameter(weight, requires_grad=False)
    x = (torch.randn(2, 5, 128) * torch.rand(2, 5, 1)).bfloat16()
    check(model, (x,), inputs=[ranged((2, (2, 4, 8), 128), dtype=torch.bfloat16)])
    assert stored() == ({FP8}, True)


def test_int4_weights_in_a_kernels_own_layout(stored):
    """torchao's tile-packed format, and its relative for the CPU."""
    steps, aten = torch.randint(16, (64, 128), dtype=torch.int32, device=DEVICE), torch.ops.aten
    if DEVICE.type == "cuda":
        pairs = (steps[:, ::2] << 4 | steps[:, 1::2]).to(torch.uint8)
        weight, op = aten._convert_weight_to_int4pack(pairs, 8), aten._weight_int4pack_mm
    else:
        weight = aten._convert_weight_to_int4pack_for_cpu(steps, 1)
        op = aten._weight_int4pack_mm_for_cpu
    scales = (torch.rand(4, 64, 2, device=DEVICE) + 0.1).bfloat16()
    check(lambda x: op(x, weight, 32, scales), (torch.randn(3, 128).bfloat16(),))
    assert stored() == ({torch.int4}, False)


class QDQ(nn.Module):
    """As `convert_pt2e` leaves a layer."""

    def __init__(self, op, shape, zero_point=0, low=-128):
        super().__init__()
        self.op, self.grid = op, (0.02, zero_point, low, 127, torch.int8)
        self.steps = nn.Buffer(torch.randint(-127, 128, shape, dtype=torch.int8))
        self.scales = nn.Buffer(torch.rand(shape[0]) / 100 + 0.001)
        self.zeros = nn.Buffer(torch.zeros(shape[0], dtype=torch.int64))

    def forward(self, x):
        x = PT2E.dequantize_per_tensor(PT2E.quantize_per_tensor(x, *self.grid), *self.grid)
        grid = self.scales, self.zeros, 0, -127, 127, torch.int8
        return self.op(x, PT2E.dequantize_per_channel(self.steps, *grid))


@pytest.mark.parametrize("low", [-128, -127])
def test_pt2e_linear_layers_multiply_in_int8(stored, low):
    model = nn.Sequential(QDQ(F.linear, (64, 64), low=low), QDQ(F.linear, (32, 64), low=low))
    fast = check(model, (torch.randn(3, 64) * 2,), inputs=[ranged(((1, 4, 8), 64))], verify=True)
    assert stored() == ({torch.int8}, True) and not fast.report.in_floats


def test_the_graph_module_that_pt2e_gives(stored):
    x = torch.randn(3, 64, device=DEVICE)
    model = torch.export.export(QDQ(F.linear, (32, 64)).to(DEVICE), (x,)).module()
    assert_close(compile_model(model, [x])(x), model(x))
    assert stored() == ({torch.int8}, True)


def test_what_tensorrt_cannot_quantize_is_computed_in_floats_and_reported(stored):
    layers = QDQ(F.conv2d, (32, 8, 3, 3)), nn.Flatten(), QDQ(F.linear, (32, 128), zero_point=-20)
    fast = check(nn.Sequential(*layers), (torch.randn(2, 8, 4, 4),))
    assert stored() == ({torch.float32, torch.int8}, False)
    notes = {(x.op.split(".")[1], re.split("[,:]", x.reason)[0]) for x in fast.report.in_floats}
    assert notes == {
        ("conv2d", "its weight is stored in floats"),
        ("conv2d", "its input is rounded"),
        ("low_bit_linear", "its input is rounded"),
    }


@pytest.fixture(scope="module")
def quantize_op():
    """The op that ModelOpt's quantizers trace as. That package is too heavy for this suite."""

    def fake_quantize(x, amax, bits, exponent_bits, unsigned, narrow_range):
        high = 448 if exponent_bits else 2 ** (bits - 1) - 1
        steps = (x * (high / amax)).clamp(-high - (not narrow_range and not exponent_bits), high)
        return (steps.to(FP8).float() if exponent_bits else steps.round()) * (amax / high)

    library = torch.library.Library("tensorrt", "FRAGMENT")
    library.define(
        "quantize_op(Tensor input, Tensor amax, int num_bits, int exponent_bits, bool unsigned, "
        "bool narrow_range) -> Tensor"
    )
    library.impl("quantize_op", fake_quantize, "CompositeExplicitAutograd")
    yield torch.ops.tensorrt.quantize_op


@pytest.mark.parametrize(
    ("dtype", "bits", "group"),
    [(FP8, (8, 4), 8192), (torch.int8, (8, 0), 128), (torch.int4, (4, 0), 32)],
)
def test_modelopt(quantize_op, stored, dtype, bits, group):
    class Layer(nn.Linear):
        def forward(self, x):
            groups = self.weight.reshape(-1, group)
            weight = quantize_op(groups, groups.abs().amax(1, True), *bits, False, False)
            rounded = quantize_op(x, self.amax, *bits, False, False)
            y = F.linear(x if dtype == torch.int4 else rounded, weight.reshape(64, 128), self.bias)
            return y, rounded.exp()  # no matmul, so that is rounded in floats

    model = Layer(128, 64)
    model.amax = nn.Buffer(torch.tensor(2.0))
    fast = check(model, (torch.randn(3, 128),))
    assert stored() == ({dtype}, dtype != torch.int4) and len(fast.report.in_floats) == 1


@pytest.mark.parametrize("dtype", [torch.uint8, FP8], ids=str)
def test_a_dequantization_that_is_written_by_hand(stored, dtype):
    """With zero points, and with scales of either sign for groups."""
    steps = torch.randint(200, (64, 4, 32), device=DEVICE).to(dtype)
    scale, zero = torch.randn(2, 64, 4, 1, device=DEVICE)
    check(lambda x: x @ (scale * (steps.float() - zero)).flatten(1).T, (torch.randn(3, 128),))
    assert stored() == ({FP8 if dtype == FP8 else torch.int8}, False)


def test_a_checkpoint_in_a_type_that_the_target_lacks_is_refused():
    weight = torch.randn(16, 16, device=DEVICE).to(FP8)
    with pytest.raises(TrtCompileError, match=r"has weights in torch.float8_e4m3fn.*torch.int8"):
        compile_model(
            lambda x: x @ weight.float(), [torch.randn(2, 16)], compute_capabilities=["8.6"]
        )


def test_a_cast_to_fp8_rounds_and_overflows_as_in_torch():
    x = torch.tensor([0.0009, 0.3, -17.0, 448.0, 464.0, 465.0, -1e6, torch.nan])
    check(lambda x: x.to(FP8).half(), (x,))
