"""Matrix products match eager for every rank, and accumulate as it does."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import assert_close, check, compile_model, on_device, ranged
from torch import nn

from trtcompile.compiler.engines import Draft


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_combination_of_ranks(dtype):
    def products(v, m, b):
        return (v @ v, m @ v, v @ m.T, b @ v, b @ m.T, m @ b.mT, F.linear(v, m), F.linear(b, v))

    calls = [
        tuple(torch.randn(shape, dtype=dtype) for shape in [(8,), (rows, 8), (3, rows, 8)])
        for rows in (1, 5)
    ]
    rows = (1, 4, 6)
    shapes = [(8,), (rows, 8), (3, rows, 8)]
    check(products, *calls, inputs=[ranged(shape, dtype=dtype) for shape in shapes])


@pytest.mark.parametrize("rows", [1, 64])
def test_half_sums_accumulate_in_float32(rows):
    """In float16 a running sum of 0.1s stalls at 256, and one of 30s overflows on the way."""
    layer = nn.Linear(8192, 64, bias=False).half()
    nn.init.ones_(layer.weight)
    x = torch.full((rows, 8192), 0.1, dtype=torch.float16)
    fast = compile_model(layer, [x])
    assert fast(on_device(x)).unique().tolist() == [819.0]
    x[:, :4096], x[:, 4096:] = 30, -30
    assert fast(on_device(x)).unique().tolist() == [0.0]


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "value", "weights"),
    [
        (torch.float16, 300, (300, -300)),  # each term overflows
        (torch.float16, 2**-13, (2**-13, 2**-13)),  # each term underflows
        (torch.bfloat16, 1 + 2**-7, (1 + 2**-1, -1 - 2**-1 - 2**-7)),  # each term loses bits
    ],
)
def test_no_term_of_a_half_product_is_rounded(rows, dtype, value, weights):
    layer = nn.Linear(4096, 2, bias=False).to(dtype)
    layer.weight.data[:] = torch.tensor(weights).repeat(2048)
    x = torch.full((rows, 4096), value, dtype=dtype)
    exact = F.linear(x.double(), layer.weight.double()).to(dtype)
    assert torch.equal(compile_model(layer, [x])(on_device(x)).cpu(), exact)


def test_no_partial_sum_is_rounded_where_torch_forbids_it():
    layer = nn.Linear(8192, 64, bias=False).half()
    nn.init.ones_(layer.weight)
    x = torch.tensor([100.0, -100.0]).repeat_interleave(4096).expand(64, -1).half()
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    try:
        assert compile_model(layer, [x])(on_device(x)).unique().tolist() == [0.0]
    finally:
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True


def test_float32_is_not_rounded_to_tf32():
    x = torch.eye(256) * (1 + 2**-16)
    fast = compile_model(torch.matmul, [x, x])
    assert fast(*on_device((x, torch.eye(256))))[0, 0].item() == 1 + 2**-16


def test_infinities_survive_a_float32_product():
    x = torch.tensor([[torch.inf, 1.0], [-torch.inf, torch.inf], [torch.nan, 1], [0.3, 2]])
    y = torch.tensor([[1.0, -0.7, 0.0], [2.0, 3.0, torch.inf]])
    check(torch.matmul, (x, y))
    check(nn.Linear(2, 3), (x,))


@pytest.mark.parametrize(
    "model",
    [
        lambda a, b: (a.div(b, rounding_mode="trunc"), a * 2 + b, a % b, (b + 2 * a) * 3),
        lambda a, b: (a + b, b + a, a * b, b * a),
        lambda a, b: (a.T * 2, a.T * 2, (a.T * 2).sum(), a[1:] - b, (a[1:] - b).abs()),
        lambda a, b: ((a / b).softmax(0) * 2, (a / b).softmax(0), (a / b).softmax(0)),
        lambda a, b: (
            a.expand(7, 3) // b,
            a.expand(7, 3) % b,
            a.expand(7, 3).div(b, rounding_mode="trunc"),
            a.expand(7, 3).fmod(b),
        ),
    ],
    ids=["quotient", "commuted", "views", "softmax", "expanded"],
)
def test_an_output_that_is_computed_twice_is_written(model):
    divisors = torch.tensor([-2, 1, 3]).int()
    check(model, *((torch.arange(n, n + 7).view(7, 1).int(), divisors) for n in (-3, 20)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weight_dtype", [None, torch.int8], ids=str)
def test_split_k_with_one_copy_of_the_weights(dtype, weight_dtype):
    layer = nn.Linear(4096, 1024).to(dtype)
    layer.weight.data = torch.randint(-127, 128, (1024, 4096)).to(dtype) / 1024  # exact in int8
    layer.weight.data[:, 0] = 127 / 1024
    calls = [(torch.randn(rows, 4096, dtype=dtype),) for rows in (1, 2, 40)]
    rows = ranged((1, 4096), ((2, 16, 64), 4096), dtype=dtype)
    fast = check(layer, *calls, inputs=[rows], weight_dtype=weight_dtype)
    assert len(fast.engines[0].plan) < 1.5 * layer.weight.numel() * (weight_dtype or dtype).itemsize


def test_padded_rows_with_one_copy_of_the_weights():
    class Attention(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(*heads.unbind())

    layer, shapes = Attention(1536, 3 * 1536).half(), [(1, 130, 1536), ((2, 2, 3), 130, 1536)]
    call = (torch.randn(1, 130, 1536).half(),)
    fast = check(layer, call, inputs=[ranged(*shapes, dtype=torch.half)])
    assert len(fast.engines[0].plan) < 1.5 * layer.weight.nbytes


@pytest.mark.parametrize("rows", [8, (2, 8, 16)], ids=["fixed", "varying"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 0.204), (torch.half, 0.125)], ids=str)
def test_a_scaled_einsum(rows, dtype, scale):
    def scores(q, k):
        return torch.einsum("btc,bsc->bts", q, k) * scale

    call = tuple(torch.randn(2, 2, 8, 24, dtype=dtype))
    check(scores, call, inputs=[ranged((2, rows, 24), dtype=dtype)] * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "then",
    [lambda y: y * 0.102, lambda y: F.leaky_relu(y, 0.5), lambda y: F.gelu(y, approximate="tanh")],
    ids=["scale", "leaky_relu", "gelu"],
)
def test_a_batch_of_vectors_that_is_scaled(dtype, then):
    calls = [tuple(torch.randn(8, n, 96, dtype=dtype) for n in (rows, 96)) for rows in (1, 5)]
    inputs = [ranged((8, rows, 96), dtype=dtype) for rows in ((1, 30, 64), 96)]
    check(lambda a, b: then(a @ b), *calls, inputs=inputs)


@pytest.mark.parametrize(("rows", "features", "width"), [(500, 67, 67), (16, 14, 63)])
def test_a_layer_norm_after_an_odd_width(rows, features, width):
    model = nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width)).half()
    check(model, (torch.randn(rows, features).half(),))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shared", [False, True], ids=["pairs", "shared"])
def test_a_batch_beyond_the_limit_of_a_grid(dtype, shared):
    def products(x):
        return x @ (x[:1] if shared else x).mT

    calls = [(torch.randn(count, 8, 16, dtype=dtype),) for count in (70_000, 1, 7)]
    # Unchecked, so that the first kernel is compiled for the largest batch.
    check(products, *calls, inputs=[ranged(((1, 8, 70_000), 8, 16), dtype=dtype)], verify=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_scaled_product_that_is_widened(dtype):
    a, b = torch.randn(10, 50, 128, dtype=dtype), torch.randn(10, 128, 512, dtype=dtype)
    fast = compile_model(lambda a, b: (a @ b * 0.0884).float(), [a, b])
    a, b = on_device((a, b))
    assert_close(fast(a, b).to(dtype), a @ b * 0.0884)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.SiLU])
def test_a_long_product_of_varying_rows_stays_whole_after_an_activation(monkeypatch, activation):
    taken, build = [], Draft.build
    monkeypatch.setattr(Draft, "build", lambda x: taken.extend(x.net.decisions.items()) or build(x))
    model = nn.Sequential(nn.Linear(8, 2048), activation(), nn.Linear(2048, 8)).half()
    rows = ranged(((2, 4, 8), 8), dtype=torch.half)
    check(model, (torch.randn(3, 8).half(),), inputs=[rows])
    assert [form for (decision, _), form in taken if decision == "linear.split_k"] == ["whole"]


def test_the_long_product_of_xglm():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 300, "d_model": 128, "num_layers": 1, "attention_heads": 4}
            config = transformers.XGLMConfig(**sizes, pad_token_id=0, use_cache=False)
            self.model = transformers.XGLMModel(config)

        def forward(self, ids):
            return self.model(ids, attention_mask=torch.ones_like(ids))[0]

    calls = [(torch.randint(3, 300, sizes),) for sizes in [(4, 32), (3, 48)]]
    declared = ranged(((1, 4, 8), (16, 32, 64)), dtype=torch.int64)
    check(Decoder().half().eval(), *calls, inputs=[declared])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(8, 8), (3, 64, 64)], ids=str)
def test_a_matrix_times_itself(shape, dtype):
    check(lambda x: x @ x, (torch.randn(shape, dtype=dtype),))
