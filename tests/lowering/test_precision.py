"""Mixed precision and int8 weights stay close to float32, and are really used."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, compile_model, on_device, ranged
from torch import nn


def error(fast, model, x):
    x = on_device(x)
    with torch.no_grad():
        actual, expected = fast(x), model(x)
    assert actual.dtype == expected.dtype
    return ((actual - expected).float().norm() / expected.float().norm()).item()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_heavy_ops_run_in_the_half_type(half):
    layers = nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Linear(30, 1024), nn.LayerNorm(1024), nn.GELU()
    model = nn.Sequential(*layers, nn.Linear(1024, 1024), nn.Softmax(-1)).eval()
    x = torch.randn(2, 4, 32)
    fast = compile_model(model, [x], precision=half)
    assert torch.finfo(half).eps / 50 < error(fast, model, x) < torch.finfo(half).eps * 2
    assert len(fast.engines[0].plan) < 0.75 * sum(p.nbytes for p in model.parameters())


def test_sensitive_ops_keep_float32():
    def model(x):
        y = F.linear(x, x)
        mask = torch.full((8, 8), torch.finfo(torch.float32).min, device=x.device).triu()
        heads = x[None, None] / 100
        attended = F.scaled_dot_product_attention(heads, heads, heads, mask)[0, 0, 1:]
        return torch.cat([(y * 1e6 / 1e9).flatten(), y.pow(2).sum(1) / 1e9, attended.flatten()])

    x = torch.rand(8, 16) * 60
    assert error(compile_model(model, [x], precision=torch.float16), model, x) < 2e-3


def attend(scores, x):
    return scores.softmax(-1) @ x


#: Ways to use an additive mask that has rows with nothing to attend to.
MASKED = {
    "baddbmm": lambda x, mask: attend(torch.baddbmm(mask, x, x.mT, beta=0.5, alpha=0.25), x),
    "addmm": lambda x, mask: attend(torch.addmm(mask, x[0], x[0].T), x),
    "sum": lambda x, mask: attend(x @ x.mT + mask, x),
    "attention": lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
}


@pytest.mark.parametrize("source", ["input", "constant", "computed"])
@pytest.mark.parametrize(
    ("half", "low"),
    [(torch.float16, -1e9), (torch.bfloat16, torch.finfo(torch.float32).min)],
    ids=["float16", "bfloat16"],
)
@pytest.mark.parametrize("use", MASKED)
def test_a_large_finite_mask_stays_finite(use, half, low, source):
    allowed = on_device(torch.arange(6) >= 2).expand(6, 6).tril()  # padded on the left
    constant = torch.where(allowed, 0, low)

    def model(inputs):
        x, given, allowed = inputs
        computed = torch.zeros_like(given).masked_fill(~allowed, low)
        mask = {"input": given, "constant": constant, "computed": computed}[source]
        y = MASKED[use](x, mask)
        return y[:, 2:] + 0 * y[:, :1]  # a padded row may hold anything finite

    inputs = [torch.randn(1, 6, 16) / 2, constant, allowed.contiguous()]
    fast = compile_model(model, [inputs], precision=half)
    eps = torch.finfo(half).eps
    if (use, source) == ("attention", "constant"):  # an op keeps float32 for such a constant
        assert error(fast, model, inputs) < 1e-4
    else:
        assert eps / 50 < error(fast, model, inputs) < eps * 2


@pytest.mark.parametrize(
    "model",
    [
        lambda x: F.linear(x.masked_fill(x > -9, -1e9).amax(1), x[0]),
        lambda x: attend((x @ x.mT).relu().neg() * 10**9, x),
        lambda x: attend(x @ x.mT + torch.full_like(x, -1e9) @ x.mT.abs(), x),
    ],
    ids=["pooled", "an int", "through a product"],
)
def test_large_values_do_not_reach_a_half_precision_op(model):
    x = torch.rand(1, 6, 16)
    assert error(compile_model(model, [x], precision=torch.float16), model, x) < 2e-3


def test_left_padded_multi_head_attention():
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, x):
            allowed = (torch.arange(6, device=x.device) >= 2) & x[0, :, :6].isfinite().tril()
            mask = torch.zeros_like(x[0, :, :6]).masked_fill(~allowed, -1e9)
            for _ in range(2):
                x = self.attention(x, x, x, attn_mask=mask)[0]
            return x

    model, x = Attend().eval(), torch.randn(1, 6, 16)
    assert 2e-5 < error(compile_model(model, [x], precision=torch.float16), model, x) < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_int8_weights(dtype):
    model = nn.Sequential(nn.Linear(2048, 4096), nn.SiLU(), nn.Linear(4096, 2048)).to(DEVICE, dtype)
    model[0].weight.data[0] = 0
    inputs = [ranged((1, 2048), ((2, 4, 8), 2048), dtype=dtype)]
    fast = compile_model(model, inputs, weight_dtype=torch.int8)
    for rows in (1, 2, 8):
        assert 2e-3 < error(fast, model, torch.randn(rows, 2048, dtype=dtype)) < 1e-2
    assert len(fast.engines[0].plan) < 1.2 * sum(p.numel() for p in model.parameters())


def test_a_one_row_profile_does_not_copy_the_weights():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = nn.Linear(1024, 4096), nn.Linear(1024, 4096)

        def forward(self, x):
            return F.silu(self.gate(x)) * self.up(x)

    model = Gated().half()
    fast = compile_model(model, [ranged((1, 1, 1024), (1, (2, 8, 64), 1024), dtype=torch.float16)])
    assert len(fast.engines[0].plan) < 1.1 * sum(p.nbytes for p in model.parameters())
    assert error(fast, model, torch.randn(1, 1, 1024).half()) < 2e-3
