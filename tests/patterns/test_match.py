import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import Graph, OptionError, Pattern, PatternError, examples

OTHER = '<ir_version: 10, opset_import: ["": 21, "lib": 1]>'


def found(pattern, body, inputs="float[2,3] x, float[2,3] z", weights=""):
    """Each match as its nodes' first outputs."""
    model = parse(f"{OTHER} g ({inputs}) => (float[2,3] y) {weights and f'<{weights}>'} {{ {body} }}")
    return [" ".join(node.output[0] for node in match.nodes) for match in Pattern(pattern).find(model)]


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        ("Relu(?, a)\nMul([a, ?], ?)", "r = Relu(x) y = Mul(z, r)", ["r y"]),
        ("Relu(?, a)\nSub(a, ?)", "r = Relu(x) y = Sub(z, r)", ["r y"]),
        ("Neg(?, ?)\nNeg(?, ?)", "a = Neg(x) b = Neg(a) y = Neg(b)", ["a b", "b y"]),
        ("Neg(?, a)\nAbs(?, b)\nExp(a, ?)", "a = Neg(x) b = Abs(a) y = Exp(a)", []),
        ("?(?, ?)\nAdd(?, ?)", "c = Constant<value_float = 1.0>() y = Add(x, c)", []),
        ("Constant(?, ?)", "y = Constant<value_float = 1.0>()", []),
        ("Split(?, [?, b])\nRelu(b, ?)", "a, b = Split(x) r = Relu(a) y = Relu(b)", ["a y"]),
        ("Split(?, ?)\nAdd(?, ?)", "a, b = Split(x) y = Add(a, b)", ["a y"]),
        ("Neg(?, t)\nAbs(t, t)\nExp(t, ?)", "a = Neg(x) b = Abs(a) y = Exp(b)", ["a b y"]),
        ("Neg(?, 0)\nAbs(0, [1a, 2])", "a = Neg(x) y = Abs(a)", ["a y"]),
        ("Add(free, a)\nMul([a, free], ?)", "a = Add(x, z) y = Mul(a, z) n = Mul(a, a)", ["a y"]),
        ("Relu/Abs(?, ?)", "a = lib.Relu(x) y = Abs(a)", ["a", "y"]),
    ],
)
def test_chain_form(pattern, body, expected):
    assert found(pattern, body) == expected


