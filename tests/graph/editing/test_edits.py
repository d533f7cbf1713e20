import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper, parser
from support import parse

from onnxlab import Graph, ModelError, OptionError, examples

CHAIN = "g (float[2] x) => (float[2] y) <float[2] w = {1,2}> { [neg] a = Neg(x) b = Mul(a, w) y = Relu(b) }"
TWICE = parser.parse_function('<domain: "lib", opset_import: ["": 21]> twice (a) => (b) { b = Add(a, a) }')


def run(graph, **feeds):
    model = graph.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def y(graph):
    return run(graph, x=np.float32([-1, 2]))[0].tolist()


def ops(graph):
    return [node.op_type for node in graph.nodes]


def test_replacing_keeps_the_index_right():
    graph = Graph(parse(CHAIN))
    snapshot, length = Graph(graph), len(graph)
    new = [helper.make_node("Abs", ["t"], ["a"]), helper.make_node("Add", ["x", "one"], ["t"])]
    graph.replace("neg", [*new, numpy_helper.from_array(np.float32(1), "one")])
    assert (ops(graph), len(graph), y(graph)) == (["Add", "Abs", "Mul", "Relu"], length + 2, [0, 6])
    assert (graph.consumers("x"), graph.producer("a"), graph.shape("t")) == ([new[1]], new[0], (2,))
    assert y(snapshot) == [1, 0]


def test_replacing_with_another_opset_and_in_a_branch():
    graph = Graph(
        parse("""g (float[2] x) => (float[2] y) <bool c = {1}> { y = If(c) <
        then_branch = t () => (float[2] p) { p = Neg(x) },
        else_branch = e () => (float[2] q) { q = Abs(x) }> }""")
    )
    gelu = helper.make_node("Gelu", ["x"], ["p"], domain="com.microsoft")
    graph.replace("p", gelu, opsets={"com.microsoft": 1})
    assert y(graph) == pytest.approx([-0.1587, 1.9545], abs=1e-3)


@pytest.mark.parametrize(
    ("node", "opsets", "fault"),
    [
        (helper.make_node("Abs", ["ghost"], ["a"]), {}, "dangling input.*ghost"),
        (helper.make_node("Abs", ["x"], ["other"]), {}, "dangling input.*'a'"),
        (helper.make_node("Abs", ["y"], ["a"]), {}, "cycle"),
        (helper.make_node("Dropout", ["x"], ["a", "b"]), {}, "more than once"),
        (helper.make_node("Abs", ["x", "x"], ["a"]), {}, "input size 2"),
        (helper.make_node("Cast", ["x"], ["a"], to=7), {}, "inconsistent type"),
        (helper.make_node("Abs", ["x"], ["a"], domain="lib"), {}, "No opset import"),
        (helper.make_node("Abs", ["x"], ["a"]), {"": 22}, "upgrade_opset"),
    ],
)
def test_a_failed_edit_changes_nothing(node, opsets, fault):
    graph = Graph(parse(CHAIN))
    with pytest.raises(ModelError, match=fault):
        graph.replace("a", [node], opsets=opsets)
    assert graph.to_onnx() == parse(CHAIN)


@pytest.mark.parametrize(
    ("weights", "nodes", "left"),
    [
        ("<float[2] w = {1,2}>", "", ["Mul"]),
        ("", "w = Constant<value_floats = [1.0, 2.0]>()", ["Constant", "Mul"]),
        ("<float[2] v = {1,2}>", "w = Neg(v)", ["Constant", "Mul"]),
    ],
)
def test_setting_a_value(weights, nodes, left):
    graph = Graph(parse(f"g (float[2] x) => (float[2] y) {weights} {{ {nodes} y = Mul(x, w) }}"))
    graph.set_value("w", [3, 4])
    assert (y(graph), graph.value("w").dtype, ops(graph)) == ([-3, 8], np.float32, left)
    with pytest.raises(ModelError, match="left as it was"):
        graph.set_value("w", [1, 2, 3])
    with pytest.raises(ModelError, match="not constant"):
        graph.set_value("x", [1, 2])
    with pytest.raises(OptionError, match="does not fit"):
        graph.set_value("w", "text")


def test_a_new_large_weight_outlives_the_graph_it_was_set_on():
    graph = Graph(examples.yolo())
    name = "model.4.conv.weight"
    graph.set_value(name, doubled := graph.value(name) * 2)
    graph = Graph(graph)
    np.testing.assert_array_equal(graph.value(name), doubled)
    assert run(graph, images=np.zeros((1, 3, 64, 64), np.float32))[0].shape == (1, 240, 8)


def test_fresh_names_are_unique_across_scopes_and_calls():
    graph = Graph(
        parse("""g (bool c) => (bool t) { [t_1] t = If(c) <then_branch = a () => (bool t_2) { t_2 = Not(c) },
        else_branch = b () => (bool t_3) { t_3 = Not(c) }> }""")
    )
    assert [graph.fresh_name(hint) for hint in ("t", "t", "new", "new")] == ["t_4", "t_5", "new", "new_1"]


