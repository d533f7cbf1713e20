import _thread
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import inliner
from support import parse, real_pairs
from support.weighted import cnn, with_weights

from onnxlab import Graph, OptionError, RewriteError, compare, diff, examples, repair

MLP = """g (float[N,64] x) => (float[N,64] y) {
    [m0] a = MatMul(x, w0) [t0] b = Tanh(a) [m1] c = MatMul(b, w1) [t1] d = Tanh(c)
    [m2] e = MatMul(d, w2) [t2] f = Tanh(e) [m3] y = MatMul(f, w3) }"""
SHAPES = {f"w{index}": (64, 64) for index in range(4)}
DATA = {"x": np.random.default_rng(0).standard_normal((16, 64), np.float32)}


def assert_clean(mended, b):
    """Valid, with B's interface, and with nothing that no output needs."""
    proto = mended.graph.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    assert (list(proto.graph.input), list(proto.graph.output)) == (list(b.graph.input), list(b.graph.output))
    pruned = Graph(proto)
    pruned.remove_unused()
    assert pruned.to_onnx() == proto
    assert mended.steps["bytes"].iloc[-1] == pytest.approx(proto.ByteSize() - b.ByteSize(), abs=200)
    return proto


def ops(proto):
    return Counter(node.op_type for node in proto.graph.node)


def with_outlier(name, text=MLP, shapes=SHAPES):
    """One huge entry in a weight makes a single scale far too coarse for the rest."""
    model = with_weights(text, shapes)
    tensor = next(each for each in model.graph.initializer if each.name == name)
    values = onnx.numpy_helper.to_array(tensor).copy()
    values[0, 0] = 12
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, name))
    return model


def quantized(model, folder, form, feed=DATA, **options):
    onnx.save(model, folder / "float.onnx")
    if form == "dynamic":
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(folder / "float.onnx", folder / "int8.onnx", reduce_range=True, **options)
    else:
        real_pairs.quantize(
            folder / "float.onnx", folder / "int8.onnx", [feed], form, reduce_range=True, **options
        )
    return onnx.load(folder / "int8.onnx")


def error(a, b):
    return compare(a, b, inputs=DATA).outputs.rel_l2[0]


@pytest.mark.parametrize("form", ["dynamic", "qdq", "qoperator"])
def test_the_one_bad_layer_is_restored_and_can_be_excluded(form, tmp_path):
    a = with_outlier("w1")
    b = quantized(a, tmp_path, form)
    before = a.SerializeToString(), b.SerializeToString()
    limit = error(a, b) / 2
    mended = repair(a, b, inputs=DATA, max_rel_l2=limit, requantize=False)
    assert mended.restored.how.tolist() == ["restored"]
    assert mended and "for the given data" in mended.reason
    assert mended.restored.node_a.tolist() == ["m1"] and mended.restored["bytes"][0] == pytest.approx(
        3 * 64 * 64, abs=50
    )
    assert (
        error(a, assert_clean(mended, b)) == pytest.approx(mended.steps.figure.iloc[-1])
        and mended.target == "rel_l2"
    )
    again = quantized(a, tmp_path, form, nodes_to_exclude=mended.nodes_to_exclude)
    assert error(a, again) == pytest.approx(mended.comparison.outputs.rel_l2[0], rel=0.2)
    assert diff(mended.at(0), b).same_graph and (a.SerializeToString(), b.SerializeToString()) == before


IN_A_BRANCH = """[size] n = Size(b) [test] go = Cast<to=9>(n)
    [if] c = If(go) <then_branch = t () => (float[N,64] p) { [m1] p = Gemm(b, w1) },
        else_branch = e () => (float[N,64] q) { [neg] q = Neg(b) }>"""


@pytest.mark.parametrize("form", ["dynamic", "qdq"])
@pytest.mark.parametrize("layer", ["[m1] c = Gemm(b, w1)", "[m1] c = Gemm<transB=1>(b, w1, bias)"])
def test_a_restored_gemm_can_be_excluded(layer, form, tmp_path):
    a = with_outlier("w1", MLP.replace("[m1] c = MatMul(b, w1)", layer), SHAPES | {"bias": (64,)})
    b = quantized(a, tmp_path, form)
    limit = error(a, b) / 2
    mended = repair(a, b, inputs=DATA, max_rel_l2=limit)
    assert error(a, quantized(a, tmp_path, form, nodes_to_exclude=mended.nodes_to_exclude)) < limit


