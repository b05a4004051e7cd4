"""Models for tests that every runtime must pass. Values are small integers, so all is exact."""

import functools

import pytest
import torch
from torch import nn

import trtcompile
from trtcompile import Input
from trtcompile.runtime.engine import Engine

gpu = pytest.mark.gpu
ON_GPU = [pytest.param("python", marks=gpu), pytest.param("cpp", marks=gpu)]
every_runtime = pytest.mark.parametrize("runtime", ["reference", *ON_GPU])
gpu_runtimes = pytest.mark.parametrize("runtime", ON_GPU)

#: A shape is enqueued, then captured, then replayed; a whole model may need one call more.
CALLS = 4
PROFILES = [
    {"name": "small", "min_shape": (0, 8), "opt_shape": (2, 8), "max_shape": (4, 8)},
    {"name": "large", "min_shape": (3, 8), "opt_shape": (16, 8), "max_shape": (32, 8)},
]


class Dense(nn.Module):
    engines = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(64.0).view(8, 8) % 5 - 2)

    def forward(self, x):
        return (x @ self.weight).relu() + 1


class SizeAsData(nn.Module):
    engines = 1

    def forward(self, x):
        return x * x.shape[0] + torch.arange(x.shape[0], device=x.device)[:, None]


class Split(nn.Module):
    """The second engine cannot read the number of rows from any tensor that it is given."""

    engines = 2

    def forward(self, x):
        row = torch.lgamma(x.sum(0).abs() + 1)
        return row.expand(x.shape[0], 8) * 2


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(1, 2, 8, 8))

    def forward(self, x, position):
        return self.cache.index_copy_(2, position, x).sum(2)


models = pytest.mark.parametrize("kind", [Dense, Split])


def device_of(runtime):
    return "cpu" if runtime == "reference" else "cuda"


def build(kind, runtime, **options):
    model = kind().to(device_of(runtime))
    inputs = [Input(profiles=PROFILES)]
    model.register_buffer("anchor", torch.zeros(0, device=device_of(runtime)))  # names the device
    fast = trtcompile.compile(model, inputs, runtime=runtime, min_block_size=1, **options)
    assert len(fast.engines) == kind.engines, str(fast.report)
    assert not fast.report.repairs, str(fast.report)
    return model, fast


shared = functools.cache(build)


def rows(count, runtime, width=8):
    return torch.randint(-4, 5, (count, width), device=device_of(runtime)).float()


def check(model, fast, x, note=""):
    note = f"{type(model).__name__} at {tuple(x.shape)} {note}"
    torch.testing.assert_close(fast(x), model(x), rtol=0, atol=0, msg=lambda m: f"{note}: {m}")


def repeat(model, fast, count, runtime):
    for call in range(CALLS):
        check(model, fast, rows(count, runtime), f"call {call}")


def during_captures(monkeypatch, action):
    """Calls `action` after each engine that is recorded into the graph of a whole model."""
    run = Engine.run

    def interrupted(*args):
        outputs = run(*args)
        if torch.cuda.is_current_stream_capturing():
            action()
        return outputs

    monkeypatch.setattr(Engine, "run", interrupted)


def active(fast):
    (profile,) = {engine.active_profile_index for engine in fast.engines}
    return profile
