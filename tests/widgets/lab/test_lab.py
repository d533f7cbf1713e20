import onnx
import pytest
from support import parse
from widgets.handling import boxes, click_node, control, of_type, picture, rows, send, text, the_map, walk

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
    for expected in (
        "0 matches",
        "1 2 s = Sigmoid(x) 2 0 y = Mull(x, s)",
        "expected Mull, found Mul",
        "'Mul'?",
    ):
        assert expected in text(lab)
    assert picture(lab).caption == "Near miss on line 2"
    # Old versions of ipywidgets and matplotlib warn of their own dependencies.
    assert [each for each in recwarn if not issubclass(each.category, DeprecationWarning)] == []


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
    assert target.read_text() == "precious"
    control(lab, "Replace").click()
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


@pytest.mark.parametrize("synchronous", [True, False])
def test_an_applied_rule_keeps_its_verdict_and_is_applied_once(synchronous):
    lab = PatternLab(MODEL, "y = Mul(x, s)\n=>\ny = Mul(x, 0.5)", synchronous=synchronous)
    assert lab.overall is None
    for _ in range(2):
        control(lab, "Apply").click()
    assert lab.matches and lab.comparison.verdict == lab.overall.verdict == "mismatch"
    assert "1 rule applied" in text(lab) and "Match " not in text(lab) and control(lab, "Apply").disabled


def test_overall_is_of_all_rules_against_the_opened_model():
    lab = PatternLab(MODEL, TO_RELU)
    lab.apply()
    lab.text = "a = Relu(x)\nb = Relu(a)\n=>\nb = Relu(x)"
    for _ in range(2):
        assert (lab.comparison.verdict, lab.overall.verdict) == ("match", "mismatch")
        assert lab.overall.reason == onnxlab.compare(MODEL, lab.graph).reason in text(lab)
        control(lab, "Apply").click()


def test_apply_is_for_the_text_that_was_checked():
    lab = PatternLab(MODEL, TO_RELU, synchronous=False)
    lab._refresh = lambda: None  # The check of the new text never arrives.
    lab.text = f"{SILU}\n=>\ny = Abs(x)"
    control(lab, "Apply").click()
    assert lab.overall is None and "Sigmoid" in ops(lab)


@pytest.mark.parametrize("rules", [1, 2])
def test_the_checks_stay_after_saving_over_the_source(rules, tmp_path):
    onnx.save(examples.yolo(), path := tmp_path / "model.onnx")
    lab = PatternLab(path)
    for lab.text in [TO_RELU, "y = Relu(x)\n=>\ny = Max(x, 0)"][:rules]:
        lab.apply()
    reasons = lab.comparison.reason, lab.overall.reason
    lab.save(path)
    assert (lab.comparison.reason, lab.overall.reason) == reasons and reasons[1] in text(lab)
    control(lab, "seed").value = 3
    assert lab.overall.reason == onnxlab.compare(examples.yolo(), path, seed=3).reason


@pytest.fixture
def applied(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lab = PatternLab(MODEL, TO_RELU)
    lab.apply()
    return lab


def save(lab, path):
    control(lab, "path").value = path
    control(lab, "Save").click()


def buttons(lab):
    return [getattr(each, "description", "") for each in walk(lab)]


def test_a_question_about_one_file_or_model_replaces_no_other(applied, tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("precious")
    save(applied, "a")
    replace = control(applied, "Replace")
    control(applied, "path").value = "b"
    replace.click()
    save(applied, "a")
    (tmp_path / "a").write_text("more precious")
    replace.click()
    assert "exists" in text(applied)
    applied.text = SILU
    replace.click()
    assert [(tmp_path / name).read_text()[-8:] for name in "ab"] == ["precious"] * 2
    assert "Replace" not in buttons(applied)


def test_saving_twice_asks_nothing_and_a_failure_withdraws_the_news(applied, tmp_path):
    save(applied, "new.onnx ")
    control(applied, "Save").click()
    assert "Saved as new.onnx," in text(applied) and "Replace" not in buttons(applied)
    for path, cause in (("out/", "folder"), ("missing/model.onnx", "Cannot save missing/"), (" ", "empty")):
        save(applied, path)
        assert cause in text(applied) and "Saved as" not in text(applied)
        assert tmp_path.name not in applied.snapshot()
    assert [file.name for file in tmp_path.iterdir()] == ["new.onnx"]


def test_save_before_apply_writes_nothing(applied, tmp_path):
    applied.undo()
    save(applied, "new.onnx")
    assert "Press Apply first" in text(applied) and not list(tmp_path.iterdir())


def test_use_as_pattern_shows_the_picked_place_and_happens_once():
    lab = PatternLab(MODEL)
    for key in ("t", "u"):
        send(picture(lab), key=key, side="both")
    assert picture(lab).selected == "u"
    adopt = control(lab, "Use as pattern")
    adopt.click()
    adopt.click()
    assert picture(lab).caption == "Match 1" and "rror" not in text(lab)


def test_a_starter_gives_the_typed_text_back():
    lab = PatternLab(MODEL, "y = Neg(x)  # mine")
    for starter in list(STARTERS.values())[:2]:
        control(lab, "starter").value = starter
    control(lab, "Bring my text back").click()
    assert lab.text == "y = Neg(x)  # mine" and "Bring my text back" not in buttons(lab)


def test_a_near_miss_is_marked_in_its_own_scope():
    model = parse("""g (bool c, float[2] x) => (float[2] y) {
        y = If<then_branch = t () => (float[2] o) { o = Neg(x) },
               else_branch = e () => (float[2] o) { o = Softmax(x) }>(c) }""")
    shown = picture(PatternLab(model, "y = Softmax<axis=0>(x)"))
    assert shown.graph.nodes[shown.selected]["op"] == "Softmax"


def test_a_near_miss_keeps_its_sentence_among_long_names():
    name = "encoder_layer_0_intermediate_intermediate_act_fn_" * 2
    model = parse(f"g (float[2] {name}x) => (float[2] {name}y) {{ {name}y = Mul({name}x, {name}x) }}")
    assert ") is not a constant, at " in text(PatternLab(model, "y = Mul(a, 0.5)"))


def test_the_map_marks_the_matches():
    lab = PatternLab(examples.transformer(), "y = Erf(x)")
    assert [label for label in boxes(the_map(lab)).values() if "match" in label] == [
        "✓ encoder/layer ×2 2 matches"
    ]


def test_the_library_is_offered_with_counts_and_its_opset_with_a_button():
    model = parse(
        '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) '
        "<float r = {1.4142135}, float one = {1}, float half = {0.5}> "
        "{ d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }"
    )
    lab = PatternLab(model)
    control(lab, "starter").label = "rules.gelu (1 match)"
    assert lab.text == onnxlab.rules.gelu and control(lab, "Apply").disabled
    upgrade = control(lab, "Upgrade to opset 20")
    upgrade.click()
    upgrade.click()
    control(lab, "Apply").click()
    assert ops(lab) == ["Gelu"] and lab.overall and "1 rule applied and the opset raised to 20" in text(lab)
    assert "graph.upgrade_opset(20)" in lab.snapshot()
    assert "rules.gelu" in dict(control(lab, "starter").options)
    lab.undo()
    lab.undo()
    assert lab.graph.opsets == {"": 17} and lab.overall is None
