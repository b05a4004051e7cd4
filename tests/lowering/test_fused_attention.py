"""Torch's fused attention kernels, and `flex_attention`, go into the engine."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    DEVICE,
    assert_matches,
    beyond_torch_2_11,
    check,
    compile_model,
    on_device,
    ranged,
)
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

aten = torch.ops.aten

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


class FastPath(nn.TransformerEncoderLayer):
    """Calls the kernel that the layer takes under `torch.compile`, but not under export."""

    def __init__(self, mask_type=None, **settings):
        super().__init__(16, 2, 24, batch_first=True, **settings)
        self.mask_type = mask_type
        for bias in (x for x in self.parameters() if x.ndim == 1):
            nn.init.normal_(bias)

    def forward(self, x, mask=None):
        attention = (*self.self_attn.parameters(),)
        flags = (self.activation_relu_or_gelu == 2, self.norm_first, self.norm1.eps)
        rest = [
            x for m in (self.norm1, self.norm2, self.linear1, self.linear2) for x in m.parameters()
        ]
        return torch._transformer_encoder_layer_fwd(
            x, 16, 2, *attention, *flags, *rest, mask, self.mask_type
        )


@beyond_torch_2_11("the fused layer has no shape function for dynamic sizes")
def test_encoder_layer_with_padding():
    def call(*lengths):
        padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        return torch.randn(*padding.shape, 16), padding

    axes = (2, 3, 4), (2, 6, 12)
    inputs = [ranged((*axes, 16)), ranged(axes, dtype=torch.bool)]
    model = FastPath(1, norm_first=True, activation="gelu").eval()
    check(model, call(7, 3, 5), call(2, 0), inputs=inputs)


@pytest.mark.filterwarnings("ignore:Converting mask")
@pytest.mark.parametrize(("mask_type", "shape"), [(0, (5, 5)), (2, (3, 2, 5, 5))])
def test_encoder_layer_takes_any_number_but_0_as_hidden(mask_type, shape):
    mask = torch.randn(shape).triu(1)
    check(FastPath(mask_type).eval(), (torch.randn(3, 5, 16), mask))


def test_the_options_reach_inside_an_encoder_layer():
    model, x = FastPath().eval(), torch.randn(2, 5, 16, device=DEVICE)
    actual = compile_model(model, [x], precision=torch.float16)(x)
    with torch.no_grad():
        assert 1e-5 < (actual - model(x)).abs().max() < 2e-2


@pytest.mark.parametrize(("weights", "averaged"), [(False, True), (True, True), (True, False)])
def test_native_multi_head_attention(weights, averaged):
    parameters = on_device([torch.randn(shape) / 3 for shape in ((48, 16), (48,), (16, 16), (16,))])

    def attend(q, k, v, mask):
        results = torch._native_multi_head_attention(
            q, k, v, 16, 2, *parameters, mask, weights, averaged, 1
        )
        return results if weights else results[0]

    check(attend, (*torch.randn(3, 2, 5, 16), torch.arange(5) >= torch.tensor([[5], [2]])))


def heads(length, count=2, dtype=torch.float32):
    return torch.randn(2, count, length, 16, dtype=dtype)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the kernel is the CPU's")
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_cpu_kernel(is_causal):
    def attend(q, k, v, mask):
        kernel = aten._scaled_dot_product_flash_attention_for_cpu
        return kernel(q, k, v, 0.0, is_causal, attn_mask=mask, scale=0.3)[0]

    check(attend, (heads(3, 4), heads(5), heads(5), torch.randn(3, 5)))


def lower_right(q, k, v, bias):
    visible = torch.ones_like(bias, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, visible)


#: A call of each GPU kernel, and what it means.
KERNELS = {
    "flash": (
        lambda q, k, v, _: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0],
        lower_right,
    ),
    "efficient": (
        lambda *x: aten._scaled_dot_product_efficient_attention(*x, False, 0.0, True)[0],
        lambda q, k, v, b: F.scaled_dot_product_attention(q, k, v, b + (b - torch.inf).triu(1)),
    ),
    "cudnn": (
        lambda *x: aten._scaled_dot_product_cudnn_attention(*x, False, scale=0.1)[0],
        lambda *x: F.scaled_dot_product_attention(*x, scale=0.1),
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_gpu_kernels(name):
    """Without a GPU they can still be traced."""
    kernel, meaning = KERNELS[name]
    call = [x.half() for x in (heads(8), heads(16), heads(16), torch.randn(2, 2, 8, 16))]
    fast = compile_model(kernel, call)
    assert_matches(fast, kernel if DEVICE.type == "cuda" else meaning, call)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the kernel is the CPU's")
def test_a_kernel_whose_statistics_are_used_stays_in_pytorch():
    kernel = aten._scaled_dot_product_flash_attention_for_cpu
    check(lambda x: kernel(x.sin(), x, x), (heads(3),), fallbacks=1)


def test_flex_attention_with_blocks_groups_and_captured_tensors():
    slopes, documents = on_device((torch.rand(4), torch.tensor([0, 0, 1, 1, 1, 2])))
    blocks = create_block_mask(
        lambda b, h, i, j: (documents[i] == documents[j]) & (i > j), None, None, 6, 6, DEVICE
    )

    def attend(q, k, v, bias):
        def score(s, b, h, i, j):
            return (s / 5).tanh() * 5 - slopes[h] * (i - j).abs() + bias[b, j]

        return flex_attention(q, k, v, score, blocks, enable_gqa=True)

    check(attend, (heads(6, 4), heads(6), heads(6), torch.randn(2, 6)))


def test_flex_attention_at_varying_lengths():
    def attend(x):
        return flex_attention(x, x.cos(), x.sin(), lambda s, b, h, i, j: s + (j - i) / (h + 1))

    check(attend, (heads(3),), (heads(9),), inputs=[ranged((2, 2, (2, 5, 9), 16))])
