import gc
import threading
import weakref

import ipywidgets as w
import numpy as np
import pytest
from support import parse
from widgets.handling import (
    click_node,
    control,
    of_type,
    open_tab,
    open_widgets,
    picture,
    rows,
    send,
    text,
    the_map,
    type_into,
    words,
)

import onnxlab
from onnxlab import OptionError, Runtime, examples, explore
from onnxlab.widgets.common.picture import Picture

SCALED = "g (float[n, 4] x) => (float[n, 4] y) {{ k = Constant<value_float={}>() t = Mul(x, k) y = Neg(t) }}"
ONE, MORE = (parse(SCALED.format(k)) for k in ("1.0", "1.01"))


@pytest.fixture(scope="module")
def pair():
    model = examples.transformer()
    return model, examples.quantized(model)


def test_the_first_view_needs_no_click(pair):
    view = explore(*pair)
    for expected in ("Difference detected", "Mismatch", "total_a", "last_hidden_state", "MatMul → "):
        assert expected in text(view)
    assert "MatMulInteger" in picture(view).value
    assert isinstance(control(view, "seed"), w.IntSlider)
    assert all(isinstance(control(view, name), w.FloatLogSlider) for name in ("atol", "rtol", "max_rel_l2"))
    assert view.diff.nodes.equals(onnxlab.diff(*pair).nodes)
    assert view.comparison.reason == onnxlab.compare(*pair).reason


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("seed", 7, {"seed": 7}),
        ("n", 6, {"dims": {"n": 6}}),
        ("fill", "ones", {"fill": "ones"}),
        ("optimization", "all", {"runtime_b": Runtime(optimization="all")}),
        ("engine", "reference", {"runtime_b": "reference"}),
        ("atol", 0.5, {"atol": 0.5}),
        ("rtol", 0.1, {"rtol": 0.1}),
        ("max_rel_l2", 0.1, {"max_rel_l2": 0.1}),
    ],
)
def test_each_control_is_an_option_of_compare(name, value, options):
    view = explore(ONE, MORE)
    first = view.comparison
    control(view, name).value = value
    expected = onnxlab.compare(ONE, MORE, **options)
    assert view.comparison is not first
    assert view.comparison.samples.equals(expected.samples)
    assert view.comparison.reason in text(view)
    control(view, "Reset").click()
    assert view.comparison.samples.equals(first.samples)


def test_tolerances_run_no_model():
    runs = []
    view = explore(ONE, MORE, samples=1, metrics={"runs": lambda a, b: runs.append(1) or 0})
    control(view, "rtol").value = 0.1
    assert (view.comparison.verdict, len(runs)) == ("match", 1)
    control(view, "rtol").value = 1e-3
    assert (view.comparison.verdict, len(runs)) == ("mismatch", 1)


def test_the_slider_that_moved_last_decides_the_test():
    view = explore(ONE, MORE, max_rel_l2=0.5)
    assert view.comparison
    control(view, "atol").value = 1e-6
    assert "atol=1e-06" in view.comparison.reason
    control(view, "max_rel_l2").value = 1e-3
    assert "max_rel_l2=0.001" in view.comparison.reason


def test_untouched_sliders_show_the_defaults_and_decide_nothing():
    view = explore(ONE, MORE)
    control(view, "rtol").value = 1e-3
    assert f"atol={control(view, 'atol').value:.2g} and rtol=0.001" in view.comparison.reason
    control(view, "seed").value = 3
    assert view.comparison.reason == onnxlab.compare(ONE, MORE, seed=3, rtol=1e-3).reason


@pytest.mark.parametrize(
    "options", [{"atol": 0, "rtol": 0}, {"atol": {"y": 1.0}}, {"rtol": 1e9}, {"atol": 1e-30}, {"seed": 2**40}]
)
def test_options_beyond_the_sliders_stay_in_force(options):
    view = explore(ONE, MORE, **options)
    control(view, "fill").value = "ones"
    assert view.comparison.reason == onnxlab.compare(ONE, MORE, fill="ones", **options).reason


def test_an_iterator_of_inputs_survives_a_new_run():
    def batches():
        buffer = np.empty((2, 4), np.float32)
        for value in (1, 2):
            buffer[:] = value
            yield {"x": buffer}

    view = explore(ONE, MORE, inputs=batches())
    control(view, "seed").value = 1
    assert view.comparison.samples.max_abs.round(3).tolist() == [0.01, 0.02]
    control(view, "Open as pattern").click()
    view.lab.text = "y = Neg(x)\n=>\ny = Relu(x)"
    assert view.lab.comparison.samples.max_abs.tolist() == [2, 4]


