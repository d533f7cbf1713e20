"""Each rule of the library fuses what real exporters write, and the result computes the same."""
# ruff: noqa: E501 (a case reads best on one line)

import numpy as np
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import Graph, Pattern, compare, rewrite, rules
from onnxlab.graph import as_model
from onnxlab.patterns import starters

NUMBERS = """float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float six = {6}, float zero = {0},
    float root2 = {1.4142135}, float by_root2 = {0.70710677}, float small = {0.044715}, float pi = {0.7978846},
    float pi_low = {0.7978845}, float sixth = {0.16666667}, float eps = {1e-5}, float[1] ones = {1},
    int64[4] rows = {1,-1,8,1}, int64[3] across = {0,2,3}, int64[1] eight = {8}, int64[3] fixed = {2,4,8},
    float[8] all_ones = {1,1,1,1,1,1,1,1}, float[8] all_zeros = {0,0,0,0,0,0,0,0}, float[1,1,1,1] deep = {0.7978846},
    int64[4] last = {0,2,3,1}, int64[1] start = {0}, int64[1] end = {3}, int64[1] unit = {1}"""
WEIGHTS = {"g": [8], "b": [8], "m": [8, 8], "k": [8, 8, 3, 3], "image": [1, 8, 1, 1], "image2": [1, 8, 1, 1]}
WEIGHTS |= {
    "plane": [4, 8],
    "line": [1, 8, 1],
    "line2": [1, 1, 8],
    "k1": [8, 8, 1, 3],
    "halves": [8, 4, 2, 3],
}
SEQUENCE, IMAGE, ROWS = "2,4,8", "2,8,5,5", "3,8"
ERF = "d = Div(x, root2) e = Erf(d) a = Add(e, one)"
TANH = "c = Mul(small, cube) s = Add(x, c) i = Mul({}, s) t = Tanh(i) a = Add(one, t)"
ROOT = "p = Add(v, eps) r = Sqrt(p)"
NORM = "y = BatchNormalization(c, g, b, b, g)"
MOMENTS = f"u = ReduceMean<axes=[-1]>(x) d = Sub(x, u) q = Pow(d, two) v = ReduceMean<axes=[-1]>(q) {ROOT}"
POOLED = (
    f"u = GlobalAveragePool(x) d = Sub(x, u) q = Mul(d, d) v = GlobalAveragePool(q) {ROOT} i = Reciprocal(r)"
)
SQUARES = f"q = Pow(x, two) v = ReduceMean<axes=[-1]>(q) {ROOT}"
KERAS = """rs = Shape(r) u = ReduceMean<axes=[0,2,3]>(r) d = Sub(r, u) q = ReduceSumSquare<axes=[0,2,3], keepdims=0>(d)
    us = Squeeze<axes=[0,2,3]>(u) ga = Gather(rs, across) n = ReduceProd<keepdims=0>(ga) nf = Cast<to=1>(n) v = Div(q, nf)"""
RELU6 = "a = Add(x, three) c = Clip(a, zero, six)"