def test_the_nodes_inside_a_restored_branch_can_be_excluded(tmp_path):
    a = with_outlier("w1", MLP.replace("[m1] c = MatMul(b, w1)", IN_A_BRANCH))
    options = {"extra_options": {"EnableSubgraph": True}}
    b = quantized(a, tmp_path, "dynamic", **options)
    limit = error(a, b) / 2
    excluded = repair(a, b, inputs=DATA, max_rel_l2=limit).nodes_to_exclude
    assert error(a, quantized(a, tmp_path, "dynamic", nodes_to_exclude=excluded, **options)) < limit


@pytest.mark.parametrize("form", ["dynamic", "qdq", "qoperator"])
def test_it_says_when_only_all_of_a_will_do(form, tmp_path):
    a = with_weights(MLP, SHAPES)
    b = quantized(a, tmp_path, form)
    mended = repair(a, b, inputs=DATA)
    assert mended and "Only all of A" in mended.reason
    assert ops(assert_clean(mended, b)) == ops(a)


def test_a_quantized_cnn_with_folded_activations(tmp_path):
    feed = {"x": np.random.default_rng(0).standard_normal((2, 3, 16, 16), np.float32)}
    b = quantized(cnn(), tmp_path, "qoperator", feed)
    limit = 0.7 * compare(cnn(), b, inputs=feed).outputs.rel_l2[0]
    mended = repair(cnn(), examples.scrambled(b), inputs=feed, max_rel_l2=limit)
    assert mended and 0 < ops(mended.graph.to_onnx())["QLinearConv"] < 4
    assert mended.steps.figure.is_monotonic_decreasing and mended.steps.passes.tolist()[-1]


def test_a_metric_as_the_target_on_many_samples(tmp_path):
    a = with_outlier("w2")
    data = {"x": np.random.default_rng(1).standard_normal((400, 64), np.float32)}
    seen = []
    mended = repair(
        a,
        quantized(a, tmp_path, "dynamic"),
        inputs=data,
        batch_size=4,
        require="top1 >= 0.9",
        on_step=seen.append,
        holdout=0,
    )
    assert mended and mended.restored.node_a.tolist() == ["m2"] and mended.target == "top1"
    assert mended.steps.figure.iloc[-1] == pytest.approx(mended.comparison.scores["mean"][0])
    assert seen and list(seen[-1]) == list(mended.steps)


def test_three_faults_give_three_pieces_on_a_new_seed():
    a = with_weights(MLP, SHAPES)
    b = examples.scrambled(with_weights(MLP.replace("Tanh(c)", "Sin(c)"), SHAPES, {"w0": 1.1, "w3": -1}))
    mended = repair(a, b, seed=4)
    assert mended and mended.restored.node_a.tolist() == ["m0", "t1", "m3"]
    assert mended.comparison.subject.options["seed"] == "5" and diff(a, assert_clean(mended, b)).same_graph


def test_a_correct_change_beside_the_guilty_one_stays():
    text = "g (float[8] x) => (float[8] y) <float two = {{2}}> {{ p = {} y = {}(p) }}"
    mended = repair(parse(text.format("Pow(x, two)", "Sin")), parse(text.format("Mul(x, x)", "Cos")))
    assert ops(mended.graph.to_onnx()) == {"Mul": 1, "Sin": 1}


def test_a_fault_that_only_the_search_finds():
    text = "g (float[N,8] x) => (y) <float top = {{{}}}> {{ e = Neg(x) c = Min(e, top) y = Sin(c) }}"
    mended = repair(parse(text.format(50)), parse(text.format(60)))
    assert mended and mended.restored.name_a.tolist() == ["c"]


def test_float16_overflow_is_mended_with_one_stretch_in_float32():
    a = parse("""g (float[4,64] x) => (float[4,64] y) <float k = {300}> {
        [scale] s = Mul(x, k) [square] p = Mul(s, s)
        [mean] m = ReduceMean(p) [root] r = Sqrt(m) [norm] d = Div(s, r) [act] y = Tanh(d) }""")
    b = examples.float16(a)
    assert not compare(a, b)
    mended = repair(a, b)
    assert mended and mended.nodes_to_exclude == ["square", "mean", "root"]
    assert ops(assert_clean(mended, b))["Cast"] == 4


def test_a_blocked_layout_is_bridged(tmp_path):
    onnx.save(cnn(scaled={"w1": 2}), tmp_path / "plain.onnx")
    real_pairs.blocked(tmp_path / "plain.onnx", tmp_path / "blocked.onnx")
    mended = repair(cnn(), tmp_path / "blocked.onnx")
    assert mended and mended.nodes_to_exclude == ["conv1", "relu1"]
    assert compare(cnn(), mended.graph, dims={"N": 5})


