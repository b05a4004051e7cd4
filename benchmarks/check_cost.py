"""Times from `compile` to a first result on each profile, with checking and without.

Each case runs with empty caches, and then in a new process with the ones that this left.
"""

import argparse
import functools

from rig.measures import synchronize, timed
from rig.processes import Task, in_new_process, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import TWO_PROFILES

MODES = {"checked": None, "unchecked": False}


def first_results(name: str, verify: bool | None, label: str) -> None:
    workload = TWO_PROFILES[name]
    model = workload.model()
    synchronize()
    fast, seconds = timed(workload.first_results, model, verify=verify)
    note(**{label: seconds}, repairs=len(fast.report.repairs))
    assert all(bool(x.checked_on) == (verify is None) for x in fast.report.engines)


def measure(name: str, verify: bool | None) -> None:
    for label in ("cold", "cached"):
        in_new_process(first_results, name, verify, label)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {
        f"{name}/{mode}": Task(functools.partial(measure, name, verify), cores=2)
        for name in TWO_PROFILES
        for mode, verify in MODES.items()
    }


def table(rows: Rows) -> str:
    found = []
    for name in TWO_PROFILES:
        checked = rows[f"{name}/checked"]
        for label, words, goal in (("cold", "empty caches", 1.5), ("cached", "cache hit", 1)):
            ratio = checked[label] / checked.beside(f"{name}/unchecked")[label]
            found.append(Figure(f"{name}, {words}: checked / unchecked", ratio, goal))
    return figures(*found)
