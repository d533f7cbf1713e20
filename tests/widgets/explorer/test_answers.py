"""The search, data sets and other references, in the explorer."""

import numpy as np
import pytest
from support import parse
from widgets.handling import click_node, control, of_type, open_tab, picture, send, text, words

import onnxlab
from onnxlab import OptionError, examples, explore
from onnxlab.widgets.common.picture import Drawing

STEP = "g (float[n] x) => (float[n] y) <float z = {{0}}> {{ c = {}(x, z) y = Cast<to=1>(c) }}"
RELU, ABS = (parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ y = {op}(x) }}") for op in ("Relu", "Abs"))


def test_the_edge_and_its_input_are_shown():
    view = explore(parse(STEP.format("Greater")), parse(STEP.format("GreaterOrEqual")))
    edges = view.comparison.edges
    open_tab(view, "Inputs")
    found = edges.edge[edges.status == "differs"].iloc[0]
    for page in (text(view), words(view.snapshot())):
        assert found in page and f"x = {view.comparison.feed()['x']!r}" in " ".join(page.split())
        assert "Changed regions (1 differs)" in page
    assert found in words(view.comparison.to_html())


def test_a_match_that_a_slider_makes_is_searched_too():
    body = "g (float[n] x) => (float[n] y) <float z = {{0}}, float k = {{{}}}> "
    body += "{{ c = {}(x, z) f = Cast<to=1>(c) y = Mul(f, k) }}"
    view = explore(parse(body.format(1, "Greater")), parse(body.format(1.001, "GreaterOrEqual")))
    assert view.comparison.edges.empty
    control(view, "rtol").value = 0.01
    assert view.comparison.verdict == "mismatch" and "differs" in set(view.comparison.edges.status)


def test_a_click_on_any_sample_blames_it():
    rows = np.ones((40, 4), np.float32)
    rows[10:, 0] = -np.arange(2, 32)
    view = explore(RELU, ABS, inputs={"x": rows}, batch_size=1, require="top1 >= 0.9")
    open_tab(view, "Outputs")
    assert "top1" in text(view) and "30 rows flipped" in text(view)
    plot = next(each for each in of_type(view, Drawing) if each.fixed)
    send(plot, key="10", side="both")
    own = onnxlab.compare(RELU, ABS, inputs={"x": rows[10:11]}).culprits.own_rel_l2[0]
    assert "culprits on sample 10" in text(view) and f"{own:.3g}" in text(view)
    assert "comparison.feed(10, inputs=YOUR_INPUTS)" in words(view.snapshot())


def test_a_function_has_no_structural_part():
    view = explore(lambda x: np.maximum(x, 0), ABS)
    assert view.comparison.verdict == "mismatch" and "Difference detected" not in text(view)
    control(view, "fill").value = "ones"
    assert view.comparison.verdict == "match"
    open_tab(view, "Culprits")
    assert "No layers" in text(view) and "YOUR_MODEL_A" in view.snapshot()
    with pytest.raises(OptionError, match="two graphs"):
        view.diff  # noqa: B018
    with pytest.raises(OptionError, match="two graphs"):
        explore(lambda x: x, ABS, run=False)


def test_edges_show_the_sizes_that_were_fed():
    view = explore(examples.transformer(), examples.quantized(examples.transformer()))
    for size in (4, 5):
        control(view, "batch").value = size
        labels = {shape for *_, shape in picture(view).graph.edges(data="shape")}
        batch, length = view.comparison.feed()[
            "input_ids"
        ].shape  # The worst sample depends on the processor.
        assert batch == size and f"{size}×{length}×32" in labels and not any("?" in label for label in labels)


def test_an_inputs_edge_shows_what_was_fed():
    view = explore(RELU, ABS)
    (blamed,) = view.comparison.feed().values()
    assert {shape for *_, shape in picture(view).graph.edges(data="shape")} == {f"{len(blamed)}×4"}


def test_a_requirement_fades_the_tolerances_that_it_replaces():
    view = explore(RELU, ABS, require="top1 >= 0.9")
    assert "onnxlab-idle" in control(view, "atol")._dom_classes


def test_blames_answer_has_its_room_before_it_arrives_and_brings_its_notes():
    view = explore(RELU, ABS)
    click_node(view, "Relu")
    before = view._viewer.details.value.count("<tr")
    view._tabs.work = lambda: None  # Blame of the next run never arrives.
    open_tab(view, "Culprits")
    assert "Layers compare 1 paired tensor" in text(view) and not control(view, "Plot its values").disabled
    control(view, "seed").value = 1
    assert view._viewer.details.value.count("<tr") == before and control(view, "Plot its values").disabled
