"""The command as git's external diff, set up as the docs say, in a real repository."""

import os
import shlex
import shutil
import subprocess
import sys

import onnx
import pytest
from support import parse, unavailable

MODEL = "g (float[4] x) => (float[4] y) {{ t = Exp(x) y = {}(t) }}"


@pytest.mark.parametrize("lfs", [False, True], ids=["plain", "lfs"])
def test_git_shows_a_changed_an_added_and_a_broken_model(lfs, tmp_path):
    if not shutil.which("git-lfs" if lfs else "git"):
        unavailable("git or git-lfs is not on the PATH")
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_LFS_SKIP_SMUDGE": "1"}

    def git(line):
        command = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *shlex.split(line)]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout

    git("init")
    if lfs:
        git("lfs install --local")
    (tmp_path / ".gitattributes").write_text(f"*.onnx {'filter=lfs merge=lfs ' * lfs}diff=onnx -text\n")
    git(f"config diff.onnx.command '\"{sys.executable}\" -m onnxlab.cli.command --no-run'")
    onnx.save(parse(MODEL.format("Neg")), tmp_path / "-my model.onnx")
    git("add .")
    git("commit -m one")
    onnx.save(parse(MODEL.format("Abs")), tmp_path / "-my model.onnx")
    (tmp_path / "broken.onnx").write_text("no model")
    onnx.save(parse(MODEL.format("Sin")), tmp_path / "new.onnx")
    git("add .")
    git("commit -m two")
    shown = git("diff HEAD~ HEAD").decode()
    for part in ("onnxdiff: -my model.onnx", "Neg → Abs", "Not compared: broken.onnx", "Added: new.onnx"):
        assert part in shown
