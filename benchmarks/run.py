"""Runs benchmarks side by side, and adds each figure to NAME.json as soon as it is measured."""

import argparse
import fnmatch
import functools
import importlib
import importlib.metadata
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from rig import processes, records, tables
from rig.processes import Task
from rig.workloads import LAYERS_VARIABLE

from trtcompile.options import Options
from trtcompile.runtime.executors import cpp
from trtcompile.target.library import library

FOLDER = Path(__file__).parent
#: Each of these files has `tasks(options)`, and `table(rows)` for what those have noted.
NAMES = sorted({x.stem for x in FOLDER.glob("*.py")} - {"run", "publish", "layers"})


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Benchmarks: {', '.join(NAMES)}")
    add = parser.add_argument
    add("tasks", nargs="+", help="a benchmark, or some of its tasks, as in 'wide/*/eager'")
    add("--skip", nargs="+", default=[], metavar="PATTERN", help="leave these tasks out")
    add("--list", action="store_true", help="only name the tasks")
    add("--resume", action="store_true", help="skip what has passed at this commit on this card")
    add("--seconds", type=float, default=math.inf, help="stop after this long")
    add("--results", type=Path, default=records.RESULTS, help="the folder to write to")
    add("--commit", default=os.environ.get("BENCHMARK_COMMIT"), help="where git cannot tell")
    add("--layers", type=int, help="cut each transformer to this depth")
    add("--tuning-budget", type=float, default=Options.tuning_budget, help="for each tuned peer")
    add("--caches", help="a folder that keeps what the tuned peers share, for --resume")
    add("--dryrun", action="store_true", help="have model_sweep partition, and build no engine")
    return parser


def tasks_of(name: str, options: argparse.Namespace) -> dict[str, Task]:
    found = importlib.import_module(name).tasks(options)
    return {f"{name}/{key}": task for key, task in found.items()}


def find(options: argparse.Namespace, key: str) -> Task:
    return tasks_of(key.partition("/")[0], options)[key]


def selected(options: argparse.Namespace) -> dict[str, Task]:
    def matches(key: str, pattern: str) -> bool:
        return fnmatch.fnmatchcase(key, pattern) or fnmatch.fnmatchcase(key, f"{pattern}/*")

    found = {}
    for pattern in options.tasks:
        if (name := pattern.partition("/")[0]) not in NAMES:
            sys.exit(f"There is no benchmark {name!r}. Choose from {', '.join(NAMES)}.")
        if not (more := {k: x for k, x in tasks_of(name, options).items() if matches(k, pattern)}):
            sys.exit(f"No task matches {pattern!r}. `run.py {name} --list` names them.")
        found |= more
    return {k: x for k, x in found.items() if not any(matches(k, p) for p in options.skip)}


def commit() -> str:
    try:
        line = ["git", "-C", FOLDER, "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(line, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        sys.exit("This is no git checkout. Name the commit with --commit or BENCHMARK_COMMIT.")


def setup(options: argparse.Namespace) -> dict[str, Any]:
    """The card's id tells two cards of one name apart, since their speeds differ."""
    card = torch.cuda.get_device_properties(0) if torch.cuda.is_available() else None
    tensorrt, version = str(library()).rsplit(" ", 1)
    versions = {name: importlib.metadata.version(name) for name in ("timm", "transformers")}
    return {
        "commit": options.commit or commit(),
        "card": card and card.name,
        "card_id": card and str(card.uuid)[:8],
        "cores": processes.CORES,
        "runtime": card and ("python" if cpp.why_unusable() else "cpp"),
        "versions": {tensorrt: version, "torch": str(torch.__version__)} | versions,
        "layers": options.layers,
    }


def free_gigabytes(tasks: dict[str, Task]) -> float:
    if torch.cuda.is_available():
        return torch.cuda.mem_get_info()[0] / 1e9 - 4
    if needy := [key for key, task in tasks.items() if task.gigabytes]:
        sys.exit(f"{needy[0]} needs a GPU.")
    return 0


def main() -> None:
    start, options = time.monotonic(), parser().parse_args()
    os.environ[LAYERS_VARIABLE] = str(options.layers or "")
    caches = tempfile.TemporaryDirectory()
    options.caches = options.caches or caches.name
    tasks = selected(options)
    if options.list:
        print(*tasks, sep="\n")
        return
    gigabytes, ours = free_gigabytes(tasks), setup(options)
    print(ours, flush=True)
    paths = {name: options.results / f"{name}.json" for name in (k.split("/")[0] for k in tasks)}
    for name, path in paths.items() if options.resume else ():
        for run in (run for run in records.read(path) if run["setup"] == ours):
            for key in (key for key, row in run["rows"].items() if "failure" not in row):
                tasks.pop(f"{name}/{key}", None)

    rows: dict[str, dict[str, Any]] = {}
    left, finder = options.seconds - (time.monotonic() - start), functools.partial(find, options)
    for key, noted, has_ended in processes.run(tasks, finder, gigabytes, left):
        name, _, task = key.partition("/")
        row = rows[key] = rows.get(key, {}) | noted
        if noted or has_ended:
            unfinished = {} if has_ended else {"failure": "timed out"}  # stands if this is killed
            records.add(paths[name], {"setup": ours, "rows": {task: row | unfinished}})
        if has_ended:
            outcome = row.get("failure", "done")
            print(f"{time.monotonic() - start:4.0f} s  {key}: {outcome}", flush=True)

    for name, path in paths.items():
        found = records.Rows(records.read(path))
        table = importlib.import_module(name).table(found)
        print(f"\n## {name}", table, tables.provenance(found.runs), sep="\n\n")
    if missing := [key for key in tasks if key not in rows or "failure" in rows[key]]:
        sys.exit(f"\nFailed, or had no time: {', '.join(missing)}")


if __name__ == "__main__":
    main()
