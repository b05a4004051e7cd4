"""Counts what becomes of the fuzzer's random models, with checking and without."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from rig.processes import CORES, Task, note, seconds_left
from rig.records import Rows
from rig.tables import grid

#: Seeds that have led to a workaround no longer test the compiler, so move on after each.
FIRST_SEED, MODELS = 10000, 300
MODES = {"checked": "Default", "unchecked": "`verify=False`"}
COLUMNS = {
    "models": "Models",
    "wrong": "Wrong",
    "dead": "Dead processes",
    "raised": "Raised",
    "refused": "Refused",
    "warned": "Repaired, or warned",
    "fell_back": "With an op left to PyTorch",
}


def measure() -> None:
    """The second mode takes the first one's plans and kernels from the cache, but no repairs."""
    folder = Path(tempfile.mkdtemp())
    settings: dict[str, object]
    settings = {"first": FIRST_SEED, "models": MODELS, "jobs": CORES, "patience": 400}
    # The fuzzer stops in time to write its counts. Its clock starts only after its imports.
    path = folder / "fuzz.json"
    settings |= {"seconds": seconds_left() - 45, "cache": folder / "cache", "json": path}
    line = [sys.executable, "-m", "tests.fuzz", *(f"--{k}={x}" for k, x in settings.items())]
    subprocess.run([*line, "--both"], cwd=Path(__file__).parents[1])
    for mode, found in json.loads(path.read_text()).items():
        amiss = {x["seed"]: x["verdict"] for x in found["outcomes"] if x["verdict"] != "right"}
        note(**{mode: found["counts"] | {"amiss": amiss}}, first_seed=FIRST_SEED)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {"both": Task(measure, CORES)}


def table(rows: Rows) -> str:
    found = ((label, rows["both"].get(mode)) for mode, label in MODES.items())
    body = ([label, *(counts[name] for name in COLUMNS)] for label, counts in found if counts)
    return grid(["", *COLUMNS.values()], body)
