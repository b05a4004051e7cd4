"""A build holds as few copies of the weights as it can."""

import functools
import logging
import tempfile

import numpy as np
import pytest
import torch
from harness import DEVICE, check, compile_model, ranged
from torch import nn

from trtcompile.compiler import builder, engines
from trtcompile.converters.registry import CONVERTERS


def test_weights_that_several_layers_use_are_copied_once(monkeypatch):
    class Tied(nn.Linear):
        def forward(self, ids):
            return super().forward(nn.functional.embedding(ids, self.weight))

    held, build = [], engines.build_isolated
    monkeypatch.setattr(
        engines, "build_isolated", lambda r, *rest: held.extend(r.weights) or build(r, *rest)
    )
    model = Tied(64, 100, bias=False, device=DEVICE).half()
    model.weight.data = model.weight.data.t().contiguous().t()  # so that a CPU has to copy it too
    compile_model(model, [ranged((1,), ((2, 4, 8),), dtype=torch.int64)], cache=False)
    assert [x.numel() for x in held].count(6400) == 1


@pytest.mark.parametrize("disk_is_full", [False, True])
def test_a_large_plan_passes_through_a_file_if_it_can(monkeypatch, caplog, disk_is_full, no_worker):
    opened, create = [], tempfile.TemporaryFile
    if disk_is_full:
        create = functools.partial(open, "/dev/full", "r+b")
    monkeypatch.setattr(builder.tempfile, "TemporaryFile", lambda: opened.append(1) or create())
    monkeypatch.setattr(builder, "_LARGE_BYTES", 1)
    with caplog.at_level(logging.WARNING):
        check(nn.Linear(64, 64), (torch.randn(4, 64),), cache=False)
    assert opened and ("No space left" in caplog.text) == disk_is_full


def test_numpy_constants_that_print_alike_stay_apart(monkeypatch):
    def one_hot(index):
        return np.eye(1, 2000, index, dtype=np.float32)[0]

    def convert(x, index):
        return x + x.net.layer("constant", (2000,), one_hot(index))

    monkeypatch.setitem(CONVERTERS, torch.ops.aten.add.Tensor, convert)
    x = torch.zeros(2000, device=DEVICE)
    fast = compile_model(lambda x: (x + 500, x + 900), [x], verify=False)
    assert [y.argmax().item() for y in fast(x)] == [500, 900]
