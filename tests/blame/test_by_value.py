"""Pairs that only the values reveal, and pairs that only the values refute."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse, real_pairs
from support.weighted import cnn, with_weights

from onnxlab import Graph, compare, examples
from onnxlab.blame.pairing import layouts
from onnxlab.graph import as_model


def summary(result):
    return result.culprits[["name_a", "status"]].values.tolist()


@pytest.mark.parametrize(
    ("shape_a", "shape_b"),
    [((2, 3, 4), (4, 2, 3)), ((2, 3, 4, 5), (6, 5, 4)), ((2, 12, 3, 3), (2, 16, 3, 3)), ((5, 3), (4, 8))],
)
def test_every_layout_goes_there_and_back(shape_a, shape_b):
    a = np.arange(1, np.prod(shape_a) + 1).reshape(shape_a)
    found = list(layouts.possible(shape_a, shape_b))
    assert found
    for layout in found:
        b = layout.to_b(a)
        np.testing.assert_array_equal(layout.to_a(b), a)
        np.testing.assert_array_equal(b.reshape(-1)[layout.positions_in_b(np.arange(a.size))], a.reshape(-1))


ROWS = """g (float[6,6] x) => (float[6,6] y)
    { p = MatMul(x, u) t = Tanh(p) q = MatMul(t, v) s = Sin(q) r = MatMul(s, w) y = Cos(r) }"""
COLUMNS = """g (float[6,6] x) => (float[6,6] y)
    { c = Transpose(x) e = Einsum<equation="ki,kj->ij">(u, c) f = Tanh(e)
      g = Einsum<equation="ki,kj->ij">(v, f) h = Sin(g)
      i = Einsum<equation="ki,kj->ij">(w, h) j = Cos(i) y = Transpose(j) }"""
MATRICES = {"u": (6, 6), "v": (6, 6), "w": (6, 6)}


def test_a_transposed_model_gets_a_layer_for_each_product():
    result = compare(with_weights(ROWS, MATRICES), with_weights(COLUMNS, MATRICES))
    layers = result.layers.set_index("name_a")
    assert result and result.culprits.empty
    assert layers.name_b[["p", "q", "r"]].tolist() == ["e", "g", "i"]
    assert set(layers.paired_by[["p", "q", "r"]]) == {"values"}
    np.testing.assert_allclose(*result.tensors("q"), atol=1e-5)


@pytest.mark.parametrize("spoiled", ["u", "v", "w", "uw"])
def test_faults_in_a_transposed_model_are_all_found(spoiled, tmp_path):
    b = with_weights(COLUMNS, MATRICES, scaled=dict.fromkeys(spoiled, 1.5))
    result = compare(with_weights(ROWS, MATRICES), b)
    assert sorted(result.culprits.name_a) == [{"u": "p", "v": "q", "w": "r"}[name] for name in spoiled]
    assert result.culprits.own_rel_l2.tolist() == pytest.approx([0.5] * len(spoiled), rel=1e-4)
    folder = result.save_repro(result.culprits.name_a[0], tmp_path)
    assert compare(folder / "a.onnx", folder / "b.onnx", inputs=folder).outputs.rel_l2[0] == pytest.approx(
        0.5, rel=1e-4
    )


def test_a_wrong_transpose_is_the_culprit_and_not_the_next_node():
    text = "g (float[4,4,4] x) => (y) {{ e = Exp(x) t = Transpose<perm={}>(e) m = MatMul(t, w) y = Tanh(m) }}"
    a, b = (with_weights(text.format(perm), {"w": (4, 4)}) for perm in ([1, 0, 2], [0, 2, 1]))
    assert summary(compare(a, b)) == [["t", "culprit"]]


def test_a_moved_factor_is_innocent_behind_a_real_fault():
    text = """g (float[32] x) => (float[32] y) <float j = {{{}}}, float k = {{{}}}>
        {{ f = {}(x) e = Exp(f) m = Mul(e, j) r = Relu(m) s = Mul(r, k) y = Sin(s) }}"""
    assert summary(compare(parse(text.format(2, 3, "Sin")), parse(text.format(3, 2, "Cos")))) == [
        ["f", "culprit"]
    ]


MASKED = """g (float[4,8] x) => (float[4,8] y) <float low = {{{}}}, float zero = {{0}}, float floor = {{-1}}>
    {{ f = {}(x) keep = Greater(x, floor) m = Where(keep, zero, low) s = Add(f, m) y = Softmax(s) }}"""


@pytest.mark.parametrize(("first", "culprits"), [("Sin", []), ("Cos", [["f", "culprit"]])])
def test_another_mask_value_is_harmless(first, culprits):
    result = compare(parse(MASKED.format("-inf", "Sin")), parse(MASKED.format("-3e38", first)))
    assert summary(result) == culprits
    assert result.layers.set_index("name_a").status["m"] == "harmless"


@pytest.mark.parametrize("low", ["-inf", "-1e4"])
def test_another_mask_value_stays_harmless_when_its_reader_is_at_fault(low):
    b = MASKED.format("-3e38", "Sin").replace("Add(f, m)", "Sub(f, m)")
    result = compare(parse(MASKED.format(low, "Sin")), parse(b))
    assert result.culprits.name_a.tolist() == ["s"]
    assert result.layers.set_index("name_a").status["m"] == "harmless"


def test_a_mask_that_is_too_weak_is_blamed_beside_its_faulty_reader():
    b = MASKED.format("-2", "Sin").replace("Add(f, m)", "Sub(f, m)")
    assert set(compare(parse(MASKED.format("-inf", "Sin")), parse(b)).culprits.name_a) == {"m", "s"}


@pytest.mark.parametrize(("last", "culprits"), [(-1, []), (2, [["s", "culprit"]])])
def test_shape_arithmetic_is_a_culprit_only_when_it_is_the_cause(last, culprits):
    text = """g (float[N,8] x) => (y) <int64[2] tail = {{{}, {}}}>
        {{ n = Shape<end=1>(x) s = Concat<axis=0>(n, tail) r = Reshape(x, s) y = Softmax(r) }}"""
    b = text.format(2, -1) if last == -1 else text.format(4, 2)
    assert summary(compare(parse(text.format(2, 4)), parse(b))) == culprits


def test_constant_tensors_are_not_paired_by_their_values():
    a = parse("g (float[32] x) => (y) { z = Sub(x, x) e = Exp(z) y = Add(e, x) }")
    b = parse("g (float[32] x) => (y) { n = Neg(x) s = Sum(x, n) c = Cos(s) y = Sum(c, x, s) }")
    assert "values" not in compare(a, b).layers.paired_by.tolist()


def test_a_layer_of_many_nodes_says_so_and_names_its_result():
    a = parse("g (float[32] x) => (y) { n = Neg(x) e = Exp(n) s = Softsign(e) y = Mul(s, x) }")
    b = parse("g (float[32] x) => (y) { y = Gelu(x) }")
    b.graph.node[0].name = "fused"
    (culprit,) = compare(a, b).culprits.itertuples()
    assert (culprit.span, culprit.op_b, culprit.node_b) == (4, "Gelu", "fused")
    assert culprit.op == "Neg, Exp, Softsign, Mul" and culprit.node_a == "y"
    assert "spans 4 nodes" in culprit.detail


@pytest.mark.parametrize("spoiled", [(), ("w0",), ("w1",), ("w2",), ("w0", "w3")])
def test_a_blocked_layout_with_padded_channels(spoiled, tmp_path):
    onnx.save(cnn(scaled=dict.fromkeys(spoiled, -1.5)), tmp_path / "plain.onnx")
    real_pairs.blocked(tmp_path / "plain.onnx", tmp_path / "blocked.onnx")
    result = compare(cnn(), examples.scrambled(onnx.load(tmp_path / "blocked.onnx")))
    assert sorted(result.culprits.node_a) == [f"conv{name[1]}" for name in spoiled]
    assert {f"conv{index}" for index in range(4)} <= set(result.layers.node_a)


def quantized_cnn(folder, form, **options):
    onnx.save(cnn(), folder / "float.onnx")
    feeds = [
        {"x": np.random.default_rng(seed).standard_normal((1, 3, 16, 16), np.float32)} for seed in range(4)
    ]
    real_pairs.quantize(folder / "float.onnx", folder / "int8.onnx", feeds, form, **options)
    return onnx.load(folder / "int8.onnx"), feeds[0]


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_each_quantized_conv_is_a_culprit_once(form, tmp_path):
    quantized, feed = quantized_cnn(tmp_path, form)
    result = compare(cnn(), examples.scrambled(quantized), inputs=feed)
    culprits = result.culprits
    assert culprits.name_a.is_unique and culprits.own_rel_l2.max() < 0.05
    assert sorted(culprits.node_a[culprits.op == "Conv"]) == [f"conv{index}" for index in range(4)]
    assert culprits.detail.str.startswith("the error is from").all()
    assert np.isfinite(result.impact(None).rel_l2).all()
    worst = culprits[culprits.op == "Conv"].iloc[-1]
    folder = result.save_repro(worst.name_a, tmp_path / "repro")
    again = compare(folder / "a.onnx", folder / "b.onnx", inputs=folder)
    assert again.outputs.rel_l2[0] == pytest.approx(worst.own_rel_l2, rel=1e-3)


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_a_wrong_weight_scale_is_more_than_quantization_explains(form, tmp_path):
    quantized, feed = quantized_cnn(tmp_path, form)
    scale = next(tensor for tensor in quantized.graph.initializer if tensor.name == "w2_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(0.7), scale.name))
    first = compare(cnn(), quantized, inputs=feed).culprits.iloc[0]
    assert first.node_a == "conv2" and "than its quantization explains" in first.detail


def test_a_quantized_reference_gets_layers_too(tmp_path):
    quantized, feed = quantized_cnn(tmp_path, "qoperator")
    layers = compare(quantized, cnn(), inputs=feed).layers
    assert (layers.op == "QLinearConv").sum() == 4 and layers.own_rel_l2.max() < 0.05


QDQ_MATMUL = """g (float[16,32] x) => (y) <float s = {{{}}}, int8 z = {{0}}, float ws = {{{}}}>
    {{ w = DequantizeLinear(wq, ws, z) m = MatMul(x, w)
       q = QuantizeLinear(m, s, z) y = DequantizeLinear(q, s, z) }}"""


@pytest.mark.parametrize(
    ("outlier", "scale", "cause"), [(1, 2.0, "activations"), (1, 0.02, "clipping"), (40, 4.0, "weights")]
)
def test_the_cause_of_a_quantized_layers_error_is_named(outlier, scale, cause):
    weight = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    weight[0, 0] = 3 * outlier
    step = np.abs(weight).max() / 127
    a, b = parse("g (float[16,32] x) => (y) { y = MatMul(x, w) }"), parse(QDQ_MATMUL.format(scale, step))
    a.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    b.graph.initializer.append(numpy_helper.from_array(np.rint(weight / step).astype(np.int8), "wq"))
    result = compare(a, b, samples=1)
    (culprit,) = result.culprits.itertuples()
    assert culprit.detail.startswith(f"the error is from {cause}")
    assert any("per_channel" in note for note in result.notes) == (cause == "weights")


def test_both_exporters_agree_and_a_transposed_weight_is_the_only_culprit(distilbert):
    feed = {"input_ids": [[101, 2307, 3185, 999, 102, 0]], "attention_mask": [[1, 1, 1, 1, 1, 0]]}
    b = Graph(distilbert("dynamo"))
    assert compare(distilbert(), b, inputs=feed).culprits.empty
    products = [node for node in as_model(b).main.by_op["MatMul"] if node.inputs[1] in node.scope.weights]
    weight = products[3 * 6 + 1].inputs[1]
    b.set_value(weight, b.value(weight).T)
    (culprit,) = compare(distilbert(), b, inputs=feed).culprits.itertuples()
    assert (culprit.op, culprit.block) == ("MatMul", "distilbert/transformer/layer.3/attention/k_lin")


def dynamically_quantized(model, folder):
    from onnxruntime.quantization import quantize_dynamic

    onnx.save(model, folder / "float.onnx")
    quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", reduce_range=True)
    return folder / "int8.onnx"


def test_rounding_an_input_of_the_model_is_not_put_down_to_the_weights(tmp_path):
    model = parse("g (float[8,32] x) => (float[8,32] y) { y = MatMul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.eye(32, dtype=np.float32), "w"))
    detail = compare(model, dynamically_quantized(model, tmp_path)).culprits.detail[0]
    assert detail.startswith("the error is from activations")


def test_a_quantized_lstm_is_not_called_faulty(tmp_path):
    text = "g (float[5,2,8] x) => (float[5,1,2,8] y) { y = LSTM<hidden_size=8>(x, w, r) }"
    model = with_weights(text, {"w": (1, 32, 8), "r": (1, 32, 8)})
    detail = compare(model, dynamically_quantized(model, tmp_path)).culprits.detail[0]
    assert detail.startswith("the error is from weights and activations")


def test_a_node_that_only_b_has_is_named_as_such():
    a = parse("g (float[8] x) => (y) { h = Tanh(x) y = Exp(h) }")
    b = parse("g (float[8] x) => (y) { h = Tanh(x) r = Relu(h) y = Exp(r) }")
    (culprit,) = compare(a, b).culprits.itertuples()
    assert (culprit.op, culprit.span, culprit.detail) == ("Relu", 0, "only B has this Relu")


def test_a_squeeze_layer_with_few_values_gets_its_own_layer():
    body = "{ p = MatMul(x, u) r = Relu(p) y = MatMul(r, v) }"
    einsum = (
        '{ e = Einsum<equation="ik,kj->ij">(x, u) f = Clip(e, zero) y = Einsum<equation="ik,kj->ij">(f, v) }'
    )
    shapes, head = {"u": (16, 4), "v": (4, 16)}, "g (float[1,16] x) => (y) <float zero = {0}> "
    result = compare(with_weights(head + body, shapes), with_weights(head + einsum, shapes, {"v": 2}))
    assert result.culprits.name_a.tolist() == ["y"] and "p" in result.layers.name_a.tolist()


def test_a_fault_before_a_flattened_gemm_does_not_blame_the_gemm():
    head = "g (float[2,5,8] x) => (y) <int64[2] flat = {10,8}, int64[3] back = {2,5,6}> "
    a = "{ t = Tanh(x) s = Add(t, x) m = MatMul(s, w) y = Add(m, c) }"
    b = "{ t = Tanh(x) s = Sub(t, x) f = Reshape(s, flat) g = Gemm(f, w, c) y = Reshape(g, back) }"
    shapes = {"w": (8, 6), "c": (6,)}
    assert summary(compare(with_weights(head + a, shapes), with_weights(head + b, shapes))) == [
        ["s", "culprit"]
    ]


def test_rows_of_a_quantized_table_are_a_layer_of_their_own(tmp_path):
    text = "g (int64[2,9] x) => (y) { [look] e = Gather(t, x) [mix] m = MatMul(e, w) [sum] y = Add(e, m) }"
    onnx.save(a := with_weights(text, {"t": (50, 16), "w": (16, 16)}), tmp_path / "a.onnx")
    feed = {"x": np.arange(18).reshape(2, 9)}
    real_pairs.quantize(tmp_path / "a.onnx", tmp_path / "b.onnx", [feed], "qoperator", reduce_range=True)
    layers = compare(a, tmp_path / "b.onnx", inputs=feed).layers.drop_duplicates("node_a").set_index("node_a")
    assert layers.op_b[["look", "mix", "sum"]].tolist() == ["Gather", "QLinearMatMul", "QLinearAdd"]
