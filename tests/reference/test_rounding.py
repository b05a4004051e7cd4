"""The reference rounds where the GPU does. Each test asserts the same figures of both."""

import pytest
import torch
import torch.nn.functional as F
from harness import compile_model, on_device
from torch import nn

from trtcompile.target.target import IGNORE_VARIABLE


def run(model, *args):
    return compile_model(model, args, verify=False)(*on_device(args)).cpu()


def error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize(
    ("layer", "shape", "rounds"),
    [
        (lambda: nn.Linear(64, 64, bias=False), (64, 64), True),
        (lambda: nn.Conv2d(64, 64, 3, bias=False), (2, 64, 8, 8), True),
        (lambda: nn.ConvTranspose2d(64, 64, 3, bias=False), (2, 64, 8, 8), True),
        (lambda: nn.Conv2d(64, 64, 3, bias=False, groups=64), (2, 64, 8, 8), False),
    ],
    ids=["linear", "convolution", "transposed", "depthwise"],
)
def test_float32_factors_that_are_not_split_become_tf32(monkeypatch, layer, shape, rounds):
    monkeypatch.setenv(IGNORE_VARIABLE, "TF32_ROUNDING")
    model, value = layer(), 1 + 2**-10 - 2**-13
    nn.init.zeros_(model.weight).data.view(-1)[0] = 1
    assert run(model, torch.full(shape, value)).max() == (1 + 2**-10 if rounds else value)


@torch.no_grad()
def test_a_float16_convolution_sums_in_float16():
    model, x = nn.Conv2d(1024, 64, 1, bias=False).half(), torch.randn(2, 1024, 8, 8).half()
    exact = F.conv2d(x.double(), model.weight.double())
    assert 8e-4 < error(run(model, x), exact) < 2e-3  # rounding once gives 2e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fused", [True, False])
def test_only_whole_attention_keeps_its_scores_in_float32(dtype, fused):
    def attend(q, k, v, visible):
        if fused:
            return F.scaled_dot_product_attention(q, k, v, visible, scale=4)
        return (q * 4 @ k.mT).softmax(-1)

    operands, visible = torch.randn(3, 2, 4, 48, 64).to(dtype), torch.rand(2, 1, 48, 48) < 0.8
    exact = attend(*operands.double(), visible)
    assert (error(run(attend, *operands, visible), exact) < torch.finfo(dtype).eps / 2) == fused
