"""Constants are computed as ONNX Runtime does, within bounds, and folded unless the file would grow."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import Graph, ModelError, compare
from onnxlab.graph.ops import computing

VALUES = """<float[2,3] f = {0.1,-2.5,0,65520,-0.0,7}, float[3] g = {3,0,-0.7},
    int64[2,3] n = {7,-7,0,1,300,-1}, double[2] d = {0.1,1e300}, int64[2] at = {-1,0},
    int64[1] one = {1}, int64[1] back = {-1}, int64[1] far = {-9},
    int64[3] wide = {2,1,1}, bool[3] mask = {1,0,1}, string[2] text = {"a","b"}>"""
NODES = [
    *(f"y = {op}(f, g)" for op in ("Add", "Sub", "Mul", "Div", "Equal")),
    *(f"h = Cast<to=10>(f) k = Cast<to=10>(g) y = {op}(h, k)" for op in ("Add", "Mul", "Div")),
    *(f"y = Cast<to={to}>({name})" for name in "fnd" for to in (1, 2, 6, 9, 10)),
    *(f"y = {op}(f)" for op in ("Sqrt", "Neg", "Transpose", "Flatten<axis=0>", "Shape<start=-1>")),
    "y = Div(n, far)",
    "y = Div(wide, wide)",
    "y = Sum(f, g)",
    "y = CastLike(n, f)",
    "y = Where(mask, n, far)",
    "y = Gather<axis=1>(f, at)",
    "y = Gather(text, back)",
    "y = Slice(f, far, back, one)",
    "y = Slice(f, back, far, one, back)",
    "y = Expand(g, wide)",
    "y = Unsqueeze(f, at)",
    "y = Concat<axis=-1>(f, f)",
    "y = ConstantOfShape<value=int32[1] {4}>(wide)",
]


@pytest.mark.parametrize("nodes", NODES)
def test_simple_operators_agree_with_the_runtime(nodes):
    model = parse(f"g () => (float y) {VALUES} {{ {nodes} }}")
    model.graph.initializer[0].float_data[2] = 3e-39  # Older parsers refuse a subnormal number.
    model.graph.output[0].ClearField("type")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})
    np.testing.assert_array_equal(Graph(model).value("y"), expected, strict=True)


def test_a_type_that_the_runtime_cannot_add_is_still_computed():
    model = parse("g () => (bfloat16[2] y) <float[2] f = {1,2}> { h = Cast<to=16>(f) y = Add(h, h) }")
    assert Graph(model).value("y").tolist() == [2, 4]


def loop(trips, step):
    return parse(f"""g (float[1] x) => (float[?] y)
        <int64 trips = {{{trips}}}, bool go = {{1}}, float[1] v0 = {{1}}> {{
        v = Loop(trips, go, v0) <body = b (int64 i, bool c, float[?] old) => (bool again, float[?] new) {{
            again = Identity(c) new = {step} }}>
        y = Add(x, v) }}""")


def test_a_loop_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(computing, "MOST_SECONDS", 0.5)
    graph = Graph(loop(2**62, "Neg(old)"))
    with pytest.raises(ModelError, match=r"'v'.*longer than 0.5 s"):
        graph.value("v")
    with pytest.warns(UserWarning, match="1 constant stayed unfolded"):
        graph.fold_constants()
    assert graph.op_counts["Loop"] == 1


def test_a_loop_that_doubles_is_stopped(monkeypatch):
    monkeypatch.setattr(computing, "MOST_BYTES", 1 << 24)
    with pytest.raises(ModelError, match="memory"):
        Graph(loop(29, "Concat<axis=0>(old, old)")).value("v")
    monkeypatch.undo()  # A new worker's first session may take that much by itself.
    assert Graph(loop(3, "Concat<axis=0>(old, old)")).value("v").shape == (8,)


def with_weight(text):
    model = parse(text)
    weight = np.random.default_rng(0).random((64, 64), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model


def test_folding_stores_what_is_needed_and_drops_the_rest():
    model = with_weight("""g (float[64,64] x, bool c) => (float[64,64] y, int64[2] size)
        <float k = {2}, int64[2] two = {1,2}> {
        t = Transpose(w) s = Mul(t, k) m = MatMul(x, s) size = Add(two, two)
        y = If(c) <then_branch = a () => (float[64,64] p) { r = Sqrt(k) p = Mul(m, r) },
            else_branch = b () => (float[64,64] q) { q = Neg(m) }> }""")
    graph = Graph(model)
    graph.fold_constants()
    assert graph.op_counts == {"MatMul": 1, "If": 1, "Mul": 1, "Neg": 1, "Constant": 1}
    assert [entry.name for entry in graph if entry.kind == "initializer"] == ["s"]
    onnx.checker.check_model(graph.to_onnx(), full_check=True)
    assert compare(model, graph)


@pytest.mark.parametrize(
    ("nodes", "staying"),
    [
        ("s = Abs(shape) e = Expand(k, s)", ["Expand"]),
        ("s = Abs(shape) z = Expand(k, s) e = ReduceSum(z)", []),
        ("h = Cast<to=3>(w) e = DequantizeLinear(h, k)", ["DequantizeLinear"]),
        ("t = Transpose(w) e = Sum(x, t, w)", ["Transpose", "Sum"]),
        ("s = Mul(shape, huge) z = ConstantOfShape(s) e = ReduceSum(z)", ["ConstantOfShape", "ReduceSum"]),
    ],
)
@pytest.mark.filterwarnings("ignore:1 constant stayed unfolded")
def test_folding_never_blows_up_the_file(nodes, staying):
    model = with_weight(f"""g (float[64,64] x) => (float[64,64] y)
        <float k = {{2}}, int64[2] shape = {{64,64}}, int64 huge = {{10000}}> {{ {nodes} y = Add(x, e) }}""")
    graph = Graph(model)
    graph.fold_constants()
    assert [node.op_type for node in graph.nodes] == [*staying, "Add"]
    assert graph.to_onnx().ByteSize() <= model.ByteSize()


def filled(size, nodes):
    return Graph(
        parse(f"g (float x) => (y) <int64[2] s = {{{size},{size}}}> {{ z = ConstantOfShape(s) {nodes} }}")
    )


@pytest.mark.parametrize(
    ("size", "nodes"),
    [
        (100_000, "y = Add(x, z)"),
        (100_000, "e = ReduceSum(z) y = Add(x, e)"),
        (5_000, "e = ReduceSum(z) y = Add(x, e)"),
    ],
)
def test_a_constant_that_is_too_large_to_compute_stays_with_a_warning(size, nodes):
    graph = filled(size, nodes)
    with pytest.warns(UserWarning, match=r"1 constant stayed unfolded.*'z'.*at most"):
        graph.fold_constants()
    assert graph.op_counts["ConstantOfShape"] == 1


@pytest.mark.filterwarnings("error")
def test_a_constant_that_is_only_too_large_to_store_stays_without_a_warning():
    graph = filled(5_000, "y = Add(x, z)")
    graph.fold_constants()
    assert graph.op_counts["ConstantOfShape"] == 1


def test_an_early_opset_gets_integers_as_initializers():
    model = parse("""<ir_version: 3, opset_import: ["": 8]> g (float[2,3] x) => (float[3,2] y) {
        f = Constant<value = float[2] {3,2}>() s = Cast<to=7>(f) y = Reshape(x, s) }""")
    graph = Graph(model)
    graph.fold_constants()
    assert graph.op_counts == {"Reshape": 1}
    assert compare(model, graph)


def test_a_constant_that_is_cast_like_an_input_is_constant():
    graph = Graph(
        parse("g (float16[2] x) => (float16[2] y) <int64 k = {3}> { c = CastLike(k, x) y = Mul(x, c) }")
    )
    assert graph.value("c").dtype == np.float16
    graph.fold_constants()
    assert graph.op_counts == {"Mul": 1} and graph.value("c") == 3


def test_a_long_string_is_not_repeated_in_the_file():
    weights = f'string[1] text = {{"{"x" * 5000}"}}, int64[1] times = {{50}}'
    graph = Graph(parse(f"g () => (string[50] y) <{weights}> {{ y = Expand(text, times) }}"))
    graph.fold_constants()
    assert graph.op_counts == {"Expand": 1}
