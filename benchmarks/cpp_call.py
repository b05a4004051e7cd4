"""Times BERT-base through `trtcompile::Model` in C++, beside the bare engine of the same plan.

It runs the example `call_cost`, which docs/cpp.md builds. CALL_COST may name another place for it.
"""

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path

from rig.processes import Task, alone, note
from rig.records import Rows
from rig.tables import Figure, figures
from rig.workloads import TWO_PROFILES

import trtcompile

BUILT = Path(__file__).parents[1] / "build/example/call_cost"


def measure() -> None:
    import tensorrt_rtx_libs

    program = Path(os.environ.get("CALL_COST", BUILT)).resolve(strict=True)
    workload, folder = TWO_PROFILES["bert"], Path(tempfile.mkdtemp())
    fast = trtcompile.compile(workload.model(), workload.calls["1x128"]())
    trtcompile.save(fast, model := folder / "model.trtc")
    (engine := folder / "bare.engine").write_bytes(fast.engines[0].plan)
    paths = [*tensorrt_rtx_libs.__path__, os.environ.get("LD_LIBRARY_PATH", "")]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}
    with alone():
        output = subprocess.check_output([program, model, engine], env=environment, text=True)
    whole, bare = map(float, re.findall(r"(\S+) us", output))
    note(model_us=whole, bare_us=bare)


def tasks(options: argparse.Namespace) -> dict[str, Task]:
    return {"bert": Task(measure)}


def table(rows: Rows) -> str:
    whole, bare = rows["bert"]["model_us"], rows["bert"]["bare_us"]
    return figures(
        Figure("The model, µs", whole),
        Figure("Its bare engine, µs", bare),
        Figure("The model less 10 µs / the bare engine", (whole - 10) / bare, 1.03),
    )
