"""Times from `compile` to a first result on each profile, with checking and without.

Each case runs with empty caches, and then in new processes with the ones that this left.
"""

import argparse
import functools

from rig.measures import synchronize, timed
from rig.processes import Task, in_new_process, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import TWO_PROFILES

MODES = {"checked": None, "unchecked": False}
#: A run on a cache hit takes only seconds, so noise matters, and the fastest of these counts.
CACHED = ("cached", "cached 2", "cached 3")


def first_results(name: str, verify: bool | None, label: str) -> None:
    workload = TWO_PROFILES[name]
    model = workload.model()
    synchronize()
    fast, seconds = timed(workload.first_results, model, verify=verify)
    note(**{label: seconds}, repairs=len(fast.report.repairs))
    assert all(bool(x.checked_on) == (verify is None) for x in fast.report.engines)


def measure(name: str, verify: bool | None) -> None:
    for label in ("cold", *CACHED):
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
        pair = (checked := rows[f"{name}/checked"]), checked.beside(f"{name}/unchecked")
        for labels, words, goal in ((["cold"], "empty caches", 1.5), (CACHED, "cache hit", 1)):
            ours, plain = (min(row[label] for label in labels) for row in pair)
            found.append(Figure(f"{name}, {words}: checked / unchecked", ours / plain, goal))
    return figures(*found)
