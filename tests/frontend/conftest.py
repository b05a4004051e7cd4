"""Fixtures for the tests of the frontends."""

from backend_harness import watch  # noqa: F401
