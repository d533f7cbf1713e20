import numpy as np
import onnx
import pytest
from support import parse

from onnxlab import examples
from onnxlab.testing import assert_outputs_close, assert_same_graph, check_optimization, check_transform

NEGS = parse("g (float[4] x) => (float[4] y) { a = Neg(x) b = Neg(a) c = Neg(b) d = Neg(c) y = Relu(d) }")
PAIR = "n = Neg(x)\nm = Neg(n)\ny = Relu(m)\n=>\ny = Relu(x)"


def conv_norm(b):
    conv = b.conv(b.input([1, 3, 8, 8]), b.initializer(shape=[4, 3, 3, 3]), pads=[1] * 4)
    b.output(b.node("BatchNormalization", conv, *(b.initializer(shape=[4], low=0.5) for _ in range(4))))


def gelu(b):
    x = b.input([2, 3, 8])
    erf = b.node("Erf", b.node("Div", x, b.initializer(2**0.5)))
    b.output(b.node("Mul", b.node("Mul", x, b.node("Add", erf, b.initializer(1.0))), b.initializer(0.5)))


def qdq_conv(b):
    x = b.dequantize_linear(b.input([1, 3, 8, 8], np.uint8), 0.02, 128)
    weight = b.dequantize_linear(b.initializer(shape=[4, 3, 1, 1], dtype=np.uint8, high=64), 0.01, 32)
    b.output(b.dequantize_linear(b.quantize_linear(b.conv(x, weight), 0.05, 128), 0.05, 128))


def test_conv_absorbs_batch_norm_at_each_opset():
    seen = []
    check_optimization(
        conv_norm, lambda g: seen.append((g.opsets[""], g.op_counts)), opset=[15, 21], atol=1e-5
    )
    assert seen == [(15, {"Conv": 1}), (21, {"Conv": 1})]


def test_gelu_is_fused():
    assert check_optimization(gelu, opset=14).op_counts == {"com.microsoft.Gelu": 1}


def test_qdq_becomes_qlinear_conv():
    assert check_optimization(qdq_conv, atol=0.051).op_counts == {"QLinearConv": 1, "DequantizeLinear": 1}


def test_session_settings_reach_the_runtime():
    graph = check_optimization(qdq_conv, config={"session.disable_quant_qdq": "1"})
    assert graph.op_counts["QLinearConv"] == 0


def test_a_model_with_weights_on_disk_is_returned_whole():
    assert_outputs_close(examples.yolo(), check_optimization(examples.yolo()))


def test_a_failed_check_shows_the_operators_and_the_opset():
    with pytest.raises(AssertionError, match=r"(?s)returned False.*'BatchNormalization': 1.*at opset 15"):
        check_optimization(
            conv_norm, lambda g: g.op_counts == {"Conv": 1}, opset=15, disabled_optimizers=["ConvBNFusion"]
        )


def test_a_transform_that_changes_the_outputs_fails():
    with pytest.raises(AssertionError, match=r"(?s)Mismatch.*seed=3"):
        check_optimization(gelu, transform="y = Erf(x)\n=>\ny = Tanh(x)", seed=3)


@pytest.mark.parametrize(("steps", "left"), [(1, 2), (9, 0)])
def test_a_rule_runs_for_up_to_so_many_steps(steps, left):
    check_transform(
        NEGS,
        PAIR,
        before=lambda g: g.op_counts["Neg"] == 4,
        after=lambda g: g.op_counts["Neg"] == left,
        steps=steps,
    )
    assert len(NEGS.graph.node) == 5


def test_a_function_stops_when_nothing_changes():
    calls = []

    def name_nodes(model):
        calls.append(model)
        model.graph.node[0].name = "first"

    assert check_transform(NEGS, name_nodes, steps=9).node("first").op_type == "Neg" and len(calls) == 2


@pytest.mark.parametrize(
    ("transform", "options", "message"),
    [
        (PAIR, {"before": lambda g: g.op_counts["Abs"] > 0}, "before the transform returned False"),
        (PAIR, {"after": lambda g: g.op_counts["Neg"] == 0}, "after the transform returned False"),
        (lambda m: m.graph.node.remove(m.graph.node[0]), {}, "invalid after round 1.*dangling input.*'a'"),
        ("y = Relu(x)\n=>\ny = Abs(x)", {}, r"(?s)Mismatch.*Culprits.*Relu"),
    ],
)
def test_a_bad_transform_fails(transform, options, message):
    with pytest.raises(AssertionError, match=message):
        check_transform(NEGS, transform, **options)


def test_checks_can_be_switched_off():
    assert check_transform(NEGS, "y = Relu(x)\n=>\ny = Abs(x)", compare_outputs=False).op_counts["Abs"] == 1
    check_transform(
        NEGS, lambda m: m.graph.node.remove(m.graph.node[0]), validate=False, compare_outputs=False
    )


def test_assert_same_graph():
    a, b = (parse(f"g (float[2,2] x) => (float[2,2] y) {{ y = Softmax<axis={n}>(x) }}") for n in (0, 1))
    assert_same_graph(a, examples.scrambled(a))
    with pytest.raises(AssertionError, match=r"(?s)Difference detected.*Changes.*Softmax.*axis: 0 → 1"):
        assert_same_graph(a, b)


def test_assert_outputs_close():
    model = examples.transformer()
    assert assert_outputs_close(model, examples.scrambled(model)).verdict == "match"
    with pytest.raises(AssertionError, match=r"(?s)'last_hidden_state' differs.*Culprits.*MatMul.*seed=7"):
        assert_outputs_close(model, examples.faulty(model), seed=7)


def test_an_inconclusive_comparison_fails():
    nan = parse("g (float[4] x) => (float[4] y) { e = Exp(x) n = Neg(e) y = Log(n) }")
    with pytest.raises(AssertionError, match="Inconclusive"):
        assert_outputs_close(nan, nan)


HALF_UP = "y = Round(x)\n=>\nu = Add(x, 0.5)\ny = Floor(u)"


def test_a_transform_is_searched_within_the_builders_range():
    def rounding(low, high):
        return lambda b: b.output(b.node("Round", b.input([64], low=low, high=high)))

    with pytest.raises(AssertionError, match="differs on an input where there are exact halves"):
        check_transform(rounding(-3, 3), HALF_UP)
    assert check_transform(rounding(0.6, 1.4), HALF_UP).op_counts["Floor"] == 1
    assert check_transform(rounding(-3, 3), HALF_UP, search=False).op_counts["Floor"] == 1


def test_a_transform_is_run_at_the_level_that_is_asked_for():
    def requantized(b):
        x = b.input(data=[0.2, 0.7, 1.2, 1.9])
        for scale in (0.5, 0.01):
            x = b.dequantize_linear(b.quantize_linear(x, scale, 0), scale, 0)
        b.output(b.node("Neg", x))

    def keep_apart(model):  # The optimizer merges the two pairs, unless a node stands between them.
        second = model.graph.node[2]
        model.graph.node.insert(2, onnx.helper.make_node("Abs", second.input[:1], ["apart"]))
        model.graph.node[3].input[0] = "apart"

    check_transform(requantized, keep_apart, search=False)
    with pytest.raises(AssertionError, match="Mismatch"):
        check_transform(requantized, keep_apart, search=False, optimize="basic")
