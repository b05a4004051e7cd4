"""Fixtures for the tests of saved models and caches."""

import pytest
from harness import DEVICE, RUNTIME

import trtcompile
from trtcompile.network import build


@pytest.fixture
def reload(tmp_path):
    """Saves and loads. With no GPU, each loaded plan borrows the network that it was built from."""

    def reload(fast, path=tmp_path / "model.trtc", between=lambda: None, **options):
        trtcompile.save(fast, path, **options)
        between()
        loaded = trtcompile.load(path, runtime=RUNTIME)
        assert [x.plan for x in loaded.engines] == [x.plan for x in fast.engines]
        assert loaded.engines
        if DEVICE.type == "cpu":
            for engine, original in zip(loaded.engines, fast.engines, strict=True):
                engine._evaluate = original._evaluate
        return loaded

    return reload


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Starts with an empty cache, and collects each plan that TensorRT builds."""
    plans, real = [], build._build
    monkeypatch.setenv("TRTCOMPILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRTCOMPILE_CACHE", raising=False)
    monkeypatch.setattr(build, "_build", lambda *args: plans.append(real(*args)) or plans[-1])
    return plans
