"""Runs models through `torch.compile`, and watches what is built and which engines run."""

import weakref
from dataclasses import dataclass, field

import pytest
import torch
from harness import DEVICE, RUNTIME, assert_close
from torch import nn

from trtcompile import Input
from trtcompile.frontend.dynamo.build import Build
from trtcompile.frontend.dynamo.runner import Runner
from trtcompile.runtime.engine import Engine
from trtcompile.runtime.variant import VariantRunner

#: The profiles overlap at 8..16, so that a pin can be told from selection.
ROWS = Input(
    profiles=[
        {"name": "short", "min_shape": (1, 4), "opt_shape": (4, 4), "max_shape": (16, 4)},
        {"name": "long", "min_shape": (8, 4), "opt_shape": (32, 4), "max_shape": (64, 4)},
    ]
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, device=DEVICE)
        self.register_buffer("shift", rows(1))

    def forward(self, x):
        return self.linear(x).relu() + self.shift


def rows(*sizes):
    return torch.randn(*sizes, 4, device=DEVICE)


def lazy(model, *, dynamic=None, fullgraph=False, **options):
    options = {"min_block_size": 1, "runtime": RUNTIME, "specialize_kernels": False} | options
    return torch.compile(
        model, backend="trtcompile", dynamic=dynamic, fullgraph=fullgraph, options=options
    )


@dataclass
class Watch:
    graphs: int = 0
    #: A weak reference to the module of each build.
    builds: list = field(default_factory=list)
    #: For each run of an engine: the ranges of its inputs in the profile that it used.
    runs: list = field(default_factory=list)

    def check(self, fast, model, *args, **kwargs):
        """The call gives eager's answer, and an engine took part."""
        self.runs.clear()
        assert_close(fast(*args, **kwargs), model(*args, **kwargs))
        assert self.runs
        assert not any(module().report.repairs for module in self.builds if module())

    @property
    def rows(self):
        """The range of the first axis of the first input, in the latest run."""
        return self.runs[-1][0][0]


@pytest.fixture
def watch(monkeypatch):
    seen = Watch()

    def after(owner, name, record):
        original = getattr(owner, name)

        def spy(self, *args):
            result = original(self, *args)
            record(self)
            return result

        monkeypatch.setattr(owner, name, spy)

    def record_run(engine):
        profile = engine.executor().last_profile
        seen.runs.append([spec.ranges[profile] for spec in engine.profile_table.inputs])

    def record_replay(variant):
        """A replay of a whole call's CUDA graph does not pass through the engines."""
        for engine in variant.engines if variant.graphs and not seen.runs else ():
            record_run(engine)

    after(Runner, "__init__", lambda _: setattr(seen, "graphs", seen.graphs + 1))
    after(Build, "__init__", lambda build: seen.builds.append(weakref.ref(build.module)))
    after(Engine, "run", record_run)
    after(VariantRunner, "_run_mixed", record_replay)
    torch.compiler.reset()
    with torch.no_grad():
        yield seen
    torch.compiler.reset()
