"""The tensors that an alignment pairs must hold the same values, or blame would name false culprits."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_dynamic, quantize_static
from onnxruntime.transformers.optimizer import optimize_model
from support import parse
from support.real_models import MINILM_FORMS

from onnxlab import diff, examples

CONSTANTS = """<float s = {0.1}, uint8 z = {128}, float k = {2}, float[2] bias = {1,2},
    float[2,2] w = {1,2,3,4}, float[2,2] v = {2,4,6,8}, int8[2,2] wq = {10,20,30,40},
    float[2,1] column = {1,2}, int64[1] flat = {-1}, int64[2] tall = {4,1}, int64[1] first = {0}>"""


def model(body):
    return parse(f"g (float[2,2] x) => (float[2,2] y) {CONSTANTS} {{ {body} }}")


def inner(a, b):
    found = diff(model(a), model(b))._alignment.tensors
    assert found[0] == ("x", "x") and found[-1] == ("y", "y")
    return " ".join(f"{name_a}={name_b}" for name_a, name_b in found[1:-1])


CHAIN = "p = Exp(x) q = Sin(p) y = Abs(q)"
QDQ = "i = QuantizeLinear(p, s, z) d = DequantizeLinear(i, s, z)"
CASES = {
    "changed operator": (CHAIN, "p = Exp(x) q = Cos(p) y = Abs(q)", "p=p q=q"),
    "inserted node": (CHAIN, "p = Exp(x) n = Neg(p) q = Sin(n) y = Abs(q)", "p=p p=n q=q"),
    "removed node": (CHAIN, "p = Exp(x) y = Abs(p)", "p=p"),
    "Q/DQ in B": (CHAIN, f"p = Exp(x) {QDQ} q = Sin(d) y = Abs(q)", "p=p p=d q=q"),
    "Q/DQ in A": (f"p = Exp(x) {QDQ} q = Sin(d) y = Abs(q)", CHAIN, "d=p q=q"),
    "Q/DQ in both": (f"p = Exp(x) {QDQ} y = Sin(d)",) * 2 + ("p=p i=i d=d",),
    "casts in B": (
        CHAIN,
        "p = Exp(x) h = Cast<to=10>(p) q = Sin(h) f = Cast<to=1>(q) y = Abs(f)",
        "p=p p=h q=q q=f",
    ),
    "swapped operands": (
        "p = Exp(x) q = Sin(x) d = Sub(p, q) y = Abs(d)",
        "p = Exp(x) q = Sin(x) d = Sub(q, p) y = Abs(d)",
        "p=p q=q d=d",
    ),
    "changed weight": ("m = MatMul(x, w) y = Abs(m)", "m = MatMul(x, v) y = Abs(m)", "m=m"),
    "factor folded into a weight": (
        "m = MatMul(x, w) t = Mul(m, k) y = Abs(t)",
        "m = MatMul(x, v) y = Abs(m)",
        "t=m",
    ),
    "factor folded into a distant weight": (
        "m = MatMul(x, w) t = Transpose(m) r = Relu(t) u = Mul(r, k) y = Sin(u)",
        "m = MatMul(x, v) t = Transpose(m) r = Relu(t) y = Sin(r)",
        "u=r",
    ),
    "factor taken out of a weight": (
        "p = Exp(x) m = MatMul(p, v) y = Sin(m)",
        "p = Exp(x) u = Mul(p, k) m = MatMul(u, w) y = Sin(m)",
        "p=p m=m",
    ),
    "bias folded": ("m = MatMul(x, w) t = Add(m, bias) y = Abs(t)", "g = Gemm(x, w, bias) y = Abs(g)", "t=g"),
    "transposition folded": (
        "p = Exp(x) t = Transpose(p) m = MatMul(x, t) y = Abs(m)",
        "p = Exp(x) m = Gemm<transB=1>(x, p) y = Abs(m)",
        "p=p m=m",
    ),
    "another layout in between": (
        "p = Softmax(x) q = Sin(p) r = Relu(q) y = Softmax(r)",
        "p = Softmax(x) t = Transpose(p) q = Sin(t) r = Relu(q) u = Transpose(r) y = Softmax(u)",
        "p=p r=u",
    ),
    "transposition moved": (
        "t = Transpose(x) q = Sin(t) r = Relu(q) y = Softmax(r)",
        "q = Sin(x) r = Relu(q) t = Transpose(r) y = Softmax(t)",
        "r=t",
    ),
    "transposition folded into axes and weights": (
        "t = Transpose(x) m = Softmax<axis=1>(t) r = Relu(m) s2 = Mul(r, bias) u = Transpose(s2) y = Erf(u)",
        "m = Softmax<axis=0>(x) r = Relu(m) u = Mul(r, column) y = Gelu(u)",
        "",
    ),
    "transposition folded into axes that are inputs": (
        "t = Transpose(x) q = Sin(t) m = Mul(q, q) r = ReduceMean(m, flat) y = Softmax(r)",
        "q = Sin(x) m = Mul(q, q) u = ReduceMean(m, first) r = Transpose(u) y = Softmax(r)",
        "r=r",
    ),
    "transposition moved to the other operand": (
        "p = Exp(x) q = Sin(x) t = Transpose(p) m = Mul(t, q) u = Transpose(m) y = Softmax(u)",
        "p = Exp(x) q = Sin(x) t = Transpose(q) m = Mul(p, t) y = Softmax(m)",
        "p=p q=q u=m",
    ),
    "condition cast to numbers": (
        "c = Less(x, k) m = Where(c, s, k) y = Relu(m)",
        "c = Greater(k, x) n = Not(c) m = Cast<to=1>(n) y = Relu(m)",
        "m=m",
    ),
    "reshaped before a Reshape": (
        "p = Exp(x) r = Reshape(p, tall) y = Abs(r)",
        "p = Exp(x) f = Reshape(p, flat) r = Reshape(f, tall) y = Abs(r)",
        "p=p r=r",
    ),
    "integer MatMul": (
        "m = MatMul(x, w) y = Abs(m)",
        """i, xs, xz = DynamicQuantizeLinear(x) n = MatMulInteger(i, wq, xz) c = Cast<to=1>(n)
           f = Mul(xs, s) r = Mul(c, f) y = Abs(r)""",
        "m=r",
    ),
    "Relu left to the quantizer": (
        "p = Sin(x) r = Relu(p) m = MatMul(r, w) y = Abs(m)",
        f"p = Sin(x) {QDQ} e = DequantizeLinear(wq, s) m = MatMul(d, e) y = Abs(m)",
        "p=p r=d m=m",
    ),
    "quantized table": (
        "j = ArgMax(x) g = Gather(w, j) y = Abs(g)",
        "j = ArgMax(x) g = Gather(wq, j) d = DequantizeLinear(g, s) y = Abs(d)",
        "j=j g=d",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_which_tensors_pair(case):
    a, b, expected = CASES[case]
    assert inner(a, b) == expected


def test_ports_pair_by_name_and_then_by_position():
    a = parse("g (float[2] x) => (float[2] p, float[2] q, float[2] r) { p = Relu(x) q = Neg(x) r = Abs(x) }")
    b = parse("g (float[2] u) => (float[2] q, float[2] p, float[2] s) { p = Neg(u) q = Relu(u) s = Abs(u) }")
    assert diff(a, b)._alignment.tensors == [("x", "u"), ("p", "p"), ("q", "q"), ("r", "s")]


def session(model, level=onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, save_as=""):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(save_as)
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def expose(model, names, feed):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    names = sorted(set(names) - feed.keys())
    listed = {value.name for value in copy.graph.output}
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in listed)
    return feed | dict(zip(names, session(copy).run(names, feed), strict=True))


def check_pairs(a, b, feed, tolerance):
    """The diff of `a` and a scrambled `b`, after running both to see that paired tensors agree."""
    result = diff(a, b := examples.scrambled(b))
    pairs = result._alignment.tensors
    left, right = (
        expose(each, names, feed) for each, names in zip((a, b), zip(*pairs, strict=True), strict=True)
    )
    for name_a, name_b in pairs:
        x, y = left[name_a], right[name_b]
        assert (x.shape, x.dtype.kind) == (y.shape, y.dtype.kind), name_a
        x, y = x.astype(float), y.astype(float)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(x), name_a
    return result


def unpaired_results(result, *endings):
    """The results of A's nodes with such names that have no counterpart."""
    paired = {name_a for name_a, _ in result._alignment.tensors}
    chosen = [node for node in result._alignment.a.main.nodes if node.name.endswith(endings)]
    assert chosen
    return [node.id for node in chosen if node.id not in paired]


