"""Every Python block of the README and the manual runs. A page's blocks share their names."""

import dataclasses
import logging
import os
import re
import warnings
from pathlib import Path

import pytest
import torch

import trtcompile
from trtcompile.converters.registry import CONVERTERS
from trtcompile.options import Options

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^(<!-- (?P<needs>\w+) -->\n)?```python\n(?P<code>.*?)^```", re.M | re.S)
AVAILABLE = {"gpu": torch.cuda.is_available(), "download": not os.environ.get("HF_HUB_OFFLINE")}
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def _sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    converters, logger = dict(CONVERTERS), logging.getLogger("trtcompile")
    level = logger.level
    yield
    CONVERTERS.clear()
    CONVERTERS.update(converters)
    logger.setLevel(level)
    torch.compiler.reset()


@pytest.mark.usefixtures("_sandbox")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_the_blocks_of_a_page_run(page):
    if page.stem == "executorch":
        pytest.importorskip("executorch")
    text, namespace = page.read_text(), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python")
    with warnings.catch_warnings():
        warnings.simplefilter("error", trtcompile.TrtCompileWarning)  # such as a failed build
        for block in blocks:
            padding = "\n" * text.count("\n", 0, block.start("code"))  # for the page's line numbers
            code = compile(padding + block["code"], str(page), "exec")
            if AVAILABLE.get(block["needs"], True):
                exec(code, namespace)


def test_the_api_page_has_every_public_name_and_option():
    text = (ROOT / "docs/api.md").read_text()
    names = [*trtcompile.__all__, *(field.name for field in dataclasses.fields(Options))]
    assert [name for name in names if not re.search(rf"`@?{name}\b", text)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_leads_to_every_page():
    links = [
        (page, (page.parent / path).resolve() if path else page, anchor)
        for page in PAGES
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    assert [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []
    assert {target for page, target, _ in links if page == PAGES[0]} >= set(PAGES[1:])
