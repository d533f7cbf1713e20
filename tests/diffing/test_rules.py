"""Rules that are learnt from a diff: what they say, and that they are right where they match."""

import random

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import parse

import onnxlab
from onnxlab import Pattern, compare, diff, examples, rewrite, rules


def model(body, inputs="float[2,4] x", output="float[?,?] y", **weights):
    """Each keyword is a weight, or the shape of a random one."""
    proto = parse(f"g ({inputs}) => ({output}) {{ {body} }}")
    for name, value in weights.items():
        if isinstance(value, tuple):
            value = np.random.default_rng(list(name.encode())).uniform(0.5, 2, value)
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def spelled(rule):
    return rule.replace("=>", "\n=>\n").replace(";", "\n")


def learnt(a, rule, **options):
    """The diff to what a rule makes of A. Its own rules must do the same."""
    b = rewrite(a, spelled(rule), **options).graph.to_onnx()
    result = diff(a, examples.scrambled(b))
    assert (result.rules.status == "holds").all(), result.to_rules()
    again = rewrite(a, result.to_rules(), **options).graph
    assert operators(again.to_onnx()) == operators(b) and compare(b, again, search=False)
    return result


def operators(proto):
    return sorted(node.op_type for node in proto.graph.node if node.op_type != "Constant")


def test_like_regions_share_a_rule_that_keeps_what_the_result_depends_on():
    result = learnt(examples.transformer(), f"{rules.gelu}\n---\n{rules.layer_norm}", upgrade=True)
    assert result.rules["count"].tolist() == [5, 2]
    assert sorted(n for regions in result.rules.regions for n in regions) == result.regions.region.tolist()
    norm, gelu = result.rules.rule
    assert "(5 places)" in norm and "epsilon=$epsilon" in norm and "(x, scale, bias)" in norm
    assert "Div(x, 1.4142135)" in gelu and "$" not in gelu
    page = result.to_html()
    assert "Div(x, 1.4142135)" in page and "1.4142135" not in repr(result)


def test_what_differs_becomes_a_capture():
    a = model(
        "p = Mul(x, c) q = Mul(p, d) s = Sin(q) r = Mul(s, e) y = Mul(r, f)", c=2.0, d=3.0, e=5.0, f=7.0
    )
    result = learnt(a, "p = Mul(x, $c); y = Mul(p, $d) => both = Mul($c, $d); y = Mul(x, both)")
    assert result.rules["count"].tolist() == [2] and "Mul($factor, $factor2)" in result.to_rules()


def test_a_wrong_change_is_named_and_left_out():
    body = "d = Div(x, {}) s = Sin(d) e = Div(s, {}) c = Cos(e) y = Div(c, {})".format(*"uvw")
    a = model(body, u=2.0, v=4.0, w=8.0)
    result = diff(a, model(body.replace("Div", "Mul"), u=0.5, v=0.25, w=0.3))
    assert result.rules[["count", "status"]].to_numpy().tolist() == [[2, "holds"], [1, "differs"]]
    assert "wrong" in result.rules.reason[1] and "Mul(x, 0.3)" in result.rules.rule[1]
    assert "# Left out: " in result.to_rules() and "0.3" not in result.to_rules()
    assert compare(a, rewrite(a, result.to_rules()).graph)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = Gelu(x)", 'y = Gelu<approximate="tanh">(x)'),
        ("y = Softmax<axis=0>(x)", "y = Softmax<axis=1>(x)"),
        ("r = Relu(x) y = Min(r, big)", "y = Relu(x)"),
        (
            "m = Mul(x, x) e = Add(m, tiny) s = Sqrt(e) y = Div(x, s)",
            "m = Mul(x, x) s = Sqrt(m) y = Div(x, s)",
        ),
        ("y = Round(x)", "h = Add(x, half) y = Floor(h)"),
        ("c = Less(x, big) y = Where(c, x, half)", "c = LessOrEqual(x, big) y = Where(c, x, half)"),
        ("c = IsNaN(x) y = Where(c, half, x)", "y = Identity(x)"),
        ("y = Sin(x)", "s = Sin(x) y = Relu(s)"),
        (
            "m = ReduceMean(x) d = Sub(x, m) q = Mul(d, d) y = ReduceMean(q)",
            "m = ReduceMean(x) n = Mul(m, m) q = Mul(x, x) s = ReduceMean(q) y = Sub(s, n)",
        ),
    ],
)
def test_subtle_faults_do_not_hold(before, after):
    result = diff(*(model(body, big=100.0, half=0.5, tiny=1e-9) for body in (before, after)))
    assert result.rules.status.tolist() == ["differs"]