def unchanged_but_unpaired(result):
    """The results of equal nodes that have no counterpart, although all that the nodes read has one."""
    alignment, nodes = result._alignment, result.nodes
    paired = {name for both in alignment.tensors for name in both}
    equal = [alignment.a.main.producers[name] for name in nodes.output_a[nodes.status == "renamed"]]
    known = paired | alignment.a.main.weights.keys()
    assert equal
    return [
        node.id
        for node in equal
        if known.issuperset(node.reads) and paired.isdisjoint((node.id, alignment.partner[node].id))
    ]


def tokens(*names):
    feed = {"input_ids": np.arange(10, 42).reshape(2, 16)}
    return feed | {name: np.ones((2, 16), np.int64) for name in names}


@pytest.mark.parametrize("form", MINILM_FORMS)
def test_minilm_pairs_agree(minilm, form):
    a, b = onnx.load(minilm()), onnx.load(minilm(form))
    tolerance = {"quantized": 0.5, "float16": 0.02}.get(form, 1e-4)
    result = check_pairs(a, b, tokens("attention_mask", "token_type_ids"), tolerance)
    assert unpaired_results(result, "LayerNorm/Add_1", "Softmax", "dense/MatMul") == []


def test_fused_attention_does_not_melt_into_one_region(minilm):
    fused = optimize_model(str(minilm().resolve()), "bert", num_heads=12, hidden_size=384, opt_level=0).model
    result = check_pairs(onnx.load(minilm()), fused, tokens("attention_mask", "token_type_ids"), 1e-4)
    assert result.regions.kind.str.endswith("→ Attention").sum() == 6
    assert result.regions.kind.str.endswith("→ SkipLayerNormalization").sum() == 12


