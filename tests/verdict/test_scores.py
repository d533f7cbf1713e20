import gc
import tracemalloc

import numpy as np
import pytest
from support import parse

from onnxlab import OptionError, compare

SAME = parse("g (float[N,C] x) => (float[N,C] y) { y = Identity(x) }")
BIASED = parse("g (float[N,3] x) => (float[N,3] y) <float[3] k = {0.5, 0, 0}> { y = Add(x, k) }")
FLIPPING = [3, 50, 51, 120, 121, 122, 180, 199]
LOGITS = np.tile(np.float32([0, 1, -1]), (200, 1))
LOGITS[140:170] = 0, -1, 1  # so that a constant answer would not do
LOGITS[FLIPPING, 0] = 0.75
DATA = {"x": LOGITS, "label": np.arange(200) % 2}


def on_data(**options):
    return compare(SAME, BIASED, inputs=DATA, **{"batch_size": 64, **options})


def test_the_verdict_counts_predictions():
    result = on_data(require=["top1 >= 0.98"])
    assert result.verdict == "mismatch"
    assert result.reason.startswith("192 of 200 predictions agree (96%; 98% required)")
    assert result.flipped.row.tolist() == FLIPPING and set(
        zip(result.flipped.class_a, result.flipped.class_b, strict=True)
    ) == {(1, 0)}
    assert result.worst_sample == 3 and result.culprits.name_a.tolist() == ["y"]
    passing = result.rejudge(require="top1 >= 95%")
    assert passing and passing.outputs.status[0] == "match" and "(96%; 95% required)" in passing.reason
    assert on_data(require="top1>=.96") and not on_data(require="top1 > .96")
    assert "beyond what rounding explains" in result.rejudge(require=None).reason


@pytest.mark.parametrize("batch_size", [7, 64, None])
def test_means_weigh_rows_and_agree_with_their_formulas(batch_size):
    metrics = ["top1", "top5", "kl", "cosine", "psnr", {"bias": lambda a, b: (b - a)[:, 0].mean()}]
    scores = on_data(metrics=metrics, labels="label", batch_size=batch_size).scores.set_index("metric")
    a, b = LOGITS.astype(float), LOGITS + np.array([0.5, 0, 0])
    p, q = (np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (a, b))
    kl = (p * np.log(p / q)).sum(1)
    expected = {
        "top1": 0.96,
        "top5": 1,
        "kl": kl.mean(),
        "cosine": ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).mean(),
        "psnr": 10 * np.log10(1 / (0.25 / 3)),
        "bias": 0.5,
        "accuracy_a": 0.425,
        "accuracy_b": (b.argmax(1) == DATA["label"]).mean(),
    }
    assert scores["mean"].to_dict() == pytest.approx(expected) and set(scores.rows) == {200}
    assert scores.worst["kl"] == pytest.approx(kl.max()) and scores.worst["top1"] == 0


def test_the_intervals_agree_with_their_formulas():
    scores = on_data(metrics=["top1", "kl"], batch_size=None).scores.set_index("metric")
    assert scores.loc["top1", ["low", "high"]].tolist() == pytest.approx([0.9198, 0.9813], abs=1e-4)
    kl = on_data(metrics="kl", batch_size=1).samples.kl
    assert scores["mean"]["kl"] - scores.low["kl"] == pytest.approx(1.972 * kl.sem(), 1e-3)
    assert scores.high["kl"] - scores["mean"]["kl"] > 1.972 * kl.sem()  # on the side of the long tail
    in_batches = on_data(metrics=["top1", "kl"]).scores.set_index("metric")
    assert in_batches[["low", "high"]].to_numpy() == pytest.approx(scores[["low", "high"]].to_numpy())


def test_a_requirement_may_name_the_users_own_metric():
    gap = {"largest gap": lambda a, b: np.abs(a - b).max()}
    assert on_data(metrics=gap, require="largest gap < 0.6")
    assert (
        "largest gap averages 0.5 over 200 rows (< 0.4 required)"
        in on_data(metrics=gap, require="largest gap < 0.4").reason
    )


