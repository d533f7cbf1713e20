"""Run the notebooks, all or those named, and store their outputs without widget state."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def executed(path: Path) -> nbformat.NotebookNode:
    """The notebook after a run in an empty folder. With widget state, an export would need a CDN."""
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        settings = {"store_widget_state": False, "record_timing": False, "coalesce_streams": True}
        NotebookClient(notebook, timeout=900, **settings).execute(cwd=folder)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_progress(output)]
    return notebook


def _is_progress(output: nbformat.NotebookNode) -> bool:
    """A line that rewrote itself, and was blank in the end."""
    return output.output_type == "stream" and not output.text.rstrip("\r").rpartition("\r")[2].strip()


if __name__ == "__main__":
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # The notebooks start runtimes of their own.
    for path in map(Path, sys.argv[1:] or sorted(NOTEBOOKS.glob("*.ipynb"))):
        nbformat.write(executed(path), path)
        print(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB")
