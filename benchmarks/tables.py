"""Prints the JSON results of latency.py as Markdown tables."""

import argparse
import json
import statistics
from pathlib import Path

#: The peer that trtcompile's ratios are taken against.
YARDSTICK = "inductor-best"

#: The cells of each row, by column.
Table = dict[str, dict[str, str]]


def tables(rows: list[dict]) -> str:
    latency: Table = {}
    builds: Table = {}
    plans: Table = {}
    for row in rows:
        name, peer = row["workload"], row["peer"]
        for label in row["us"] or row["calls"]:
            cell = row.get("status") or f"{row['us'][label]:,.0f}"
            latency.setdefault(_title(row, label), {})[peer] = cell
        if "build_s" in row:
            builds.setdefault(name, {})[peer] = f"{row['build_s']:.1f}"
        if "plan_bytes" in row:
            plans.setdefault(name, {})[peer] = f"{row['plan_bytes'] / row['weight_bytes']:.2f}"
    titled = {
        "Latency, µs": latency,
        f"Latency / {YARDSTICK}": ratios(rows),
        "Build, s": builds,
        "Plan / weights": plans,
    }
    causes = [f"{row['workload']}, {row['peer']}: {row['cause']}" for row in rows if "cause" in row]
    return "\n\n".join([*(_markdown(*pair) for pair in titled.items() if pair[1]), *causes])


def ratios(rows: list[dict]) -> Table:
    """The mean covers the calls at an optimum, and says how many of them gave a ratio."""
    theirs = {
        _title(row, label): row["us"].get(label)
        for row in rows
        if row["peer"] == YARDSTICK
        for label in row["calls"]
    }
    table: Table = {}
    counted: dict[str, list[float | None]] = {}
    for row in (row for row in rows if row["peer"].startswith("trtcompile")):
        for label in (label for label in row["calls"] if _title(row, label) in theirs):
            ours, yardstick = row["us"].get(label), theirs[_title(row, label)]
            ratio = ours and yardstick and ours / yardstick
            table.setdefault(_title(row, label), {})[row["peer"]] = f"{ratio:.2f}" if ratio else ""
            if label not in row["off_optimum"]:
                counted.setdefault(row["peer"], []).append(ratio)
    for peer, found in counted.items():
        if known := [ratio for ratio in found if ratio]:
            mean = f"{statistics.geometric_mean(known):.2f} over {len(known)} of {len(found)}"
            table.setdefault("Geometric mean", {})[peer] = mean
    return table


def _title(row: dict, label: str) -> str:
    suffix = ", off the optimum" if label in row["off_optimum"] else ""
    return f"{row['workload']} {label}".strip() + suffix


def _markdown(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for cells in table.values() for column in cells))
    body = [[name, *(cells.get(peer, "") for peer in columns)] for name, cells in table.items()]
    grid = [[title, *columns], ["---"] * (len(columns) + 1), *body]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in grid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    for path in parser.parse_args().results:  # apart, since only ratios within one run hold
        run = json.loads(path.read_text())
        print(f"On {run['gpu']}:", tables(run["results"]), sep="\n\n", end="\n\n")


if __name__ == "__main__":
    main()
