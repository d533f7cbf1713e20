"""Data as it really comes: with NaN, masks, padded labels, repeated rows and buffers that are refilled."""

import itertools

import numpy as np
import pandas as pd
import pytest
from support import parse

from onnxlab import OptionError, compare, profile, repair

SAME = parse("g (float[N,C] x) => (y) { y = Identity(x) }")
NEGATED = parse("g (float[N,C] x) => (y) { y = Neg(x) }")
RELU, ABS = (parse(f"g (float[N,C] x) => (y) {{ y = {op}(x) }}") for op in ("Relu", "Abs"))
ROWS = np.random.default_rng(0).standard_normal((20, 8), np.float32)
METRICS = ["top1", "top5", "kl", "cosine", "psnr"]
PERFECT = ["top1 >= 1", "top5 >= 1", "kl < 1e-9", "cosine >= 1", "psnr >= 150"]
NONFINITE = [np.nan, np.inf, -np.inf]


def between(a, b, **options):
    """Compare two given outputs."""
    kind = {"float16": "float16", "float32": "float", "float64": "double"}[a.dtype.name]
    shape = ",".join("NTC"[-a.ndim :])
    models = (parse(f"g ({kind}[{shape}] a, {kind}[{shape}] b) => (y) {{ y = Identity({n}) }}") for n in "ab")
    return compare(*models, inputs={"a": a, "b": b, **options.pop("more", {})}, **options)


def with_value(rows, place, value):
    rows = rows.copy()
    rows[place] = value
    return rows


def means(result):
    return result.scores.set_index("metric")["mean"].to_dict()


@pytest.mark.parametrize("value", [*NONFINITE, -1e9, -3e38])
@pytest.mark.parametrize("place", [np.s_[3], np.s_[3, 2], np.s_[:, 2]])
def test_a_model_matches_itself_whatever_it_holds(value, place):
    result = compare(SAME, SAME, inputs=with_value(ROWS, place, value), require=PERFECT, batch_size=7)
    assert result, result.reason
    assert result.scores[["mean", "low", "high", "worst"]].notna().all(axis=None)


@pytest.mark.parametrize("value", [np.nan, -np.inf, -1e4, -1e9, -3e38])
def test_a_shared_mask_hides_no_error(value):
    a, b = (np.insert(rows, 2, value, axis=1) for rows in (ROWS, -ROWS))
    masked, plain = between(a, b, metrics=METRICS, max_rel_l2=1e-3), between(ROWS, -ROWS, metrics=METRICS)
    assert means(masked) == pytest.approx(means(plain))
    assert masked.outputs.rel_l2[0] == pytest.approx(2) and masked.outputs.cosine[0] == pytest.approx(-1)
    assert not masked and not masked.rejudge(max_rel_l2=np.inf, min_cosine=0.9)
    assert len(masked.flipped) == 20


@pytest.mark.parametrize(
    ("dtype", "masks"),
    [("float16", [-65504]), ("float64", [-1e308]), ("float32", [-1e4, -1e9, -2e9]), ("float32", [1e9])],
)
def test_masks_of_other_kinds(dtype, masks):
    a, b = (np.hstack([rows, np.tile(masks, (20, 1))]).astype(dtype) for rows in (ROWS, -ROWS))
    result = between(a, b, metrics="cosine", max_rel_l2=0.1)
    assert not result and means(result)["cosine"] == pytest.approx(-1)


def test_a_mask_may_round_but_not_differ_and_a_large_value_is_no_mask():
    a = with_value(ROWS, np.s_[:, 2], -1e9)
    assert between(a, a * np.float32(1 + 1e-6), max_rel_l2=1e-5, require="cosine > 0.9999")
    assert not between(a, with_value(a, np.s_[:, 2], -1e4), max_rel_l2=0.1)
    prices = np.float32([[300_000, 250_000, 4_000]])
    assert between(prices, prices + 100, max_rel_l2=1e-3)


def test_a_mask_hides_no_impact():
    text = """g (float[N,4] x) => (y) <bool[4] kept = {{1, 1, 0, 1}}, float mask = {{-1e9}}>
        {{ h = {}(x) y = Where(kept, h, mask) }}"""
    result = compare(parse(text.format("Identity")), parse(text.format("Neg")), max_rel_l2=1e-3)
    assert result.culprits.name_a.tolist() == ["h"] and result.impact().rel_l2[0] == pytest.approx(2)