IMAGES = {"images": np.random.default_rng(0).normal(size=(2, 3, 64, 64)).astype(np.float32)}


def with_batch_norms():
    """The detector as it is before export folds it: Conv, BatchNormalization, Relu."""
    model, random = examples.yolo(), np.random.default_rng(1)
    sizes = {tensor.name: tensor.dims[0] for tensor in model.graph.initializer}
    nodes = []
    for node in model.graph.node:
        if "/act/Mul" in node.name:
            conv = next(each for each in nodes if each.output[0] == node.input[0])
            names = [f"{node.name}.{part}" for part in ("scale", "shift", "mean", "variance")]
            values = random.uniform(0.5, 1.5, (4, sizes[conv.input[1]])).astype(np.float32)
            model.graph.initializer.extend(map(onnx.numpy_helper.from_array, values, names))
            nodes.append(onnx.helper.make_node("BatchNormalization", [node.input[0], *names], [node.name]))
            nodes.append(onnx.helper.make_node("Relu", [node.name], node.output))
        elif "/act/" not in node.name:
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


MODELS = {
    "yolo": (examples.yolo, IMAGES),
    "batch norms": (with_batch_norms, IMAGES),
    "transformer": (examples.transformer, tokens("attention_mask")),
}


@pytest.mark.parametrize("level", ["BASIC", "EXTENDED", "ALL"])
@pytest.mark.parametrize("name", MODELS)
def test_pairs_agree_after_optimizing(name, level, tmp_path):
    make, feed = MODELS[name]
    session(make(), getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}"), tmp_path / "b.onnx")
    optimized = onnx.load(tmp_path / "b.onnx")
    for result in (check_pairs(make(), optimized, feed, 1e-4), check_pairs(optimized, make(), feed, 1e-4)):
        assert unchanged_but_unpaired(result) == []
        if level != "ALL":  # which changes the layout of whole stretches
            assert result.regions.nodes_a.to_numpy().max(initial=0) <= 12


class Samples(CalibrationDataReader):
    def __init__(self, feed):
        self._left = [feed]

    def get_next(self):
        return self._left.pop() if self._left else None


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("name", MODELS)
def test_pairs_agree_after_quantizing(name, form, tmp_path):
    make, feed = MODELS[name]
    onnx.save(make(), source := tmp_path / "a.onnx")
    if form == "dynamic":
        quantize_dynamic(source, tmp_path / "b.onnx", weight_type=onnxruntime.quantization.QuantType.QUInt8)
    else:
        quantize_static(source, tmp_path / "b.onnx", Samples(feed), QuantFormat[form], per_channel=True)
    result = check_pairs(make(), onnx.load(tmp_path / "b.onnx"), feed, 0.35)
    assert result.regions.nodes_a.max() <= 4, "a region is a layer, not a blob"
    assert unchanged_but_unpaired(result) == []
    if form != "QOperator":  # which keeps its tensors in integers from layer to layer
        assert unpaired_results(result, "Conv", "MatMul") == []
    large = result.weights[result.weights.name_a.str.endswith(".weight", na=False)]
    assert (large.rel_l2 < 0.02).all()


def test_two_quantized_models_pair_their_integers_but_not_across_layouts(tmp_path):
    onnx.save(examples.yolo(), source := tmp_path / "a.onnx")
    unsigned = onnxruntime.quantization.QuantType.QUInt8
    quantize_static(source, tmp_path / "b.onnx", Samples(IMAGES), activation_type=unsigned)
    model = onnx.load(tmp_path / "b.onnx")
    computed = sum(len(node.output) for node in model.graph.node if node.op_type != "Constant")
    assert len(check_pairs(model, model, IMAGES, 0)._alignment.tensors) == computed + 1
    session(model, onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL, tmp_path / "c.onnx")
    check_pairs(model, onnx.load(tmp_path / "c.onnx"), IMAGES, 0.35)
