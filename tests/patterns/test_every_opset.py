"""What a rule can leave unsaid: other attributes, the opset's spelling, and constants to be computed."""

import onnx
import pytest
from onnx import helper
from support import parse

from onnxlab import Pattern, PatternError, compare, rewrite


def model(opset, nodes, ir=7, weights="float k = {2}"):
    text = f'<ir_version: {ir}, opset_import: ["": {opset}]> g (float[1,1,4,4] x) => (float[?,?,?,?] y)'
    return parse(f"{text} {f'<{weights}>' if weights else ''} {{ {nodes} }}")


MEANS = [model(13, "y = ReduceMean<axes=[-1]>(x)"), model(18, "y = ReduceMean(x, a)", 8, "int64[1] a = {-1}")]


@pytest.mark.parametrize("mean", MEANS)
@pytest.mark.parametrize(
    "rule",
    [
        "y = ReduceMean<axes=[-1]>(x)\n=>\ns = ReduceSum<axes=[-1]>(x)\ny = Div(s, 4)",
        "y = ReduceMean(x, [-1])\n=>\ns = ReduceSum(x, [-1])\ny = Div(s, 4)",
        "y = ReduceMean<axes=$a>(x)\n=>\nn = Neg(x)\nm = ReduceMean(n, $a)\ny = Neg(m)",
        "y = ReduceMean<...>(x)\n=>\ns = ReduceSum<...>(x)\ny = Div(s, 4)",
        "y = ReduceMean(x, ...)\n=>\ns = ReduceSum(x, ...)\ny = Div(s, 4)",
    ],
)
def test_axes_may_be_written_either_way(mean, rule):
    result = rewrite(mean, rule)
    assert result.count == 1
    assert compare(mean, result.graph, samples=1)
    assert not Pattern("y = ReduceMean<axes=[1]>(x)").find(mean)
    assert not Pattern("y = ReduceMean(x, [1])").find(mean)


def test_a_bound_that_is_not_written_must_be_absent():
    relu = Pattern("y = Clip(x, 0)")
    assert relu.find(model(7, "y = Clip<min=0.0>(x)"))
    assert not relu.find(model(7, "y = Clip<min=0.0, max=6.0>(x)"))


CONV = model(
    21, "y = Conv<strides=[2,2], pads=[0,0,0,0], kernel_shape=[1,1]>(x, w)", 10, "float[1,1,1,1] w = {3}"
)


def test_a_lost_attribute_is_warned_of_unless_it_is_passed_on(recwarn):
    rule = "y = Conv(x, w)\n=>\ntwice = Mul(w, 2)\nc = Conv{}(x, twice)\ny = Div(c, 2)"
    kept = rewrite(CONV, rule.format("<...>"))
    assert not recwarn and kept.graph.op_counts == {"Conv": 1, "Div": 1}
    assert compare(CONV, kept.graph, samples=1)
    with pytest.warns(UserWarning, match=r"loses strides=\[2, 2\] of"):
        assert rewrite(CONV, rule.format("")).warnings
    with pytest.warns(UserWarning, match="loses strides"):
        rewrite(CONV, "y = Conv(x, w)", lambda match: helper.make_node("Conv", ["x", "w"], ["y"]))


def test_dots_need_a_line_to_take_from():
    with pytest.raises(PatternError, match="whose attributes"):
        Pattern("y = Relu(x)\n=>\ny = Elu<...>(x)")


def test_integers_can_be_written_before_opset_9():
    result = rewrite(
        model(7, "y = Relu(x)", 3, ""), "y = Relu(x)\n=>\nr = Relu(x)\ny = Reshape(r, [1, 1, 4, -1])"
    )
    onnx.checker.check_model(result.graph.to_onnx(), full_check=True)
    assert result.count == 1


def test_an_add_that_broadcasts_one_way_is_not_commutative():
    early = model(6, "y = Add<broadcast=1>(x, k)")
    assert Pattern("y = Add(x, 2)").find(early) and not Pattern("y = Add(2, x)").find(early)


def test_plain_patterns_do_not_run_out_of_steps():
    fan = model(21, "idle = Neg(k)", 10)
    fan.graph.node.extend(helper.make_node("Tanh", ["x"], [f"t{n}"]) for n in range(600))
    fan.graph.node.append(helper.make_node("Sum", [f"t{n}" for n in range(600)], ["y"]))
    assert len(Pattern("a = Tanh(x)\ny = ?(a, ...)").find(fan)) == 600
    chain = model(21, "t0 = Neg(x)", 10)
    chain.graph.node.extend(helper.make_node("Tanh", [f"t{n}"], [f"t{n + 1}"]) for n in range(10_000))
    assert len(Pattern("\n".join(f"t{n + 1} = Tanh(t{n})" for n in range(40))).find(chain)) == 9961