def test_removing_what_is_unused():
    graph = Graph(
        parse("""g (float[2] x, float k) => (float[2] y)
        <float k = {1}, float w = {2}, float v = {3}, bool c = {1}> {
        a = Mul(x, v)  idle = Neg(a)  used = Mul(x, w)
        y = If(c) <then_branch = t () => (float[2] p) { inner = Abs(idle) p = Neg(used) },
                   else_branch = e () => (float[2] q) { q = Abs(x) }> }""")
    )
    graph.remove_unused()
    assert (ops(graph), y(graph)) == (["Mul", "If"], [2, -4])
    assert [entry.name for entry in graph if entry.kind == "initializer"] == ["k", "w", "c"]


def test_sorting():
    graph = Graph(parse("g (float[2] x) => (float[2] y) { y = Abs(a) a = Neg(x) }"))
    graph.sort()
    assert ops(graph) == ["Neg", "Abs"]
    with pytest.raises(ModelError, match="cycle"):
        Graph(parse("g (float x) => (float y) { y = Abs(a) a = Neg(y) }")).sort()


def test_upgrading_keeps_values_weights_and_the_rest():
    model = parse("""<ir_version: 3, opset_import: ["": 9], producer_name: "me">
        g (float[2] x, float[2000] w) => (float[1,2] y) {
        m = ReduceMean<axes = [0]>(w)  a = Add(x, m)  c = Clip<min = 0.0>(a)
        y = Unsqueeze<axes = [0]>(c) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.full(2000, 0.5, np.float32), "w"))
    graph = Graph(model)
    graph.upgrade_opset(21)
    assert (graph.opsets, y(graph), graph.is_constant("w")) == ({"": 21}, [[0, 2.5]], True)
    assert graph.to_onnx().producer_name == "me"
    with pytest.raises(OptionError, match="Choose 21 to"):
        graph.upgrade_opset(13)


@pytest.mark.parametrize("body", ["Add(a, a)", "ReduceMax<axes = [0]>(a)"])
def test_upgrading_with_functions(body):
    graph = Graph(
        parse(f"""<ir_version: 8, opset_import: ["": 17, "lib": 1]>
        g (float[2] x) => (float[?] y) {{ m = ReduceMin<axes = [0]>(x) s = Sub(x, m) y = lib.f(s) }}
        <domain: "lib", opset_import: ["": 17]> f (a) => (b) {{ b = {body} }}""")
    )
    before = y(graph)
    graph.upgrade_opset(18)
    assert (y(graph), len(graph.to_onnx().functions)) == (before, "Add" in body)


def test_upgrading_keeps_large_constants_and_sparse_weights():
    model = parse("""<ir_version: 7, opset_import: ["": 11]> g (float[2] x) => (float[2] y) {
        m = ReduceMean<axes = [0]>(c)  y = Add(x, m) }""")
    weight = numpy_helper.from_array(np.full(2000, 0.5, np.float32))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=weight))
    parts = numpy_helper.from_array(np.float32([5]), "rare"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2]))
    graph = Graph(model)
    graph.upgrade_opset(18)
    assert (y(graph), graph.value("rare").tolist()) == ([-0.5, 2.5], [0, 5])


def test_adding_a_function():
    graph = Graph(parse(CHAIN))
    graph.add_function(TWICE)
    graph.replace("neg", helper.make_node("twice", ["x"], ["a"], domain="lib"))
    assert y(graph) == [0, 8]
    with pytest.raises(ModelError, match="twice already"):
        graph.add_function(TWICE)


def test_extracting():
    graph = Graph(parse(CHAIN))
    part = graph.extract("a", "b")
    assert (ops(part), run(part, a=np.float32([5, 6]))[0].tolist()) == (["Mul"], [5, 12])
    assert graph.extract(["a", "w"], ["y", "b"]).inputs == ["a", "w"]
    with pytest.raises(OptionError, match="also need 'x'"):
        graph.extract("b", "a")


def test_extracting_at_one_output_of_a_split():
    graph = Graph(parse("g (float[4] x) => (float[2] y) { a, b = Split<num_outputs = 2>(x) y = Sub(a, b) }"))
    part = graph.extract(["x", "a"], "y")
    assert run(part, x=np.float32([0, 0, 1, 2]), a=np.float32([5, 5]))[0].tolist() == [4, 3]


def test_upgrading_keeps_the_operators_that_a_runtime_added():
    graph = Graph(
        parse("""<ir_version: 8, opset_import: ["": 11]> g (float[2] x) => (float[1,2] y)
        <float[2] w = {1,2}> {
        n = LayerNormalization<epsilon = 0.0>(x, w) y = Unsqueeze<axes = [0]>(n) }""")
    )
    graph.upgrade_opset(17)
    assert (graph.opsets, y(graph)) == ({"": 17}, [[-1, 2]])


def test_a_node_may_give_way_to_a_single_tensor():
    graph = Graph(parse(CHAIN))
    graph.replace("a", numpy_helper.from_array(np.float32([3, 4]), "a"))
    assert y(graph) == [3, 8]


@pytest.mark.parametrize(
    "call",
    [
        lambda graph: graph.set_value("w", None),
        lambda graph: graph.set_value("w", "1"),
        lambda graph: graph.replace("a", None),
        lambda graph: graph.replace(None, []),
        lambda graph: graph.add_function("twice"),
        lambda graph: graph.extract(None, "y"),
        lambda graph: graph.producer(graph.node("a")),
        lambda graph: graph.save(None),
    ],
)
def test_arguments_of_the_wrong_kind_are_refused(call):
    graph = Graph(parse(CHAIN))
    with pytest.raises(OptionError):
        call(graph)
    assert graph.to_onnx() == parse(CHAIN)
