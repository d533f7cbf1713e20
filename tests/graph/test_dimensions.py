import numpy as np
import onnxruntime
import pytest
from onnx import ValueInfoProto
from support import parse

import onnxlab
from onnxlab.graph.analysis.dimensions import following
from onnxlab.graph.analysis.shapes import named_shape
from onnxlab.graph.storage.load import load

FED = {"B": 3, "S": 7, "P": 5}
GRAPH = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (float[B,S,8] x, float[B,P,8] past, float[S] row, float[P] other, int64[2] free, bool flag)
    => (float[B,S,8] out)
    <int64 i0 = {0}, int64 i1 = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
     int64[1] four = {4}, int64[1] rest = {-1}, int64[1] last = {9223372036854775807},
     int64[1] first = {-9223372036854775807}, int64[1,9] table = {0,1,2,3,4,5,6,7,8}> {
    out = Identity(x)  dims = Shape(x)
    b = Gather(dims, zero)  length = Gather(dims, i1)  s = Unsqueeze(length, zero)
    BODY }"""


def graph(body):
    return parse(GRAPH.replace("BODY", body))


def real_shape(proto):
    proto.graph.output.append(ValueInfoProto(name="y"))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    feed = {"free": np.int64([21, 8]), "flag": np.array(True)}
    for port in session.get_inputs():
        feed.setdefault(port.name, np.ones([FED.get(size, size) for size in port.shape], np.float32))
    return session.run(["y"], feed)[0].shape


def reshaped(parts, source="x"):
    return f"t = Concat<axis=0>({parts})  y = Reshape({source}, t)"


def convolved(attributes):
    return f"""w = Constant<value=float[1,1,3]{{1,1,1}}>()  m = ReduceMax(x, two)
        c = Transpose<perm=[0,2,1]>(m)  y = Conv<{attributes}>(c, w)"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (reshaped("b, s, two, four"), ("B", "S", 2, 4)),
        (reshaped("zero, zero, rest, four"), ("B", "S", 2, 4)),
        (reshaped("b, rest, two, four"), ("B", "S", 2, 4)),
        (reshaped("rest, four"), ("(2*B*S)", 4)),
        ("n = Mul(b, s) " + reshaped("n, rest"), ("(B*S)", 8)),
        ("h = Slice(dims, zero, rest) " + reshaped("h, four, two"), ("B", "S", 4, 2)),
        ("h = Shape<start=-2>(x) " + reshaped("h, rest"), ("S", 8, "B")),
        ("n = Cast<to=6>(s)  m = Cast<to=7>(n) " + reshaped("m, rest"), ("S", "(8*B)")),
        ("y = Flatten<axis=2>(x)", ("(B*S)", 8)),
        ("y = ConstantOfShape(dims)", ("B", "S", 8)),
        ("n = Squeeze(s, zero)  y = Range(i0, n, i1)", ("S",)),
        ("y = Concat<axis=1>(past, x)", ("B", "(P+S)", 8)),
        ("c = Concat<axis=1>(past, x) " + reshaped("rest, zero, four", "c"), ("(2*B)", "(P+S)", 4)),
        ("y = Slice(x, zero, last, one)", ("B", "S", 8)),
        ("y = Slice(table, zero, s, one)", (1, "min(S,9)")),
        ("p = Slice(table, zero, s, one)  q = Cast<to=1>(p)  y = Add(q, row)", (1, "S")),
        (
            """t = Concat<axis=0>(b, rest)  n = Shape(t)  ones = ConstantOfShape<value=int64[1]{1}>(n)
            kept = Equal(t, rest)  u = Where(kept, ones, t)  y = Expand(row, u)""",
            ("B", "S"),
        ),
        (
            "r = Reshape(x, dims)  k = Transpose<perm=[0,2,1]>(r)  m = MatMul(r, k)  y = Softmax(m)",
            ("B", "S", "S"),
        ),
        ("p = Constant<value=int64[6]{0,1,0,0,2,0}>()  y = Pad(x, p)", ("B", "(S+3)", 8)),
        ("t = Slice(dims, rest, first, zero, rest)  y = ConstantOfShape(t)", (8, "S", "B")),
        (convolved("pads=[2,2], dilations=[2]"), ("B", 1, "S")),
        (convolved('auto_pad="SAME_UPPER"'), ("B", 1, "S")),
        (convolved("pads=[2,1]"), ("B", 1, "(S+1)")),
        ("g = com.microsoft.Gelu(x)  y = Concat<axis=1>(g, past)", ("B", "(P+S)", 8)),
        ("y = com.microsoft.FusedMatMul<transB=1>(x, past)", ("B", "S", "P")),
        ("y = com.microsoft.FusedMatMul<transA=1>(x, x)", ("B", 8, 8)),
        # What depends on the sizes or on the data stays unknown.
        ("y = Reshape(x, free)", (None, None)),
        ("y = Slice(x, one, last, one)", ("B", None, 8)),
        ("y = Slice(x, zero, four, one)", ("B", None, 8)),
        ("y = Slice(x, zero, last, one, two)", ("B", None, 8)),
        ("n = Div(s, two)  y = ConstantOfShape(n)", (None,)),
        ("n = Sub(b, s)  m = Squeeze(n, zero)  y = Range(i0, m, i1)", (None,)),
        ("n = Cast<to=9>(s)  m = Cast<to=7>(n)  y = ConstantOfShape(m)", (None,)),
        (convolved("pads=[1,1], strides=[2]"), ("B", 1, None)),
        ("y = NonZero(row)", (1, None)),
    ],
)
def test_names_follow_shape_arithmetic_and_agree_with_a_run(body, expected):
    assert named_shape(load(graph(body)), "y") == expected
    for name, size in zip(expected, real_shape(graph(body)), strict=True):
        assert name is None or eval(str(name), dict(FED)) == size


