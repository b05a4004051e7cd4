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

#: Seeds that have led to a workaround no longer test the compiler, so move on after each.
FIRST_SEED, MODELS = 10000, 300
#: A model counts as hung after this long. One with a fault can take minutes to repair.
PATIENCE = 900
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


def measure(mode: str) -> None:
    path = Path(tempfile.mkdtemp(), "fuzz.json")
    settings = {"first": FIRST_SEED, "models": MODELS, "jobs": CORES, "patience": PATIENCE}
    # The fuzzer stops in time to write its counts. Its clock starts only after its imports.
    settings |= {"seconds": seconds_left() - 45, "json": path}
    line = [sys.executable, "-m", "tests.fuzz", *(f"--{k}={x}" for k, x in settings.items())]
    subprocess.run(line + ["--no-verify"] * (mode == "unchecked"), cwd=Path(__file__).parents[1])
    found = json.loads(path.read_text())[mode]
    amiss = {x["seed"]: x["verdict"] for x in found["outcomes"] if x["verdict"] != "right"}
    slowest = max((x["seconds"] for x in found["outcomes"]), default=0)
    note(**found["counts"], amiss=amiss, slowest_s=slowest, first_seed=FIRST_SEED)
    assert not found["counts"]["unfinished"], "the time ran out"  # so that --resume repeats it


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {mode: Task(functools.partial(measure, mode), CORES) for mode in MODES}


def table(rows: Rows) -> str:
    body = ([label, *(rows[mode][name] for name in COLUMNS)] for mode, label in MODES.items())
    return grid(["", *COLUMNS.values()], body)
