"""Outputs have eager's strides, so the code after a model may take views of them."""

import pytest
import torch
from backend_harness import lazy
from harness import DEVICE, check, ranged, stand_in
from torch import nn

import trtcompile


class Outputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x).relu(), (x * 2).permute(2, 0, 3, 1), x + 1, x[:, :1].sin().expand_as(x)


def test_at_every_size_and_after_loading(tmp_path):
    model, calls = Outputs(), [(torch.randn(n, 3, size, 6),) for n, size in [(2, 5), (3, 8)]]
    fast = check(model, *calls, inputs=[ranged(((1, 1, 3), 3, (3, 5, 8), 6))])
    trtcompile.save(fast, tmp_path / "model.trtc")
    loaded = trtcompile.load(tmp_path / "model.trtc")
    stand_in(loaded.engines[0], fast.engines[0].artifact.evaluate)
    for x in (x.to(DEVICE) for (x,) in calls):
        for module in (fast, loaded):
            assert [y.stride() for y in module(x)[:3]] == [y.stride() for y in model(x)[:3]]


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_torch_compile_they_follow_the_input(dynamic, watch):
    def pixels(x):
        return (x * 2).relu(), x.permute(0, 2, 3, 1).sin()

    x = torch.randn(2, 3, 5, 6, device=DEVICE).to(memory_format=torch.channels_last)
    watch.check(fast := lazy(pixels, dynamic=dynamic), pixels, x)
    assert [y.stride() for y in fast(x)] == [y.stride() for y in pixels(x)]
