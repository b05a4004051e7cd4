"""Faults for the compiler to find."""

import pytest
import torch

import trtcompile
from trtcompile.converters.registry import CONVERTERS
from trtcompile.trials import checking, verdicts

SINE = torch.ops.aten.sin.default


@pytest.fixture
def wrong_sine(monkeypatch):
    monkeypatch.setitem(CONVERTERS, SINE, CONVERTERS[SINE])  # to restore it

    def register(error=lambda x: 0.05):
        trtcompile.converter(SINE)(lambda x: x.unary("SIN") + error(x))

    return register


@pytest.fixture
def live(monkeypatch):
    """Checks by default on the reference runtime too, as on a GPU."""
    for module in (checking, verdicts):
        monkeypatch.setattr(module, "is_live", lambda job: job.options.verify is not False)
