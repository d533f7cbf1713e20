import math
import os
import signal

import numpy as np
import psutil
import pytest
from support import parse

from onnxlab import compare, progress
from onnxlab.comparing import prepare
from onnxlab.graph import as_model

IDENTITY = "g (float[N] x) => (float[N] y) { y = Identity(x) }"
SHIFTED = "g (float[N] x) => (float[N] y) <float k = {0.5}, float s = {1.01}> { m = Mul(x, s) y = Add(m, k) }"
RMS = """g (float[N,4] x) => (float[N,4] y) <int64[1] k = {{1}}>
    {{ {} p = Mul(h, h) m = ReduceMean(p, k) s = Sqrt(m) {} }}"""
WIDE_RMS = RMS.format("h = Identity(x)", "y = Div(h, s)")
NARROW_RMS = RMS.format("h = Cast<to = 10>(x)", "d = Div(h, s) y = Cast<to = 1>(d)")


def constant_rows(*values):
    return [{"x": np.full(4, value, np.float32)} for value in values]


def test_float16_loosens_only_the_outputs_that_it_reaches():
    a = parse("g (float[64] x) => (p, q) { p = Identity(x) q = Neg(x) }")
    b = """g (float[64] x) => (p, q) <float k = {{{}}}> {{ h = Cast<to = 10>(x) p = Cast<to = 1>(h)
        s = Shape(h) r = Reshape(x, s) q = Mul(r, k) }}"""
    result = compare(a, parse(b.format(-1.01)))
    assert result.outputs.status.tolist() == ["match", "mismatch"]
    assert result.tolerances.rtol.tolist() == [0.02, 1e-4] and "float16 in 'p'" in result.reason


def test_a_widened_input_is_still_held_to_float64():
    text = "g (float[8] x) => (double[8] y) <double k = {{{}}}> {{ d = Cast<to = 11>(x) y = Mul(d, k) }}"
    assert not compare(parse(text.format(1)), parse(text.format(1 + 1e-7)))


def test_minilm_in_float16_matches_on_long_sequences(minilm):
    sizes = {"batch_size": 4, "sequence_length": 128}
    assert compare(minilm(), minilm("float16"), dims=sizes, samples=1)


def test_an_overflow_in_any_given_sample_is_a_mismatch():
    rows = np.ones((30, 4), np.float32)
    assert compare(parse(WIDE_RMS), parse(NARROW_RMS), inputs=rows, batch_size=1)
    rows[21] = 300
    result = compare(parse(WIDE_RMS), parse(NARROW_RMS), inputs=rows, batch_size=1)
    assert not result and "'p' overflows" in result.reason and result.worst_sample == 21


def test_an_overflow_that_spoils_nothing_or_that_a_shares_is_a_match():
    masked = """g (float[4] x) => (float[4] y) <float[4] m = {{0, 0, -65504, -65504}}>
        {{ h = Cast<to = {0}>(x) c = Cast<to = {0}>(m) s = Add(h, c) t = Add(s, c)
        p = Softmax(t) y = Cast<to = 1>(p) }}"""
    assert compare(parse(masked.format(1)), parse(masked.format(10)), samples=3)
    respelt = NARROW_RMS.replace("d = Div(h, s)", "i = Identity(h) d = Div(i, s)")
    assert compare(parse(NARROW_RMS), parse(respelt), inputs=np.full((1, 4), 300, np.float32))


@pytest.mark.parametrize("filler", [0, 40])
def test_reason_outputs_and_blame_agree_on_the_worst_by_the_test_in_force(filler):
    samples = constant_rows(1000, 1, 10, *range(20, 20 + filler))
    by_element = compare(parse(IDENTITY), parse(SHIFTED), inputs=samples)
    assert by_element.worst_sample == 0 and by_element.feed()["x"][0] == 1000
    for result in (
        compare(parse(IDENTITY), parse(SHIFTED), inputs=samples, max_rel_l2=0.001),
        by_element.rejudge(max_rel_l2=0.001),
    ):
        assert "of 0.51," in result.reason and "sample 1" in result.reason
        assert result.outputs.rel_l2[0] == pytest.approx(0.51) == result.layers.rel_l2.iloc[-1]


def test_rejudging_needs_no_tensors():
    rows = np.random.default_rng(0).standard_normal((40, 30_000)).astype(np.float32)
    text = "g (float[N,K] x) => (y) <float k = {{{}}}> {{ s = Sin(x) e = Mul(s, k) y = Add(x, e) }}"
    a, b = parse(text.format(0)), parse(text.format(0.01))
    first = compare(a, b, inputs=rows, batch_size=1)
    for tolerances in (
        {"atol": 0.002, "rtol": 0.00745},
        {"atol": 0.0101, "rtol": 0},
        {"atol": 0, "rtol": 0.005},
    ):
        again, fresh = (
            first.rejudge(**tolerances).samples,
            compare(a, b, inputs=rows, batch_size=1, **tolerances).samples,
        )
        assert again.status.equals(fresh.status)
        known = again.mismatch_fraction.notna()
        assert known.any() and again[known].equals(fresh[known])
    assert not known.all()


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs signals")
def test_a_worker_killed_from_outside_is_not_held_against_a_model():
    def samples():
        for number, sample in enumerate(constant_rows(1, 2, 3)):
            if number == 1:
                for child in psutil.Process().children():
                    if "onnxlab.runners.process.serve" in " ".join(child.cmdline()):
                        os.kill(child.pid, signal.SIGKILL)
                        killed.append(child)
            yield sample

    killed = []
    assert compare(parse(IDENTITY), parse(IDENTITY), inputs=samples()) and killed


def test_progress_counts_the_samples():
    steps = []
    with progress.watching(lambda *step: steps.append(step)):
        compare(parse(IDENTITY), parse(IDENTITY), inputs=np.ones(10, np.float32), batch_size=2)
    assert ("Running both models", 5, 5) in steps


def test_a_target_judges_candidates_as_compare_would():
    target = prepare(parse(IDENTITY), parse(SHIFTED), inputs=constant_rows(*range(1, 21)), max_rel_l2=0.1)
    assert len(target.trials) == 20
    given = target.assess([trial.sample for trial in target.trials])
    assert (given.passed, given.name) == (False, "rel_l2") and given.excess == pytest.approx(5.1)

    def assess(body):
        other = target.against(as_model(parse(IDENTITY.replace("y = Identity(x)", body))))
        return other.assess(list(other.run(target.trials)))

    assert assess("k = Constant<value_float=1.05>() y = Mul(x, k)").passed
    assert assess("y = NoSuchOperator(x)").excess == math.inf
