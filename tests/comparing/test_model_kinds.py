"""Each kind of model matches itself, and a fault in it is found, blamed and reproduced."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import compare

ML = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'


def int4(fault):
    model = parse("""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[N,32] x) => (float[N,2] y) {
            t = com.microsoft.MatMulNBits<K=32, N=2, bits=4, block_size=32>(x, w, s) y = Neg(t) }""")
    packed = np.random.default_rng(0).integers(256, size=(2, 1, 16), dtype=np.uint8)
    scales = np.float32([0.1, 0.1 + fault])
    model.graph.initializer.extend(map(numpy_helper.from_array, (packed, scales), "ws"))
    return model


def nested(fault):
    return parse(f"""g (float[N,4] x, bool k) => (float[N,4] y) <int64 n = {{3}}, bool go = {{1}}> {{
        t = Loop(n, go, x) <body = b (int64 i, bool c, float[N,4] v) => (bool d, float[N,4] w) {{
            d = Identity(c)
            w = If(k) <then_branch = l () => (float[N,4] p) {{ p = Add(v, x) }},
                else_branch = r () => (float[N,4] q) {{ q = {"Abs" if fault else "Neg"}(v) }}> }}>
        y = Neg(t) }}""")


def function(fault):
    return parse(f"""<ir_version: 10, opset_import: ["": 21, "my": 1]>
        g (float[N,4] x) => (float[N,4] y) {{ t = my.F(x) y = Neg(t) }}
        <domain: "my", opset_import: ["": 21]> F (p) => (q) {{ q = {"Sin" if fault else "Tanh"}(p) }}""")


def sparse(fault):
    model = parse("g (float[N,4] x) => (float[N,4] y) { t = Mul(x, w) y = Neg(t) }")
    stored = numpy_helper.from_array(np.float32([1, 2 + fault]), "w")
    indices = numpy_helper.from_array(np.int64([0, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(stored, indices, [4]))
    return model


def ir3(fault):
    return parse(f"""<ir_version: 3, opset_import: ["": 8]>
        g (float[N,4] x, float[4] w) => (float[N,4] y) <float[4] w = {{1, 2, 3, {4 + fault}}}> {{
            r = Relu(x) t = Mul(r, w) y = Neg(t) }}""")


def not_utf8(fault):
    model = parse(f"g (float[4] XX) => (float[4] y) {{ t = {'Sin' if fault else 'Tanh'}(XX) y = Neg(t) }}")
    return model.SerializeToString().replace(b"XX", b"\xff\xfe")


def tree(fault):
    return parse(f"""{ML} g (float[N,2] x) => (float[N,1] y) {{
        t = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
            nodes_featureids=[1,0,0], nodes_values=[{700.0 + 100 * fault},0.0,0.0],
            nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],
            target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>(x)
        y = Neg(t) }}""")


def scaler(fault):
    return parse(f"""{ML} g (float[N,2] x) => (seq(map(int64, float)) y) {{
        s = ai.onnx.ml.Scaler<offset=[500.0,900.0], scale=[1.0,1.0]>(x)
        t = {"Tanh" if fault else "Erf"}(s)
        y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1]>(t) }}""")


def categories(fault):
    return parse(f"""{ML} g (int64[N] x) => (float[N,2] y) {{
        h = ai.onnx.ml.OneHotEncoder<cats_int64s=[1001,2002], zeros=0>(x)
        t = {"Sin" if fault else "Tanh"}(h) y = Neg(t) }}""")


def text(fault):
    return parse(f"""g (string[N] x) => (float[N,2] y) {{
        words, counts = StringSplit(x)
        t = TfIdfVectorizer<mode="TFIDF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
            ngram_counts=[0], ngram_indexes=[0,1], pool_strings=["good","bad"],
            weights=[{1.0 + fault},{2.0 + fault}]>(words)
        y = Neg(t) }}""")


@pytest.mark.parametrize(
    "build", [int4, nested, function, sparse, ir3, not_utf8, tree, scaler, categories, text]
)
def test_a_fault_is_found_blamed_and_reproduced(build, tmp_path):
    assert compare(build(0), build(0))
    result = compare(build(0), build(1))
    assert result.verdict == "mismatch"
    culprit = "q" if build in (nested, function) else "t"  # Blame goes into bodies.
    assert list(result.culprits.name_a) == [culprit]
    folder = result.save_repro(culprit, tmp_path)
    again = compare(folder / "a.onnx", folder / "b.onnx", inputs=folder)
    assert again.outputs.rel_l2[0] == pytest.approx(result.culprits.own_rel_l2[0])


@pytest.mark.parametrize("seed", range(20))
def test_a_relu_hides_no_fault_by_chance(seed):
    assert not compare(ir3(0), ir3(1), seed=seed)


@pytest.mark.parametrize("mask", ["-1e4", "-1e9", "-3e38"])
@pytest.mark.parametrize("row", ["M, M, M, {}", "M, M, 0, {}"])
def test_a_mask_that_fills_the_output_excuses_nothing(mask, row):
    a, b = (
        parse(f"g (float[8,4] x) => (y) <float[4] m = {{{values}}}> {{ y = Add(x, m) }}")
        for values in (row.replace("M", mask).format(shift) for shift in (0, 0.1))
    )
    assert compare(a, b).verdict == "mismatch"


def test_a_default_gives_way_when_the_other_model_needs_a_value():
    text = "g (float[2] x, float[2] w) => (float[2] y) {} {{ y = Mul(x, w) }}"
    stored, needed = parse(text.format("<float[2] w = {1, 2}>")), parse(text.format(""))
    assert compare(stored, needed) and compare(needed, stored)


def test_an_output_of_infinities_is_said_to_show_little():
    model = parse("g (float[4] x) => (float[4] y) <float zero = {0}> { y = Div(x, zero) }")
    assert "shows little" in compare(model, model).reason
