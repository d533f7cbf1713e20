"""Faults inside If, Loop, Scan and functions."""

import numpy as np
import pytest
from onnx import inliner
from support import parse

from onnxlab import compare, diff, examples

BRANCH = """g (float[8] x, bool c) => (float[8] y) {{ s = Sin(x)
    r = If(c) <then_branch = t () => (float[8] p) {{ p = Neg(s) }},
               else_branch = e () => (float[8] q) {{ [inner] k = {}(s) q = Tanh(k) }}> y = Exp(r) }}"""
LOOP = """g (float[8] x) => (float[8] y) <int64 n = {{5}}, bool c = {{1}}, float k = {{0.5}}> {{ s = Sin(x)
    r = Loop(n, c, x) <body = b (int64 i, bool d, float[8] v) => (bool e, float[8] w) {{
        e = Identity(d) f = Cast<to=1>(i) top = Constant<value_float={}>() [limit] m = Min(f, top)
        t = {}(v) h = Mul(t, k) u = Add(h, m) w = Add(u, s) }}> y = Neg(r) }}"""
SCAN = """g (float[4] h, float[5,4] x) => (last, all) {{
    last, all = Scan<num_scan_inputs=1, scan_input_directions=[1], body = b (float[4] s, float[4] v)
        => (float[4] n, float[4] o) {{ t = {}(s) n = Add(t, v) o = Neg(n) }}>(h, x) }}"""
FUNCTION = """<ir_version: 10, opset_import: ["": 21, "mine": 1]>
    g (float[8] x) => (float[8] y) {{ p = mine.Act(x) q = Cos(p) y = mine.Act(q) }}
    <domain: "mine", opset_import: ["": 21]> Act (v) => (w) {{ n = Neg(v) [act] t = {}(n) w = Mul(t, v) }}"""


def places(result):
    return result.culprits[["scope", "name_a"]].values.tolist()


def test_a_fault_in_a_branch_is_named_with_its_scope(tmp_path):
    a, b = parse(BRANCH.format("Abs")), parse(BRANCH.format("Relu"))
    result = compare(a, b, inputs={"c": False})
    (culprit,) = result.culprits.itertuples()
    assert (culprit.name_a, culprit.scope, culprit.op, culprit.op_b) == ("k", "r/else_branch", "Abs", "Relu")
    assert culprit.node_b == "inner" and culprit.region == diff(a, b).regions.region[0]
    assert result.layers.set_index("name_a").loc["r", ["op", "status"]].tolist() == ["If", "inherited"]
    assert result.impact().rel_l2[0] == pytest.approx(result.samples.rel_l2.max())
    folder = result.save_repro("k", tmp_path)
    again = compare(folder / "a.onnx", folder / "b.onnx", inputs=folder)
    assert again.outputs.rel_l2[0] == pytest.approx(culprit.own_rel_l2)


def test_a_wrong_condition_is_blamed_and_not_the_branches():
    text = BRANCH.replace("s = Sin(x)", "s = Sin(x) d = {}(c)").replace("If(c)", "If(d)")
    result = compare(parse(text.format("Identity", "Abs")), parse(text.format("Not", "Abs")))
    assert result.culprits.op_b.tolist() == ["Not"]


def test_a_branch_that_was_folded_away_still_gets_layers():
    folded = parse("g (float[8] x, bool c) => (float[8] y) { s = Sin(x) k = Relu(s) q = Tanh(k) y = Exp(q) }")
    assert places(compare(parse(BRANCH.format("Abs")), folded, inputs={"c": False})) == [
        ["r/else_branch", "k"]
    ]


@pytest.mark.parametrize(
    ("top", "op", "found"),
    [("2.0", "Tanh", {"m": 3}), ("9.0", "Atan", {"t": 0}), ("1.0", "Atan", {"m": 2, "t": 0})],
)
def test_a_fault_in_a_loop_is_named_with_its_first_iteration(top, op, found):
    result = compare(parse(LOOP.format("9.0", "Tanh")), examples.scrambled(parse(LOOP.format(top, op))))
    details = dict(zip(result.culprits.name_a, result.culprits.detail, strict=True))
    assert details == {name: f"first differs in iteration {first}" for name, first in found.items()}
    assert set(result.culprits.scope) == {"r/body"}
    assert result.layers.set_index("name_a").status["r"] == "inherited"
    assert result.impact().detail.str.contains("whole loop").all()
    assert not np.array_equal(*result.tensors(result.culprits.name_a[0]))


def test_a_loop_with_another_trip_count_is_itself_the_culprit():
    text = LOOP.format("9.0", "Tanh")
    assert places(compare(parse(text), parse(text.replace("{5}", "{4}")))) == [["", "r"]]


def test_a_fault_in_a_scan_that_a_zero_state_hides_at_first():
    result = compare(parse(SCAN.format("Tanh")), parse(SCAN.format("Sin")), inputs={"h": np.zeros(4)})
    assert places(result) == [["last/body", "t"]]
    assert result.culprits.detail[0] == "first differs in iteration 1"


def test_a_fault_in_a_branch_in_a_loop():
    text = """g (float[8] x) => (y) <int64 n = {{4}}, int64 two = {{2}}> {{
        y = Loop(n, , x) <body = b (int64 i, bool d, float[8] v) => (bool e, float[8] w) {{
            e = Identity(d) late = Equal(i, two)
            w = If(late) <then_branch = t () => (float[8] p) {{ p = {}(v) }},
                          else_branch = o () => (float[8] q) {{ q = Sin(v) }}> }}> }}"""
    result = compare(parse(text.format("Abs")), parse(text.format("Neg")))
    assert places(result) == [["y/body/w/then_branch", "p"]] and "iteration 2" in result.culprits.detail[0]


# A's inlined calls each have a tensor of their own.
@pytest.mark.parametrize(("inlined", "names"), [("", ["t"]), ("a", ["t__1", "t__2"]), ("b", ["t"])])
def test_a_fault_in_a_function_is_one_culprit(inlined, names):
    models = {"a": parse(FUNCTION.format("Tanh")), "b": parse(FUNCTION.format("Sigmoid"))}
    if inlined:
        models[inlined] = inliner.inline_local_functions(models[inlined])
    culprits = compare(models["a"], models["b"]).culprits
    assert set(zip(culprits.op, culprits.op_b, culprits.scope, strict=True)) == {
        ("Tanh", "Sigmoid", "mine.Act")
    }
    assert sorted(culprits.name_a) == names


def test_a_function_against_its_inlined_form_has_a_layer_for_each_node():
    model = parse(FUNCTION.format("Tanh"))
    layers = compare(model, inliner.inline_local_functions(model)).layers
    assert layers.status.tolist() == ["same"] * 7 and set(layers.span) == {1}