# The rule, who spells it so, the input's shape, the nodes in opset 11, and the operators that are left.
CASES = [
    ("gelu", "torch, paddle", SEQUENCE, f"{ERF} p = Mul(x, a) y = Mul(p, half)", "Gelu"),
    ("gelu", "dynamo", SEQUENCE, f"{ERF} h = Mul(half, a) y = Mul(x, h)", "Gelu"),
    ("gelu", "tf", SEQUENCE, "h = Mul(half, x) d = Mul(x, by_root2) e = Erf(d) a = Add(one, e) y = Mul(h, a)", "Gelu"),
    ("gelu", "torch tanh", SEQUENCE, f"q = Mul(x, x) cube = Mul(x, q) {TANH.format('pi')} p = Mul(x, a) y = Mul(half, p)", "Gelu"),
    ("gelu", "tf tanh", SEQUENCE, f"cube = Pow(x, three) {TANH.format('pi_low')} h = Mul(half, a) y = Mul(x, h)", "Gelu"),
    ("silu", "torch", IMAGE, "s = Sigmoid(x) y = Mul(x, s)", "QuickGelu"),
    ("silu", "paddle, tf", IMAGE, "p = Mul(x, ones) s = Sigmoid(p) y = Mul(x, s)", "QuickGelu"),
    ("hard_swish", "torch", IMAGE, "s = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, s)", "HardSwish"),
    ("hard_swish", "paddle", IMAGE, f"{RELU6} p = Mul(x, c) y = Div(p, six)", "HardSwish"),
    ("hard_swish", "tf", IMAGE, f"{RELU6} p = Mul(sixth, c) y = Mul(x, p)", "HardSwish"),
    ("layer_norm", "torch, paddle", SEQUENCE, f"""u = ReduceMean<axes=[-1]>(x) d = Sub(x, u) q = Pow(d, two)
        v = ReduceMean<axes=[-1]>(q) {ROOT} n = Div(d, r) s = Mul(n, g) y = Add(s, b)""", "LayerNormalization"),
    ("layer_norm", "no bias", SEQUENCE, f"""u = ReduceMean<axes=[2]>(x) d = Sub(x, u) q = Pow(d, two)
        v = ReduceMean<axes=[2]>(q) {ROOT} n = Div(d, r) s = Mul(n, g) y = Add(s, x)""", "LayerNormalization Add"),
    ("layer_norm", "tf", SEQUENCE, f"""u = GlobalAveragePool(x) d = Sub(x, u) q = Mul(d, d) v = GlobalAveragePool(q)
        {ROOT} i = Reciprocal(r) f = Mul(i, g) o = Mul(u, f) s = Mul(x, f) t = Sub(b, o) y = Add(s, t)""", "LayerNormalization"),
    ("layer_norm", "keras", SEQUENCE, f"""h = Shape(x) h32 = Cast<to=6>(h) h64 = Cast<to=7>(h32) r = Reshape(x, rows)
        zs = Expand(zero, eight) os = Expand(one, eight) {KERAS} o = BatchNormalization(r, os, zs, us, v)
        back = Reshape(o, h64) s = Mul(back, g) y = Add(s, b)""", "LayerNormalization"),
    ("layer_norm", "keras, fixed batch", SEQUENCE, f"""r = Reshape(x, rows) {KERAS}
        o = BatchNormalization(r, all_ones, all_zeros, us, v) y = Reshape(o, fixed)""", "LayerNormalization"),
    ("layer_norm", "keras after a conv", "N,8,2,3", f"""t = Transpose<perm=[0,2,3,1]>(x) h = Shape(x) moved = Gather(h, last)
        front = Slice(moved, start, end) count = ReduceProd(front) back = Slice(moved, end, eight) width = ReduceProd(back)
        to = Concat<axis=0>(unit, count, width, unit) r = Reshape(t, to) zs = Expand(zero, count) os = Expand(one, count)
        {KERAS} o = BatchNormalization(r, os, zs, us, v) y = Reshape(o, moved)""", "Transpose LayerNormalization"),
    ("layer_norm", "no scale", "N,1000", f"{MOMENTS} y = Div(d, r)", "LayerNormalization"),
    ("layer_norm", "scale that adds an axis", ROWS, f"{MOMENTS} n = Div(d, r) y = Mul(n, line2)", "LayerNormalization Mul"),
    ("layer_norm", "two axes", SEQUENCE, f"{MOMENTS.replace('[-1]', '[-2,-1]')} n = Div(d, r) y = Mul(n, plane)", "LayerNormalization"),
    ("layer_norm", "by hand", SEQUENCE, f"{MOMENTS} e = Sub(x, u) i = Reciprocal(r) n = Mul(e, i) y = Mul(line2, n)", "LayerNormalization"),
    ("layer_norm", "tf, no scale", SEQUENCE, f"{POOLED} o = Mul(u, i) s = Mul(x, i) t = Sub(b, o) y = Add(s, t)", "LayerNormalization"),
    ("layer_norm", "tf, no bias", SEQUENCE, f"{POOLED} f = Mul(i, g) s = Mul(x, f) n = Neg(u) o = Mul(n, f) y = Add(s, o)", "LayerNormalization"),
    ("layer_norm", "torch float16", SEQUENCE, f"""h = Cast<to=10>(x) u = ReduceMean<axes=[-1]>(h) d = Sub(h, u) w = Cast<to=1>(d)
        q = Pow(w, two) v = ReduceMean<axes=[-1]>(q) {ROOT} n = Div(w, r) y = Cast<to=10>(n)""", "Cast LayerNormalization"),
    ("rms_norm", "no scale", SEQUENCE, f"{SQUARES} y = Div(x, r)", "SimplifiedLayerNormalization"),
    ("rms_norm", "t5 float16", SEQUENCE, f"""h = Cast<to=10>(x) w = Cast<to=1>(h) {SQUARES.replace('(x,', '(w,')} i = Div(one, r)
        again = Cast<to=1>(h) n = Mul(again, i) y = Cast<to=10>(n)""", "Cast SimplifiedLayerNormalization"),
    ("rms_norm", "torch", SEQUENCE, f"""w = Cast<to=1>(x) q = Pow(w, two) v = ReduceMean<axes=[-1]>(q) {ROOT}
        i = Div(one, r) n = Mul(w, i) c = Cast<to=1>(n) y = Mul(g, c)""", "SimplifiedLayerNormalization"),
    ("rms_norm", "dynamo", SEQUENCE, f"""q = Pow(x, two) v = ReduceMean<axes=[2]>(q) {ROOT}
        i = Reciprocal(r) n = Mul(x, i) y = Mul(n, g)""", "SimplifiedLayerNormalization"),
    ("rms_norm", "tf", SEQUENCE, f"""q = Mul(x, x) v = GlobalAveragePool(q) {ROOT}
        i = Reciprocal(r) f = Mul(i, g) y = Mul(x, f)""", "SimplifiedLayerNormalization"),
    ("fold_batch_norm", "torch", IMAGE, f"c = Conv<strides=[2,1], pads=[1,1,0,0]>(x, k) {NORM}", "Conv"),
    ("fold_batch_norm", "with bias", IMAGE, f"c = Conv<dilations=[2,1]>(x, k, b) {NORM}", "Conv"),
    ("fold_batch_norm", "paddle", IMAGE, f"t = ConvTranspose<strides=[2,2]>(x, k) c = Add(t, image) {NORM}", "ConvTranspose"),
    ("fold_batch_norm", "linear", ROWS, f"c = Gemm<transB=1, alpha=2.0>(x, m, b) {NORM}", "Gemm"),
    ("fold_batch_norm", "paddle linear", ROWS, f"p = MatMul(x, m) c = Add(p, b) {NORM}", "Gemm"),
    ("fold_batch_norm", "tf linear", ROWS, "p = MatMul(x, m) c = Add(p, b) s = Mul(c, g) y = Add(s, b)", "Gemm"),
    ("fold_batch_norm", "tf", IMAGE, "c = Conv(x, k) s = Mul(c, image) y = Add(s, image2)", "Conv"),
    ("fold_batch_norm", "tf Conv1D", "2,8,1,5", "t = Conv(x, k1) q = Squeeze<axes=[2]>(t) c = Add(q, line) s = Mul(c, line) y = Add(s, line)", "Conv Squeeze"),
    ("fold_batch_norm", "tf, fixed batch", ROWS, "c = Gemm(x, m, b) s = Mul(c, g) y = Add(s, b)", "Gemm"),
    ("fold_batch_norm", "linear, no bias", ROWS, f"c = Gemm<transB=1>(x, m) {NORM}", "Gemm"),
    ("fold_batch_norm", "groups", IMAGE, f"c = ConvTranspose<group=2>(x, halves, b) {NORM}", "ConvTranspose"),
    ("gemm", "tf, paddle", ROWS, "p = MatMul(x, m) y = Add(b, p)", "Gemm"),
    ("redundant_casts", "same type", ROWS, "c = Cast<to=1>(x) y = Neg(c)", "Neg"),
    ("redundant_casts", "round trip", ROWS, "c = Cast<to=11>(x) d = Cast<to=1>(c) y = Neg(d)", "Neg"),
    ("redundant_casts", "detour", ROWS, "p = Less(x, zero) c = Cast<to=7>(p) y = Cast<to=1>(c)", "Less Cast"),
    ("redundant_casts", "integers", ROWS, "p = Less(x, zero) c = Cast<to=6>(p) y = Cast<to=7>(c)", "Less Cast"),
    ("redundant_transposes", "inverse", IMAGE, "t = Transpose<perm=[0,2,3,1]>(x) u = Transpose<perm=[0,3,1,2]>(t) y = Neg(u)", "Neg"),
    ("redundant_transposes", "merged", IMAGE, "t = Transpose<perm=[0,2,3,1]>(x) y = Transpose<perm=[1,0,3,2]>(t)", "Transpose"),
    ("redundant_transposes", "reversed twice", IMAGE, "t = Transpose(x) u = Transpose(t) y = Neg(u)", "Neg"),
]  # fmt: skip
LOOKALIKES = [
    ("layer_norm", "8,8,8", f"""u = ReduceMean<axes=[1]>(x) d = Sub(x, u) q = Pow(d, two)
        v = ReduceMean<axes=[1]>(q) {ROOT} n = Div(d, r) s = Mul(n, g) y = Add(s, b)"""),
    ("rms_norm", IMAGE.replace("5,5", "8,8"), f"q = Mul(x, x) v = GlobalAveragePool(q) {ROOT} i = Reciprocal(r) f = Mul(i, g) y = Mul(x, f)"),
    ("layer_norm", SEQUENCE, f"{MOMENTS.replace('eps', 'deep')} y = Div(d, r)"),
    ("layer_norm", SEQUENCE, f"r = Reshape(x, rows) {KERAS} o = BatchNormalization(r, g, all_zeros, us, v) y = Reshape(o, fixed)"),
    ("layer_norm", "4,2,8", f"r = Reshape(x, rows) {KERAS} o = BatchNormalization(r, all_ones, all_zeros, us, v) y = Reshape(o, fixed)"),
    ("layer_norm", "4,1", f"{MOMENTS} n = Div(d, r) y = Mul(n, g)"),
    ("gelu", ROWS, f"cube = Pow(x, three) {TANH.format('deep')} h = Mul(half, a) y = Mul(x, h)"),
    ("hard_swish", ROWS, "d = Cast<to=11>(x) s = HardSigmoid<alpha=0.16666667>(d) y = Mul(d, s)"),
    ("fold_batch_norm", "2,8,10,10", "c = Conv(x, k) s = Mul(c, g) y = Add(s, b)"),
    ("fold_batch_norm", ROWS, "n = Cast<to=6>(x) w = Cast<to=6>(m) f = Cast<to=6>(g) c = MatMul(n, w) s = Mul(c, f) y = Add(s, f)"),
    ("fold_batch_norm", IMAGE, f"q = QuantizeLinear(k, small) w = DequantizeLinear(q, small) c = Conv(x, w) {NORM}"),
    ("fold_batch_norm", ROWS, f"q = QuantizeLinear(m, small) d = DequantizeLinear(q, small) w = Transpose(d) c = MatMul(x, w) {NORM}"),
    ("fold_batch_norm", IMAGE, f"q = Cast<to=3>(k) d = Cast<to=1>(q) w = Mul(d, small) c = Conv(x, w) {NORM}"),
    ("rms_norm", SEQUENCE, """w = Cast<to=11>(x) q = Mul(w, w) v = ReduceMean<axes=[-1]>(q) e = Cast<to=11>(eps)
        p = Add(v, e) r = Sqrt(p) n = Div(w, r) c = Cast<to=1>(n) y = Mul(c, g)"""),
    ("layer_norm", SEQUENCE, """u = ReduceMean<axes=[-1]>(x) d = Sub(x, u) w = Cast<to=11>(d) t = Cast<to=11>(two) q = Pow(w, t)
        v = ReduceMean<axes=[-1]>(q) e = Cast<to=11>(eps) p = Add(v, e) r = Sqrt(p) n = Div(w, r) y = Cast<to=1>(n)"""),
    ("hard_swish", IMAGE, "s = HardSigmoid(x) y = Mul(x, s)"),
    ("fold_batch_norm", IMAGE, "c = Conv(x, k) y, mean, var, a, d = BatchNormalization(c, g, b, b, g)"),
    ("fold_batch_norm", "2,8,8", f"c = MatMul(x, m) {NORM}"),
    ("gemm", SEQUENCE, "p = MatMul(x, m) y = Add(p, b)"),
    ("redundant_casts", ROWS, "c = Cast<to=10>(x) y = Cast<to=1>(c)"),
    ("redundant_casts", ROWS, "n = Cast<to=7>(x) c = Cast<to=11>(n) i = Cast<to=7>(c) y = Neg(i)"),
]  # fmt: skip