@pytest.mark.parametrize(
    ("pattern", "body", "expected"),
    [
        ("y = Mul(s, x)\ns = Sigmoid(x)", "s = Sigmoid(x) y = Mul(x, s) n = Mul(z, s)", ["y s"]),
        ("r = Relu(x)\ny = Sub(x, r)", "r = Relu(x) y = Sub(r, x)", []),
        ("a = Exp(p)\nb = Exp(q)\ny = Mul(a, b)", "a = Exp(x) b = Exp(z) y = Mul(a, b)", ["a b y"]),
        ("a = Exp(p)\nb = Exp(q)\ny = Mul(a, b)", "a = Exp(x) y = Mul(a, a)", []),
        ("a = Exp(x)\nb = Abs(x)", "a = Exp(x) y = Abs(x) n = Abs(z)", ["a y"]),
        ("y = Add(x, x)", "a = Add(x, z) y = Add(a, a)", ["y"]),
        ("y = Sum(x, ?)", "a = Sum(x, z, z) y = Sum(a, a)", ["y"]),
        ("r = Relu(x)\ny = Sum(r, ...)", "r = Relu(x) y = Sum(x, z, r)", ["r y"]),
        ("y = Clip(x, , hi)", "a = Clip(x, , z) y = Clip(a, z, z)", ["a"]),
        ("y = Clip(x, lo, hi)", "a = Clip(x, , z) y = Clip(a, z, z)", ["y"]),
        ("y = Clip(x, ?, hi)", "a = Clip(x, , z) y = Clip(a, z)", ["a"]),
        ("y = Clip(x)", 'y = Clip(x, "", "")', ["y"]),
        ("a, b = Split(x)", "a, b = Split(x) c, d, y = Split(x)", ["a"]),
        ("?, b, ... = Split(x)\ny = Relu(b)", "a, b, c = Split(x) r = Relu(a) y = Relu(b)", ["a y"]),
        ("y = Dropout(x)", "y, mask = Dropout(x)", ["y"]),
        ("y = lib.Gelu/Relu(x)", "a = Gelu(x) b = lib.Gelu(x) c = lib.Relu(x) y = Relu(x)", ["b", "y"]),
        ("y = ai.onnx.Relu(x)", "a = lib.Relu(x) y = Relu(x)", ["y"]),
        ("c = ?(...)\ny = Add(x, c)", "c = Constant<value_float = 1.0>() y = Add(x, c)", []),
        ("c = Constant<value_float=1>()", "y = Constant<value_float = 1.0>()", ["y"]),
        ("y = Softmax<axis=-1>(x)", "a = Softmax<axis = 0>(x) y = Softmax(a)", ["y"]),
        ("y = Elu(x) <alpha=0.1>", "a = Elu(x) y = Elu<alpha = 0.1>(a)", ["y"]),
        ("y = Cast<to=float16>(x)", "a = Cast<to = 10>(x) y = Cast<to = 1>(a)", ["a"]),
        ('y = Gelu<approximate="tanh">(x)', 'a = Gelu(x) y = Gelu<approximate = "tanh">(a)', ["y"]),
        ("y = Transpose<perm=[?, 0]>(x)", "a = Transpose(x) y = Transpose<perm = [1, 0]>(a)", ["y"]),
        ("y = Transpose<perm=?>(x)", "a = Transpose(x) y = Transpose<perm = [1, 0]>(a)", ["y"]),
        (
            "a = Softmax<axis=$k>(x)\ny = Softmax<axis=$k>(a)",
            "a = Softmax<axis = 0>(x) b = Softmax(a) y = Softmax<axis = -1>(b)",
            ["b y"],
        ),
        ("c = Cast?(x)\ny = Relu(c)", "c = Cast<to = 1>(x) r = Relu(c) y = Relu(z)", ["c r", "y"]),
        ("r = Relu(x)\na = Abs?(r)\nb = Neg?(a)", "r = Relu(x) n = Neg(r) y = Relu(z)", ["r n", "y"]),
    ],
)
def test_graph_form(pattern, body, expected):
    assert found(pattern, body) == expected


@pytest.mark.parametrize(
    ("literal", "weight", "matches"),
    [
        ("2", "float k = {2}", True),
        ("2.0", "int64 k = {2}", True),
        ("2.5", "int64 k = {2}", False),
        ("300", "uint8 k = {44}", False),
        ("9007199254740993", "int64 k = {9007199254740992}", False),
        ("0.1", "float k = {0.1}", True),
        ("0.1", "double k = {0.1}", True),
        ("0.1", "double k = {0.10000000149011612}", False),
        ("0.1", "float16 k = {11878}", True),
        ("0.1", "bfloat16 k = {15821}", True),
        ("-inf", "float k = {-inf}", True),
        ("2", "float[1,1] k = {2}", True),
        ("2", "float[1,1,1] k = {2}", False),
        ("2", "float[3] k = {2,2,2}", False),
        ("[1, 2, 3]", "float[3] k = {1,2,3}", True),
        ("[1, 2, 3]", "float[1,3] k = {1,2,3}", False),
        ("[2]", "float k = {2}", False),
        ('"2"', "float k = {2}", False),
    ],
)
def test_literals(literal, weight, matches):
    assert found(f"y = Mul(x, {literal})", "y = Mul(k, x)", weights=weight) == ["y"] * matches


@pytest.mark.parametrize(
    "source",
    [
        "k = Constant<value = float {2}>()",
        "k = Constant<value_float = 2.0>()",
        "i = Constant<value_int = 2>() k = Cast<to = 1>(i)",
    ],
)
def test_a_literal_matches_however_the_constant_is_stored(source):
    assert found("y = Pow(x, 2)", f"{source} y = Pow(x, k)") == ["y"]


