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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_int8_weights(dtype):
    model = nn.Sequential(nn.Linear(2048, 2048), nn.SiLU(), nn.Linear(2048, 2048)).to(DEVICE, dtype)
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