def build(shape, nodes):
    model = parse(f"""<ir_version: 7, opset_import: ["": 11]>
        g (float[{shape}] x) => (float y) <{NUMBERS}> {{ {nodes} }}""")
    model.graph.output[0].ClearField("type")
    random = np.random.default_rng(0)
    for name, dims in WEIGHTS.items():
        weight = random.uniform(0.5, 1.5, dims).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    return Graph(model)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "_", "shape", "nodes", "left"), CASES, ids=[" ".join(c[:2]) for c in CASES])
def test_a_spelling_is_fused_in_an_early_and_a_late_opset(name, _, shape, nodes, left):
    early, late = build(shape, nodes), build(shape, nodes)
    late.upgrade_opset(21)
    for model in (late, early):
        result = rewrite(model, getattr(rules, name), upgrade=True)
        assert (result.count, len(result.skipped)) == (1, 0)
        assert [node.op_type for node in result.graph.nodes if node.op_type != "Constant"] == left.split()
    assert compare(early, result.graph, samples=2)


@pytest.mark.parametrize(("name", "shape", "nodes"), LOOKALIKES)
def test_a_lookalike_is_left_alone(name, shape, nodes):
    assert not Pattern(getattr(rules, name)).find(build(shape, nodes))


def half_batch_norm(layer, opset, w, gamma, variance):
    """In float16. The first of two channels has this weight, gamma and variance."""
    shape = "3,2,1,1" if "Conv" in layer else "3,2"
    model = parse(f"""<ir_version: 8, opset_import: ["": {opset}]> g (float16[{shape}] x) => (float16[{shape}] y)
        {{ c = {layer} y = BatchNormalization<epsilon=1e-8>(c, gamma, beta, mean, variance) }}""")
    values = {"w": np.diag([w, 0.5]).reshape([2, 2, 1, 1] if "Conv" in layer else [2, 2]), "b": [0, 0.25]}
    values |= {
        "gamma": [gamma, gamma],
        "beta": [0.5, 1],
        "mean": [0, 0.5],
        "variance": [variance, max(variance, 1)],
    }
    model.graph.initializer.extend(numpy_helper.from_array(np.float16(v), name) for name, v in values.items())
    return model


