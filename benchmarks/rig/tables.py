"""Markdown for the docs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rig.records import Run


class Figure(NamedTuple):
    label: str
    value: float
    #: The goal, if it has one.
    at_most: float | None = None
    at_least: float | None = None


def number(value: float) -> str:
    """Three digits or more, and nothing for a figure that was not measured."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:#.3g}"


def grid(header: Sequence[str], body: Iterable[Sequence[Any]]) -> str:
    """A row with nothing after its label is left out, and so is a table with no row."""
    cells = ([x if isinstance(x, str) else number(x) for x in row] for row in body)
    if not (filled := [row for row in cells if any(row[1:])]):
        return ""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *filled))


def figures(*found: Figure) -> str:
    def cells(label: str, value: float, most: float | None, least: float | None) -> list[str]:
        goal = ""
        if most is not None:
            goal = f"at most {most:g}" + ": **missed**" * (value > most)
        elif least is not None:
            goal = f"at least {least:g}" + ": **missed**" * (value < least)
        return [label, number(value) or "not measured", goal]

    if all(math.isnan(figure.value) for figure in found):
        return ""
    return grid(["", "Measured", "Goal"], (cells(*figure) for figure in found))


def worst(values: Iterable[float]) -> float:
    """The greatest of those that were measured."""
    return max((x for x in values if not math.isnan(x)), default=math.nan)


def provenance(runs: Iterable[Run]) -> str:
    lines = []
    for setup in (run["setup"] for run in runs):
        versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
        cut = f" Transformers were cut to {setup['layers']} layers." if setup.get("layers") else ""
        card = f"on an {setup['card']}" if setup["card"] else "without a GPU"
        card += " and the Python runtime" * (setup.get("runtime") == "python")
        lines.append(f"Measured at commit {setup['commit']} {card}, with {versions}.{cut}")
    return "\n".join(dict.fromkeys(lines))
