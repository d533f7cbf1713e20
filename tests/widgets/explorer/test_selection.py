"""A click shows that very thing: in the picture, on the map and in the tables."""

import onnxslim
import pytest
from support import parse
from widgets.handling import (
    boxes,
    click_box,
    control,
    of_type,
    open_tab,
    picture,
    rows,
    selected,
    send,
    text,
    the_map,
    words,
)

from onnxlab import examples, explore, rewrite
from onnxlab.widgets.common.table import Table

BRANCHING = """g (bool c, float[2] x) => (float[2] y) <float[2] unused = {{{0}, 0}}, float[2] w = {{1, 2}}> {{
    z = If<then_branch = t () => (float[2] o) <float[2] k = {{1, {0}}}> {{ p = Mul(x, k) o = Neg(p) }},
           else_branch = e () => (float[2] o) <float[2] k = {{5, 6}}> {{ p = Add(x, k) o = {1}(p) }}>(c)
    y = Add(z, w) }}"""
GELU = """d = Div(x, 1.4142135)
e = Erf(d)
a = Add(e, 1)
m = Mul(x, a)
y = Mul(m, 0.5)
=>
y = com.microsoft.FastGelu(x)"""


@pytest.fixture(scope="module")
def pair():
    model = examples.transformer()
    return model, examples.quantized(model)


def models(kind):
    model = examples.transformer()
    if kind == "slimmed":
        return onnxslim.slim(model), examples.quantized(examples.transformer())
    if kind == "fused":
        return model, rewrite(model, GELU).graph
    return parse(BRANCHING.format(2, "Abs")), parse(BRANCHING.format(3, "Exp"))


def every_row(table):
    """Click each row in turn, and yield its label."""
    for label in list(table._shown.index):
        send(table, row=0, label=label)
        yield label


@pytest.mark.parametrize(("kind", "side"), [("slimmed", "a"), ("fused", "b"), ("branching", "a")])
def test_every_row_shows_its_own_node_or_weight(kind, side):
    """A culprit shows A's node, unless it is an operator that only B has."""
    view = explore(*models(kind), samples=2)
    layers = view.comparison.culprits
    table = open_tab(view, "Culprits")
    assert len(layers)
    for position, _ in enumerate(every_row(table)):
        layer, box = layers.iloc[position], selected(view)
        assert (box["scope"], box[f"output_{side}"]) == (layer.scope, layer[f"name_{side}"])
    nodes, weights = view.diff.nodes.fillna({"output_a": "", "output_b": ""}), view.diff.weights
    for row in every_row(open_tab(view, "Nodes")):
        box = selected(view)
        assert (box["scope"], box["output_a"] or "", box["output_b"] or "") == tuple(
            nodes.loc[row, ["scope", "output_a", "output_b"]]
        )
        assert the_map(view).selected is not None
    for row in every_row(open_tab(view, "Weights")):
        drawn = [box for box in picture(view).graph.nodes.values() if box.get("weight") == row]
        names = {box[key] for box in drawn for key in ("name", "name_b") if key in box}
        assert selected(view)["weight"] == row
        assert names == set(weights.loc[row, ["name_a", "name_b"]].dropna())
    assert "Error" not in text(view)


def test_a_fused_culprit_shows_the_node_of_b():
    view = explore(*models("fused"), layers=True)
    assert selected(view)["op"] == "FastGelu" and picture(view).side == "b"
    assert "FastGelu" in rows(open_tab(view, "Culprits"))[0] and "operator com.microsoft.FastGelu" in text(
        view
    )


def test_a_shared_weight_shows_the_reader_of_its_row():
    graph = "g (float[2] x) => (float[2] y) <{}> {{ p = Mul(x, {}) q = Exp(p) y = Add(q, {}) }}"
    a = parse(graph.format("float k = {2}", "k", "k"))
    b = parse(graph.format("float k1 = {2}, float k2 = {2}", "k1", "k2"))
    view = explore(a, b, run=False)
    readers = {}
    for row in every_row(open_tab(view, "Weights")):
        shown = picture(view)
        (reader,) = shown.graph.succ[shown.selected]
        readers[view.diff.weights.name_b[row]] = shown.graph.nodes[reader]["op"]
    assert readers == {"k1": "Mul", "k2": "Add"}


