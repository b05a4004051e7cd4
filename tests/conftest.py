"""Runs the suite on the GPU where there is one, else on the CPU reference runtime."""

import gc
import logging
import os
import sys

import pytest
import torch
from backend_harness import watch  # noqa: F401
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Pytest gives a handler to each logger that does not propagate, which turns on torch's slow trace.
logging.getLogger("torch.__trace").propagate = True

# Tracing makes many small objects, and collecting at the default rate takes a seventh of the time.
gc.set_threshold(50_000, 20, 100)

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded_and_exact(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        kept = os.environ.get("TRTCOMPILE_TEST_CACHE")  # makes a second run on a GPU much quicker
        patch.setenv("TRTCOMPILE_CACHE_DIR", kept or str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def no_worker(monkeypatch):
    """Builds in this process, where the test's patches apply."""
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr("trtcompile.runtime.worker._idle", [])
