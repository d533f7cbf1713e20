import tomllib
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import parse

from onnxlab import Graph, OptionError, Pattern, PatternError, RewriteError, examples, rewrite
from onnxlab.patterns.starters import STARTERS

CASES = tomllib.loads(Path(__file__).with_name("rewrite_cases.toml").read_text())
NO_IDENTITY = "y = Identity(x)\n=>\ny = x"
NO_DOUBLE_NEG = "n = Neg(x)\ny = Neg(n)\n=>\ny = x"
WITH_FUNCTION = '<ir_version: 10, opset_import: ["": 21, "lib": 1]>'


def run(model, flag=True):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    random = np.random.default_rng(0)
    feeds = {
        info.name: np.array(flag)
        if "bool" in info.type
        else random.normal(size=info.shape).astype(np.float16 if "16" in info.type else np.float32)
        for info in session.get_inputs()
    }
    return session.run(None, feeds)


def checked(model, rule, replacement=None, same_values=True, **options):
    """The result and its model, which is valid, has the same interface, and computes the same."""
    model = parse(model) if isinstance(model, str) else model
    untouched = model.SerializeToString()
    result = rewrite(model, rule, replacement, **options)
    after = result.graph.to_onnx()
    assert model.SerializeToString() == untouched
    onnx.checker.check_model(after, full_check=True)
    assert (after.graph.input, after.graph.output) == (model.graph.input, model.graph.output)
    for flag in (True, False) if same_values else ():
        for a, b in zip(run(model, flag), run(after, flag), strict=True):
            np.testing.assert_allclose(b, a, rtol=1e-4, atol=1e-5)
    return result, after


def ops(body):
    return [node.op_type for node in getattr(body, "graph", body).node]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_graphs_that_rewriters_break(case):
    assert checked(case["model"], case["rule"])[0].count == case["count"]


def test_overlap_is_listed_with_its_rival():
    result, _ = checked(CASES["overlap"]["model"], NO_DOUBLE_NEG)
    assert result.skipped.values.tolist() == [[1, "y", "", "it overlaps match 0, which was replaced"]]
    assert "1 match replaced" in repr(result)
    assert "overlaps match 0" in result._repr_html_()


def test_matches_that_share_an_upstream_node_are_all_applied():
    model = "g (float[2] x) => (float[2] y, float[2] z) { n = Neg(x) y = Abs(n) z = Abs(n) }"
    result, after = checked(model, "n = Neg(x)\ny = Abs(n)\n=>\ny = Abs(x)")
    assert (result.count, ops(after)) == (2, ["Abs", "Abs"])


def test_bypasses_in_a_row_and_into_two_outputs():
    model = """g (float[2] x) => (float[2] y, float[2] z) {
        r = Relu(x) a = Identity(r) b = Identity(a) y = Identity(b) z = Identity(b) }"""
    result, after = checked(model, NO_IDENTITY)
    assert (result.count, ops(after)) == (4, ["Relu", "Identity"])


def test_what_was_unused_before_is_left_alone():
    model = """g (float[2] x) => (float[2] y) <float spare = {3}> {
        idle = Abs(x) one = Constant<value_float = 1.0>() r = Relu(x) y = Mul(r, one) }"""
    _, after = checked(model, "y = Mul(x, 1)\n=>\ny = x")
    assert (ops(after), [t.name for t in after.graph.initializer]) == (["Abs", "Relu"], ["spare"])


def test_other_outputs_of_a_redefined_node_survive():
    model = """g (float[4] x) => (float[2] a, float[2] b) { a, b = Split<num_outputs = 2>(x) }"""
    _, after = checked(model, "a, b = Split(x)\n=>\na = Slice(x, [0], [2])")
    assert sorted(ops(after)) == ["Slice", "Split"]