def test_a_node_deep_in_a_large_region_is_drawn():
    def chain(op, length):
        body = " ".join(f"t{n + 1} = {op}(t{n})" for n in range(length))
        return parse(f"g (float[2] t0) => (float[2] y) {{ {body} y = Neg(t{length}) }}")

    view = explore(chain("Sin", 300), chain("Cos", 1), run=False)
    send(open_tab(view, "Nodes"), row=0, label=250)
    assert selected(view)["output_a"] == "t251"


def test_the_marked_row_follows_the_selection(pair):
    view = explore(*pair, run=False)
    table = open_tab(view, "Nodes")
    send(table, row=2)
    assert table.place["chosen"] == 2
    control(view, "Next ›").click()
    assert table.place["chosen"] is None
    key, box = next(each for each in picture(view).graph.nodes.items() if each[1]["status"] == "added")
    send(picture(view), key=key, side="b")
    assert box["output_b"] in rows(table)[table.place["chosen"]]


def test_a_click_meant_for_an_earlier_picture_does_nothing(pair):
    view = explore(*pair, run=False)
    drawing = the_map(view)
    key = next(key for key, label in boxes(drawing).items() if "×2" in label)
    version = drawing.version
    for _ in range(2):
        send(drawing, key=key, side="both", version=version)
    assert drawing.crumbs == ["model"]


def test_a_click_outlives_new_colours(pair):
    view = explore(*pair, run=False)
    drawing = the_map(view)
    key, version = next(key for key, label in boxes(drawing).items() if "×2" in label), drawing.version
    control(view, "colour").value = "size"
    send(drawing, key=key, side="both", version=version)
    assert drawing.crumbs == ["model"]


def test_the_map_opens_down_to_a_node_and_filters_the_tables(pair):
    view = explore(*pair, run=False)
    drawing, table = the_map(view), open_tab(view, "Nodes")
    for label in ("layer ×2", "layer.1"):
        click_box(drawing, label)
    assert table.place["total"] == view.diff.nodes.block.str.startswith("encoder/layer.1").sum()
    assert "only what is in encoder/layer.1" in text(view)
    assert "Only those in encoder/layer.1" in words(view.snapshot())
    changes = view.diff.regions.block.str.startswith("encoder/layer.1").sum()
    assert sum(int(row.split()[0]) for row in rows(open_tab(view, "Changes"))) == changes
    click_box(drawing, "intermediate")
    click_box(drawing, "dense")
    click_box(drawing, "MatMul")
    assert "layer.1/intermediate/dense/MatMul" in selected(view)["output_a"]
    send(drawing, crumb=0)
    assert drawing.caption == "model" and table.place["total"] == len(view.diff.nodes)
    assert "layer ×2" in boxes(drawing)[drawing.selected]


def test_the_search_box_finds_blocks_and_nodes(pair):
    view = explore(*pair, run=False)
    for query, layer, rest in (
        ("block layer.1/attention", "encoder/layer.1", []),
        ("softmax layer.0", "encoder/layer.0", ["attention", "self"]),
    ):
        control(view, "find").value = query
        send(of_type(view, Table)[1], row=0)
        assert the_map(view).crumbs == ["model", "encoder/layer ×2", layer, *rest]
    assert "layer.0" in selected(view)["output_a"] and selected(view)["op"] == "Softmax"


@pytest.mark.parametrize("colouring", ["own error", "impact"])
def test_the_map_keeps_the_layer_at_fault_apart(colouring, pair):
    view = explore(pair[0], examples.faulty(pair[0]))
    control(view, "colour").value = colouring
    assert "Error" not in text(view)
    control(view, "Overview").click()
    shaded = [box for box in view._viewer.map.graph.nodes.values() if "heat" in box]
    assert len(shaded) == 1 and shaded[0]["name"] in view.comparison.culprits.name_a[0]


def test_the_map_by_size(pair):
    view = explore(*pair, run=False)
    control(view, "colour").value = "size"
    assert any("kB → " in label for label in boxes(the_map(view)).values())


def test_a_culprits_values_are_plotted_on_request(pair):
    view = explore(*pair, layers=True)
    control(view, "Plot its values").click()
    name = view.comparison.culprits.name_a[0]
    assert f'alt="The values of {name}"' in view.snapshot() and f"plot({name!r})" in words(view.snapshot())
