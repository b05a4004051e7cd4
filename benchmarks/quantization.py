"""Times the 8B Llama with each type of quantized weights, beside bfloat16."""

import argparse

from rig import comparison
from rig.peers import QUANTIZED
from rig.processes import Task
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import decoder

NAME, PLAIN = "llama-8b", "trtcompile-unchecked"
WORKLOADS = {NAME: decoder("8b", (PLAIN, *(f"trtcompile-{x}" for x in QUANTIZED)), prompt=512)}
GOALS = {("int4", "decode"): 1.6, ("fp8", "decode"): 1.4, ("fp8-activations", "prefill 512"): 1.2}


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return comparison.tasks(WORKLOADS, options)


def table(rows: Rows) -> str:
    """Rounding can take a deep random model far from eager, so a speed stands beside its error."""
    found = []
    for mode in QUANTIZED:
        row = rows[f"{NAME}/trtcompile-{mode}"]
        for label in WORKLOADS[NAME].calls:
            ours, plain = row[f"us {label}"], comparison.us(row.beside(f"{NAME}/{PLAIN}"), label)
            words, goal = "times as fast as bfloat16", GOALS.get((mode, label))
            found.append(Figure(f"{mode}, {label}: {words}", plain / ours, at_least=goal))
        limit = row.get("allowed_error")
        found.append(Figure(f"{mode}: error on random weights", row["error"], limit))
    return "\n\n".join(filter(None, [comparison.times(rows, WORKLOADS), figures(*found)]))
