import onnx
import pytest
from support import parse
from widgets.handling import click_node, control, of_type, picture, rows, send, text

import onnxlab
from onnxlab import OptionError, PatternLab, RewriteError, examples
from onnxlab.patterns.starters import STARTERS
from onnxlab.widgets.common.picture import Picture
from onnxlab.widgets.common.table import Table

MODEL = parse(
    "g (float[n, 4] x) => (float[n, 4] y) "
    "{ s = Sigmoid(x) m = Mul(x, s) t = Sigmoid(m) u = Mul(m, t) y = Neg(u) }"
)
SILU = "s = Sigmoid(x)\ny = Mul(x, s)"
TO_RELU = f"{SILU}\n=>\ny = Relu(x)"


def ops(lab):
    return [node.op_type for node in lab.graph.nodes]


@pytest.mark.parametrize("synchronous", [True, False])
def test_typing_matches_again(synchronous):
    lab = PatternLab(MODEL, synchronous=synchronous)
    assert lab.matches is None and "Sigmoid" in picture(lab).value
    for end in range(1, len(SILU) + 1):
        control(lab, "pattern").value = SILU[:end]
    assert len(lab.matches) == 2 and "2 matches" in text(lab) and "rror" not in text(lab)
    send(of_type(lab, Table)[0], row=1)
    assert picture(lab).caption == "Match 1" and "Neg" in picture(lab).value


def test_a_syntax_error_leaves_the_last_good_result():
    lab = PatternLab(MODEL, TO_RELU)
    lab.text = "s = Sigmoid(x"
    assert "line 1, column" in text(lab) and "2 matches" in text(lab) and len(lab.matches) == 2
    assert control(lab, "Apply").disabled
    with pytest.raises(onnxlab.PatternError):
        lab.apply()
    lab.text = SILU
    assert "column" not in text(lab)


def test_no_match_shows_counts_and_near_misses(recwarn):
    lab = PatternLab(MODEL, "s = Sigmoid(x)\ny = Mull(x, s)")
    for expected in ("0 matches", "2 s = Sigmoid(x) 0 y = Mull(x, s)", "expected Mull, found Mul", "'Mul'?"):
        assert expected in text(lab)
    assert picture(lab).caption == "Near miss on line 2" and not recwarn


def test_nodes_are_found_and_clicked_into_a_pattern():
    lab = PatternLab(MODEL)
    control(lab, "find").value = "sigm"
    (found,) = of_type(lab, Table)
    assert rows(found) == ["Sigmoid s", "Sigmoid t"]
    send(found, row=0)
    click_node(lab, "Mul")
    assert picture(lab).caption == "2 nodes selected"
    control(lab, "Use as pattern").click()
    assert lab.text == onnxlab.Pattern.from_nodes(MODEL, ["s", "m"]).text and len(lab.matches) == 2


def test_a_selection_that_falls_apart_says_so():
    lab = PatternLab(MODEL)
    for key in ("s", "m", "u", "m"):
        send(picture(lab), key=key, side="both")
    control(lab, "Use as pattern").click()
    assert "connected" in text(lab) and lab.text == ""


def test_starters():
    lab = PatternLab(examples.transformer())
    for name, starter in STARTERS.items():
        control(lab, "starter").label = name
        assert lab.text == starter and lab.matches is not None
    assert len(lab.matches) == 2


def test_a_rule_is_previewed_and_checked_but_not_applied():
    lab = PatternLab(MODEL, TO_RELU, seed=3)
    before, after = of_type(lab, Picture)
    assert "Sigmoid" in before.value and "Relu" in after.value and "Relu" not in ops(lab)
    assert (
        lab.comparison.reason == onnxlab.compare(MODEL, onnxlab.rewrite(MODEL, TO_RELU).graph, seed=3).reason
    )
    control(lab, "atol").value = 10
    assert lab.comparison.verdict == "match"
    lab.text = SILU
    assert lab.comparison is None and len(of_type(lab, Picture)) == 1


def test_a_rule_that_would_break_the_model_cannot_be_applied():
    lab = PatternLab(MODEL, f"{SILU}\n=>\ny = Relu(x, x, x)")
    assert control(lab, "Apply").disabled and lab.comparison is None and "Relu" in text(lab)
    with pytest.raises(RewriteError):
        lab.apply()


@pytest.mark.parametrize("synchronous", [True, False])
def test_apply_and_undo(synchronous):
    lab = PatternLab(MODEL, TO_RELU, synchronous=synchronous)
    checked = lab.comparison
    control(lab, "Apply").click()
    assert ops(lab) == ["Relu", "Relu", "Neg"] and not lab.matches and lab.comparison is checked
    lab.text = "a = Relu(x)\nb = Relu(a)\n=>\nb = Relu(x)"
    lab.apply()
    assert ops(lab) == ["Relu", "Neg"] and lab.comparison.verdict == "match"
    control(lab, "Undo").click()
    lab.undo()
    assert onnxlab.diff(MODEL, lab.graph).identical
    assert lab.matches is not None and control(lab, "Undo").disabled
    with pytest.raises(RewriteError, match="nothing to undo"):
        lab.undo()


def test_save_asks_before_it_replaces_a_file(tmp_path):
    (target := tmp_path / "out.onnx").write_text("precious")
    lab = PatternLab(MODEL, TO_RELU)
    lab.apply()
    control(lab, "path").value = str(target)
    control(lab, "Save").click()
    assert target.read_text() == "precious" and "exists" in text(lab)
    control(lab, "Save").click()
    assert onnxlab.diff(target, lab.graph).identical and "exists" not in text(lab)


def test_saving_over_the_source_keeps_the_lab_working(tmp_path):
    onnx.save(examples.yolo(), path := tmp_path / "model.onnx")
    lab = PatternLab(path, TO_RELU)
    lab.apply()
    lab.save(path)
    assert control(lab, "Undo").disabled
    lab.text = "y = Relu(x)\n=>\ny = Max(x, 0)"
    assert lab.comparison.verdict == "match"


@pytest.mark.parametrize("arguments", [{"text": None}, {"text": TO_RELU, "seed": -1}, {"colour": 1}])
def test_a_wrong_argument_is_raised(arguments):
    with pytest.raises(OptionError):
        PatternLab(MODEL, **arguments)


def test_a_model_without_nodes():
    lab = PatternLab(parse("g (float[2] x) => (float[2] x) { }"), SILU)
    assert "0 matches" in text(lab) and "the model has none" in text(lab)