@pytest.mark.parametrize(
    "options",
    [{"sede": 1}, {"seed": -1}, {"atol": "big"}, {"dims": {"m": 1}}, {"dims": 3}, {"fill": "twos"},
     {"runtime_b": "all"}, {"layers": True, "run": False}],
)  # fmt: skip
def test_a_wrong_option_is_raised(options):
    with pytest.raises(OptionError):
        explore(ONE, MORE, **options)


def test_a_model_that_cannot_run_still_shows_its_diff():
    custom = parse(
        '<ir_version: 10, opset_import: ["": 21, "my": 1]> g (float[n, 4] x) => (float[n, 4] y) '
        "{ y = my.Magic(x) }"
    )
    view = explore(ONE, custom, layers=True)
    assert view.comparison is None
    assert "Not compared" in text(view) and "Magic" in text(view) and "Difference detected" in text(view)
    assert control(view, "n").value == 2


def test_a_mistake_made_with_the_controls_is_shown_and_can_be_mended():
    view = explore(ONE, MORE, inputs={"x": np.ones((2, 4), np.float32)})
    control(view, "n").value = 5
    assert view.comparison is None and "dims sets 'n'" in text(view) and "Mismatch" not in text(view)
    control(view, "Reset").click()
    assert view.comparison.verdict == "mismatch"


def test_without_a_run():
    view = explore(ONE, ONE, run=False)
    assert view.comparison is None and "Exact match" in text(view) and not of_type(view, w.IntSlider)
    assert the_map(view).caption == "model" and not of_type(view, Picture)


def test_regions_are_chosen_and_stepped_through(pair):
    view = explore(*pair, run=False)
    first, second = view.diff.changes.regions[0][:2]
    assert picture(view).caption.startswith(f"Region {first}:")
    send(open_tab(view, "Changes"), row=0)
    assert picture(view).caption.startswith(f"Region {second}:")
    control(view, "Overview").click()
    control(view, "‹ Previous").click()
    assert picture(view).caption.startswith(f"Region {len(view.diff.regions) - 1}:")
    control(view, "Next ›").click()
    assert picture(view).caption.startswith("Region 0:")


def test_a_node_shows_both_sides_and_its_errors():
    text_ = "g (float[n, 4] x) => (float[n, 4] y) {{ t = Softmax<axis={}>(x) y = Neg(t) }}"
    view = explore(parse(text_.format(0)), parse(text_.format(1)))
    click_node(view, "Softmax")
    for expected in ("axis 0 1", "x: float32 n×4", "own_rel_l2", "culprit"):
        assert expected in text(view)


def test_every_box_and_every_row_can_be_clicked():
    branches = "then_branch = t () => (float[2] p) {{ p = {}(x) }}, "
    branches += "else_branch = e () => (float[2] q) {{ q = Abs(x) }}"
    graph = "g (bool c, float[2] x) => (float[2] y) <float[2] w = {{1, {}}}> {{ z = If<{}>(c) y = {}(z, w) }}"
    a, b = (
        parse(graph.format(n, branches.format(op), end))
        for n, op, end in [(2, "Neg", "Add"), (3, "Exp", "Sub")]
    )
    view, clicks = explore(a, b), 0
    for title in ("Changes", "Culprits", "Nodes", "Weights", "Outputs", "Inputs"):
        table = open_tab(view, title)
        assert rows(table), title
        for row in range(len(rows(table))):
            send(open_tab(view, title), row=row)
            for key in list(picture(view).graph):
                send(picture(view), key=key, side="b")
                clicks += 1
                assert "Error" not in text(view), text(view)
    open_tab(view, "Changes")
    assert clicks > 20 and "ir_version" in text(view)


def test_layers_open_on_the_first_culprit_and_follow_a_new_run(pair):
    view = explore(pair[0], examples.faulty(pair[0]), layers=True)
    culprit, before = view.comparison.culprits.iloc[0], text(view)
    assert culprit.name_a in before
    assert picture(view).graph.nodes[picture(view).selected]["output_a"] == culprit.name_a
    control(view, "seed").value = 5
    assert f"{view.comparison.culprits.own_rel_l2[0]:.3g}" in text(view) != before


