"""Each way of installing works outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from support import unavailable

from onnxlab import examples

ROOT = Path(__file__).parent.parent

MAGIC = """
import onnxlab
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
shell.run_line_magic("load_ext", "onnxlab")
print(shell.run_line_magic("onnxdiff", "a.onnx b.onnx").comparison.verdict, onnxlab.__file__)
"""


def run(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, encoding="utf-8", **options)


def package_files(home):
    return {p.relative_to(home) for p in (home / "onnxlab").rglob("*") if p.is_file() and p.suffix != ".pyc"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A git URL and a wheel, from the working tree. The wheel is built from the sdist, so it tests both."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "onnxlab", folder / "onnxlab", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    if not shutil.which("git"):
        unavailable("git is not installed")
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=folder, check=True)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=folder, check=True)
    (wheel,) = folder.glob("dist/*.whl")
    return {"wheel": wheel, "git": f"git+{folder.as_uri()}"}


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_copy_runs_the_command_and_the_magic(sources, kind, tmp_path):
    site = tmp_path / "site"
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"
    run(*pip, "--target", site, sources[kind], check=True)
    assert package_files(site) == package_files(ROOT)  # the widget's JavaScript and py.typed too

    onnx.save(examples.yolo(), tmp_path / "a.onnx")
    onnx.save(examples.faulty(examples.yolo()), tmp_path / "b.onnx")
    paths = {"PYTHONPATH": str(site), "PYTHONUTF8": "1", "IPYTHONDIR": str(tmp_path / "ipython")}
    options = {"cwd": tmp_path, "env": os.environ | paths}
    command = run(shutil.which("onnxdiff", path=site / "bin"), "a.onnx", "b.onnx", **options)
    assert command.returncode == 1 and "Mismatch" in command.stdout, command.stderr
    magic = run(sys.executable, "-c", MAGIC, **options)
    assert f"mismatch {site}" in magic.stdout, magic.stderr