def test_a_literal_does_not_wait_for_a_loop():
    body = """k = Loop(, yes, two) <body = b (int64 i, bool c, float v) => (bool d, float u) {
        d = Identity(c) u = Identity(v) }> y = Pow(x, k)"""
    assert found("y = Pow(x, 2)", body, weights="bool yes = {1}, float two = {2}") == []


def test_rank_is_only_raised_where_it_can_be():
    assert found("y = ReduceSum(x, 0)", "y = ReduceSum(x, k)", "float[] x", "int64[1] k = {0}") == ["y"]
    assert found("y = Gather(x, 0)", "y = Gather(x, k)", weights="int64[1] k = {0}") == []
    assert found("y = Mul(x, 2)", "y = Mul(x, k)", "float[] x", "float[1] k = {2}") == []


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("rank(x) == 2", ["a", "b"]),
        ("rank(x) != 2", ["y"]),
        ("rank(x) >= 1, rank(x) < 2", ["y"]),
        ("dtype(x) == float16", ["y"]),
        ("dtype(x) == float, shape(x) == [?, 3]", ["a", "b"]),
        ("shape(x) == shape(y)", ["a", "b"]),
        ("const(x)", ["y"]),
        ("not const(x)", ["a", "b", "u"]),
        ("single_use(y)", ["a"]),
        ("$k > 1", ["b"]),
        ("$k == 1.1", ["b"]),
    ],
)
def test_conditions(condition, expected):
    body = "a = Elu(x) b = Elu<alpha = 1.1>(a) o = lib.Other(b, b) p = Neg(b) u = Elu(o) y = Elu(w)"
    assert found(f"y = Elu<alpha=$k>(x)\nwhere {condition}", body, weights="float16[1] w = {0}") == expected


def test_subgraphs_and_functions_are_searched():
    model = parse(f"""{OTHER} g (float[2] x, bool c) => (float[2] y) <float two = {{2}}> {{
        r = lib.f(x)  y = If(c) <then_branch = t () => (float[2] p) {{ p = Mul(r, two) }},
                                 else_branch = e () => (float[2] q) {{ q = Abs(r) }}> }}
        <domain: "lib", opset_import: ["": 21]> f (a) => (b) {{
            k = Constant<value_float = 2.0>() b = Mul(a, k) }}""")
    matches = Pattern("y = Mul(x, 2)").find(model)
    assert [(m.scope, m.values) for m in matches] == [
        ("y/then_branch", {"x": "r", "y": "p"}),
        ("lib.f", {"x": "a", "y": "b"}),
    ]
    assert not Pattern("y = lib.f(x)\nwhere single_use(y)").find(model)
    assert not Pattern("lib.f(?, ?)\nIf(?, ?)").find(model)
    assert {(box["scope"], box["output_a"]) for box in matches.to_networkx(0).nodes.values()} == {
        ("", "r"),
        ("", "two"),
        ("y/then_branch", "p"),
    }


def test_values_and_captures():
    model = parse("g (float[2] x) => (float[2] y) <float k = {3}> { e = Elu(x) y = Add(k, e) }")
    (match,) = Pattern("c = Cast?(a)\ne = Elu<alpha=$alpha>(c)\nb = Add(e, $k)").find(model)
    assert match.values == {"a": "x", "c": "x", "e": "e", "b": "y"}
    assert match.captures == {"alpha": 1.0, "k": 3.0}


def test_nodes_are_copies_with_their_weights(tmp_path):
    model = parse("g () => (float[2000] y) { y = Relu(c) }")
    weight = numpy_helper.from_array(np.arange(2000, dtype=np.float32))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=weight))
    graph, pattern = Graph(model), Pattern("c = Constant()\ny = Relu(c)")
    constant, relu = pattern.find(graph)[0].nodes
    assert numpy_helper.to_array(constant.attribute[0].t)[-1] == 1999
    relu.op_type = "Abs"
    assert graph.to_onnx() == model


def test_a_pattern_that_would_explode_stops():
    body = " ".join(f"t{i} = Relu(x)" for i in range(100))
    with pytest.raises(PatternError, match=r"limit of [\d,]+ steps"):
        found("\n".join(f"v{i} = ?(x)" for i in range(12)), body)


