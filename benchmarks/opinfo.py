"""Runs the tests of every OpInfo entry, and counts where the entries ran."""

import argparse
import collections
import functools
import os
from pathlib import Path
from typing import Any

import torch
from rig.processes import Task, note
from rig.records import Rows
from rig.tables import grid

TESTS, PARTS = Path(__file__).parents[1] / "tests/converters/test_opinfo.py", 32
KINDS = {"static": "Fixed shapes", "dynamic": "Dynamic axes"}
OUTCOMES = {
    "engine": "Wholly in one engine, and right",
    "fallback": "Partly or wholly in PyTorch, and right",
    "failed": "Failed",
}


class Part:
    """A plugin for pytest, which keeps this share of the tests and notes their outcomes."""

    def __init__(self, index: int) -> None:
        self._index = index

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = items[self._index :: PARTS]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.failed:
            outcome = dict(report.user_properties)["outcome"] if report.passed else report.outcome
            note(**{report.nodeid.partition("::test_")[2]: outcome})


def measure(index: int) -> None:
    import pytest

    os.environ["TRTCOMPILE_OPINFO"] = "all"
    with torch.enable_grad():
        status = pytest.main(["-q", str(TESTS)], plugins=[Part(index)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"pytest ended with status {status}")


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {str(i): Task(functools.partial(measure, i), gigabytes=2) for i in range(PARTS)}


def table(rows: Rows) -> str:
    if len(rows) < PARTS or any("failure" in row for row in rows.values()):
        return ""
    found = (item for row in rows.values() for item in row.items())
    counts = collections.Counter((test.partition("[")[0], outcome) for test, outcome in found)
    body = ([label, *(counts[kind, x] for x in OUTCOMES)] for kind, label in KINDS.items())
    return grid(["Entries", *OUTCOMES.values()], body)
