"""Fixtures for the tests of saved models."""

import pytest
from harness import DEVICE, RUNTIME, stand_in

import trtcompile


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
                stand_in(engine, original.artifact.evaluate)
        return loaded

    return reload
