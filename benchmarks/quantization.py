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
    speeds = [
        Figure(
            f"{mode}, {label}: times as fast as bfloat16",
            1 / comparison.ratio(rows, NAME, label, f"trtcompile-{mode}", PLAIN),
            at_least=GOALS.get((mode, label)),
        )
        for mode in QUANTIZED
        for label in WORKLOADS[NAME].calls
    ]
    return "\n\n".join(filter(None, [comparison.times(rows, WORKLOADS), figures(*speeds)]))