def test_tables_filter_sort_and_page(pair):
    view = explore(*pair, run=False)
    table, weights = open_tab(view, "Weights"), view.diff.weights
    assert table.place["total"] == len(weights)
    send(table, turn=1)
    assert table.place["start"] == 8
    control(view, "filter").value = "CHANGED int8"
    assert table.place["start"] == 0 and table.place["total"] == (weights.status == "changed").sum()
    send(table, sort=3)
    assert weights.name_a[weights.rel_l2.idxmax()] in rows(table)[0]
    send(table, sort=3)
    assert weights.name_a[weights.rel_l2[weights.status == "changed"].idxmin()] in rows(table)[0]
    control(view, "filter").value = "[*"
    assert "(no rows)" in table.value
    control(view, "filter").value = ""
    for column in range(9):
        send(table, sort=column)
        assert table.place["sorted"][0] == column


def test_every_region_opens_as_a_pattern_that_finds_it(pair):
    view = explore(*pair, run=False)
    for _ in view.diff.regions.index[:4]:
        control(view, "Next ›").click()
        control(view, "Open as pattern").click()
        assert len(view.lab.matches) > 1 and "MatMul(" in view.lab.text
    click_node(view, "DynamicQuantizeLinear", side="b")
    control(view, "Open as pattern").click()
    assert view.lab.matches and "MatMulInteger(" in view.lab.text


def test_in_the_background_a_newer_request_wins():
    started, release = threading.Event(), threading.Event()

    def metric(a, b):
        if threading.current_thread() is not threading.main_thread():
            started.set()
            release.wait()
        runs.append(1)
        return 0

    runs = []
    view = explore(ONE, MORE, samples=10, metrics={"m": metric}, synchronous=False)
    control(view, "seed").value = 1
    assert started.wait(60)
    assert "Running both models" in text(view)
    control(view, "seed").value = 2
    release.set()
    assert view.comparison.outputs.equals(onnxlab.compare(ONE, MORE, samples=10, seed=2).outputs)
    assert len(runs) == 10 + 1 + 10


@pytest.mark.parametrize("run", [True, False])
def test_closing_frees_the_thread_the_widgets_and_the_tensors(run, request):
    gc.freeze()  # Searching all that earlier tests have made would take seconds.
    request.addfinalizer(gc.unfreeze)
    known, threads = open_widgets(), set(threading.enumerate())
    view = explore(ONE, MORE, synchronous=False, run=run, layers=run)
    control(view, "Open as pattern").click()
    evidence = weakref.ref(view.comparison._evidence) if run else lambda: None
    control(view, "seed" if run else "pattern").value = 4 if run else "Neg(?, ?)"
    view.close()
    gc.collect()
    assert evidence() is None and view.comparison is None
    assert not any(thread.name == "onnxlab" for thread in set(threading.enumerate()) - threads)
    assert open_widgets() == known


def test_a_culprit_with_a_body_shows_the_change_inside():
    branching = """g (float[4] x) => (float[4] y) {{
        c = Constant<value = bool {{1}}>()
        y = If<then_branch = yes () => (float[4] o) {{ o = {}(x) }},
               else_branch = no () => (float[4] p) {{ p = Exp(x) }}>(c)
    }}"""
    view = explore(*(parse(branching.format(op)) for op in ("Neg", "Abs")), layers=True)
    assert picture(view).caption.endswith("Neg → Abs, in y/then_branch")
    assert "operator Neg Abs" in text(view)


def test_the_marked_change_follows_the_picture():
    chain = "g (float[4] x) => (float[4] y) {{ a = {}(x) b = Relu(a) c = Exp(b) y = {}(c) }}"
    view = explore(parse(chain.format("Neg", "Sin")), parse(chain.format("Abs", "Cos")), run=False)
    changes = open_tab(view, "Changes")
    for _ in range(2):
        control(view, "Next ›").click()
        assert view.diff.changes.kind[changes.place["chosen"]] in picture(view).caption
    control(view, "Overview").click()
    assert changes.place["chosen"] is None


def test_tabs_say_why_they_are_empty_until_the_models_run():
    view = explore(ONE, MORE)
    control(view, "n").value = 2**31
    for title in ("Culprits", "Outputs", "Inputs"):
        open_tab(view, title)
        assert "were not compared" in text(view)
    control(view, "Reset").click()
    for title in ("Culprits", "Outputs", "Inputs"):
        assert rows(open_tab(view, title)) and "were not compared" not in text(view)


