"""The command as git's external diff, set up as the docs say, in a real repository."""

import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse, unavailable

from onnxlab import examples
from onnxlab.cli.command import main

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


def from_git(old, new, *more):
    return ["m.onnx", str(old), "1" * 40, "100644", str(new), "0" * 40, "100644", *more]


@pytest.fixture
def versions(tmp_path):
    for op in ("Neg", "Abs"):
        onnx.save(parse(MODEL.format(op)), tmp_path / f"{op}.onnx")
    return tmp_path / "Neg.onnx", tmp_path / "Abs.onnx"


@pytest.mark.parametrize("more", [["new.onnx"], ["new.onnx", "similarity index 90%\n"]])
def test_a_second_path_is_read_with_or_without_a_header(more, versions, capsys):
    assert main(["--no-run", *from_git(*versions, *more)]) == 0
    shown = capsys.readouterr().out
    assert "m.onnx → new.onnx" in shown and "Neg → Abs" in shown


@pytest.mark.parametrize(
    ("form", "for_git"), [([], True), (["--json"], True), (["--markdown"], True), ([], False)]
)
def test_a_closed_pipe_stops_no_git_and_is_no_mismatch(form, for_git, versions):
    reader, writer = os.pipe()
    os.close(reader)
    models = from_git(*versions) if for_git else versions
    script = "import sys; from onnxlab.cli.command import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "--no-run", *form, *models]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0 if for_git else 2, b"")


@pytest.mark.parametrize("flags", [["--no-run"], ["--detail=1", "--profile", "--layers"]])
@pytest.mark.parametrize("in_work_tree", [False, True])
@pytest.mark.parametrize("op", ["Neg", "Abs"])
def test_weights_that_git_does_not_hand_over_are_neither_a_fault_nor_a_change(
    op, in_work_tree, flags, tmp_path, capsys
):
    for name, last in (("old", "Neg"), ("new", op)):
        model = parse(f"g (float[2000] x) => (float[2000] y) {{ t = Mul(x, w) u = Add(t, c) y = {last}(u) }}")
        for weight, size in (("w", 2000), ("c", 1)):
            model.graph.initializer.append(numpy_helper.from_array(np.ones(size, np.float32), weight))
        (tmp_path / name).mkdir()
        onnx.save(
            model, tmp_path / name / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
        )
        if name == "old" or not in_work_tree:
            (tmp_path / name / "m.data").unlink()
    assert main([*flags, *from_git(tmp_path / "old/m.onnx", tmp_path / "new/m.onnx")]) == 0
    shown, complaints = capsys.readouterr()
    assert "Not compared: the values of 2 weights" in shown and not complaints
    assert ("Neg → Abs" if op == "Abs" else "Same structure") in shown
    assert not any(word in shown for word in ("reweighted", "checker", "Identical", "Match", "unread"))


@pytest.mark.parametrize("change", [examples.quantized, examples.float16])
def test_a_rebuilt_model_is_diffed_without_its_data_file(change, tmp_path, capsys):
    for name, model in (("old", examples.yolo()), ("new", change(examples.yolo()))):
        onnx.save(model, tmp_path / name, save_as_external_data=True, location="data")
        (tmp_path / "data").unlink()
    assert main(["--detail=1", *from_git(tmp_path / "old", tmp_path / "new")]) == 0
    shown = capsys.readouterr().out
    assert "Difference detected" in shown and "Not compared: the values" in shown and "checker" not in shown
