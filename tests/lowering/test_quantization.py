"""`weight_dtype` and `activation_dtype` give the values that they promise, in small plans."""

import copy
import importlib
import weakref

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_matches, compile_model, ranged
from torch import nn

import trtcompile
from trtcompile import TrtCompileError
from trtcompile.artifact.choices import Choices
from trtcompile.artifact.low_bit import pack_int4, unpack_int4
from trtcompile.lowering.quantization import rounding

FP8 = torch.float8_e4m3fn
BYTES = {torch.int8: 1, torch.int4: 0.5 + 2 / 128, FP8: 1}


def representable(rows, columns, dtype):
    """A matrix that the type holds exactly, with scales that differ by row or by group."""
    if dtype == torch.int4:  # its ends lie half a step beyond the levels, and round to them
        steps = torch.randint(-8, 8, (rows, columns // 128, 128)).float()
        steps[..., 0] = -8.5
    else:
        steps = torch.randn(rows, 1, columns).mul(30).clamp(-127, 127).to(dtype).float()
        steps[..., 0] = 127 if dtype == torch.int8 else 448
    exponents = torch.randint(3, (*steps.shape[:2], 1)) + (7 if dtype == torch.int4 else 11)
    return (steps * 0.5**exponents).flatten(1)


def prepared(model, dtype):
    """Makes the model's matrices representable, and returns the model that the engine is."""
    for x in model.parameters():
        if x.ndim == 2:
            x.data = representable(*x.shape, dtype).to(x.dtype)
    expected = copy.deepcopy(model)
    for x in expected.parameters():
        if x.ndim == 2 and dtype == torch.int4:
            x.data[:, ::128] = x.data[:, ::128].float().mul(8).div(8.5)
    return expected


class Tied(nn.Module):
    def __init__(self, words=64, width=128):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.gate, self.up = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.gate(x).sigmoid() * self.up(x))


def relative_error(fast, model, x):
    with torch.no_grad():
        actual, expected = fast(x.to(DEVICE)).float(), model(x.to(DEVICE)).float()
    return ((actual - expected).norm() / expected.norm()).item()


def test_int4_values_are_packed_as_tensorrt_reads_them():
    values = torch.tensor([[1, -2, -8, 7]], dtype=torch.int8)
    assert pack_int4(values).tolist() == [[0xE1, 0x78]]
    assert unpack_int4(pack_int4(values)).equal(values)


#: Decoding and a prefill, whose optimum gets a fixed profile too. Each has forms of its own.
TOKENS = ranged((1, 1), (1, (2, 256, 256)), dtype=torch.int64)


@pytest.mark.parametrize("dtype", BYTES, ids=str)
def test_a_tied_output_layer_and_joined_projections(dtype):
    model = Tied().half()
    expected = prepared(model, dtype)
    fast = compile_model(model, [TOKENS], weight_dtype=dtype)
    assert_matches(fast, expected, *((torch.randint(64, (1, n)),) for n in (1, 5)))
    assert not fast.report.in_floats


@pytest.mark.parametrize("dtype", [*BYTES, None], ids=str)
def test_the_plan_holds_one_small_copy_of_each_matrix(dtype):
    model, options = Tied(32768, 1024).bfloat16(), {"weight_dtype": dtype}
    if dtype is None:
        options = {"activation_dtype": FP8, "calibration_calls": [torch.tensor([[1, 2]])]}
    fast = compile_model(model, [TOKENS], verify=False, **options)
    assert len(fast.engines[0].plan) < 1.15 * BYTES[dtype or FP8] * (32768 + 2048) * 1024


@pytest.mark.parametrize("dtype", [torch.int4, FP8], ids=str)
@pytest.mark.parametrize(
    "forms",
    [
        {"one_row": "reduction", "many_rows": "fused"},
        {"one_row": "matmul", "many_rows": "dequantized"},
    ],
    ids=["reduction", "dequantized"],
)
def test_each_form_is_exact_in_float32(dtype, forms):
    model = nn.Linear(256, 32)
    expected = prepared(model, dtype)
    choices = Choices({(f"linear.{name}", ""): form for name, form in forms.items()})
    rows = ranged((1, 256), ((2, 4, 8), 256), ((9, 300, 300), 256))
    fast = compile_model(model, [rows], weight_dtype=dtype, choices=choices)
    assert_matches(fast, expected, *((torch.randn(n, 256),) for n in (1, 8, 9)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_fp8_weights_leave_their_input_unrounded(dtype):
    model = nn.Linear(256, 32, bias=False).to(dtype)
    exact = prepared(model, FP8).double().to(DEVICE)
    inputs = [ranged((1, 256), ((2, 4, 80), 256), dtype=dtype)]
    fast = compile_model(model, inputs, weight_dtype=FP8)
    x = (torch.randn(4, 256) * torch.tensor([[0], [0.01], [1], [1000]])).to(DEVICE, dtype)
    for call in (x, x[2:3], x.repeat(20, 1)):
        expected = exact(call.double())
        errors = (fast(call) - expected).norm(dim=1)
        assert (errors <= torch.finfo(dtype).eps * expected.norm(dim=1)).all()
    x[1, 5] = torch.nan
    assert fast(x).isnan().all(1).tolist() == [False, True, False, False]


def test_gpt2s_projections_are_quantized_and_other_constants_are_not():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = (
                nn.Parameter(torch.randn(128, 32)),
                nn.Parameter(torch.randn(32)),
            )
            self.filters = nn.Buffer(torch.randn(128, 32))

        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight), x @ self.filters

    model, x = Projection().to(DEVICE), torch.randn(4, 128, device=DEVICE)
    fast = compile_model(model, [x], weight_dtype=torch.int4, weight_group_size=32)
    errors = [(a - b).norm() / b.norm() for a, b in zip(fast(x), model(x), strict=True)]
    assert 0.03 < errors[0] < 0.12 and errors[1] < 1e-4


@pytest.mark.parametrize("backend", [False, True], ids=["compile", "backend"])
def test_named_modules_are_left_alone(backend):
    model = nn.Sequential(nn.Sequential(nn.Linear(128, 128)), nn.Linear(128, 128)).to(DEVICE)
    expected, x = copy.deepcopy(model), torch.randn(4, 128)
    expected[1] = prepared(model[1].cpu(), torch.int4)
    options = {"weight_dtype": torch.int4, "unquantized_modules": ["0"]}
    if backend:
        options["require_full_compilation"] = True
        fast = torch.compile(model.to(DEVICE), backend="trtcompile", options=options)
    else:
        fast = compile_model(model, [x], **options)
    assert relative_error(fast, expected.to(DEVICE), x) < 1e-4 < relative_error(fast, model, x)


def test_the_report_names_a_weight_that_stays_in_floats(tmp_path):
    model, x = nn.Linear(24, 8), torch.randn(2, 24)
    fast = compile_model(model, [x], weight_dtype=torch.int4)
    assert_matches(fast, model, (x,))
    assert "int4 needs a multiple of 16 inputs, not 24" in str(fast.report)
    trtcompile.save(fast, tmp_path / "model.trtc")
    assert trtcompile.load(tmp_path / "model.trtc").report.in_floats == fast.report.in_floats


def test_a_quantized_table_has_its_indices_checked():
    tokens = torch.tensor([[3, 5]], device=DEVICE)
    options = {"weight_dtype": torch.int4, "precision": torch.float16, "check_indices": True}
    fast = compile_model(model := Tied(), [tokens], verify=True, **options)
    assert 0.01 < relative_error(fast, model, tokens) < 0.3
    with pytest.raises(IndexError, match="Index 64"):
        fast(tokens + 59)


@pytest.mark.parametrize("form", ["quantized", "float"])
def test_activations_are_rounded_with_the_scale_of_the_calibration_calls(form):
    model = nn.Linear(128, 32)
    prepared(model, FP8)
    calls = [(torch.full((2, 128), -56.0),), {"input": torch.ones(1, 128)}]
    choices = Choices({("linear.quantized_input", ""): form})
    options = {"activation_dtype": FP8, "calibration_calls": calls, "choices": choices}
    fast = compile_model(model, [ranged(((1, 4, 8), 128))], verify=True, **options)

    def expected(x):  # twice the largest input is 448 steps
        return model((x * 4).clamp(-448, 448).to(FP8).float() / 4)

    assert_matches(fast, expected, (torch.randn(5, 128),), (torch.randn(1, 128) * 100,))


@pytest.mark.parametrize("backend", [False, True], ids=["compile", "backend"])
def test_the_example_or_the_first_call_calibrates(backend):
    model, tokens = Tied().to(DEVICE).half(), torch.randint(64, (2, 8))
    if backend:
        options = {"activation_dtype": FP8, "require_full_compilation": True}
        fast = torch.compile(model, backend="trtcompile", options=options)
    else:
        fast = compile_model(model, [tokens], activation_dtype=FP8, verify=True)
        assert not fast.report.in_floats
    assert 0.02 < relative_error(fast, model, tokens) < 0.1


def test_prompts_calibrate_a_generator():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=96, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).to(DEVICE).eval(), torch.randint(96, (1, 6))
    options = {"max_length": 16, "shapes": [(1, 1, 16), (1, 4, 16)], "activation_dtype": FP8}
    with pytest.raises(TrtCompileError, match="holds token ids"):
        trtcompile.compile_generator(model, calibration_calls=["a text"], **options)
    prompts = [ids, {"input_ids": [3, 4, 0], "attention_mask": [1, 1, 0]}]
    fast = trtcompile.compile_generator(
        model, calibration_calls=prompts, require_full_compilation=True, **options
    )
    how = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = (x.generate(ids.to(DEVICE), **how).logits[0] for x in (fast, model))
    assert 0.02 < (actual - expected).norm() / expected.norm() < 0.15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"weight_dtype": FP8, "compute_capabilities": ["8.6", "12.0"]},
            r"float8_e4m3fn, which needs .* 8\.9, .* has 8\.6\. .*\(torch.int8, torch.int4\)",
        ),
        ({"weight_dtype": torch.int4, "compute_capabilities": ["7.5"]}, r"\(torch.int8\)"),
        ({"weight_dtype": torch.int4, "activation_dtype": FP8}, "needs weights of that type"),
        ({"weight_dtype": torch.int4, "weight_group_size": 100}, "must be 16 or 32"),
        ({"weight_dtype": FP8, "unquantized_modules": ["haed"]}, "'haed', but no module"),
        ({"weight_dtype": FP8, "unquantized_modules": [nn.Linear]}, "holds names"),
        ({"activation_dtype": FP8}, r"Pass calibration_calls="),
        ({"activation_dtype": FP8, "calibration_calls": [(1, 2)]}, r"In calibration_calls\[0\]"),
        ({"calibration_calls": []}, "are for activation_dtype"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(TrtCompileError, match=message):
        compile_model(nn.Sequential(nn.Linear(16, 16)), [ranged((2, 16))], **options)


def test_quantized_weights_are_freed_before_buffers_are_allocated(monkeypatch):
    """Or else each small buffer lands beside one, and keeps torch from freeing its large block."""

    class Summing(nn.Linear):
        def forward(self, x):
            return self.total.add_(super().forward(x)) * 2

    def watched(*args, quantized=rounding.quantized):
        matrix = quantized(*args)
        made.append(weakref.ref(matrix.weight.untyped_storage()))
        return matrix

    model, made, held = Summing(64, 64), [], []
    model.register_buffer("total", torch.zeros(2, 64))
    monkeypatch.setattr(rounding, "quantized", watched)
    monkeypatch.setattr(
        importlib.import_module("trtcompile.frontend.compile"),
        "release_device_memory",
        lambda _: held.extend(reference() is not None for reference in made),
    )
    # The reference runtime alone keeps the network, and so its weights.
    monkeypatch.setattr("trtcompile.compiler.engines._evaluator", lambda *_: None)
    compile_model(model, [ranged((2, 64))], weight_dtype=torch.int8)
    assert held == [False]


def test_the_op_of_released_files_still_runs():
    x, weight, scale = torch.randn(2, 4), torch.randint(-9, 9, (3, 4)).char(), torch.rand(3)
    actual = torch.ops.trtcompile.quantized_linear(x, weight, scale, None)
    torch.testing.assert_close(actual, F.linear(x, weight.float()) * scale)
