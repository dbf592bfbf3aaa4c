"""The code on the manual's pages."""

import re

from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text())


def check_prints(code, output):
    """That `output` is what the comments in `code` say. In those, `<number>` stands for any."""
    expected = re.findall(r"# prints: (.*)", code)
    assert expected
    lines = output.splitlines()
    if "<number>" in code:
        lines = [re.sub(r"\d+", "<number>", line) for line in lines]
    assert lines == expected
