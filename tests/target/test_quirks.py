"""Each bug's workaround is still needed, and applies where it should.

`python -m tests.target.test_quirks` rewrites the table in docs/quirks.md.
"""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trtcompile import TrtCompileError
from trtcompile.target.quirks import Quirk
from trtcompile.target.selection import RTX, STANDARD, Library
from trtcompile.target.target import IGNORE_VARIABLE, Target

TESTS = Path(__file__).parents[1]
PAGE = TESTS.parent / "docs" / "quirks.md"
REPRODUCIBLE = [q for q in Quirk if q.value.reproducer and not q.value.unreproduced]


def target(library=RTX, version="1.6.1", gpu=None):
    here = Target.for_building(torch.device("cpu"), ())
    return dataclasses.replace(here, library=Library(library, version), gpu=gpu)


def of_kind(kind):
    return {quirk for quirk in Quirk if quirk.value.kind == kind}


@pytest.mark.gpu
@pytest.mark.parametrize("quirk", REPRODUCIBLE, ids=lambda quirk: quirk.name)
def test_without_its_workaround_the_reproducer_fails(quirk):
    """The suite runs each reproducer with its workaround. If this fails, the bug may be gone."""
    if not Target.for_running(torch.device("cuda")).has(quirk):
        pytest.skip("this library or GPU does not have it")
    line = [sys.executable, "-m", "pytest", "-xq", TESTS / quirk.value.reproducer]
    done = subprocess.run(
        line, env=os.environ | {IGNORE_VARIABLE: quirk.name}, capture_output=True, text=True
    )
    print(done.stdout[-3000:], done.stderr[-1000:])
    crashed = done.returncode < 0
    assert crashed or done.returncode == pytest.ExitCode.TESTS_FAILED


def test_every_bug_names_a_test():
    for quirk in of_kind("bug"):
        file, name = quirk.value.reproducer.split("::")
        assert f"def {name}(" in (TESTS / file).read_text(), quirk


def test_an_unknown_version_keeps_every_workaround():
    assert all(map(target(version="9.9").has, Quirk))


def test_standard_tensorrt_gets_no_workaround_for_speed():
    kept = set(filter(target(STANDARD, "11.0").has, Quirk))
    assert not kept & of_kind("speed") and of_kind("bug") - kept == {Quirk.TF32_ROUNDING}


def test_only_an_engine_for_one_older_gpu_goes_without_the_race_guard():
    gpus = [None, (9, 0), (12, 0), (8, 9)]
    assert [target(gpu=gpu).has(Quirk.FUSED_OPERAND_RACE) for gpu in gpus] == [1, 1, 1, 0]


def test_workarounds_are_turned_off_by_name(monkeypatch):
    monkeypatch.setenv(IGNORE_VARIABLE, "linear_resize, SLOW_STEM")
    assert {q for q in Quirk if not target().has(q)} == {Quirk.LINEAR_RESIZE, Quirk.SLOW_STEM}
    monkeypatch.setenv(IGNORE_VARIABLE, "resize")
    with pytest.raises(TrtCompileError, match="RESIZE, which is no quirk"):
        target()


def current_page():
    lines = []
    for kind, title in {"bug": "Bugs", "limit": "Limits", "speed": "Speed and size"}.items():
        columns = [
            "Quirk",
            "TensorRT",
            "trtcompile",
            "Applies to",
            *["Reproducer"] * (kind == "bug"),
        ]
        rows = [columns, ["---"] * len(columns)]
        for quirk in (quirk for quirk in Quirk if quirk.value.kind == kind):
            record = quirk.value
            where = "Both libraries" if record.libraries[1:] else record.libraries[0]
            if any(record.oldest_gpu):
                where += ", from compute capability {}.{}".format(*record.oldest_gpu)
            test = f"`{record.reproducer}`. {record.unreproduced}".removesuffix(". ")
            rows.append([f"`{quirk.name}`", record.symptom, record.workaround, where, test])
        lines += [f"## {title}", "", *(f"| {' | '.join(r[: len(columns)])} |" for r in rows), ""]
    text = PAGE.read_text()
    return text[: re.search("^## Bugs", text, re.MULTILINE).start()] + "\n".join(lines)


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "Run: python -m tests.target.test_quirks"


if __name__ == "__main__":
    PAGE.write_text(current_page())
