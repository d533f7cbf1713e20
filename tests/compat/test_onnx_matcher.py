import warnings
from copy import deepcopy

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import RewriteError, examples
from onnxlab.compat import onnx_matcher
from onnxlab.compat.onnx_matcher import Matcher

SILU = "Conv(?, c0)\nSigmoid(c0, s0)\nMul([s0, c0], ?)"
HEAD = "Conv(?, b0)\nReshape(b0, c0)\nTranspose(c0, ?)"


@pytest.fixture
def yolo():
    return examples.yolo()


def ops(model):
    return [node.op_type for node in model.graph.node]


def to_relu(i, subgraph):
    conv, _, mul = subgraph
    return [conv, helper.make_node("Relu", conv.output, mul.output, f"relu{i}")], []


def test_matches_are_the_models_own_nodes(yolo, capsys):
    Matcher(SILU).match(yolo)[0][0].name = "renamed"
    Matcher(SILU).print_match(yolo)
    printed = capsys.readouterr().out
    assert "Found 11 subgraphs" in printed and "renamed(Conv)" in printed


@pytest.mark.parametrize("fn", [to_relu, lambda model, i, subgraph: to_relu(i, subgraph)])
def test_silu_becomes_relu(yolo, fn):
    assert Matcher(SILU).replace(yolo, fn) == ops(yolo).count("Relu") == 11
    onnx.checker.check_model(yolo, full_check=True)


def rename_the_parent(model, i, subgraph):
    parent = onnx_matcher.find_node_by_output(model, subgraph[0].input[0])
    parent.output[0] = onnx_matcher.find_node_by_input(model, subgraph[-1].output[0]).input[0]
    return [], []


@pytest.mark.parametrize("fn", [None, rename_the_parent])
def test_the_head_is_deleted_with_its_weights(yolo, fn):
    weights = len(yolo.graph.initializer)
    with pytest.warns(UserWarning, match="no longer fit"):
        assert Matcher(HEAD).replace(yolo, fn) == 2
    onnx.checker.check_model(yolo)
    assert "Transpose" not in ops(yolo)
    assert len(yolo.graph.initializer) == weights - 4
    assert len(Matcher("Mul(?, m)\nSigmoid(m, ?)").match(yolo)) == 2


def test_the_middle_of_a_chain_is_dropped(yolo):
    def keep_the_ends(model, i, subgraph):
        subgraph[-1].input[0] = subgraph[0].output[0]
        return [subgraph[0], subgraph[-1]], []

    matcher = Matcher("Mul(?,a0)\nConv(a0, b0)\nReshape(b0, c0)\nTranspose(c0, d0)\nSigmoid(d0, ?)")
    with pytest.warns(UserWarning, match="no longer fit"):
        assert matcher.replace(yolo, keep_the_ends) == 2
    onnx.checker.check_model(yolo)
    assert len(Matcher("Mul(?, m)\nSigmoid(m, ?)").match(yolo)) == 2


def test_add_becomes_sigmoid(yolo):
    def gate(model, i, subgraph):
        parent, sub, _, mul = subgraph
        sigmoid = helper.make_node("Sigmoid", sub.output, [f"gate{i}"])
        assert onnx_matcher.remove_costnode_by_tensor(model, mul.input[1])
        mul.input[:] = [sub.output[0], f"gate{i}"]
        return [parent, sub, sigmoid, mul], []

    constants = ops(yolo).count("Constant")
    assert Matcher("?(?, i0)\nSub(i0, a0)\nAdd(a0, b0)\nMul(b0, ?)").replace(yolo, gate) == 2
    onnx.checker.check_model(yolo, full_check=True)
    assert len(Matcher("Sub(?, a)\nSigmoid(a, s)\nMul([a, s], ?)").match(yolo)) == 2
    assert ops(yolo).count("Constant") == constants - 4


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("n = Neg(x) y = Abs(n)", ["Abs"]),
        ("a = Abs(x) y = Neg(a)", ["Abs"]),
        ("y = Neg(x)", ["Identity"]),
        ("a = Abs(x) n = Neg(a) m = Neg(n) y = Add(a, m)", ["Abs", "Add"]),
    ],
)
def test_deleting_reconnects(body, left):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    Matcher("Neg(?, ?)").delete(model)
    onnx.checker.check_model(model, full_check=True)
    assert ops(model) == left


def test_a_match_that_lost_a_node_is_passed_over():
    model = parse("g (float[2] x) => (float[2] y) { a = Neg(x) b = Neg(a) y = Neg(b) }")
    assert (Matcher("Neg(?, a)\nNeg(a, ?)").delete(model), ops(model)) == (1, ["Neg"])


