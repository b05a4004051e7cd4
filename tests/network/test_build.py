"""A build holds as few copies of the weights as it can."""

import functools
import logging
import tempfile

import pytest
import torch
from harness import DEVICE, check, compile_model, ranged
from torch import nn

from trtcompile.frontend import stages
from trtcompile.network import build


def test_weights_that_several_layers_use_are_copied_once(monkeypatch):
    class Tied(nn.Linear):
        def forward(self, ids):
            return super().forward(nn.functional.embedding(ids, self.weight))

    networks = []
    monkeypatch.setattr(stages, "build", lambda n, o: networks.append(n) or build.build(n, o))
    model = Tied(64, 100, bias=False, device=DEVICE).half()
    model.weight.data = model.weight.data.t().contiguous().t()  # so that a CPU has to copy it too
    compile_model(model, [ranged((1,), ((2, 4, 8),), dtype=torch.int64)])
    held = [x for weights in networks[0].weights.values() for x in weights if x.numel() == 6400]
    assert len(held) > 1 and len({x.data_ptr() for x in held}) == 1


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_large_plan_passes_through_a_file_if_it_can(monkeypatch, caplog, disk_is_full):
    opened, create = [], tempfile.TemporaryFile
    if disk_is_full:
        create = functools.partial(open, "/dev/full", "r+b")
    monkeypatch.setattr(build.tempfile, "TemporaryFile", lambda: opened.append(1) or create())
    monkeypatch.setattr(build, "_LARGE_BYTES", 1)
    with caplog.at_level(logging.WARNING):
        check(nn.Linear(64, 64), (torch.randn(4, 64),), cache=False)
    assert opened and ("No space left" in caplog.text) == disk_is_full