@pytest.mark.parametrize("value", NONFINITE)
@pytest.mark.parametrize("place", [np.s_[3], np.s_[3, 2]])
def test_a_nonfinite_value_on_one_side_fails_any_requirement(value, place):
    odd = with_value(ROWS, place, value)
    for a, b in ((ROWS, odd), (odd, ROWS), (odd, with_value(ROWS, place, -np.inf if value > 0 else np.inf))):
        result = between(a, b, metrics=METRICS)
        assert np.isnan(means(result)["cosine"]) and np.isnan(means(result)["psnr"])
        for require in ("top1 >= 0", "top5 >= 0", "kl < 1e9", "cosine >= -1", "psnr > -200"):
            assert result.rejudge(require=require).verdict == "mismatch"


def test_rows_of_nan_are_no_evidence():
    a, b = (with_value(rows, np.s_[1:], np.nan) for rows in (ROWS, -ROWS))
    result = between(a, b, metrics=METRICS, require="top1 >= 0.9")
    assert result.reason.startswith("0 of 1 predictions agree") and set(result.scores.rows) == {1}
    assert compare(SAME, SAME, inputs=ROWS * np.nan, require=PERFECT).verdict == "inconclusive"


def test_probabilities_stay_probabilities_beside_a_row_of_nan():
    p, q = np.float32([[0.9, 0.1], [np.nan, np.nan]]), np.float32([[0.5, 0.5], [np.nan, np.nan]])
    assert means(between(p, q, metrics="kl"))["kl"] == pytest.approx(0.9 * np.log(1.8) + 0.1 * np.log(0.2))


def test_the_ignore_index_is_skipped():
    labels = with_value(ROWS.argmax(1), np.s_[:7], -100)  # which is all of the first sample
    b = with_value(ROWS + np.float32(0.1), 0, -ROWS[0])
    result = between(ROWS, b, more={"k": labels}, labels="k", batch_size=5, require="accuracy_b >= 1")
    assert result and result.reason.startswith("13 of 13 predictions of B are right")
    assert result.flipped.row.tolist() == [0] and result.flipped.label.isna().all()
    tokens = ROWS.reshape(4, 5, 8)
    result = between(tokens, tokens, more={"k": labels.reshape(4, 5)}, labels="k")
    assert result.scores["mean"].tolist() == [1, 1] and set(result.scores.rows) == {3}
    data = {"x": ROWS, "k": labels}
    assert repair(SAME, NEGATED, inputs=data, labels="k", batch_size=5, require="accuracy_b >= 1")
    with pytest.raises(OptionError, match="Every label is -100"):
        compare(SAME, SAME, inputs={"x": ROWS, "k": np.full(20, -100)}, labels="k")


@pytest.mark.parametrize("label", [8, -1, np.nan, np.inf, 2.5, None])
def test_a_label_that_is_no_class_is_refused(label):
    with pytest.raises(OptionError, match=f"labels hold {label}. Give a class"):
        compare(SAME, SAME, inputs={"x": ROWS, "k": [0] * 19 + [label]}, labels="k", batch_size=8)


def test_labels_need_fit_only_one_output():
    model = parse(
        "g (float[N,8] x) => (y, l, r) { y = Identity(x) l, r = Split<axis = 1, num_outputs = 2>(x) }"
    )
    result = compare(model, model, inputs={"x": ROWS, "k": np.full(20, 7.0)}, labels="k")
    assert result.scores["mean"][0] == (ROWS.argmax(1) == 7).mean()
    signs = parse("g (int64[N] x) => (y) { y = Sign(x) }")
    assert compare(signs, signs, inputs={"x": [-5, 5], "k": [-1, 1]}, labels="k", require="accuracy_b >= 1")