def test_a_change_that_rests_on_what_reaches_it_is_local():
    body = "s = Sigmoid(x) t = Transpose(s) u = Mul(t, half) r = Abs(u) v = Add(r, half) {} y = Sin(c)"
    a, b = (model(body.format(c), half=0.5, big=100.0) for c in ("c = Min(v, big)", "c = Identity(v)"))
    result = diff(a, b)
    assert result.rules.status.tolist() == ["local"] and result.to_rules().startswith("# Left out")


def test_a_lost_allowzero_does_not_hold():
    a, b = (model(f"y = Reshape<allowzero={flag}>(x, s)", "float[n,m] x, int64[2] s") for flag in (1, 0))
    assert diff(a, b).rules.status.tolist() == ["differs"]


VECTOR, BATCH = "float[4] x", "float[3,2,4] x"
SLICE = "s = Slice(x, zero, end, zero) y = Sin(s)"
WHOLE, RESHAPES = "s = Slice(x, zero, end, axis) y = Sin(s)", "r = Reshape(x, p) t = Reshape(r, q) y = Sin(t)"
INDICES = {"zero": np.int64([0]), "end": np.int64([512])}
ROWS, PICKS = "p = Gather(x, i) q = Gather(x, j) y = Sub(p, q)", {"i": np.int64(0), "j": np.int64(1)}
# A model to learn from, the change, a model that the rule must rewrite, and some that it must not harm.
ELSEWHERE = {
    "rank": (
        model("m = MatMul(x, w) y = Add(m, b)", w=(4, 3), b=(3,)),
        "m = MatMul(x, w); y = Add(m, b) => y = Gemm(x, w, b)",
        model("m = MatMul(x, w) y = Add(m, b)", "float[n,6] x", w=(6, 9), b=(9,)),
        model("m = MatMul(x, w) y = Add(m, b)", BATCH, "float[?,?,?] y", w=(4, 3), b=(3,)),
        model("m = MatMul(x, w) y = Add(m, b)", "float[1,4] x", w=(4, 3), b=(5, 3)),
    ),
    "type": (
        model("c = Cast<to=1>(x) y = Sin(c)"),
        "y = Cast(x) => y = x",
        model("c = Cast<to=1>(x) y = Cos(c)", BATCH, "float[?,?,?] y"),
        model("c = Cast<to=1>(x) y = Neg(c)", "int32[2,4] x"),
    ),
    "default attribute": (
        model("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", "float[4,4] x", axes=np.int64([-1])),
        "e = Exp(x); s = ReduceSum(e, [-1]); y = Div(e, s) => y = Softmax(x)",
        model("e = Exp(x) s = ReduceSum(e, axes) y = Div(e, s)", VECTOR, "float[?] y", axes=np.int64([-1])),
        model("e = Exp(x) s = ReduceSum<keepdims=0>(e, k) y = Div(e, s)", "float[4,4] x", k=np.int64([-1])),
    ),
    "limit": (
        model(SLICE, **INDICES),
        "y = Slice(x, ...) => y = x",
        model(SLICE.replace("Sin", "Cos"), **INDICES),
        model(SLICE, "float[600,4] x", **INDICES),
    ),
    "values of a weight": (
        model("s = Add(x, b) y = Sin(s)", "float[2,40] x", b=np.zeros(40)),
        "y = Add(x, b) => y = x",
        model("s = Add(x, b) y = Sin(s)", "float[3,20] x", b=np.zeros(20)),
        model("s = Add(x, b) y = Sin(s)", "float[2,40] x", b=(40,)),
        model("s = Add(x, b) y = Sin(s)", "float[2,1] x", b=np.zeros(40)),
    ),
    "the node before": (
        model("s = Sigmoid(x) r = Abs(s) y = Sin(r)"),
        "y = Abs(x) => y = x",
        model("s = Sigmoid(x) r = Abs(s) y = Cos(r)"),
        model("s = Tanh(x) r = Abs(s) y = Sin(r)"),
    ),
    "an axis of a vector": (
        model(ROWS, "float[2] x", "float y", **PICKS),
        "p = Gather(x, 0); q = Gather(x, 1) => "
        "u, v = Split(x, [1, 1]); p = Squeeze(u, [0]); q = Squeeze(v, [0])",
        model(ROWS.replace("Sub", "Div"), "float[2] x", "float y", **PICKS),
        model(ROWS, "float[5,2] x", "float[?] y", **PICKS),
        model(ROWS.replace("Gather(x, j)", "Gather<axis=1>(x, j)"), "float[2,2] x", "float[?] y", **PICKS),
    ),
    "a shape that copies a size": (
        model(RESHAPES, BATCH, p=np.int64([6, 4]), q=np.int64([4, 6])),
        "t = Reshape(x, $p); y = Reshape(t, $q) => y = Reshape(x, $q)",
        model(RESHAPES.replace("Sin", "Cos"), BATCH, p=np.int64([6, 4]), q=np.int64([4, 6])),
        model(RESHAPES, BATCH, p=np.int64([6, 4]), q=np.int64([0, -1])),
    ),
    "an axis that is dropped": (
        model(WHOLE, "float[2,512] x", **INDICES, axis=np.int64([1])),
        "y = Slice(x, ...) => y = x",
        model(WHOLE, "float[9,512] x", **INDICES, axis=np.int64([1])),
        model(WHOLE, "float[600,512] x", **INDICES, axis=np.int64([0])),
    ),
    "a longer shape": (
        model("e = Expand(x, s) y = Sin(e)", s=np.int64([2, 4])),
        "y = Expand(x, s) => y = x",
        model("e = Expand(x, s) y = Cos(e)", s=np.int64([2, 4])),
        model("e = Expand(x, s) y = Sin(e)", output="float[?,?,?] y", s=np.int64([3, 2, 4])),
    ),
    "the length of a literal": (
        model("s = Add(x, b) y = Sin(s)", b=np.zeros(4)),
        "y = Add(x, b) => y = x",
        model("s = Add(x, b) y = Sin(s)", "float[n,4] x", b=np.zeros(4)),
        model("s = Add(x, b) y = Sin(s)", "float[n,1] x", b=np.zeros(4)),
    ),
    "unset attribute": (
        model("t = Transpose(x) u = Transpose(t) y = Sin(u)"),
        "t = Transpose(x); y = Transpose(t) => y = x",
        model("t = Transpose(x) u = Transpose(t) y = Sin(u)", "float[3,3] x"),
        model("t = Transpose<perm=[0,1]>(x) u = Transpose(t) y = Sin(u)", "float[3,3] x"),
    ),
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_a_rule_is_safe_elsewhere(name):
    a, rule, like, *unlike = ELSEWHERE[name]
    text = learnt(a, rule).to_rules()
    result = rewrite(like, text)
    assert result.count == 1 and compare(like, result.graph, search=False), text
    assert not any(Pattern(text).find(each) for each in unlike), text


NORM = {"s": (6,), "o": (6,), "m": (6,), "v": (6,)}
IMAGE = "float[1,4,5,5] x", "float[?,?,?,?] y"
DERIVED = {
    "Transpose<perm=[1, 0]>(w)": (
        model("y = Gemm<transB=1>(x, w)", w=(4, 4)),
        "y = Gemm(x, w) => t = Transpose(w); y = MatMul(x, t)",
    ),
    "Mul(w, $factor)": (
        model("m = MatMul(x, w) y = Mul(m, c)", w=(4, 5), c=0.3),
        "m = MatMul(x, w); y = Mul(m, $c) => v = Mul(w, $c); y = MatMul(x, v)",
    ),
    "Concat<axis=1>(w, w2)": (
        model("p = MatMul(x, v) q = MatMul(x, w) y = Concat<axis=-1>(p, q)", v=(4, 5), w=(4, 3)),
        "p = MatMul(x, v); q = MatMul(x, w); y = Concat(p, q) => u = Concat<axis=1>(v, w); y = MatMul(x, u)",
    ),
    "Cast<to=float64>(w)": (
        model("y = MatMul(x, w)", w=(4, 5)),
        "y = MatMul(x, w) => v = Cast<to=double>(w); d = Cast<to=double>(x); "
        "m = MatMul(d, v); y = Cast<to=float>(m)",
    ),
    "Squeeze<axes=[0, 2, 3]>(bias)": (
        model("c = Conv(x, w) y = Add(c, b)", *IMAGE, w=(6, 4, 3, 3), b=(1, 6, 1, 1)),
        "c = Conv(x, w); y = Add(c, b) => flat = Reshape(b, [-1]); y = Conv<...>(x, w, flat)",
    ),
    "Sqrt(": (
        model(
            "c = Conv<pads=[1,1,1,1]>(x, w) y = BatchNormalization(c, s, o, m, v)",
            *IMAGE,
            w=(6, 4, 3, 3),
            **NORM,
        ),
        rules.fold_batch_norm,
    ),
}


@pytest.mark.parametrize("function", DERIVED)
def test_a_derived_weight_is_written_as_its_function(function):
    a, rule = DERIVED[function]
    assert function in learnt(a, rule).to_rules()


def test_weights_that_are_no_function_have_a_reason():
    encoder = examples.transformer()
    table = diff(encoder, examples.quantized(encoder)).rules
    assert (table.rule == "").all() and table.reason.str.contains("quantized").any() and len(table) < 6
    tuned = diff(model("y = MatMul(x, w)", w=(4, 5)), model("y = MatMul(x, v)", v=(4, 5)))
    assert tuned.rules.status.tolist() == ["no rule"] and tuned.to_rules().startswith("# Left out")
    assert diff(encoder, encoder).rules.empty


def test_an_early_layer_norm_is_made_in_any_opset():
    text = "g (float[2,4] x) => (float[2,4] y) <float[4] s = {1, 2, 3, 4}> { y = Mul(x, s) }"
    old = parse(f'<ir_version: 7, opset_import: ["": 11]> {text}')
    result = rewrite(old, spelled("y = Mul(x, s) => y = onnxruntime.LayerNormalization<axis=-1>(x, s)"))
    (node,) = (after := result.graph.to_onnx()).graph.node
    assert (node.domain, node.op_type, after.opset_import) == ("", "LayerNormalization", old.opset_import)


def test_a_change_in_a_branch_and_an_unknown_operator():
    def branching(inner, last):
        other = "e () => (float[2,4] b) { b = Cos(x) }"
        body = f"i = If(c) <then_branch = t () => (float[2,4] a) {{ {inner} }}, else_branch = {other}>"
        header = '<ir_version: 10, opset_import: ["": 21, "mine": 1]>'
        return parse(
            f"{header} g (float[2,4] x, bool c) => (float[2,4] y) {{ {body} s = Sin(i) y = {last}(s) }}"
        )

    a, b = branching("n = Neg(x) a = Abs(n)", "mine.Old"), branching("a = Abs(x)", "mine.New")
    result = diff(a, b)
    assert sorted(result.rules.status) == ["holds", "untested"]
    assert rewrite(a, result.to_rules()).count == 1


# Pieces of a random graph, each with a rule that keeps its values.
PIECES = [
    ("{y} = Sub({x}, {z})", "y = Sub(a, b) => n = Neg(b); y = Add(a, n)"),
    ("{y} = Div({x}, {c})", "y = Div(x, $c) => r = Reciprocal($c); y = Mul(x, r)"),
    ("{y} = Pow({x}, two)", "y = Pow(x, 2) => y = Mul(x, x)"),
    ("{y}n = Neg({x}) {y} = Abs({y}n)", "n = Neg(x); y = Abs(n) => y = Abs(x)"),
    ("{y} = Identity({x})", "y = Identity(x) => y = x"),
    ("{y} = Relu({x})", "y = Relu(x) => y = Max(x, 0)"),
    ("{y} = LeakyRelu<alpha={f}>({x})", "y = LeakyRelu<alpha=$a>(x) => y = PRelu(x, $a)"),
    ("{y}m = MatMul({x}, {w}) {y} = Add({y}m, {b})", "m = MatMul(x, w); y = Add(m, b) => y = Gemm(x, w, b)"),
    ("{y} = Gemm<transB=1>({x}, {w})", "y = Gemm<transB=1>(x, w) => t = Transpose(w); y = MatMul(x, t)"),
    (
        "{y}e = Exp({x}) {y}s = ReduceSum({y}e, last) {y} = Div({y}e, {y}s)",
        "e = Exp(x); s = ReduceSum(e, [-1]); y = Div(e, s) => y = Softmax<axis=-1>(x)",
    ),
]


def random_case(seed):
    draw = random.Random(seed)
    pieces, names, lines = draw.sample(PIECES, 4), ["x"], []
    weights = {"two": 2.0, "last": np.int64([-1])}
    for y in (f"t{index}" for index in range(8)):
        weights |= {f"{y}c": draw.uniform(1, 3), f"{y}w": (4, 4), f"{y}b": (4,)}
        values = {"c": f"{y}c", "w": f"{y}w", "b": f"{y}b", "f": draw.choice([0.1, 0.2, 0.3])}
        lines.append(draw.choice(pieces)[0].format(y=y, x=names[-1], z=draw.choice(names), **values))
        names.append(y)
        if draw.random() < 0.8:  # Otherwise two changes meet.
            lines.append(f"{y}z = {draw.choice(['Sin', 'Cos', 'Tanh', 'Atan'])}({y})")
            names[-1] = f"{y}z"
    graph = onnxlab.Graph(model(f"{' '.join(lines)} y = Erf({names[-1]})", **weights)).to_onnx()
    return onnx.shape_inference.infer_shapes(graph), ";---;".join(rule for _, rule in draw.sample(pieces, 3))


@pytest.mark.parametrize("seed", range(6))
def test_random_rewrites_are_learnt_back(seed):
    learnt(*random_case(seed))