HALF_LAYERS = [
    "Conv(x, w)",
    "Conv(x, w, b)",
    "ConvTranspose(x, w, b)",
    "Gemm<transB=1>(x, w, b)",
    "MatMul(x, w)",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("layer", HALF_LAYERS)
@pytest.mark.parametrize(("w", "gamma"), [(0, 1), (2**-10, 16)])
def test_a_float16_batch_norm_with_a_dead_channel_is_folded_exactly(layer, opset, w, gamma):
    model = half_batch_norm(layer, opset, w, gamma, variance=0)
    graph = rewrite(model, rules.fold_batch_norm).graph
    (node,) = graph.nodes
    weight, bias = map(graph.value, node.input[1:])
    assert weight.dtype == bias.dtype == np.float16
    assert weight.ravel().tolist() == [np.float16(w * gamma * 1e4), 0, 0, gamma / 2]
    assert bias.tolist() == [0.5, 1 - gamma * (0.25 if layer.endswith("b)") else 0.5)]
    assert compare(model, graph, samples=2, search=False)


@pytest.mark.parametrize(("w", "gamma", "variance"), [(8, 1, 0), (0.01, 0.001, 60000)])
def test_a_batch_norm_stays_if_float16_cannot_hold_the_new_weight(w, gamma, variance):
    result = rewrite(half_batch_norm("Conv(x, w, b)", 13, w, gamma, variance), rules.fold_batch_norm)
    assert result.count == 0 and "outside the range of float16" in result.skipped.reason[0]


def test_float32_statistics_fold_into_a_float16_layer_whose_new_bias_is_tiny():
    model = parse("""g (float16[3,2] x) => (float16[3,2] y) <float[2] one = {1,1}> {
        c = Gemm(x, w) y = BatchNormalization(c, g, g, one, one) }""")
    for name, values in (("w", np.eye(2)), ("g", np.ones(2))):
        model.graph.initializer.append(numpy_helper.from_array(np.float16(values), name))
    graph = rewrite(model, rules.fold_batch_norm).graph
    assert graph.op_counts == {"Gemm": 1} and compare(model, graph, samples=2, search=False)


def test_a_norm_is_found_behind_a_fused_silu():
    model = build(SEQUENCE, f"s = Sigmoid(x) a = Mul(x, s) {SQUARES.replace('(x,', '(a,')} y = Div(a, r)")
    assert rewrite(rewrite(model, rules.silu).graph, rules.rms_norm).count == 1


def test_a_norm_without_a_scale_needs_a_fixed_width():
    model = build("2,N", f"{MOMENTS} y = Div(d, r)")
    assert not starters.applicable(as_model(model))
    result = rewrite(model, rules.layer_norm, upgrade=True)
    assert result.skipped.reason.tolist() == ["$sizes needs sizes of 'x' that are not fixed"]


def test_minilm_lists_and_takes_its_rules(minilm):
    assert starters.applicable(as_model(minilm())) == {"gelu": 6, "layer_norm": 13}
    assert rewrite(minilm(), rules.gelu).needs_opset == 20
    result = rewrite(minilm(), f"{rules.gelu}---\n{rules.layer_norm}", upgrade=True)
    assert (result.graph.op_counts["Gelu"], result.graph.op_counts["LayerNormalization"]) == (6, 13)
    assert compare(minilm(), result.graph)


def test_ranks_and_attention_are_found_in_minilm(minilm):
    assert len(Pattern(f"{starters.STARTERS['GELU']}\nwhere rank(x) == 3").find(minilm())) == 6
    assert len(Pattern(starters.STARTERS["Attention"]).find(minilm("optimized"))) == 6