def test_rewrites_in_branches_and_frees_the_outer_weight():
    model = """g (float[2] x, bool c) => (float[2] y) <float one = {1}> { y = If(c) <
        then_branch = t () => (float[2] p) { p = Mul(x, one) },
        else_branch = e () => (float[2] q) { m = Mul(x, one) q = Abs(m) }> }"""
    result, after = checked(model, "y = Mul(x, 1)\n=>\ny = x")
    branches = [ops(attribute.g) for attribute in after.graph.node[0].attribute]
    assert (result.count, branches, len(after.graph.initializer)) == (2, [["Identity"], ["Abs"]], 0)


def test_a_literal_in_a_function_follows_its_callers_type():
    model = f"""{WITH_FUNCTION} g (float16[2] x) => (float16[2] y) {{ y = lib.twice(x) }}
        <domain: "lib", opset_import: ["": 21]> twice (a) => (b) {{ b = Add(a, a) }}"""
    _, after = checked(model, "y = Add(x, x)\n=>\ny = Mul(x, 2)")
    assert ops(after.functions[0]) == ["Constant", "CastLike", "Mul"]


def test_a_functions_attribute_reference_is_carried_over():
    model = f"""{WITH_FUNCTION} g (float[2,3] x) => (float[2,3] y) {{ y = lib.f<k = 0>(x) }}
        <domain: "lib", opset_import: ["": 21]> f <k> (a) => (b) {{
            s = Softmax<axis: int = @k>(a) b = Log(s) }}"""
    _, after = checked(model, "s = Softmax<axis=$k>(x)\ny = Log(s)\n=>\ny = LogSoftmax<axis=$k>(x)")
    assert after.functions[0].node[0].attribute[0].ref_attr_name == "k"


@pytest.mark.parametrize(
    ("right", "dtypes"),
    [
        ("y = Max(0, x)", ["float16"]),
        ("y = Clip(x, 0, 6)", ["float16", "float16"]),
        ("y = Pow(x, 2)", ["float16"]),
        ("y = Reshape(x, [-1])", ["int64"]),
        ("y = Gather(x, [1, 0])", ["int64"]),
        ("y = Where(1, x, 0)", ["bool", "float16"]),
        ("y = [1, 2]", ["float16"]),
    ],
)
def test_literals_take_the_type_that_their_place_needs(right, dtypes):
    model = "g (float16[2] x) => (float16[2] y) { y = Relu(x) }"
    result, after = checked(model, f"y = Relu(x)\n=>\n{right}", same_values=False)
    stored = [*after.graph.initializer, *(a.t for node in after.graph.node for a in node.attribute)]
    assert (result.count, [numpy_helper.to_array(t).dtype.name for t in stored]) == (1, dtypes)


def test_captures_move_between_attributes_and_inputs():
    model = """g (float[2,3] x) => (float[2,3] y) <float slope = {0.25}> {
        p = PRelu(x, slope) y = LeakyRelu<alpha = 0.5>(p) }"""
    rules = "y = PRelu(x, $a)\n=>\ny = LeakyRelu<alpha=$a>(x)\n---\n"
    rules += "y = LeakyRelu<alpha=$a>(x)\n=>\ny = PRelu(x, $a)"
    result, after = checked(model, rules)
    assert (result.count, ops(after)) == (2, ["LeakyRelu", "PRelu"])


def test_further_inputs_and_absent_attributes_are_passed_on():
    rule = "y = Conv<pads=$p, strides=$s, auto_pad=$a, kernel_shape=$k>(x, w, ...)\n=>\n"
    rule += "y = Conv<pads=$p, strides=$s, auto_pad=$a, kernel_shape=$k>(x, w, ...)"
    model = """g (float[1,1,4] x) => (float[1,1,4] y) <float[1,1,3] w = {1,2,3}, float[1] b = {5}> {
        c = Conv<pads = [1, 1]>(x, w, b) y = Conv<auto_pad = "SAME_UPPER">(c, w) }"""
    assert checked(model, rule)[0].count == 2