def test_a_requirement_excuses_no_nan_and_no_output_that_it_does_not_suit():
    root = parse("g (float[N,C] x) => (y) { r = Sqrt(x) y = Mul(r, r) }")
    assert "NaN" in compare(SAME, root, inputs=LOGITS, require="top1 >= 0").reason
    text = "g (float[N,3] x) => (y, s) <int64[1] k = {{1}}> {{ y = Identity(x) s = {}(x, k) }}"
    result = compare(
        parse(text.format("ReduceMax")), parse(text.format("ReduceMin")), inputs=LOGITS, require="top1 >= 1"
    )
    assert result.outputs.status.tolist() == ["match", "mismatch"]


def test_an_output_may_be_the_class_itself():
    text = """g (float[N,3] x) => (y) <float[3] k = {{{}, 0, 0}}>
        {{ s = Add(x, k) y = ArgMax<axis = 1, keepdims = 0>(s) }}"""
    result = compare(
        parse(text.format(0)), parse(text.format(0.5)), inputs=DATA, labels="label", require="top1 >= 0.9"
    )
    assert result and result.flipped.label.tolist() == [row % 2 for row in FLIPPING]


def test_a_constant_output_is_not_among_everyones_first_five():
    flat = parse("g (float[N,C] x) => (y) { y = Sub(x, x) }")
    assert compare(SAME, flat, inputs=np.eye(20, dtype=np.float32), metrics="top5").scores["mean"][0] == 0.25


def test_the_worst_samples_are_kept_and_others_can_be_read_again():
    result = on_data(metrics=["top1"], batch_size=1)
    for row in FLIPPING:
        assert result.feed(row)["x"].tolist() == [[0.75, 1, -1]]
    with pytest.raises(OptionError, match=r"row 77 of your data.*feed\(77, inputs="):
        result.feed(77)
    assert result.feed(77, inputs=DATA)["x"].tolist() == [[0, 1, -1]]
    with pytest.raises(OptionError, match="other values"):
        result.feed(77, inputs=2 * LOGITS)
    with pytest.raises(OptionError, match="no sample 200"):
        result.feed(200)
    generated = compare(SAME, SAME, samples=20)
    assert generated.feed(19)["x"].max() == generated.inputs["range"][19][1]


def test_memory_does_not_grow_with_the_data():
    shifted = parse("g (float[N,C] x) => (y) <float k = {1}> { y = Add(x, k) }")

    def peak(samples):
        gc.collect()
        tracemalloc.start()
        compare(SAME, shifted, inputs=({"x": np.full((1, 50_000), n, np.float32)} for n in range(samples)))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(150) < 1.1 * peak(30)


def test_an_interrupt_leaves_everything_working():
    def interrupted():
        yield {"x": LOGITS}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(SAME, BIASED, inputs=interrupted())
    assert compare(SAME, SAME)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"require": "top1 >= 98"}, "Write 98%"),
        ({"require": "__import__('os').getcwd()"}, "such as 'top1 >= 0.98'"),
        ({"require": ["top1 >= 0.9 or 1"]}, "such as"),
        ({"require": 0.98}, "require holds 0.98"),
        ({"require": "top_1 >= 0.9"}, "Did you mean 'top1'"),
        ({"metrics": ["accuracy_b"]}, "labels="),
        ({"metrics": [len]}, "metrics is"),
    ],
)
def test_a_wrong_metric_or_requirement_is_refused(options, message):
    with pytest.raises(OptionError, match=message):
        on_data(**options)


def test_a_metric_that_suits_no_output_is_refused():
    single = parse("g (float[N,1] x) => (y) { y = Sigmoid(x) }")
    with pytest.raises(OptionError, match="'top1' suits no output"):
        compare(single, single, require="top1 >= 0.9")
    with pytest.raises(OptionError, match="'kl' was not measured"):
        on_data().rejudge(require="kl < 1")


def test_a_failure_among_many_quick_samples_is_held_against_its_own_sample():
    lookup = "g (int64[N] i) => (float[N] y) <float[{}] t = {{{}}}> {{ y = Gather(t, i) }}"
    a, b = parse(lookup.format(3, "1, 2, 3")), parse(lookup.format(2, "1, 2.5"))
    indices = np.arange(100) % 2
    indices[57] = 2
    samples = compare(a, b, inputs=indices, batch_size=1).samples.set_index("sample")
    assert samples.index[samples.max_abs.isna()].tolist() == [57]
    assert samples.max_abs.drop(57).tolist() == (np.delete(indices, 57) / 2).tolist()