def test_many_free_inputs_do_not_explode():
    names = ", ".join(f"i{n}" for n in range(14))
    inputs = ", ".join(f"float i{n}" for n in range(14))
    assert found(f"y = Sum({names})", f"y = Sum({names})", inputs) == ["y"]
    assert found(f"Sum([{names}], y)", f"y = Sum({names})", inputs) == ["y"]


def test_a_cyclic_model_hangs_nothing():
    assert found("Neg(?, ?)\nNeg(?, ?)\nNeg(?, ?)", "a = Neg(y) y = Neg(a)") == []
    assert found("y = Neg(2)", "a = Neg(y) y = Neg(a)") == []


def test_tables_pictures_and_pages(tmp_path):
    model = examples.yolo()
    model.graph.name = "<script>alert(1)</script>"
    matches, none = (Pattern(text).find(model) for text in ("s = Sigmoid(x)\ny = Mul(x, s)", "y = Erf(x)"))
    table = matches.to_frame()
    assert (len(table), table.ops[0], table.node[0]) == (11, ("Sigmoid", "Mul"), matches[0].values["y"])
    assert none.to_frame().dtypes.to_dict() == table.dtypes.to_dict()
    statuses = [box["status"] for box in matches.to_networkx(-1).nodes.values()]
    assert statuses.count("matched") == 2 and "context" in statuses
    page = matches.to_html(tmp_path / "matches.html")
    assert page == (tmp_path / "matches.html").read_text(encoding="utf-8")
    assert "11 matches" in page and "data:image/png" in page
    assert "<script>" not in page + none._repr_html_()
    assert repr(none).startswith("0 matches")
    with pytest.raises(OptionError, match="no match 11"):
        matches.draw(11)


@pytest.mark.parametrize(("sign", "count"), [("==", 1), ("<=", 1), (">=", 1), ("<", 0), (">", 0), ("!=", 0)])
def test_a_capture_is_ordered_in_its_own_type(sign, count):
    pattern = f"y = Elu<alpha=$a>(x)\nwhere $a {sign} 1e-5"
    assert len(found(pattern, "y = Elu<alpha = 1e-5>(x)")) == count


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("shape(x) == [2, 3]", False),
        ("shape(x) != [2, 3]", False),
        ("not shape(x) == [2, 3]", False),
        ("shape(x) != shape(z)", False),
        ("shape(x) != [2, 4]", True),
        ("shape(x) == [?, 3]", True),
    ],
)
def test_an_unknown_size_is_neither_equal_nor_unequal(condition, holds):
    pattern = f"y = Sub(x, z)\nwhere {condition}"
    assert bool(found(pattern, "y = Sub(x, z)", "float[?,3] x, float[2,3] z")) == holds


@pytest.mark.parametrize(
    ("node", "fits_a_vector"),
    [("MatMul(x, {})", True), ("Expand({}, x)", True), ("Gather({}, x)", True), ("Gather(x, {})", False)],
)
def test_a_number_never_matches_where_it_would_raise_the_rank(node, fits_a_vector):
    """Gather drops an axis for the index 1, and keeps it for [1]."""
    pattern, body = f"y = {node.format(1)}", f"y = {node.format('w')}"
    assert not found(pattern, body, "int64[1] x", "int64[1,1] w = {1}")
    assert len(found(pattern, body, "int64[1] x", "int64[1] w = {1}")) == fits_a_vector


def test_an_omitted_input_before_further_ones_need_not_be_listed():
    body = "a = Clip(x) b = Clip(a, , k) y = Clip(b, k)"
    assert found("y = Clip(x, , ...)", body, weights="float k = {1}") == ["a", "b"]


def test_like_lines_are_not_tried_in_every_order():
    pattern = "\n".join(f"a{i} = Relu(x)" for i in range(11))
    assert len(found(pattern, " ".join(f"r{i} = Relu(x)" for i in range(11)) + " y = Relu(x)")) == 12


def test_many_rules_each_get_their_share_of_steps(monkeypatch):
    monkeypatch.setattr("onnxlab.patterns.matching.binding.BASE_STEPS", 0)
    assert len(found("\n---\n".join(["y = Relu(x)"] * 100), "y = Relu(x)")) == 100
