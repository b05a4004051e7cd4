"""docs/ops.md lists what is so. `python -m tests.converters.test_op_list` rewrites its lists."""

import re
import sys
import textwrap
from pathlib import Path

from trtcompile.converters.registry import CONVERTERS

TESTS = Path(__file__).parents[1]
PAGE = TESTS.parent / "docs" / "ops.md"


def converted():
    names = sorted({op.overloadpacket.__name__ for op in CONVERTERS if op.namespace == "aten"})
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 100)


def fallbacks():
    """Without what differs between releases of torch, so that the page is the same on each."""
    from opinfo_exceptions import FALLS_BACK, INTEGERS_FALL_BACK

    rows = ["| Because | Entries |", "| --- | --- |"]
    for reason, names in (FALLS_BACK.by_reason | INTEGERS_FALL_BACK.by_reason).items():
        if not reason.startswith("torch has"):
            listed = ", ".join(f"`{name}`" for name in names.split())
            rows.append(f"| {reason[0].upper()}{reason[1:]} | {listed} |")
    return "\n".join(rows)


def current_page():
    page = PAGE.read_text()
    for marker, text in (("ops", converted()), ("fallbacks", fallbacks())):
        between_markers = rf"(?<=<!-- {marker} -->\n).*(?=<!-- /{marker} -->)"
        page, found = re.subn(between_markers, text + "\n", page, flags=re.DOTALL)
        assert found == 1
    return page


def test_the_lists_are_current():
    assert PAGE.read_text() == current_page(), "Run: python -m tests.converters.test_op_list"


if __name__ == "__main__":
    sys.path.append(str(TESTS))  # as pytest does
    PAGE.write_text(current_page())
