"""docs/ops.md lists the registry. `python -m tests.converters.test_op_list` rewrites the list."""

import re
import textwrap
from pathlib import Path

from trtcompile.converters.registry import CONVERTERS

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def current_page():
    names = sorted({op.overloadpacket.__name__ for op in CONVERTERS if op.namespace == "aten"})
    listing = textwrap.fill(", ".join(f"`{name}`" for name in names), 100)
    between_markers = r"(?<=<!-- ops -->\n).*(?=<!-- /ops -->)"
    page, found = re.subn(between_markers, listing + "\n", PAGE.read_text(), flags=re.DOTALL)
    assert found == 1
    return page


def test_the_list_is_current():
    assert PAGE.read_text() == current_page(), "Run: python -m tests.converters.test_op_list"


if __name__ == "__main__":
    PAGE.write_text(current_page())
