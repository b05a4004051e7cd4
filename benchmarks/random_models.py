"""Counts what becomes of the fuzzer's random models, with checking and without."""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rig.processes import CORES, Task, note, seconds_left
from rig.records import Rows
from rig.tables import grid

FIRST_SEED, MODELS = 9000, 300
MODES = {"checked": ("Default", []), "unchecked": ("`verify=False`", ["--no-verify"])}
COLUMNS = {
    "models": "Models",
    "wrong": "Wrong",
    "dead": "Dead processes",
    "raised": "Raised",
    "refused": "Refused",
    "warned": "Repaired, or warned",
    "fell_back": "With an op left to PyTorch",
}


def measure(flags: list[str]) -> None:
    """The fuzzer stops a little before the run does, so that it can write its counts."""
    path = Path(tempfile.mkdtemp(), "counts.json")
    settings = {"first": FIRST_SEED, "models": MODELS, "jobs": CORES, "json": path}
    line = [f"--{name}={x}" for name, x in (settings | {"seconds": seconds_left() - 10}).items()]
    subprocess.run(
        [sys.executable, "-m", "tests.fuzz", *line, *flags], cwd=Path(__file__).parents[1]
    )
    found = json.loads(path.read_text())
    amiss = {x["seed"]: x["verdict"] for x in found["outcomes"] if x["verdict"] != "right"}
    note(**found["counts"], first_seed=FIRST_SEED, amiss=amiss)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {x: Task(functools.partial(measure, flags), CORES) for x, (_, flags) in MODES.items()}


def table(rows: Rows) -> str:
    body = ([label, *(rows[x][name] for name in COLUMNS)] for x, (label, _) in MODES.items())
    return grid(["", *COLUMNS.values()], body)