def test_weights_are_shared_reused_or_superseded():
    model = parse("""g (float x) => (float y) <float shared = {1}, float own = {2}, float old = {3}> {
        s = Sum(x, shared, own, old) y = Mul(s, shared) }""")

    def fn(model, i, subgraph):
        return [helper.make_node("Max", ["x", "own", "old"], ["s"])], [
            numpy_helper.from_array(np.float32(9), "old")
        ]

    Matcher("Sum(?, ?)").replace(model, fn)
    assert {t.name: numpy_helper.to_array(t) for t in model.graph.initializer} == {
        "shared": 1,
        "own": 2,
        "old": 9,
    }


@pytest.mark.parametrize(
    ("inputs", "outputs", "fault"),
    [(["ghost"], ["n"], "dangling"), (["x"], ["y"], "more than once"), (["y"], ["n"], "cycle")],
)
def test_a_broken_result_is_restored(inputs, outputs, fault):
    model = parse("g (float[2] x) => (float[2] y) { n = Neg(x) y = Abs(n) }")
    before = deepcopy(model)
    with pytest.raises(RewriteError, match=fault):
        Matcher("Neg(?, ?)").replace(model, lambda i, nodes: ([helper.make_node("Exp", inputs, outputs)], []))
    assert model == before


def test_a_failing_function_loses_nothing(yolo):
    with pytest.raises(ZeroDivisionError), warnings.catch_warnings(action="error"):
        Matcher(SILU).replace(yolo, lambda i, nodes: to_relu(1 // (3 - i), nodes))
    assert yolo == examples.yolo()


def test_helpers():
    model = parse("""g (float x) => (float y) <float w = {1}, float spare = {1}, float own = {1}> {
        c = Constant<value_float = 1.0>() idle = Sum(x, w, own) m = Mul(x, c) y = Add(m, w) }""")
    constant, idle, mul, _ = model.graph.node
    assert onnx_matcher.find_nodes_by_input(model, "x") == [idle, mul]
    assert onnx_matcher.find_node_by_output(model, "c") is None
    assert onnx_matcher.find_consts(model, "c") == [constant]
    assert not onnx_matcher.remove_costnode_by_tensor(model, "w")
    onnx_matcher.remove_node_and_info(model, idle)
    assert [len(onnx_matcher.find_initializers(model, name)) for name in ("w", "own")] == [1, 0]
    onnx_matcher.cleanup(model)
    assert (ops(model), [t.name for t in model.graph.initializer]) == (["Constant", "Mul", "Add"], ["w"])


def test_deleting_passes_on_the_data_and_not_a_computed_constant():
    model = parse("""g (float[2] x) => (float[2] y) <double w = {2}> {
        c = Cast<to = 1>(w) m = Mul(c, x) y = Neg(m) }""")
    Matcher("Mul(?, ?)").delete(model)
    assert model.graph.node[-1].input == ["x"]


def test_the_function_may_clean_up():
    model = parse("g (float[2] x) => (float[2] y) { idle = Relu(x) a = Neg(x) y = Neg(a) }")

    def fn(model, i, subgraph):
        onnx_matcher.cleanup(model)
        return [helper.make_node("Abs", subgraph[0].input, subgraph[0].output)], []

    assert (Matcher("Neg(?, ?)").replace(model, fn), ops(model)) == (2, ["Abs", "Abs"])


def test_a_node_that_stays_may_get_a_new_weight_of_the_same_name():
    model = parse("g (float x) => (float y) <float w = {2}> { y = Mul(x, w) }")
    weight = numpy_helper.from_array(np.float32(3), "w")
    Matcher("Mul(?, ?)").replace(model, lambda i, nodes: (nodes, [weight]))
    assert list(model.graph.initializer) == [weight]


@pytest.mark.parametrize("result", [None, ([],), (["Relu"], []), ([], [1])])
def test_a_wrong_result_is_named(yolo, result):
    with pytest.raises(RewriteError, match="must return"):
        Matcher(SILU).replace(yolo, lambda i, nodes: result)


def test_the_originals_keywords_and_lexer(yolo, capsys):
    matcher = Matcher(pattern="Conv/Gemm(?, c0)\n  Sigmoid(c0, s0)\nMul([s0, c0], ?)")
    assert matcher.lexer.lines[1] == "Sigmoid(c0,s0)"
    assert matcher.lexer.patterns[::2] == [[["Conv", "Gemm"], ["?"], ["c0"]], [["Mul"], ["s0", "c0"], ["?"]]]
    conv = onnx_matcher.find_node_by_input(yolo, input="images")
    assert onnx_matcher.find_nodes_by_output(yolo, output=conv.output[0]) == [conv]
    assert not onnx_matcher.remove_costnode_by_tensor(yolo, tensor_name="images")
    assert matcher.replace(yolo, new_graph_fn=to_relu) == 11
    first, weights = list(yolo.graph.node[1:3]), len(yolo.graph.initializer)
    onnx_matcher.remove_node_and_init_by_indexs(yolo, [0, 3, 0], [1])
    assert (list(yolo.graph.node[:2]), len(yolo.graph.initializer)) == (first, weights - 1)
    onnx_matcher.log("done")
    assert capsys.readouterr().out.endswith("]: done\n")
