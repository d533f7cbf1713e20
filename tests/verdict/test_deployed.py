"""Without a `Runtime`, the verdict is about plain sessions, and no optimizer hides a difference."""

import numpy as np
import onnxruntime
import pytest
from support import parse

from onnxlab import Runtime, compare, repair

HEAD = "g (float[N,64] x) => (y) <float s = {0.5}, float t = {0.01}, uint8 z = {0}, float top = {127.5}>"
TAIL = "r = QuantizeLinear(d, t, z) e = DequantizeLinear(r, t, z) y = Neg(e)"
# A plain session drops the first of two quantizations in a row.
TWICE = parse(f"{HEAD} {{ q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) {TAIL} }}")
SPELT_OUT = parse(f"{HEAD} {{ u = Div(x, s) v = Round(u) w = Mul(v, s) p = Relu(w) d = Min(p, top) {TAIL} }}")
ONCE = parse(f"{HEAD} {{ d = Identity(x) {TAIL} }}")


def plain(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)[0]


def test_the_figures_are_those_of_plain_sessions_on_all_the_data():
    rows = np.zeros((40, 64), np.float32)
    rows[31] = 0.2
    result = compare(SPELT_OUT, TWICE, inputs=rows, batch_size=1)
    error = np.abs(plain(SPELT_OUT, {"x": rows}) - plain(TWICE, {"x": rows})).max()
    assert result.verdict == "mismatch" and result.worst_sample == 31
    assert result.outputs.max_abs[0] == pytest.approx(error) == pytest.approx(0.2)


@pytest.mark.parametrize("given", [["runtime_a"], ["runtime_b"], ["runtime_a", "runtime_b"]])
def test_beside_a_given_runtime_the_other_side_is_unoptimized(given):
    assert compare(SPELT_OUT, TWICE, samples=3, **dict.fromkeys(given, Runtime()))


def test_a_difference_that_the_optimizers_hide_is_a_mismatch():
    rows = np.zeros((20, 64), np.float32)
    rows[17] = 0.2
    assert np.array_equal(plain(ONCE, {"x": rows}), plain(TWICE, {"x": rows}))
    result = compare(ONCE, TWICE, inputs=rows, batch_size=1)
    assert result.verdict == "mismatch" and result.reason.startswith("With the optimizers off")
    assert result.samples.status.tolist() == ["match"] * 20 + ["mismatch"]
    assert result.feed()["x"].max() == np.float32(0.2) and len(result.culprits)


def test_repair_aims_at_the_plain_session():
    mended = repair(SPELT_OUT, TWICE, samples=3)
    feed = {"x": np.full((1, 64), 0.2, np.float32)}
    assert mended and np.allclose(plain(mended.graph.to_onnx(), feed), plain(SPELT_OUT, feed))