def test_another_domain_is_imported():
    model = "g (float[2] x) => (float[2] y) { y = Gelu(x) }"
    result, _ = checked(model, "y = Gelu(x)\n=>\ny = com.microsoft.Gelu(x)")
    assert result.graph.opsets["com.microsoft"] == 1


def test_optional_nodes_and_the_chain_form_in_rules():
    model = "g (float[2] x) => (float[2] y, float[2] z) { i = Identity(x) y = Neg(i) z = Neg(x) }"
    assert ops(checked(model, "i = Identity?(x)\ny = Neg(i)\n=>\ny = Mul(x, -1)")[1]) == ["Mul", "Mul"]
    assert ops(checked(model, "Identity(x, i)\nNeg(i, y)\n=>\ny = Neg(x)")[1]) == ["Neg", "Neg"]


@pytest.mark.parametrize(
    ("right", "reason"),
    [
        ("a = Abs(y)", "cycle"),
        ("y = Abs(y)", "cycle"),
        ("y = Add(x)", "Add would be invalid"),
        ("y = Relu<axis=1>(x)", "Relu would be invalid"),
        ("y = Softmax<axis=0.5>(x)", "does not fit"),
        ("y = Softmax<axis=[0, 0]>(x)", "does not fit"),
        ("y = Gemm(x, x)", "Gemm would be invalid"),
        ("y = Cast<to=int64>(x)", "changes a type"),
        ("y = Concat<axis=0>(x, x)", "changes a type or a shape"),
        ("y = Reshape(x, [0.5])", "does not fit"),
        ("y = Swish(x)", "needs opset 24"),
    ],
)
def test_a_replacement_that_would_break_the_model_is_skipped(right, reason):
    model = parse("g (float[2] x) => (float[2] y) { a = Relu(x) y = Neg(a) }")
    result, after = checked(model, f"a = Relu(x)\ny = Neg(a)\n=>\n{right}")
    assert (result.count, after) == (0, model)
    assert reason in result.skipped.reason[0]


def test_only_the_match_that_makes_a_cycle_is_skipped():
    model = """g (float[2] x, float[2] z) => (float[2] p, float[2] q) {
        a = Relu(x) far = Exp(a) p = Add(x, far)  b = Relu(z) e = Exp(z) s = Add(z, e) q = Mul(b, s) }"""
    result, _ = checked(model, "a = Relu(x)\ny = Add(x, k)\n=>\na = Max(x, k)", same_values=False)
    assert (result.count, result.skipped.node.tolist()) == (1, ["p"])


def test_a_type_may_change_where_the_model_stays_valid():
    model = (
        "g (float[2] x) => (float[2] y) <double[2] d> { d = Cast<to = 11>(x) n = Neg(d) y = Cast<to = 1>(n) }"
    )
    model = onnx.shape_inference.infer_shapes(parse(model))
    assert ops(checked(model, "y = Cast<to=float64>(x)\n=>\ny = x")[1]) == ["Neg", "Cast"]


def test_a_broken_model_is_refused():
    with pytest.raises(RewriteError, match="cycle"):
        rewrite(parse("g (float[2] x) => (float[2] y) { a = Add(x, y) y = Identity(a) }"), NO_IDENTITY)


def test_before_ir_version_4_new_weights_add_no_inputs():
    model = '<ir_version: 3, opset_import: ["": 9]> g (float[2] x) => (float[2] y) { y = Add(x, x) }'
    assert ops(checked(model, "y = Add(x, x)\n=>\ny = Mul(x, 2)")[1]) == ["Constant", "Mul"]


