"""From the Rules tab to the pattern lab, and on to another model."""

import onnx
from widgets.handling import control, of_type, open_tab, rows, snapshot, text

import onnxlab
from onnxlab import examples, rules
from onnxlab.widgets.common.table import Table


def test_a_rule_is_shown_and_replayed_on_another_model(tmp_path):
    a = examples.yolo()
    view = onnxlab.explore(a, onnxlab.rewrite(a, rules.silu).graph, run=False, synchronous=True)
    (row,) = rows(open_tab(view, "Rules"))
    assert "11" in row and "holds" in row and "com.microsoft.QuickGelu" in text(view)
    places = of_type(view, Table)[1]
    assert len(rows(places)) == 5
    control(view, "Open as rule").click()
    assert view.lab.text == view.diff.rules.rule[0] and len(view.lab.matches) == 11 and view.lab.comparison

    control(view, "model").value = str(tmp_path / "other.onnx")
    control(view, "Try there").click()
    assert "other.onnx" in text(view) and len(of_type(view, onnxlab.PatternLab)) == 1
    first = view.lab
    onnx.save(examples.yolo(seed=1), tmp_path / "other.onnx")
    control(view, "Try there").click()
    assert view.lab is not first and len(view.lab.matches) == 11 and view.lab.comparison
    assert "diff.rules" in snapshot(view)
