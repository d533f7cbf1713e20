"""`steps=True`: the samples follow each other, and state is found and fed back."""

import tracemalloc

import numpy as np
import pytest
from support import parse
from support.stateful import detector, session

from onnxlab import OptionError, compare

CHUNKS = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
STREAM = [{"chunk": chunk[None]} for chunk in CHUNKS]


def scores(model, state=None):
    loaded, state, found = session(model), np.zeros((1, 8), np.float32) if state is None else state, []
    for feed in STREAM:
        score, state = loaded.run(None, feed | {"state": state})
        found.append(score.item())
    return np.array(found)


def test_a_leak_adds_up_and_is_followed_back():
    result = compare(detector(), detector(0.02), inputs=iter(STREAM), steps=True, atol=0.01, rtol=0)
    errors = np.abs(scores(detector()) - scores(detector(0.02)))
    np.testing.assert_allclose(result.steps.max_abs, errors, atol=1e-6)
    assert result.verdict == "mismatch" and result.divergences.step[0] == np.argmax(errors > 0.01) > 1
    assert result.culprits[["node_b", "step"]].values.tolist() == [["leak", 0]]


def test_the_first_state_may_be_given_and_later_ones_are_not_used():
    state = np.ones((1, 8), np.float32)
    result = compare(
        detector(), detector(0.02), inputs=[each | {"state": state} for each in STREAM], steps=True
    )
    expected = np.abs(scores(detector(), state) - scores(detector(0.02), state))
    np.testing.assert_allclose(result.steps.max_abs, expected, atol=1e-6)


@pytest.mark.parametrize(
    "names", [("h", "new_h"), ("mem", "mem_next"), ("in_cache", "out_cache"), ("h0", "hn"), ("p", "q")]
)
def test_state_is_found_by_its_name_or_its_shape(names):
    result = compare(
        detector(names=names), detector(0.02), inputs={"chunk": CHUNKS}, batch_size=1, steps=True
    )
    assert result.steps.max_abs.max() == pytest.approx(
        np.abs(scores(detector()) - scores(detector(0.02))).max()
    )


def test_the_data_is_not_taken_for_state():
    text = """g (float[1,4] in_audio, float gain, float[1,4] in_state)
        => (float[1,4] out_audio, float[1,4] out_state)
        { louder = Mul(in_audio, gain) out_state = Add(louder, in_state) out_audio = %s(out_state) }"""
    stream = [{"in_audio": np.ones((1, 4)), "gain": 1}, {"in_audio": np.full((1, 4), -3)}]
    assert compare(
        parse(text % "Abs"), parse(text % "Relu"), inputs=stream, steps=True
    ).steps.max_abs.tolist() == [0, 2]


def test_state_is_compared_when_it_is_asked_for():
    result = compare(detector(), detector(0.02), inputs=STREAM, steps=True, outputs=["stateN"])
    assert result.steps.rel_l2[0] == pytest.approx(0.02, rel=1e-4)


def test_ambiguous_state_is_refused_with_what_to_pass():
    model = parse("""g (float[1,4] chunk, float[1,4] p, float[1,4] q)
        => (float[1,4] y, float[1,4] r, float[1,4] s)
        { y = Sum(chunk, p, q) r = Tanh(y) s = Sin(y) }""")
    with pytest.raises(OptionError, match=r"state=\{'r': 'p', 's': 'q'\}"):
        compare(model, model, inputs=STREAM, steps=True)
    assert compare(model, model, inputs=STREAM, steps=True, state={"r": "p", "s": "q"})


def test_a_side_without_state_hears_the_whole_stream():
    whole = parse("g (float[1,time] x) => (float[1,time] y) <int64 axis = {1}> { y = CumSum(x, axis) }")
    chunked = """g (float[1,4] x, float[1,1] sum) => (float[1,4] y, float[1,1] new_sum) <int64 axis = {1}>
        { own = CumSum(x, axis) y = Add(own, sum) part = ReduceSum(x) new_sum = %s(sum, part) }"""
    stream = [{"x": each["chunk"]} for each in STREAM[:8]]
    assert compare(whole, parse(chunked % "Add"), inputs=stream, steps=True)
    assert "first at step 1" in compare(whole, parse(chunked % "Sub"), inputs=stream, steps=True).reason


def test_neither_the_stream_nor_its_state_piles_up():
    model = parse("""g (float[1,N] x, float[1,N] state) => (float y, float[1,N] new_state)
        { new_state = Add(x, state) y = ReduceMean<keepdims = 0>(new_state) }""")
    tracemalloc.start()
    result = compare(
        model, model, inputs=({"x": np.ones((1, 1 << 16), np.float32)} for _ in range(200)), steps=True
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result and len(result.steps) == 200 and peak < 200 * (4 << 16) / 4


def test_the_reason_gives_the_first_error_and_the_worst():
    text = """g (float[1,4] x, float[1,4] state) => (float[1,4] y, float[1,4] new_state) <float kept = {%s}>
        { y = Add(x, state) new_state = Mul(y, kept) }"""
    options = {"inputs": {"x": np.ones((3, 4))}, "batch_size": 1, "steps": True}
    result = compare(parse(text % 1.0), parse(text % 0.5), **options, max_rel_l2=0.1)
    assert "error of 0.25, above" in result.reason
    assert "by step 2 it has a relative L2 error of up to 0.417" in result.reason
    assert "a relative L2 error of up to 0.417" in result.rejudge(max_rel_l2=0.5).reason
