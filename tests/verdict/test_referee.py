import numpy as np
import pytest
from onnx import numpy_helper
from support import parse

from onnxlab import Runtime, compare, examples
from onnxlab.metrics.rounding import Spread, float_format

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(2, 64, 64)).astype(np.float32)


def with_weights(text, opset=21):
    model = parse(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(map(numpy_helper.from_array, WEIGHTS, ("w", "v")))
    model.graph.initializer.append(numpy_helper.from_array(WEIGHTS[0].astype(np.float16), "w16"))
    return model


def product(half, opset):
    text = "a = Cast<to = 10>(x) h = MatMul(a, w16)" if half else "h = MatMul(x, w)"
    return with_weights(f"g (float[64,64] x) => (float[64,64] y) {{ {text} y = Cast<to = 1>(h) }}", opset)


@pytest.mark.parametrize("opset", [9, 21, 22, 23])
def test_a_sum_that_cancels_gets_the_budget_of_its_terms(opset):
    a, b = product(False, opset), product(True, opset)
    result = compare(a, b, samples=2)
    assert result, result.reason
    assert not result.rejudge(atol=1e-5, rtol=2e-2)


def test_a_mask_of_infinities_does_not_spoil_the_budget():
    def attention(scores):
        return with_weights(f"""g (float[8,64] x) => (y) <float low = {{-inf}}, float zero = {{0}}>
            {{ {scores} keep = Greater(x, zero) mask = Where(keep, zero, low) m = Add(s, mask)
               p = Softmax(m) y = MatMul(p, v) }}""")

    a = attention("s = MatMul(x, w)")
    b = attention("c = Cast<to = 10>(x) h = MatMul(c, w16) s = Cast<to = 1>(h)")
    result = compare(a, b, samples=20, runtime_b=Runtime())
    assert result, result.reason
    assert not result.rejudge(atol=1e-5, rtol=2e-2)


def test_a_budget_for_float16_does_not_excuse_a_small_fault():
    faulty = product(True, 21)
    weights = WEIGHTS[0].astype(np.float16)
    weights[3, 5] += 0.3
    faulty.graph.initializer[-1].CopyFrom(numpy_helper.from_array(weights, "w16"))
    assert compare(product(False, 21), faulty, samples=1).verdict == "mismatch"


def ranking(scores, rule):
    return with_weights(f"g (float[N,64] x) => (int64[N,1] y) {{ {scores} y = ArgMax<axis = 1, {rule}>(s) }}")


def test_a_changed_rule_for_ties_is_a_fault():
    scores = "h = MatMul(x, w) s = Relu(h)"
    result = compare(ranking(scores, "select_last_index = 0"), ranking(scores, "select_last_index = 1"))
    assert result.verdict == "mismatch" and result.culprits.name_a.tolist() == ["y"]


def test_a_near_tie_is_no_fault_unless_a_tolerance_is_given():
    """All scores are 1 but for rounding, which differs from one side to the other."""
    a = ranking("h = MatMul(x, w) r = Reciprocal(h) s = Mul(h, r)", "keepdims = 1")
    b = ranking(
        "h = MatMul(x, w) r = Reciprocal(h) t = Div(h, h) u = Mul(h, r) s = Div(t, u)", "keepdims = 1"
    )
    result = compare(a, b, samples=3)
    assert result and "near ties fall otherwise in 'y'" in result.reason
    assert not result.rejudge(atol=0)


def test_quantizers_that_tip_at_the_slightest_rounding_raise_no_alarm():
    """Each step that tips moves the next layer by far more than rounding did, and so tips more of them."""

    def chain(first):
        layers = " ".join(
            f"q{n} = QuantizeLinear(h{n}, step, zero) d{n} = DequantizeLinear(q{n}, step, zero) "
            f"m{n} = MatMul(d{n}, v) h{n + 1} = Sin(m{n})"
            for n in range(4)
        )
        return with_weights(f"""g (float[256,64] x) => (m3) <float step = {{0.01}}, int8 zero = {{0}}>
            {{ {first} h0 = Sin(p) {layers} }}""")

    a = chain("u = MatMul(x, w) p = MatMul(u, v)")
    b = chain("u = MatMul(w, v) p = MatMul(x, u)")
    result = compare(a, b, samples=2, runtime_b=Runtime())
    assert result and result.outputs.max_abs[0] > 1, result.reason


@pytest.mark.parametrize(("fault", "unexplained"), [(0, 0), (30, 1)])
def test_one_more_run_like_the_perturbed_ones_is_within_their_tails(fault, unexplained):
    a, b, *runs = np.random.default_rng(0).normal(size=(34, 5000)).astype(np.float32)
    b[0] += fault
    spread = Spread(a, b, float_format("float32"), 1e-4)
    for run in runs:
        spread.add(run)
    assert spread.unexplained() > 10
    spread.allow_tails()
    assert spread.unexplained() == unexplained


def test_an_overflow_on_a_decoders_first_token_is_found():
    text = """g (float[N,T,4] x, float[N,P,4] past) => (float[N,T,4] y, float[N,Q,4] present)
        <int64 zero = {0}, float sink = {400}, float one = {1}>
        { present = Concat<axis = 1>(past, x) n = Size(past) first = Equal(n, zero)
          k = Where(first, sink, one) big = Mul(x, k) square = Mul(big, big) y = Sqrt(square) }"""
    result = compare(parse(text), examples.float16(parse(text)), state={"present": "past"})
    assert result.verdict == "mismatch" and "'square' overflows" in result.reason
