"""Convolutions match eager."""

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, check, compile_model, ranged
from sweep import sweep, variants
from torch import nn


class Each(nn.ModuleList):
    """Gives each layer as many axes of the input as it takes."""

    def forward(self, x):
        views = {3: x[:, :, 0], 4: x, 5: torch.stack([x, -x, x * 2], 2)}
        return [layer(views[layer.weight.ndim]) for layer in self], self[0](x[0])


IMAGES = ((1, 2, 3), 4, (7, 8, 10), (7, 9, 12))


@variants(torch.float16, torch.bfloat16)
def test_plain(dtype, dynamic):
    layers = [
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0)),
        nn.Conv2d(4, 8, 3, groups=4, dilation=2, bias=False),
        nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(3, 1)),
        nn.Conv2d(4, 2, 3, stride=2, dilation=2, padding=1),
        nn.Conv2d(4, 2, 1, padding=2),
        nn.Conv1d(4, 6, 3, 2, padding="valid", groups=2),
        nn.Conv3d(4, 2, 2, (1, 2, 2), 1),
    ]
    sweep(Each(layers).to(dtype), IMAGES, dtype=dtype, dynamic=dynamic)


@variants(torch.float16, torch.bfloat16)
def test_transposed(dtype, dynamic):
    layers = [
        nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1),
        nn.ConvTranspose2d(4, 6, 3, (3, 2), (1, 0), output_padding=(2, 1), groups=2),
        nn.ConvTranspose2d(4, 2, 2, 2, dilation=(2, 3), bias=False),
        nn.ConvTranspose1d(4, 4, 4, 2, 1, groups=4),
        nn.ConvTranspose3d(4, 2, 2, 2),
    ]
    sweep(Each(layers).to(dtype), IMAGES, dtype=dtype, dynamic=dynamic)


@variants(torch.float16)
def test_weights_that_are_inputs(dtype, dynamic):
    def function(x, weight, bias):
        return (
            F.conv2d(x, weight, bias, padding=1),
            F.conv1d(x[:, :, 0], weight[:, :2, 0], groups=2),
            F.conv_transpose2d(x, weight, bias, 2),
            torch.convolution(x, weight, None, [2], [1], [1], True, [1], 1),
        )

    sweep(function, IMAGES, (4, 4, 3, 2), (4,), dtype=dtype, dynamic=dynamic)


def test_empty_batch_passes_through_the_native_layers():
    model = nn.Sequential(
        nn.Conv2d(4, 4, 3),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.LayerNorm(12),
    )
    sweep(model, ((0, 2, 3), 4, 8, 8), dtype=torch.float32, dynamic=True)


@pytest.mark.parametrize("rank", [1, 2])
def test_one_pixel_does_not_spoil_later_calls(rank):
    layer = (nn.Conv1d, nn.Conv2d)[rank - 1](2, 2, 3, padding=1)
    calls = [(torch.randn(1, 2, *sizes[:rank]),) for sizes in [(1, 1), (4, 4), (1, 3), (5, 1)]]
    check(layer, *calls, inputs=[ranged((1, 2, *[(1, 4, 8)] * rank))])


@variants(torch.float16)
def test_stride_with_dilation(dtype, dynamic):
    layers = [
        nn.Conv2d(4, 32, 3, stride, dilation, dilation, groups)
        for stride, dilation, groups in [(2, 2, 1), (2, 3, 4), (3, 2, 1), ((1, 2), (2, 1), 2)]
    ]
    sweep(Each(layers).to(dtype), IMAGES, dtype=dtype, dynamic=dynamic)


@pytest.mark.parametrize("rank", [1, 2])
def test_transposed_with_wide_groups(rank):
    layer = (nn.ConvTranspose1d, nn.ConvTranspose2d)[rank - 1](3, 72, 5, 1, 2, groups=3)
    sweep(layer.half(), ((1, 3, 3), 3, *(12, 16)[:rank]), dtype=torch.float16, dynamic=True)


def test_groups_of_a_narrow_image():
    layer = nn.Conv2d(16, 40, 7, padding=9, dilation=3, groups=8).half()
    calls = [(torch.randn(16, 16, 56, width).half(),) for width in (112, 64, 2, 112)]
    check(layer, *calls, inputs=[ranged((16, 16, 56, (2, 112, 112)), dtype=torch.float16)])


def test_one_pixel_does_not_spoil_a_strided_pointwise_layer():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.gate = (nn.Conv2d(8, 2, 1, 2, dilation=d, groups=2) for d in (1, 2))

        def forward(self, x):
            return self.value(x) / (self.gate(x).abs() + 1)

    calls = [(torch.randn(n, 8, *sizes),) for n, *sizes in [(1, 2, 2), (8, 32, 4), (4, 26, 25)]]
    check(Gated(), *calls, inputs=[ranged(((1, 8, 8), 8, (2, 32, 32), (2, 4, 28)))])


@torch.no_grad()
def test_a_long_float16_sum():
    model, x = nn.Conv2d(1024, 32, 3).half(), torch.randn(2, 1024, 6, 6).half()
    exact = F.conv2d(x.double(), model.weight.double(), model.bias.double())
    actual = compile_model(model, [x])(x.to(DEVICE)).cpu()
    assert (actual - exact).norm() < 2.5e-3 * exact.norm()  # as one sum, it is off by 3e-3
