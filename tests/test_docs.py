"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text("utf-8")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLE.search(text(page))], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path, monkeypatch):
    for optional in re.findall(r"^(?:import|from) (torch|skl2onnx|distributed)\b", text(page), re.MULTILINE):
        pytest.importorskip(optional)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for sample in SAMPLE.finditer(text(page)):
        lines_before = "\n" * text(page).count(
            "\n", 0, sample.start(1)
        )  # so that a traceback has the page's line
        exec(compile(lines_before + sample[1], page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)", re.sub(r"`.*?`", "", text(page))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
