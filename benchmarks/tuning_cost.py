"""Times `tune=True` on all cores with its default budget, and again with what that has cached."""

import argparse
import functools
import json
from unittest import mock

from rig.measures import timed
from rig.processes import CORES, Task, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import TWO_PROFILES

from trtcompile.trials.tuning import bench


def measure(name: str) -> None:
    workload = TWO_PROFILES[name]
    model = workload.model()
    for label in ("first", "second"):
        with mock.patch.object(
            bench, "median_microseconds", wraps=bench.median_microseconds
        ) as spy:
            fast, seconds = timed(workload.first_results, model, tune=True)
        note(**{f"{label}_s": seconds, f"{label}_timings": spy.call_count})
        note(tuning=json.loads(fast.report.to_json())["tuning"])
        assert fast.report.tunings, "nothing was tuned"


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {name: Task(functools.partial(measure, name), CORES) for name in TWO_PROFILES}


def table(rows: Rows) -> str:
    found = []
    for name in TWO_PROFILES:
        row = rows[name]
        found += [
            Figure(f"{name}: seconds to the first results", row["first_s"], 180),
            Figure(f"{name}: timings taken", row["first_timings"]),
            Figure(f"{name}, a second time: seconds", row["second_s"]),
            Figure(f"{name}, a second time: timings taken", row["second_timings"], 0),
        ]
    return figures(*found)