def test_repeating_and_its_bounds(monkeypatch):
    model = "g (float[2] x) => (float[2] y) { a = Relu(x) b = Relu(a) c = Relu(b) y = Relu(c) }"
    rule = "a = Relu(x)\ny = Relu(a)\n=>\ny = Relu(x)"
    assert ops(checked(model, rule)[1]) == ["Relu", "Relu"]
    result, after = checked(model, rule, repeat=True, max_passes=2)
    assert (result.count, ops(after), len(result.skipped)) == (3, ["Relu"], 0)
    with pytest.raises(RewriteError, match="still match after 3 passes"):
        rewrite(parse(model), "y = Relu(x)\n=>\ny = Relu(x)", repeat=True, max_passes=3)
    monkeypatch.setattr("onnxlab.patterns.rewriter._SMALL_MODEL", 10)
    with pytest.raises(RewriteError, match="has 128 nodes"):
        rewrite(parse(model), "y = Relu(x)\n=>\na = Relu(x)\ny = Relu(a)", repeat=True)


def fold_batch_norm(match):
    conv, norm = match.nodes
    w, scale, bias, mean, variance = map(match.constant, ["w", "scale", "bias", "mean", "variance"])
    if scale.min() < 0:
        return None
    factor = scale / np.sqrt(variance + 1e-5)
    conv.input[1:], conv.output[:] = ["w", "b"], norm.output
    weights = {"w": w * factor[:, None, None], "b": bias - mean * factor}
    return [conv, *(numpy_helper.from_array(array, name) for name, array in weights.items())]


def test_a_function_computes_weights_and_declines():
    model = """g (float[1,1,4] x) => (float[1,1,1] y)
        <float[1,1,2] w = {1,2}, float[1] s = {2}, float[1] t = {-2}, float[1] k = {0.5}> {
        c = Conv(x, w) n = BatchNormalization(c, s, k, k, k)
        d = Conv(n, w) o = BatchNormalization(d, k, s, s, s)
        e = Conv(o, w) y = BatchNormalization(e, t, k, k, k) }"""
    result, after = checked(model, STARTERS["Conv with BatchNormalization"], fold_batch_norm)
    assert (result.count, ops(after)) == (2, ["Conv", "Conv", "Conv", "BatchNormalization"])
    assert "declined" in result.skipped.reason[0]


def test_a_functions_mistakes_are_named():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }")

    def reason(*nodes):
        return rewrite(model, "y = Relu(x)", lambda match: list(nodes)).skipped.reason[0]

    assert "defines no output" in reason(helper.make_node("Abs", ["x"], ["other"]))
    assert "'ghost', which nothing produces" in reason(helper.make_node("Abs", ["ghost"], ["y"]))
    with pytest.raises(RewriteError, match="returned a value of type str"):
        rewrite(model, "y = Relu(x)", lambda match: "y = Abs(x)")
    with pytest.raises(RewriteError, match="not a rule"):
        rewrite(model, "y = Relu(x)")
    with pytest.raises(OptionError, match="Leave one"):
        rewrite(model, NO_IDENTITY, lambda match: None)


def test_what_was_put_in_for_each_match():
    graph = Graph(examples.yolo())
    rule = Pattern(STARTERS["SiLU"] + "\n=>\ny = Relu(x)")
    result, matches = rewrite(graph, rule), rule.find(graph)
    assert [list(node.output) for node in result.new_nodes(3)] == [[matches[3].values["y"]]]
    added = [box["op"] for box in result.to_networkx(3).nodes.values() if box["status"] == "added"]
    assert added == ["Relu"]
    assert len(rule.find(graph)) == result.count == 11


def test_a_bypass_shows_where_it_was():
    model = parse("g (float[2] x) => (float[2] y) { r = Relu(x) i = Identity(r) y = Abs(i) }")
    result = rewrite(model, NO_IDENTITY)
    assert result.new_nodes(0) == []
    assert ("r", "y") in result.to_networkx(0).edges


def test_repeating_ends_at_an_identity_that_must_stay():
    model = """g (float[2] x, bool c) => (float[2] y, float[2] z) { n = Neg(x) y = Neg(n) z = If(c) <
        then_branch = t () => (float[2] p) { p = Identity(n) },
        else_branch = e () => (float[2] q) { a = Abs(x) b = Neg(a) q = Neg(b) }> }"""
    result, after = checked(model, f"{NO_DOUBLE_NEG}\n---\n{NO_IDENTITY}", repeat=True)
    assert ops(after) == ["Neg", "Identity", "If"]
    assert result.skipped.node.tolist() == ["y", "p"]
    assert "Identity stays" in result.skipped.reason[0]


