"""Turing is not among TensorRT-RTX's default targets, and has neither TF32 nor bfloat16."""

import torch
from harness import assert_close
from torch import nn

import trtcompile
from trtcompile.target import target


def test_it_is_targeted_when_at_hand_and_float32_builds(monkeypatch):
    model, x = nn.Sequential(nn.Conv1d(4, 4, 3), nn.Linear(6, 5)), torch.randn(2, 4, 8)
    monkeypatch.setattr(target, "_capability", lambda _: (7, 5))
    fast = trtcompile.compile(model, [x], require_full_compilation=True)
    assert "for 7.5 GPUs" in fast.report.target and len(fast.engines) == 1
    assert_close(fast(x), model(x).detach())

    both = trtcompile.compile(model, [x], compute_capabilities=["7.5", "8.6"], dryrun=True)
    assert "build for 7.5 alone" in str(both.report)
