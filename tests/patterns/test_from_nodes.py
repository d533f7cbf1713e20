import pytest
from support import parse

from onnxlab import Graph, OptionError, Pattern, examples


def test_the_text_is_readable():
    model = parse("""g (float[2,3] x) => (float16[2,3] y)
        <float k = {0.1}, float[3,3] w = {1,2,3,4,5,6,7,8,9}> {
        [project] m = MatMul(x, w)  c = Clip(m, , k)  s = Softmax<axis = -1>(c)  y = Cast<to = 10>(s) }""")
    pattern = Pattern.from_nodes(model, ["y", "project", model.graph.node[1], "s"])
    assert str(pattern).splitlines() == [
        "matmul = MatMul(x, w)",
        'clip = Clip(matmul, "", 0.1)',
        "softmax = Softmax(clip)",
        "cast = Cast<to=float16>(softmax)",
        "where const(w)",
    ]
    assert len(pattern.find(model)) == 1


def test_a_constant_that_connects_the_selection_keeps_a_name():
    model = parse(
        "g (float x, float z) => (float a, float b) <float k = {2}> { a = Mul(x, k) b = Add(z, k) }"
    )
    assert len(Pattern.from_nodes(model, ["a", "b"]).find(model)) == 1


def test_odd_operator_names():
    model = parse("g (float x) => (float y) { n = Not(x) w = Where(n, x, x) y = Relu(w) }")
    model.graph.node[2].op_type, model.graph.node[2].domain = "my op", "my-domain"
    assert len(Pattern.from_nodes(model, model.graph.node).find(model)) == 1


@pytest.mark.parametrize("make", [examples.yolo, examples.transformer])
@pytest.mark.parametrize("vary", [lambda model: model, examples.quantized, examples.float16])
@pytest.mark.filterwarnings("ignore:.*ONNX has no operator")
def test_each_node_and_the_whole_model(make, vary):
    graph = Graph(vary(make()))
    for node in graph.nodes:
        assert [node] in [match.nodes for match in Pattern.from_nodes(graph, [node]).find(graph)]
    assert len(Pattern.from_nodes(graph, graph.nodes).find(graph)) == 1


def test_a_bad_selection_is_refused():
    model = parse("g (float x) => (float y) { a = Neg(x) b = Abs(a) y = Exp(b) }")
    with pytest.raises(OptionError, match="nodes between"):
        Pattern.from_nodes(model, ["a", "y"])
    with pytest.raises(OptionError, match="at least one"):
        Pattern.from_nodes(model, [])