@pytest.mark.parametrize(
    "right",
    [
        "half = 0.5\ny = Mul(x, half)",
        "c = Equal(x, x)\nk = Where(c, 0.5, 1)\ny = Mul(x, k)",
        "c = Equal(x, x)\nk = Where(c, 1, 0.5)\nh = Cast<to=float16>(k)\nm = Mul(x, h)\ny = Div(m, 2)",
        "s = Shape(x)\nk = Expand(2, s)\ny = Div(x, k)",
    ],
)
@pytest.mark.parametrize("body", ["y = Div(x, two)", "y = lib.halve(x)"])
def test_a_later_line_decides_a_literals_type(right, body):
    function = """<domain: "lib", opset_import: ["": 21]> halve (a) => (b) {
        c = Constant<value_int = 2>() k = CastLike(c, a) b = Div(a, k) }""" * ("lib" in body)
    model = f"{WITH_FUNCTION} g (float16[2] x) => (float16[2] y) <float16 two = {{16384}}> {{ {body} }}"
    assert checked(model + function, f"y = Div(x, ?)\n=>\n{right}")[0].count == 1


def test_after_a_custom_operator_a_matched_constant_tells_the_type():
    model = """<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]> g (float[2] x) => (float[2] y)
        <float two = {2}> { g = com.microsoft.Gelu(x) d = Div(g, two) y = Neg(d) }"""
    assert ops(checked(model, "y = Div(x, 2)\n=>\ny = Mul(x, 0.5)")[1]) == ["Gelu", "Mul", "Neg"]


LEAKY = """<ir_version: 10, opset_import: ["": 21, "lib": 1, "com.microsoft": 1]>
    g (float[2] x) => (float[2] y) { q = com.microsoft.QuickGelu<alpha = 1.0>(x) y = lib.f<k = 1.0>(q) }
    <domain: "lib", opset_import: ["": 21]> f <k> (a) => (b) { b = LeakyRelu<alpha: float = @k>(a) }"""


@pytest.mark.parametrize("line", ["y = lib.f<k=1>(x)", "y = com.microsoft.QuickGelu<alpha=1>(x)"])
def test_without_a_schema_the_model_tells_an_attributes_type(line):
    assert checked(LEAKY, f"{line}\n=>\n{line}")[0].count == 1


def test_values_that_make_no_tensor():
    result, _ = checked(LEAKY, "y = LeakyRelu<alpha=$a>(x)\n=>\ny = PRelu(x, $a)")
    assert result.skipped.reason.tolist() == ["a function's attribute cannot become a tensor"]
    huge = "y = LeakyRelu(x)\n=>\ny = Min(x, 99999999999999999999)"
    assert checked(LEAKY, huge)[0].count == 1
    with pytest.raises(PatternError, match="numbers or of strings"):
        Pattern('y = Relu(x)\n=>\ny = Add(x, [1, "a"])')
    nameless = numpy_helper.from_array(np.float32(1))
    result = rewrite(parse(LEAKY), "y = LeakyRelu(x)", lambda match: [*match.nodes, nameless])
    assert "without a name" in result.skipped.reason[0]


def test_of_two_matches_that_make_a_cycle_together_the_first_is_applied():
    model = "g (float[2] x) => (float[2] a, float[2] b) { a = Relu(x) b = Relu(x) }"

    def read_the_other(match):
        name = match.values["y"]
        return helper.make_node("Abs", [{"a": "b", "b": "a"}[name]], [name])

    result, after = checked(model, "y = Relu(x)", read_the_other)
    assert (ops(after), result.skipped.node.tolist()) == (["Relu", "Abs"], ["b"])
