"""The figures, limits and calls that a view gives are those in force."""

import numpy as np
import pytest
from support import parse
from widgets.handling import control, open_tab, text, type_into, words

import onnxlab
from onnxlab import compare, explore, progress
from onnxlab.widgets.common.variables import sparing, theirs


def model(body, outputs="y"):
    return parse(f"g (float[n,4] x) => ({outputs}) <float k = {{1.001}}> {{ {body} }}")


PLAIN, SHIFTED = model("y = Identity(x)"), model("y = Add(x, k)")


def test_each_figure_is_the_worst_by_its_own_measure():
    scaled = model("s = Mul(x, k) y = Add(s, k)")
    data = [{"x": np.full((1, 4), size, np.float32)} for size in (1000, 1)]
    result = compare(PLAIN, scaled, inputs=data)
    (worst,) = result.worst_figures.itertuples()
    assert result.worst_sample == 0 and (worst.max_abs, worst.rel_l2) == pytest.approx((2, 1), rel=0.01)
    assert result.rejudge(max_rel_l2=worst.rel_l2)


def test_a_replaced_tolerance_is_not_listed():
    result = compare(PLAIN, SHIFTED, samples=2, require="cosine >= 0.1")
    assert result.tolerances[["atol", "rtol"]].isna().all(axis=None) and "rtol" not in result.to_html()


def test_a_note_on_a_match_ends_with_the_match():
    result = compare(model("y = Elu<alpha = 1.0>(x)"), model("y = Elu<alpha = 1.1>(x)"), samples=1, atol=1)
    for each, is_noted in ((result, True), (result.rejudge(atol=0), False)):
        assert any("No sample felt" in note for note in each.notes) == is_noted


def test_a_tolerance_that_calls_for_runs_gets_them():
    view = explore(PLAIN, model("hit = Equal(x, k) n = Neg(x) y = Where(hit, n, x)"))
    assert view.comparison.edges.status.eq("differs").any()
    assert view.comparison.rejudge(atol=1e15).is_provisional
    type_into(view, "atol", "1e15")
    assert not view.comparison.is_provisional and "compare again" not in text(view)


def test_the_steps_of_a_repair_follow_one_figure():
    a, b = model("y = Exp(x) z = Identity(x)", "y, z"), model("t = Exp(x) y = Neg(t) z = Mul(x, k)", "y, z")
    mended = onnxlab.repair(a, b, samples=2, require={"y": "cosine >= 0.9"}, max_rel_l2={"z": 0.9})
    assert mended and mended.target == "cosine" and mended.steps.figure.iloc[-1] == pytest.approx(1)


def test_a_stopped_repair_has_a_time_limit_in_its_call(monkeypatch):
    def stop(*_):
        raise progress.Cancelled

    monkeypatch.setattr("onnxlab.repairing.minimize.choose", stop)
    view = explore(PLAIN, SHIFTED, samples=1)
    open_tab(view, "Repair")
    control(view, "Repair").click()
    assert "stopped by hand" in (page := words(view.snapshot())) and "time_limit=" in page


def test_code_overwrites_no_variable_that_it_reads():
    code = f"opened = graph = Graph({theirs('graph')})\nshow(graph.graph, 'graph', graph=opened)  # graph"
    assert (
        sparing(code) == "opened = graph_ = Graph(graph)\nshow(graph_.graph, 'graph', graph=opened)  # graph"
    )