def test_either_of_two_names_may_be_broadcast():
    assert named_shape(load(graph("y = Add(row, other)")), "y") == (None,)
    assert named_shape(load(graph("y = Expand(other, s)")), "y") == (None,)


def test_an_initializer_that_callers_may_override_is_not_trusted():
    text = """g (float[B,8] x, int64[2] t) => (float[?,?] y) <int64[2] t = {0, 8}> {
        u = Identity(t)  y = Reshape(x, u) }"""
    assert named_shape(load(parse(text)), "y") == (None, None)


def test_names_reach_into_a_body():
    model = load(
        graph("""y = If(flag) <then_branch = a () => (float[?,?,?] p) { p = Reshape(x, dims) },
                               else_branch = b () => (float[?,?,?] q) { q = Neg(past) }>""")
    )
    assert named_shape(model, "p", model.main.producers["y"].bodies["then_branch"]) == ("B", "S", 8)
    assert named_shape(model, "y")[1] is None


@pytest.mark.parametrize(
    "broken",
    [
        "z = Gather(dims, four)",
        "z = Reshape(x)",
        "z = Concat(b, s)",
        "z = Concat<axis=5>(b, x)",
        "z = Slice(dims, zero, one, four, zero)",
        "z = Expand(missing, dims)",
        "z = Add(z, b)",
        "z = Div(b, zero)",
        "z = Shape()",
        'z = ConstantOfShape<value="text">(one)',
        "z = Unheard(dims)",
    ],
)
def test_a_broken_node_costs_only_its_own_names(broken):
    assert named_shape(load(graph(f"{broken}  y = Reshape(x, dims)")), "y") == ("B", "S", 8)


def test_a_formula_that_keeps_growing_is_given_up():
    squares = " ".join(f"n{step + 1} = Mul(n{step}, n{step})" for step in range(200))
    model = load(graph(f"n0 = Add(b, s) {squares} y = ConstantOfShape(n200)"))
    assert named_shape(model, "y") == (None,)


def test_pictures_show_the_names():
    a, b = (graph(f"{reshaped('b, s, two, four')}  z = {op}(y)") for op in ("Neg", "Abs"))
    for picture in (onnxlab.diff(a, b).to_networkx(0), onnxlab.Graph(a).to_networkx()):
        assert {edge["shape"] for *_, edge in picture.edges(data=True) if edge["tensor"] == "y"} == {
            "B×S×2×4"
        }


def test_only_a_look_up_with_a_gap_pays(monkeypatch):
    monkeypatch.setattr(following, "shapes", lambda model: pytest.fail("the names were followed"))
    a, b = graph(reshaped("b, s, two, four")), graph(reshaped("b, s, four, two"))
    assert "Concat" in str(onnxlab.diff(a, b))
    assert load(a).shape_of("y") == (None,) * 4
    assert named_shape(load(a), "out") == ("B", "S", 8)


def test_the_inputs_names_win_over_those_made_up_for_an_output():
    model = load(parse("g (float[batch,3] x) => (float[Reluy_dim_0,3] y) { y = Relu(x) }"))
    assert named_shape(model, "y") == ("batch", 3)
