import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser
from support import parse

from onnxlab import Graph, ModelError, OptionError, examples

MODEL = """g (float[N,3] x, bool c, float k) => (float[N,3] y) <float k = {1}, float[3] w = {1,2,3}> {
    [soft] s = Softmax(x)  m = Mul(s, w)
    [choice] y = If(c) <then_branch = t () => (float[N,3] p) { p = Add(s, k) },
                        else_branch = e () => (float[N,3] p) { p = Abs(m) }> }"""


def with_sparse(model):
    values, indices = numpy_helper.from_array(np.float32([5]), "rare"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    return model


def test_entries():
    model = with_sparse(parse(MODEL))
    graph = Graph(model)
    kinds = ["input"] * 3 + ["initializer"] * 2 + ["sparse initializer"] + ["node"] * 3 + ["output"]
    assert [entry.kind for entry in graph] == kinds == graph.to_frame().kind.tolist()
    assert (len(graph), graph[-1].name, graph[6].proto) == (10, "y", model.graph.node[0])
    assert (graph.inputs, graph.outputs) == (["x", "c"], ["y"])
    assert graph.value("rare").tolist() == [0, 5, 0]


def test_wiring_types_and_attributes():
    graph = Graph(parse(MODEL))
    assert graph.node("soft") == graph.node("s") == graph.producer("s")
    assert graph.producer("w") is None
    assert [node.op_type for node in graph.consumers("s")] == ["Mul", "If"]
    assert (graph.shape("m"), graph.dtype("m")) == (("N", 3), "float32")
    assert graph.attributes("soft") == {"axis": -1}
    assert graph.opsets == {"": 21, "ai.onnx.ml": 3}
    assert graph.producer("p", scope="y/else_branch").op_type == "Abs"
    with pytest.raises(OptionError, match="Did you mean 'choice'"):
        graph.node("chioce")
    with pytest.raises(OptionError, match="no tensor 'nothing'"):
        graph.shape("nothing")


def test_sizes_that_inference_cannot_know_have_no_name():
    assert Graph(parse("g (float[4] x) => (int64[1,?] y) { n = NonZero(x) y = Abs(n) }")).shape("n") == (
        1,
        None,
    )


def test_a_duplicate_node_name_is_not_guessed():
    graph = Graph(parse("g (float x) => (float y) { [twin] a = Neg(x) [twin] y = Abs(a) }"))
    with pytest.raises(OptionError, match="2 nodes are named 'twin'"):
        graph.node("twin")


def test_a_nodes_name_comes_before_another_nodes_output():
    assert Graph(parse("g (float x) => (float y) { a = Neg(x) [a] y = Abs(a) }")).node("a").op_type == "Abs"


def test_what_comes_out_is_a_copy():
    model = parse(MODEL)
    graph = Graph(model)
    graph.node("soft").op_type = graph[3].proto.name = graph.attributes("y")["then_branch"].name = "changed"
    graph.value("w")[0] = 9
    assert graph.to_onnx() == model


def test_constants():
    graph = Graph(
        parse("""<ir_version: 10, opset_import: ["": 21, "lib": 1]>
        g (float[2] x, float k) => (float[2] y) <float k = {1}, float[2] w = {1,2}, bool yes = {1}> {
            c = Constant<value_float = 3.0>()  m = Mul(w, c)  total = ReduceSum<keepdims = 0>(m)
            called = lib.twice(m)  lucky = lib.noise(w)  unknown = lib.Other(w)
            chosen = If(yes) <then_branch = t () => (float[2] p) { p = Neg(m) },
                              else_branch = e () => (float[2] q) { q = Abs(m) }>
            r = RandomUniformLike(w)  after = Neg(r)  o = Mul(w, k)  y = Add(x, m) }
        <domain: "lib", opset_import: ["": 21]> twice (a) => (b) { b = Add(a, a) }
        <domain: "lib", opset_import: ["": 21]> noise (a) => (b) { b = RandomNormalLike(a) }""")
    )
    names = [entry.name for entry in graph if graph.is_constant(entry.name)]
    assert {name: graph.value(name).tolist() for name in names} == {
        "w": [1, 2],
        "yes": True,
        "c": 3,
        "m": [3, 6],
        "total": 9,
        "called": [6, 12],
        "chosen": [-3, -6],
    }
    assert graph.value("k") == 1  # a default, though no constant
    with pytest.raises(ModelError, match="not constant"):
        graph.value("after")


def test_a_huge_constant_is_not_computed():
    text = """g () => (float y) <int64[2] s = {1000000,1000000}> {
        n = Abs(s) z = ConstantOfShape(n) y = ReduceSum(z) }"""
    with pytest.raises(ModelError, match="1,000,000,000,000 elements"):
        Graph(parse(text)).value("y")


def test_a_long_constant_chain_needs_no_recursion():
    model = parse("g () => (float t1500) <float t0 = {1}> { t1 = Neg(t0) }")
    model.graph.node.extend(helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(1, 1500))
    assert Graph(model).value("t1500") == 1


def test_graphs_and_functions_keep_their_type():
    function = parser.parse_function("""<domain: "lib", opset_import: ["": 21]>
        f <k> (a) => (b) { idle = Neg(a) c = Constant<value_float: float = @k>() b = Mul(a, c) }""")
    graph = Graph(function)
    assert not graph.is_constant("c")
    graph.remove_unused()
    del function.node[0]
    assert graph.to_onnx() == function
    assert Graph(parse(MODEL).graph).to_onnx() == parse(MODEL).graph


def test_pictures_and_reprs():
    graph = Graph(parse(MODEL))
    whole = graph.to_networkx()
    assert set(whole.edges) == {
        ("x", "s"),
        ("s", "m"),
        ("w", "m"),
        *((source, "y") for source in "cskm"),
        ("y", "output:y"),
    }
    assert whole.edges["s", "m"]["shape"] == "N×3"
    near = graph.to_networkx("soft")
    assert dict(near.nodes(data="status")) == {"s": "matched", "x": "context", "m": "context", "y": "context"}
    assert repr(graph).startswith("<Graph 'g': 3 nodes, 2 initializers, opset 21")
    model = examples.yolo()
    model.graph.input.append(helper.make_tensor_value_info("<b>bold</b>", TensorProto.FLOAT, []))
    assert "&lt;b&gt;bold" in Graph(model)._repr_html_()


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (11, "Softmax(ones)", [0.25] * 4),
        (11, "Hardmax(ones)", [1, 0, 0, 0]),
        (13, "DequantizeLinear(q, s)", [0.5, 1]),
    ],
)
def test_computed_values_follow_the_models_own_opset(opset, node, expected):
    graph = Graph(
        parse(f"""<ir_version: 8, opset_import: ["": {opset}]> g () => (float[?] y)
        <float[1,2,2] ones = {{1,1,1,1}}, int8[2] q = {{1,2}}, float s = {{0.5}}> {{ y = {node} }}""")
    )
    assert graph.value("y").ravel().tolist() == expected


def test_a_tensor_out_of_sight_is_located():
    with pytest.raises(OptionError, match="'p' is in y/then_branch, and cannot be seen from the main graph"):
        Graph(parse(MODEL)).extract("x", "p")
