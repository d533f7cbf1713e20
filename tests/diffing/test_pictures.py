"""The graphs behind the pictures, and the HTML forms."""

from collections import Counter

import networkx as nx
import pytest
from matplotlib.figure import Figure
from support import parse
from support.edits import blocks, edit

from onnxlab import OptionError, diff, examples
from onnxlab.diffing import around, node_details


@pytest.fixture(scope="module")
def quantized():
    return diff(examples.transformer(), examples.quantized(examples.transformer()))


def test_the_merged_graph_holds_every_row(quantized):
    graph = quantized.to_networkx()
    statuses = Counter(node["status"] for node in graph.nodes.values() if node["kind"] == "node")
    assert statuses == Counter(quantized.nodes.status)
    assert {edge["status"] for edge in graph.edges.values()} == {"same", "added", "removed", "changed"}
    assert nx.is_directed_acyclic_graph(graph) and nx.is_weakly_connected(graph)


def test_a_region_comes_with_context_and_shapes(quantized):
    graph = quantized.to_networkx(1)
    members = {node["output_b"] for node in graph.nodes.values() if node.get("region") == 1}
    assert members == set(quantized.nodes[quantized.nodes.region == 1].output_b)
    assert "context" in {node["status"] for node in graph.nodes.values()}
    assert "32×32" in {edge["shape"] for edge in graph.edges.values()}
    assert isinstance(quantized.draw(quantized.regions.region[1]), Figure)


@pytest.mark.parametrize("edits", [0, 3, 150])
def test_the_overview_stays_small(edits):
    edit(b := blocks(200), edits)
    result = diff(blocks(200), b)
    graph = result.to_networkx("overview")
    assert len(graph) <= 30 and nx.is_directed_acyclic_graph(graph) and nx.is_weakly_connected(graph)
    assert sum("region" in node for node in graph.nodes.values()) == min(edits, 12)
    assert isinstance(result.draw(), Figure)


@pytest.mark.parametrize("region", [-1, 99, "first", 0.5])
def test_an_unknown_region_is_refused(quantized, region):
    with pytest.raises(OptionError, match="Regions count from 0 to 11"):
        quantized.draw(region)


def test_a_node_outside_any_region_has_a_neighbourhood(quantized):
    graph = around(quantized._alignment, "/encoder/layer.0/attention/self/Softmax_output_0")
    assert [(node["op"], node["status"]) for node in graph.nodes.values()] == [
        ("Softmax", "same"),
        ("Add", "context"),
        ("MatMul", "context"),
    ]
    with pytest.raises(OptionError, match="no tensor 'nothing'"):
        around(quantized._alignment, "nothing")


def test_node_details_show_both_sides():
    text = "g (float[N,2] x) => (float[N,2] y) <float k = {2}> { p = Mul(x, k) y = Softmax(p) }"
    alignment = diff(parse(text), parse(text.replace("Softmax", "Softmax<axis = 0>")))._alignment
    assert node_details(alignment, "", "y", "y").to_numpy().tolist()[2:] == [
        ["axis", "-1", "0"],
        ["input 0", "p: float32 N×2", "p: float32 N×2"],
        ["output 0", "y: float32 N×2", "y: float32 N×2"],
    ]
    only_b = node_details(alignment, "", None, "p").set_index("field")
    assert only_b.b["input 1"] == "k: float32 scalar = 2.0" and only_b.a.isna().all()


def test_text_from_a_model_stays_text(tmp_path):
    a, b = (parse("g (float[2] x) => (float[2] y) { y = Relu(x) }") for _ in "ab")
    b.graph.node[0].op_type = b.graph.name = b.producer_name = "<script>\x1b[31m$x$"
    result = diff(a, b)
    page = result.to_html(tmp_path / "diff.html")
    assert page == (tmp_path / "diff.html").read_text(encoding="utf-8")
    for shown in (page, result._repr_html_()):
        assert "&lt;script&gt;" in shown and "<script" not in shown and "data:image/png" in shown
    assert "\x1b" not in repr(result)
