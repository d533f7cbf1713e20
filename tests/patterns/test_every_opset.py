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
        "y = ReduceMean(x, ...)\n=>\nn = Neg(x)\nm = ReduceMean<...>(n)\ny = Neg(m)",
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


@pytest.mark.parametrize(
    ("source", "rule", "lost"),
    [
        *((mean, "y = ReduceMean(x, ...)\n=>\ny = ReduceMean(x)", "axes") for mean in MEANS),
        (CONV, "y = Conv(x, w)\n=>\ny = com.microsoft.FusedConv(x, w)", "strides"),
        (
            model(13, "s = Softmax<axis=2>(x) y = Log(s)"),
            "s = Softmax(x)\ny = Log(s)\n=>\ny = LogSoftmax(x)",
            "axis",
        ),
    ],
)
def test_an_attribute_is_also_lost_as_an_input_or_to_a_like_operator(source, rule, lost):
    with pytest.warns(UserWarning, match=f"loses {lost}"):
        rewrite(source, rule)


def test_a_near_miss_says_that_an_attribute_became_an_input():
    assert "ReduceMean<...> allows" in Pattern("y = ReduceMean(x)").explain(MEANS[1]).reason[0]


def test_the_right_side_stands_in_for_the_input_of_a_missing_node():
    rule = "r = Relu(x)\ny = Mul?(r, f)\n=>\nf = 1\nm = Max(x, 0)\ny = Mul(m, f)"
    for nodes, factor in (("r = Relu(x) y = Mul(r, k)", 2), ("y = Relu(x)", 1)):
        graph = rewrite(model(13, nodes), rule).graph
        assert graph.value(graph.producer("y").input[1]) == factor


def test_ranks_and_sizes_are_known_through_any_number_of_computed_reshapes():
    step = """s{0} = Shape(t{0}) a{0} = Slice(s{0}, zero, last)
        c{0} = Concat<axis=0>(a{0}, four) t{1} = Reshape(t{0}, c{0})"""
    nodes = " ".join(["t0 = Neg(x)", *(step.format(n, n + 1) for n in range(8)), "y = Relu(t8)"])
    deep = model(11, nodes, weights="int64[1] zero = {0}, int64[1] last = {-1}, int64[1] four = {4}")
    assert Pattern("y = Relu(x)\nwhere rank(x) == 4, dim(x, -1) == 4").find(deep)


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
