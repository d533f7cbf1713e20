from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import parse

from onnxlab import ModelError, examples

RANDOM = np.random.default_rng(0)
FEEDS = {
    examples.yolo: {"images": RANDOM.normal(size=(2, 3, 64, 64)).astype(np.float32)},
    examples.transformer: {
        "input_ids": RANDOM.integers(0, 100, (2, 7)),
        "attention_mask": np.ones((2, 7), np.int64),
    },
}
each_model = pytest.mark.parametrize("build", FEEDS)


def run(model, feed):
    onnx.checker.check_model(model, full_check=True)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)[0]


def error(build, variant):
    a, b = run(build(), FEEDS[build]), run(variant(build()), FEEDS[build])
    assert a.dtype == b.dtype == np.float32
    return np.linalg.norm(a - b) / np.linalg.norm(a)


def operators(model):
    return Counter(node.op_type for node in model.graph.node)


@each_model
def test_the_seed_decides_the_weights(build):
    assert build(1) == build(1) != build(2)


@each_model
@pytest.mark.parametrize(
    "variant", [examples.quantized, examples.float16, examples.faulty, examples.scrambled]
)
def test_a_variant_is_repeatable_and_leaves_its_source_and_interface_alone(build, variant):
    model = build()
    result = variant(model)
    assert model == build() != result == variant(model)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)


@each_model
def test_each_variant_errs_as_much_as_its_kind_does(build):
    assert error(build, examples.scrambled) == 0
    assert 0 < error(build, examples.float16) < 3e-3
    assert 3e-3 < error(build, examples.quantized) < 0.2


@each_model
@pytest.mark.parametrize("seed", range(8))
def test_a_fault_is_one_edit_that_shows_in_the_output(build, seed):
    a, b = build().graph, examples.faulty(build(), seed).graph
    assert sum(x != y for x, y in zip([*a.node, *a.initializer], [*b.node, *b.initializer], strict=True)) == 1
    assert error(build, lambda model: examples.faulty(model, seed)) > 1e-3


def test_a_model_with_no_place_for_a_fault_is_refused():
    with pytest.raises(ModelError, match="needs a Conv"):
        examples.faulty(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"))


def test_query_key_and_value_share_one_quantizer():
    counts = operators(examples.quantized(examples.transformer(layers=3)))
    assert (counts["MatMulInteger"], counts["DynamicQuantizeLinear"], counts["MatMul"]) == (18, 12, 6)


def test_scrambling_changes_every_inner_name_and_the_order():
    model = examples.transformer()
    result = examples.scrambled(model)
    before, after = (
        {n for node in m.graph.node for n in (node.name, *node.input, *node.output)} for m in (model, result)
    )
    assert before & after == {"input_ids", "attention_mask", "last_hidden_state"}
    assert operators(model) == operators(result)
    assert [node.op_type for node in model.graph.node] != [node.op_type for node in result.graph.node]


def test_only_commutative_operands_are_swapped():
    model = parse("g (float[1] a, float[1] b) => (float[1] s, float[1] d) { s = Add(a, b) d = Sub(a, b) }")
    seen = {(n.op_type, *n.input) for seed in range(10) for n in examples.scrambled(model, seed).graph.node}
    assert seen == {("Add", "a", "b"), ("Add", "b", "a"), ("Sub", "a", "b")}


NESTED = """
<ir_version: 10, opset_import: ["": 21, "local": 1]>
g (float[2] x, bool c, float[2] default) => (float[2] y)
<float[2] default = {1, 2}, float top = {9}, float[2] late> {
    outer = Neg(x)
    picked = If(c) <
        then_branch = t () => (float[2] r) {
            r = If(c) <
                then_branch = tt () => (float[2] q) { late = Abs(outer) q = Sub(late, default) },
                else_branch = te () => (float[2] q) { q = Identity(x) }
            >
        },
        else_branch = e () => (float[2] r) { r = Identity(outer) }
    >
    late = Clip(x, "", top)
    y = local.Mix(picked, late)
}
<domain: "local", opset_import: ["": 21]>
Mix (x, b) => (y) { outer = Mul(x, x) other = Exp(b) y = Sub(outer, other) }
"""


@pytest.mark.parametrize("seed", range(10))
def test_scrambling_respects_scopes(seed):
    model, feed = parse(NESTED), {"x": np.float32([3, -4]), "c": np.array(True)}
    result = examples.scrambled(model, seed)
    np.testing.assert_allclose(run(result, feed), 4 - np.exp([3, -4]), rtol=1e-6)
    assert "default" in [tensor.name for tensor in result.graph.initializer]
    assert not any(name in str(result) for name in ('"outer"', '"late"', '"other"', '"q"', '"top"'))


def test_scrambling_renames_sparse_initializers():
    model = parse("g (float[2] x) => (float[2] y) { y = Sub(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([1]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2]))
    graph = examples.scrambled(model).graph
    assert graph.node[0].input[1] == graph.sparse_initializer[0].values.name != "w"


def test_scrambling_keeps_the_nodes_of_a_broken_model():
    model = parse("g (float[1] x) => (float[1] y) { a = Add(b, missing) b = Neg(a) y = Abs(x) y = Exp(x) }")
    assert operators(examples.scrambled(model)) == operators(model)


def test_scrambling_takes_names_that_are_not_utf8():
    text = parse("g (float[1] xxxx) => (float[1] y) { tttt = Add(xxxx, xxxx) y = Mul(tttt, xxxx) }")
    model = onnx.load_from_string(
        text.SerializeToString().replace(b"xxxx", b"\xffxxx").replace(b"tttt", b"\xffttt")
    )
    for seed in range(4):
        data = examples.scrambled(model, seed).SerializeToString()
        assert (data.count(b"\xffxxx"), data.count(b"\xffttt")) == (4, 0)


def test_scrambling_sorts_a_long_unsorted_chain():
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in reversed(range(5000))]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in ("v0", "v5000"))
    result = examples.scrambled(helper.make_model(helper.make_graph(nodes, "g", [x], [y])))
    onnx.checker.check_model(result)
    assert result.graph.node[-1].output == ["v5000"]
