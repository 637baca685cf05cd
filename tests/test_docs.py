"""Runs each page's Python blocks in order. An `output` block holds what the block before it prints."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```output\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda p: p.name
)
def test_code_blocks_run(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    namespace = {"__name__": "docs"}
    for block in BLOCK.finditer(page.read_text()):
        source = tmp_path / f"block_{block.start()}.py"  # Tracers and compilers read source from files.
        source.write_text(block[1])
        exec(compile(block[1], source, "exec"), namespace)
        printed = capsys.readouterr().out
        if block[2] is not None:
            assert printed == block[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+\.\w+)(?:#[\w-]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_to_their_headings(page):
    links = re.findall(r"\]\(([\w./-]+\.md)?#([\w-]+)\)", page.read_text())
    assert [
        (to, anchor) for to, anchor in links if anchor not in anchors_of(page.parent / (to or page.name))
    ] == []


def test_the_api_page_is_current():
    subprocess.run([sys.executable, ROOT / "tools" / "write_api.py", "--check"], check=True)