def test_equal_outputs_leave_atol_near_its_default():
    view = explore(ONE, ONE)
    assert control(view, "atol").value == view.comparison.tolerances.atol[0] == pytest.approx(1e-4, rel=0.9)


@pytest.mark.parametrize(
    ("name", "typed", "option"),
    [
        ("n", "2", "dims={'n': 2}"),
        ("max_rel_l2", "0.01", "max_rel_l2=0.01"),
        ("seed", "1234", "seed=1234"),
        ("atol", "0", "atol=0.0"),
        ("rtol", "1234.5678", "rtol=1234.5678"),
    ],
)
def test_a_typed_value_is_taken_as_it_is(name, typed, option):
    view = explore(ONE, MORE)
    type_into(view, name, typed)
    assert option in words(view.snapshot())
    assert control(view, name).value == pytest.approx(float(typed), abs=1e-9)


@pytest.mark.parametrize(("name", "typed"), [("n", "-1"), ("n", "1.5"), ("seed", ""), ("atol", "nan")])
def test_a_typed_value_that_cannot_be_is_refused(name, typed):
    view = explore(ONE, MORE)
    before, value = view.comparison, control(view, name).value
    type_into(view, name, typed)
    assert f"{name} cannot be '{typed}'" in text(view)
    assert view.comparison is before and control(view, name).value == value


def test_a_run_is_cancelled_and_resumed_while_other_tabs_fill():
    started, release = threading.Event(), threading.Event()

    def metric(a, b):
        if threading.current_thread() is not threading.main_thread():
            started.set()
            release.wait()
        return 0

    view = explore(ONE, MORE, samples=10, metrics={"m": metric}, synchronous=False)
    control(view, "seed").value = 1
    assert started.wait(60)
    assert rows(open_tab(view, "Nodes"))
    control(view, "Cancel").click()
    release.set()
    assert view.comparison is None and "onnxlab-stale" in view._body._dom_classes
    assert "seed=0" in words(view.snapshot())  # the old verdict, with the call that gave it
    open_tab(view, "Weights")
    assert view.comparison is None
    control(view, "Resume").click()
    assert view.comparison.outputs.equals(onnxlab.compare(ONE, MORE, samples=10, seed=1).outputs)
    assert "onnxlab-stale" not in view._body._dom_classes
    view.close()


def test_a_wrong_option_makes_no_widget(monkeypatch):
    monkeypatch.setattr(w.Widget, "open", lambda _: pytest.fail("a widget was opened"))
    with pytest.raises(OptionError):
        explore(ONE, MORE, dims={"m": 1})
    with pytest.raises(OptionError):
        onnxlab.PatternLab(ONE, "y = Neg(x)\n=>\ny = Abs(x)", seed=-1)


def test_a_second_lab_leaves_the_first_ones_work(pair):
    view = explore(*pair, run=False)
    control(view, "Open as pattern").click()
    untouched = view.lab
    control(view, "Open as pattern").click()
    worked = view.lab
    worked.text = "y = Erf(x)\n=>\ny = Tanh(x)"
    worked.apply()
    control(view, "Open as pattern").click()
    assert of_type(view, onnxlab.PatternLab) == [view.lab, worked] and untouched.comm is None
    assert "Tanh" in worked.graph.op_counts


def test_a_region_opens_on_its_own_match(pair):
    view = explore(*pair, run=False)
    for _ in range(3):
        control(view, "Next ›").click()
    node = next(
        box
        for box in picture(view).graph.nodes.values()
        if box.get("op") == "MatMul" and box["status"] == "changed"
    )
    control(view, "Open as pattern").click()
    shown = picture(view.lab)
    assert shown.caption != "Match 0" and shown.graph.nodes[node["output_a"]]["status"] == "matched"


def test_shapes_sort_by_size_and_the_filter_finds_what_a_row_shows():
    weights = "<float[10] p = {0,0,0,0,0,0,0,0,0,0}, float[2] q = {0,0}, float r = {1}>"
    model = parse(f"g (float[2] x) => (float[2] y) {weights} {{ y = Add(x, q) }}")
    view = explore(model, model, run=False)
    table = open_tab(view, "Weights")
    send(table, sort=6)
    assert [row.split()[2] for row in rows(table)] == ["p", "q", "r"]
    control(view, "filter").value = "scalar"
    assert [row.split()[2] for row in rows(table)] == ["r"]