def test_an_output_with_more_rows_than_the_input():
    text = "g (float[N,T,8] x) => (y) {{ f = Flatten<axis = 2>(x) y = {}(f) }}"
    a, b = parse(text.format("Identity")), parse(text.format("Neg"))
    result = compare(a, b, inputs=ROWS.reshape(4, 5, 8), batch_size=3, metrics="top1")
    assert result.flipped.row.tolist() == list(range(20)) and result.scores.rows[0] == 20
    assert result.scores.high[0] == pytest.approx(
        compare(SAME, NEGATED, inputs=ROWS[:4], metrics="top1").scores.high[0]
    )


@pytest.mark.parametrize("samples", [50, 10**9, 10**30])
def test_one_sample_is_not_counted_many_times(samples):
    once = compare(RELU, ABS, inputs={"x": ROWS}, metrics=METRICS)
    for inputs in ({"x": ROWS}, [{"x": ROWS}]):
        assert compare(RELU, ABS, inputs=inputs, metrics=METRICS, samples=samples).scores.equals(once.scores)


def test_rows_that_recur_beside_generated_ones_do_not_narrow_the_interval():
    model = parse("g (float[N,C] x, float[N,C] z) => (y) { y = Identity(x) }")
    once, often = (compare(model, model, inputs={"x": ROWS}, metrics="top1", samples=n) for n in (1, 10))
    assert often.scores.rows[0] == 200 and often.scores.low[0] == pytest.approx(once.scores.low[0])


def test_filled_samples_do_not_narrow_the_interval():
    options = {"fill": "ones", "dims": {"N": 4}, "metrics": "top1"}
    once, often = (compare(SAME, SAME, samples=n, **options).scores.low[0] for n in (1, 10))
    assert often == pytest.approx(once)


def test_a_random_model_is_sampled_again_but_not_without_end():
    noisy = parse("g (float[N,C] x) => (y) { y = RandomNormalLike(x) }")
    assert len(compare(noisy, noisy, inputs=ROWS, samples=4).samples) == 4
    with pytest.raises(OptionError, match="at most 1,000,000 are generated"):
        compare(SAME, SAME, samples=10**9)


def test_a_batch_is_one_observation_of_the_users_metric():
    metric = {"first": lambda a, b: a[0, 0]}
    score = compare(
        SAME, SAME, inputs=np.float32([[-1], [0], [1]]).repeat(50, 0), batch_size=50, metrics=metric
    ).scores
    assert score.rows[0] == 150 and score.high[0] == pytest.approx(4.303 / 3**0.5)
    assert np.isnan(compare(SAME, SAME, inputs=ROWS, metrics=metric).scores.low[0])


def refilled(form, values=(-1, 1)):
    buffer = np.zeros((2, 3), np.float32)
    item = form(buffer)
    for value in values:
        buffer[:] = value
        yield item


FORMS = {
    "dict": lambda buffer: {"x": buffer},
    "array": lambda buffer: buffer,
    "tuple": lambda buffer: (buffer,),
    "list": lambda buffer: [buffer],
    "table": lambda buffer: pd.DataFrame(buffer, copy=False),
    "tensor": lambda buffer: {"x": pytest.importorskip("torch").from_numpy(buffer)},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_refilled_buffer_is_read_as_it_was(form):
    result = compare(RELU, ABS, inputs=refilled(FORMS[form], [1] * 5 + [-1] + [1] * 9))
    assert result.worst_sample == 5 and (result.feed()["x"] == -1).all()
    mended = repair(RELU, ABS, inputs=refilled(FORMS[form]))
    assert mended and len(mended.restored) == 1 and len(mended.comparison.samples) == 2


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_retry_uses_its_own_samples_values(seed):
    model = parse("g (float[N,3] x, float[1] z) => (y) { p = Mul(x, z) y = Sqrt(p) }")
    result = compare(model, model, inputs=refilled(FORMS["dict"], range(1, 21)), seed=seed)
    assert [low for low, _ in result.inputs.query("name == 'x'")["range"]] == list(range(1, 21))


def test_an_endless_stream_is_read_only_as_far_as_is_needed():
    assert repair(RELU, ABS, inputs=refilled(FORMS["dict"], itertools.count(-1)), samples=3)
    assert profile(RELU, ABS, inputs=refilled(FORMS["dict"], itertools.count()), runs=6).reason


def test_on_step_must_be_a_function():
    with pytest.raises(OptionError, match="on_step is 3"):
        repair(RELU, ABS, on_step=3)
