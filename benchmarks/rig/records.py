"""The JSON file of a benchmark: a list of runs, each with its set-up and a row for each task."""

import json
import math
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).parents[1] / "results"

#: "setup" holds the commit, the card and the versions, and "rows" what each task noted.
Run = dict[str, Any]


class Row(dict[str, Any]):
    """A figure that was not measured is NaN, and so is all that is computed from it."""

    def __init__(self, run: Run, key: str) -> None:
        super().__init__(run["rows"].get(key, {}))
        self.run = run

    def __missing__(self, name: str) -> float:
        return math.nan

    def beside(self, key: str) -> "Row":
        """Another row of the same run. Cards differ too much for a ratio across runs."""
        return Row(self.run, key)


class Rows(dict[str, Row]):
    """The latest row of each task. One that timed out before its first figure replaces none."""

    def __init__(self, runs: list[Run]) -> None:
        for run in runs:
            for key, row in run["rows"].items():
                if key not in self or row != {"failure": "timed out"}:
                    self[key] = Row(run, key)
        self.runs = [run for run in runs if any(row.run is run for row in self.values())]

    def __missing__(self, key: str) -> Row:
        return Row({"rows": {}}, key)

    def without(self, run: Run) -> "Rows":
        rest = Rows([])
        rest.update((key, row) for key, row in self.items() if row.run is not run)
        return rest


def read(path: Path) -> list[Run]:
    return json.loads(path.read_text()) if path.exists() else []


def add(path: Path, new: Run) -> None:
    """It continues a run with the same set-up. A run is dropped once all its rows are replaced."""
    runs = read(path)
    earlier = next((run["rows"] for run in runs if run["setup"] == new["setup"]), {})
    others = [run for run in runs if run["setup"] != new["setup"]]
    runs = Rows([*others, new | {"rows": earlier | new["rows"]}]).runs
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text(json.dumps(runs, indent=1) + "\n")
    partial.replace(path)
