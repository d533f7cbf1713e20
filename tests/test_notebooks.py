import re
import runpy
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
executed = runpy.run_path(str(ROOT / "scripts/refresh_notebooks.py"))["executed"]

VERDICTS = {
    "tour": ["Mismatch", "Mismatch", "Match", "Mismatch"],
    "minilm_drift": ["Mismatch", "Match"],
    "int4_decoder": ["Mismatch"],
    "pattern_to_rewrite": ["Mismatch", *["Match"] * 5],
}


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def verdicts(notebook):
    """The notebook's prose relies on these."""
    pages = (output.get("data", {}).get("text/html", "") for output in outputs(notebook))
    return [word for page in pages for word in re.findall("</span> (Match|Mismatch|Inconclusive)</b>", page)]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs(path, request):
    if "hf_hub_download" in path.read_text("utf-8"):
        request.getfixturevalue("minilm")
    if "transformers" in path.read_text("utf-8"):
        pytest.importorskip("transformers")
    assert verdicts(executed(path)) == VERDICTS[path.stem]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_stored_ready_to_read(path):
    notebook, text = nbformat.read(path, as_version=4), path.read_text("utf-8")
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert verdicts(notebook) == VERDICTS[path.stem] and "image/png" in text
    assert "widgets" not in notebook.metadata and len(text) < 1_000_000
    assert not any(each.output_type == "error" or each.get("name") == "stderr" for each in outputs(notebook))
    assert not re.search(r"(?<![\w/+])/(home|root|tmp|work|Users|var|usr)/|\b[A-Z]:\\\\", text)