@pytest.mark.parametrize("older", ["a", "b"])
def test_opsets_are_reconciled(older):
    old = """<ir_version: 7, opset_import: ["": 13]>
        g (float[2,8] x) => (float[2,1] y) {{ t = Sin(x) y = {}<axes=[1]>(t) }}"""
    new = "g (float[2,8] x) => (float[2,1] y) <int64[1] axes = {{1}}> {{ t = Sin(x) y = {}(t, axes) }}"
    texts = (old, new) if older == "a" else (new, old)
    b = parse(texts[1].format("ReduceMin"))
    mended = repair(parse(texts[0].format("ReduceMax")), b)
    assert mended and len(mended.restored) == 1
    onnx.checker.check_model(mended.graph.to_onnx(), full_check=True)


@pytest.mark.parametrize("inlined", [False, True])
def test_functions_and_branches_come_along(inlined):
    text = """<ir_version: 10, opset_import: ["": 21, "mine": 1]> g (float[8] x, bool c) => (float[8] y) {{
        p = mine.Act(x) y = If(c) <then_branch = t () => (float[8] u) {{ u = {}(p) }},
                                   else_branch = e () => (float[8] v) {{ v = Neg(p) }}> }}
        <domain: "mine", opset_import: ["": 21]> Act (i) => (o) {{ o = {}(i) }}"""
    b = parse(text.format("Sin", "Sigmoid"))
    b = inliner.inline_local_functions(b) if inlined else b
    mended = repair(parse(text.format("Cos", "Tanh")), b)
    assert mended and len(assert_clean(mended, b).functions) == 1


def test_a_model_that_passes_is_left_alone():
    mended = repair(cnn(), examples.scrambled(cnn()))
    assert mended and mended.restored.empty and len(mended.steps) == 1 and "as it is" in repr(mended)


def test_what_no_mixture_can_mend_is_false():
    a = parse("g (float[8] x) => (p, q) { p = Sin(x) q = Cos(x) }")
    mended = repair(a, parse("g (float[8] x) => (p) { p = Sin(x) }"))
    assert not mended and "No mixture" in mended.reason and "missing from B" in mended.reason


@pytest.mark.parametrize("options", [{"time_limit": 1e-9}, {"on_step": lambda _: _thread.interrupt_main()}])
def test_stopping_early_gives_the_best_so_far(options):
    mended = repair(with_weights(MLP, SHAPES), with_weights(MLP, SHAPES, {"w0": 2}), **options)
    assert not mended and "best so far" in mended.reason
    assert mended.comparison.verdict in ("match", "mismatch") and mended.graph.op_counts["MatMul"] == 4


def test_the_page_keeps_names_as_text(tmp_path):
    a = with_weights(MLP, SHAPES)
    a.graph.node[0].name = "<script>"
    page = repair(a, with_weights(MLP, SHAPES, {"w0": 2})).to_html(tmp_path / "repair.html")
    assert "&lt;script&gt;" in page and "<script>" not in page and "onnxlab.repair(" in page


def test_bad_requests_say_why():
    model = cnn()
    with pytest.raises(OptionError, match="two ONNX models"):
        repair(lambda x: x, model)
    with pytest.raises(OptionError, match="Did you mean 'max_rel_l2'"):
        repair(model, model, max_rel=1)
    with pytest.raises(OptionError, match="no step 3"):
        repair(model, model).at(3)
    with pytest.raises(RewriteError, match="which B does not take"):
        repair(
            parse("g (float[8] x, float[8] z) => (y) { y = Add(x, z) }"),
            parse("g (float[8] x) => (y) { y = Neg(x) }"),
        )


def test_an_output_whose_shape_was_the_fault_takes_that_of_a():
    text = (
        "g (float[4,8] x) => (float{} y) <int64[1] axes = {{1}}> {{ y = ReduceMean<keepdims={}>(x, axes) }}"
    )
    a = parse(text.format("[4,1]", 1))
    mended = repair(a, parse(text.format("[4]", 0)))
    assert mended and mended.graph.to_onnx().graph.output == a.graph.output


@pytest.mark.parametrize("version", [3, 8])
def test_a_wrong_weight_that_is_listed_as_an_input(version):
    text = """<ir_version: {}, opset_import: ["": 9]> g (float[4,2] x, float[2] w) => (float[4,2] y)
        <float[2] w = {{1, {}}}> {{ h = Mul(x, w) y = Tanh(h) }}"""
    mended = repair(parse(text.format(version, 2)), parse(text.format(version, 3)))
    assert mended and mended.restored.name_a.tolist() == ["h"]
    onnx.checker.check_model(mended.graph.to_onnx(), full_check=True)


def test_outputs_that_are_computed_in_the_other_order():
    text = "g (float[8] x) => (float[8] y, float[8] z) {{ {0} = Relu(x) {1} = Tanh({0}) }}"
    assert repair(parse(text.format("y", "z")), parse(text.format("z", "y")))
