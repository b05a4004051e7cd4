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
    found = []
    for mode in QUANTIZED:
        row = rows[f"{NAME}/trtcompile-{mode}"]
        for label in WORKLOADS[NAME].calls:
            ours, plain = (comparison.us(x, label) for x in (row, row.beside(f"{NAME}/{PLAIN}")))
            words, goal = "times as fast as bfloat16", GOALS.get((mode, label))
            found.append(Figure(f"{mode}, {label}: {words}", plain / ours, at_least=goal))
        limit = round(row["allowed_error"], 3) if "error" in row else None
        found.append(Figure(f"{mode}: error against eager on its weights", row["error"], limit))
        size = row["plan_bytes"] / row["weight_bytes"]
        found.append(Figure(f"{mode}: plan / bfloat16 weights", size))
        held = row["gpu_bytes"] / row["plan_bytes"]
        found.append(Figure(f"{mode}: GPU memory besides cache and scratch / plan", held, 1.15))
    return "\n\n".join(filter(None, [comparison.times(rows, WORKLOADS), figures(*found)]))
