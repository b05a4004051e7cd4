"""Rewrites the marked regions of the README and the docs, and the chart, from the results.

A region lies between the lines `<!-- results: NAME -->` and `<!-- /results -->`. It gets
`table(rows)` of NAME.py, or with `NAME.PART` that function. It stays as it is while nothing that it
shows has been measured.
"""

import argparse
import importlib
import re
from pathlib import Path

from rig import records, tables

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REGION = re.compile(r"^(<!-- results: (\w+)(?:\.(\w+))? -->\n).*?^(<!-- /results -->)", re.M | re.S)


def rewritten(text: str, results: Path = records.RESULTS) -> str:
    def region(match: re.Match[str]) -> str:
        opening, name, part, closing = match.groups()
        rows = records.Rows(records.read(results / f"{name}.json"))
        render = getattr(importlib.import_module(name), part or "table")
        if not (table := render(rows)):
            return match[0]
        shown = [run for run in rows.runs if render(rows.without(run)) != table]
        return f"{opening}{table}\n\n{tables.provenance(shown)}\n{closing}"

    return REGION.sub(region, text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="results to add first, oldest first")
    for folder in parser.parse_args().folders:
        if not (paths := sorted(folder.glob("*.json"))):
            parser.error(f"{folder} holds no results")
        for path in paths:
            for run in records.read(path):
                records.add(records.RESULTS / path.name, run)
    for page in PAGES:
        if (text := rewritten(page.read_text())) != page.read_text():
            page.write_text(text)
            print("Rewrote", page)
    if runs := records.read(records.RESULTS / "latency.json"):
        from rig.chart import draw

        draw(records.Rows(runs), ROOT / "docs/latency.svg")


if __name__ == "__main__":
    main()
