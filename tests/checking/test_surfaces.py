"""The check from the command, the magic and a test."""

import json

import onnx
import pytest
from support import parse
from widgets.handling import ipython

from onnxlab.cli.command import main
from onnxlab.testing import assert_consistent

SOUND = parse("g (float[batch,4] x) => (float[batch,4] y) { y = Softmax(x) }")
MIXING = parse('g (float[batch,4] x) => (float[batch,4] y) { ["<b>mix"] y = Softmax<axis = 0>(x) }')


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(SOUND, "sound.onnx")
    onnx.save(MIXING, "mixing.onnx")


def test_the_command(capsys, tmp_path):
    assert main(["sound.onnx", "--optimization", "all", "--markdown"]) == 0
    assert "Nothing fails" in capsys.readouterr().out
    assert main(["mixing.onnx", "--json", "--html", "report.html"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert not printed["passes"] and printed["findings"][1]["node"] == "<b>mix"
    assert "&lt;b&gt;mix" in (tmp_path / "report.html").read_text("utf-8")
    assert main(["nowhere.onnx"]) == 2


def test_a_click_on_a_finding_opens_its_comparison():
    with ipython() as shell:
        shell.run_line_magic("load_ext", "onnxlab")
        shell.user_ns["model"] = MIXING
        view = shell.run_line_magic("onnxdiff", "$model --seed 3")
        assert view.explorer is None and "Fails batch" in view.snapshot()
        for row, name in ((1, "batch"), (5, "optimizers")):
            view._table._receive({"row": row})
            assert view.explorer.comparison is view.check[name]
        view._table._receive({"row": 2})
        assert view.explorer is None and "No input is a padding mask" in view._about_row.value
        assert "onnxlab.check(model, seed=3)" in view.snapshot() and "<b>mix" not in view.snapshot()
        view.close()


def test_the_assertion():
    assert assert_consistent(SOUND, properties="batch")["batch"]
    with pytest.raises(AssertionError, match=r"batch \(fails\).*<b>mix"):
        assert_consistent(MIXING, properties="batch")
