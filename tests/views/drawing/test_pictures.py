import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from xml.etree import ElementTree

import matplotlib
import networkx as nx
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image

from onnxlab.views.drawing.graph_figure import draw
from onnxlab.views.drawing.svg import svg
from onnxlab.views.figure import new_figure, png

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # a missing glyph is one

SIDES = ("a.onnx", "b.onnx")
MARKUP = [(name, name) for name in ('<img src=x onerror="f()">', r"$\foo{$")]


def fusion():
    graph = nx.DiGraph()
    graph.add_node("x", op="Conv", name="conv", kind="node", side="both", status="same")
    graph.add_node("s", op="Sigmoid", name="gate", kind="node", side="a", status="removed")
    graph.add_node(
        "y", op="Mul", op_b="Relu", name="mul", name_b="relu", kind="node", side="both", status="changed"
    )
    graph.add_edge("x", "s", side="a", status="removed", tensor="x")
    graph.add_edge("s", "y", side="a", status="removed", tensor="s")
    graph.add_edge("x", "y", side="both", status="same", tensor="x", shape="1×8", shape_b="1×9")
    return graph


def named(name):
    graph = nx.DiGraph()
    graph.add_nodes_from(
        [name, "other"], op=name, name=name, note=name, kind="node", side="both", status="added"
    )
    graph.add_edge(name, "other", side="both", status="added", tensor=name, shape=name)
    return graph


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_each_panel_shows_its_own_model():
    figure = draw(fusion(), "Region 1", SIDES)
    x = {text.get_text(): text.get_position()[0] for text in figure.axes[0].texts}
    assert max(x["Sigmoid"], x["Mul"], x["1×8"], x["a.onnx"]) < x["B"] < min(x["Relu"], x["1×9"], x["b.onnx"])
    assert texts(figure).count("Conv") == 2
    assert {"Region 1", "removed", "−", "changed", "≠"} <= set(x)
    assert "added" not in x


def test_the_legend_explains_coloured_edges_too():
    graph = fusion()
    graph.edges["x", "y"]["status"] = "added"
    assert "added" in texts(draw(graph))


def test_one_panel_shows_both_operators():
    assert "Mul → Relu" in texts(draw(fusion()))


def test_an_input_shows_its_name_and_a_constant_its_shape_once():
    graph = fusion()
    graph.add_node("i", op="Input", name="images", kind="input")
    graph.add_node("w", op="Constant", name="weight", kind="constant", note="8×3")
    graph.add_edges_from([("i", "x"), ("w", "x", {"shape": "8×3"})])
    shown = texts(draw(graph))
    assert (shown.count("images"), shown.count("8×3")) == (1, 1)


def test_texts_stay_apart_and_inside_the_figure():
    graph = fusion()
    graph.add_node("w", op="encoder.layer.0.query.weight", kind="constant", side="both", status="reweighted")
    graph.add_node(
        "r", op="MatMul → DynamicQuantizeLinear, MatMulInteger, Cast", note="×36", status="changed"
    )
    graph.add_edges_from([("w", "y"), ("w", "r"), ("x", "r")], shape="batch×sequence×384")
    figure = draw(graph, "A long title " * 7, ("long/" * 30, "b"))
    figure.draw_without_rendering()
    extents = [text.get_window_extent().padded(-1.5) for text in figure.axes[0].texts]
    assert not any(a.overlaps(b) for a, b in combinations(extents, 2))
    assert all(figure.bbox.contains(*corner) for extent in extents for corner in extent.corners())


@pytest.mark.parametrize("sides", [None, SIDES])
def test_an_empty_graph_says_so(sides):
    figure = draw(nx.DiGraph(), sides=sides)
    assert "no nodes" in texts(figure)
    assert png(figure).startswith(b"\x89PNG")
    assert "no nodes" in svg(nx.DiGraph(), sides)


@pytest.mark.parametrize(("name", "shown"), [*MARKUP, ("层\x00\udcff", r"\u5c42\x00\udcff")])
def test_names_stay_text_in_a_figure(name, shown):
    figure = draw(named(name), name, (name, name))
    assert shown in texts(figure)
    assert png(figure).startswith(b"\x89PNG")


@pytest.mark.parametrize(("name", "shown"), [*MARKUP, ("层\x00\udcff", r"层\x00\udcff")])
def test_names_stay_text_in_svg(name, shown):
    root = ElementTree.fromstring(svg(named(name), (name, name)))
    assert shown in root.itertext()
    assert root.find("{*}g").get("data-key") == shown
    assert not root.findall(".//{*}img") + root.findall(".//*[@id]")


def test_svg_nodes_can_be_told_apart():
    nodes = ElementTree.fromstring(svg(fusion(), SIDES)).findall("{*}g[@class='node']")
    titles = {(node.get("data-key"), node.get("data-side")): node.find("{*}title").text for node in nodes}
    assert set(titles) == {("x", "a"), ("s", "a"), ("y", "a"), ("x", "b"), ("y", "b")}
    assert titles["y", "b"] == "Relu\nrelu\nchanged"


def test_only_figures_load_matplotlib():
    code = (
        "import sys; from onnxlab.views import html, report, tables; assert 'networkx' not in sys.modules;"
        "import onnxlab.views.drawing.svg; assert 'matplotlib' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_threads_and_styles_do_not_change_a_picture():
    expected = png(draw(fusion(), "t", SIDES))
    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: png(draw(fusion(), "t", SIDES)), range(3))) == {expected}
    with matplotlib.rc_context(
        {"text.usetex": True, "figure.facecolor": "k", "text.color": "w", "font.family": "serif"}
    ):
        assert png(draw(fusion(), "t", SIDES)) == expected


def test_a_figure_shows_in_a_notebook_without_pyplot():
    data, metadata = DisplayFormatter().format(new_figure(2, 1))
    assert set(data) == {"text/plain", "image/png"}
    assert metadata["image/png"] == {"width": 192}


def test_a_png_has_clear_paper_and_stays_small_whatever_it_shows():
    figure = new_figure(9, 9)
    figure.add_subplot().imshow(np.random.default_rng(0).random((700, 700)), interpolation="nearest")
    data = png(figure)
    assert len(data) < 150_000
    assert Image.open(io.BytesIO(data)).convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 0)
