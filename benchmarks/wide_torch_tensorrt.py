"""The wide suite's optima beside Torch-TensorRT, without the models that write to a cache."""

import argparse
import dataclasses

import wide
from rig import comparison, records
from rig.processes import Task
from rig.records import Rows
from wide import DEFAULT, TUNED

PEER = "torch-tensorrt-fixed"
SUITE = {
    name: dataclasses.replace(
        workload,
        peers=(DEFAULT, PEER),
        calls={label: x for label, x in workload.calls.items() if not workload.is_odd(label)},
    )
    for name, workload in wide.SUITE.items()
    if not name.startswith("llama")
}


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return comparison.tasks(SUITE, options)


def headline(rows: Rows) -> str:
    """The tuned ratios are the default's, times what tuning gained in the wide suite's run."""
    tuning = Rows(records.read(records.RESULTS / "wide.json"))
    default = wide.ratios(rows, SUITE, DEFAULT, PEER)
    gains = wide.ratios(tuning, SUITE, TUNED, DEFAULT)
    tuned = {title: ratio * gains[title] for title, ratio in default.items()}
    return wide.means("Torch-TensorRT", default, tuned)


def table(rows: Rows) -> str:
    return comparison.times(rows, SUITE)
