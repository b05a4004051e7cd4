"""Removing simple mutations directly gives what torch's own second trace gives."""

import pytest
import torch
from harness import check
from torch import nn

from trtcompile.frontend import unlifting


class Mutating(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.total = nn.Linear(4, 4), nn.Buffer(torch.ones(4))

    def forward(self, x):
        with torch.no_grad():
            hidden = self.linear(x).relu_()
        hidden += x
        self.total.add_(hidden.sum(0))
        x.mul_(2)
        return hidden * self.total


@pytest.mark.parametrize("retrace", [False, True])
def test_both_ways_match_eager(monkeypatch, retrace):
    retraced, functionalized = [], unlifting._functionalized
    monkeypatch.setattr(
        unlifting, "_functionalized", lambda p: retraced.append(p) or functionalized(p)
    )
    monkeypatch.setattr(
        "trtcompile.frontend.branches.functional_graph",
        lambda program, **_: unlifting.functional_graph(program, retrace),
    )
    check(Mutating(), (torch.randn(3, 4),), (torch.randn(3, 4),))
    assert len(retraced) == retrace


def test_an_op_with_effects_outlasts_a_second_trace(capfd):
    def model(x):
        y = x.sin()
        y[0].zero_()
        torch.ops.aten._print("passing")
        return y.cos()

    fast = check(model, (torch.randn(3, 4),), engines=None, fallbacks=None)
    assert (
        fast.report.fallback_ops == ["aten._print.default"] and "passing" in capfd.readouterr().out
    )
