"""A model that amplifies its own rounding raises no false alarm, and hides no fault."""

import numpy as np
from onnx import numpy_helper
from support import parse

from onnxlab import Runtime, compare

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
REVERSED = "r = Gather<axis = 1>(x, back) v = Gather(w, back) m = MatMul(r, v)"


def model(product, gain, scale=1.0):
    """The sine of a large number keeps few of its digits."""
    made = parse(
        f"g (float[16,64] x) => (y) <float gain = {{{gain}}}, float scale = {{{scale}}}> "
        f"{{ {product} p = Mul(m, gain) s = Sin(p) y = Mul(s, scale) }}"
    )
    made.graph.initializer.append(numpy_helper.from_array(WEIGHT, "w"))
    made.graph.initializer.append(numpy_helper.from_array(np.arange(64)[::-1].copy(), "back"))
    return made


def test_another_order_of_a_sum_matches_where_the_model_amplifies_it():
    result = compare(model("m = MatMul(x, w)", 500), model(REVERSED, 500), search=False)
    assert result and "because A amplifies its own rounding" in result.reason
    assert not result.rejudge(rtol=1e-4)
    strict = compare(model("m = MatMul(x, w)", 500), model(REVERSED, 500), search=False, rtol=1e-4)
    assert not strict and strict.rejudge(rtol=None)


def test_an_error_of_that_size_is_a_fault_where_it_does_not():
    assert not compare(model("m = MatMul(x, w)", 1), model(REVERSED, 1, scale=1.00029), search=False)


def test_a_fault_above_the_noise_is_found():
    assert not compare(model("m = MatMul(x, w)", 500), model(REVERSED, 500, scale=1.002), search=False)


def test_piper_agrees_with_itself_fully_optimized(piper):
    feed = {"input": [np.arange(20) * 6], "input_lengths": [20], "scales": [0, 1, 0]}
    result = compare(piper(), piper(), inputs=feed, runtime_b=Runtime("all"))
    assert result, result.reason
