import numpy as np
import pytest
from support import parse

from onnxlab import OptionError, compare

RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.normal(size=(60, 3)).astype(np.float32)


def heads(logits="1", boxes="1", names=("logits", "boxes")):
    return parse(f"""g (float[N,3] x, float[N,4] z) => ({", ".join(names)})
        <float k = {{{logits}}}, float m = {{{boxes}}}>
        {{ {names[0]} = Mul(x, k) {names[1]} = Mul(z, m) }}""")


def on_heads(b, a=None, **options):
    data = {"x": LOGITS, "z": np.abs(LOGITS[:, [0, 1, 2, 0]])}
    return compare(a or heads(), b, inputs=data, batch_size=16, **options)


def test_a_requirement_covers_only_its_subject():
    assert on_heads(heads(logits="1.1"), require="top1 >= 0.98")
    result = on_heads(heads(boxes="100"), require="top1 >= 0.98")
    assert result.outputs.status.tolist() == ["match", "mismatch"] and "keeps its own test" in result.reason
    assert result.scores.output.tolist() == ["logits"]
    assert on_heads(heads(boxes="100"), require="cosine >= 0.99").verdict == "mismatch"


def test_outputs_that_nothing_tells_apart_keep_their_own_tests_until_one_is_named():
    a, b = heads(names="pq"), heads(logits="1.1", names="pq")
    assert on_heads(b, a, require="top1 >= 0.98").verdict == "mismatch"
    assert on_heads(b, a, require={"p": "top1 >= 0.98"})
    assert on_heads(heads(boxes="100", names="pq"), a, require={"p": "top1 >= 0.98"}).verdict == "mismatch"


def test_the_accuracy_of_a_says_nothing_of_b():
    data = {"x": LOGITS, "z": np.ones((60, 4)), "y": LOGITS.argmax(1)}
    result = compare(heads(), heads("-1"), inputs=data, labels="y", require="accuracy_a >= 0.9")
    assert result.verdict == "mismatch"


def test_names_may_be_globs():
    b = heads("1.01", "1.01")
    assert on_heads(b, require={"log*": ["top1 >= 0.9", "kl < 0.1"]}, max_rel_l2={"b?x*": 0.02})
    assert not on_heads(b, max_rel_l2={"*": 0.02, "boxes": 0.001})
    assert on_heads(b, outputs=["b*"]).outputs.name_a.tolist() == ["boxes"]
    for options in ({"require": {"y*": "top1 >= 0.9"}}, {"atol": {"y*": 1}}, {"class_axis": {"y*": 1}}):
        with pytest.raises(OptionError, match=r"'y\*', which is no output"):
            on_heads(b, **options)
    with pytest.raises(OptionError, match="not measured on 'boxes'"):
        on_heads(b, require="top1 >= 0.9").rejudge(require={"boxes": "top1 >= 0.9"})


@pytest.mark.parametrize(
    ("require", "words"),
    [("top5 >= 0.9", "cannot fail on 3 classes; require 'top1'"), ("top1 >= 0", "cannot fail")],
)
def test_a_requirement_that_cannot_fail_shows_nothing(require, words):
    result = on_heads(heads(logits="-1"), require=require)
    assert result.verdict == "inconclusive" and words in result.reason


def test_a_requirement_that_a_constant_meets_shows_nothing_unless_another_does():
    data = {"x": LOGITS + np.float32([4, 0, 0]), "z": np.ones((60, 4))}
    result = compare(heads(), heads("1.01"), inputs=data, batch_size=7, require="top1 >= 0.9", metrics="kl")
    assert result.verdict == "inconclusive" and "constant answer" in result.reason and "'kl'" in result.reason
    assert result.rejudge(require=["top1 >= 0.9", "kl < 0.01"])


def segmenter(weights="1, 0, 0, 0, 1, 0, 0, 0, 1", tail="Identity(c)"):
    return parse(f"""g (float[N,3,6,3] x) => (y) <float[3,3,1,1] w = {{{weights}}}>
        {{ c = Conv(x, w) y = {tail} }}""")


@pytest.mark.parametrize("tail", ["Relu(c)", "Softmax<axis = 1>(c)", "Transpose<perm = [0, 2, 3, 1]>(c)"])
def test_a_segmenter_is_judged_by_its_pixels(tail):
    images = RANDOM.uniform(size=(8, 3, 6, 3)).astype(np.float32)
    swapped = segmenter("1, 0, 0, 0, 0, 1, 0, 1, 0", tail)
    result = compare(segmenter(tail=tail), swapped, inputs=images, require="top1 >= 0.9", metrics="iou")
    first = (images.argmax(1) == 0).mean(axis=(1, 2))
    scores = result.scores.set_index("metric")["mean"]
    assert not result and scores["top1"] == pytest.approx(first.mean())
    assert scores["iou"] == pytest.approx(1 / 3)
    assert "Where they part" in result.draw().axes[2].get_title("left") and "<img" in result.to_html()


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        ("y = MatMul(x, w)", 2),
        ("m = MatMul(x, w) y = Transpose<perm = [0, 2, 1]>(m)", 1),
        ("m = MatMul(x, w) s = Constant<value_ints = [0, 2, 3, 2]>() y = Reshape(m, s)", None),
        ("m = MatMul(x, w) s = Constant<value_ints = [0, 1, 6, 2]>() y = Reshape(m, s)", 3),
        ("y = LogSoftmax<axis = 1>(x)", 1),
        ("y = Relu(x)", None),
    ],
)
def test_the_class_axis_comes_from_the_graph_or_from_the_user(body, axis):
    model = parse(f"g (float[N,6,2] x) => (y) <float[2,2] w = {{1, 0, 0, 1}}> {{ {body} }}")
    options = {"inputs": RANDOM.normal(size=(9, 6, 2)), "metrics": "kl"}
    other = parse(f"g (float[N,6,2] v) => (y) <float[2,2] w = {{1, 0, 0, 1}}> {{ x = Add(v, v) {body} }}")
    if axis is None:
        with pytest.raises(OptionError, match="class_axis"):
            compare(model, other, **options)
    else:
        found, told = (compare(model, other, **options, class_axis=each).scores for each in (None, axis))
        assert found["mean"][0] == told["mean"][0] > 0


def test_a_classifier_that_keeps_its_pooled_axes_is_no_segmenter():
    model = parse("g (float[N,C,1,1] x) => (y) { y = Neg(x) }")
    result = compare(model, model, inputs=LOGITS[..., None, None], require="top1 >= 1")
    assert result.reason.startswith("60 of 60") and not result.can_draw


def voice(shift):
    return parse(f"""g (float[N,1] x, float[2,N,8] state) => (output, stateN) <float k = {{{shift}}}>
        {{ output = Add(x, k) stateN = Identity(state) }}""")


def test_decisions_count_the_scores_on_the_same_side():
    data = [{"x": [[value]]} for value in np.linspace(0.005, 0.995, 100)]
    result = compare(voice(0), voice(0.03), inputs=data, require="decisions >= 0.98")
    assert result.reason.startswith("97 of 100 decisions agree") and not result
    assert result.flipped.row.tolist() == [47, 48, 49] and result.scores.output.tolist() == ["output"]
    assert result.rejudge(require="decisions >= 0.95")
    silent = compare(voice(0), voice(-1), inputs=data, require="decisions >= 0.95", threshold=0.98)
    assert silent.verdict == "inconclusive"


def test_postprocess_makes_what_is_judged():
    def classes(outputs):
        outputs["logits"] *= 2
        return {"class": outputs["logits"].argmax(1).tolist(), "area": outputs["boxes"].prod(1)}

    result = on_heads(heads("3", "1.001", names=("l", "b")), postprocess=classes, rtol={"area": 0.01})
    assert result and result.outputs.name_a.tolist() == ["class", "area"]
    broken = on_heads(heads("-1"), postprocess=classes, require="top1 >= 0.9")
    assert broken.reason.startswith("0 of 60") and broken.culprits.name_a.tolist() == ["logits"]
    assert broken.impact().top1.tolist() == [0] and broken.coverage.status.tolist() == ["differs"]
    assert on_heads(heads("1", "2"), postprocess=classes, outputs="class")
    assert compare(heads(), heads("3"), postprocess=lambda outputs: {"sign": outputs["logits"] > 0})


def test_a_postprocess_that_fails_is_an_error_on_a_and_a_mismatch_on_b():
    def positive(outputs):
        assert outputs["boxes"].min() >= 0
        return outputs

    assert "postprocess failed on B" in on_heads(heads(boxes="-1"), postprocess=positive).reason
    for function, words in ((lambda outputs: outputs["y"], "KeyError"), (lambda _: [1], "Return a dict")):
        with pytest.raises(OptionError, match=words):
            on_heads(heads(), postprocess=function)
    with pytest.raises(OptionError, match="'typo', which is no output"):
        on_heads(heads(), postprocess=positive, atol={"typo": 1})


def test_impact_ranks_by_the_metric_in_force():
    text = """g (float[N,3] x) => (y) <float[3] k = {{{}}}, float[3] m = {{{}}}, float[3] one = {{1, 1, 1}}>
        {{ shifted = Add(x, k) kept = Mul(shifted, one) y = Sub(kept, m) }}"""
    a, b = parse(text.format("0, 0, 0", "0, 0, 0")), parse(text.format("9, 9, 9", "0.5, 0, 0"))
    result = compare(a, b, inputs=LOGITS, require="top1 >= 0.99")
    ranked = result.impact()
    assert ranked.name_a.tolist() == ["y", "shifted"] and ranked.top1[0] < ranked.top1[1] == 1
    assert ranked.kl[0] > 1e-3 > ranked.kl[1]
    assert result.rejudge(require=None).impact().name_a.tolist() == ["shifted", "y"]


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("require", ["cosine >= 0.9", "kl < 0.05", "psnr >= 15"])
def test_a_model_that_ignores_its_input_is_no_match_where_the_answers_hardly_vary(require, batch_size):
    def biased(gain):
        return parse(f"""g (float[N,3] x) => (float[N,3] logits)
            <float k = {{{gain}}}, float[3] b = {{3, 2, 1}}> {{ t = Mul(x, k) logits = Add(t, b) }}""")

    options = {"inputs": LOGITS[:20], "batch_size": batch_size, "require": require}
    result = compare(biased(0.2), biased(0), **options)
    assert result.verdict == "inconclusive" and "a constant answer" in result.reason
    assert compare(biased(0.2), biased(0.21), **options)


def test_probabilities_that_do_not_sum_to_one_diverge():
    a, b = (
        parse(f"g (float[N,3] x) => (float[N,3] p) <float k = {{{k}}}> {{ s = Softmax(x) p = Mul(s, k) }}")
        for k in (1, 0.5)
    )
    assert compare(a, b, inputs=LOGITS, metrics="kl").scores["mean"][0] == pytest.approx(np.log(2) - 0.5)


@pytest.mark.parametrize("require", ["cosine >= 0.99", "psnr >= 30", "decisions >= 0.7"])
@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_pixels_hide_no_lost_scores_in_one_output(require, axes):
    factors = np.reshape([1, 1, 1, 1, 0, 0], (1, 6, 1)).transpose(axes)
    x = RANDOM.random((2, 6, 20)).transpose(axes) * np.where(factors, 640, 1)
    a = parse("g (float[N,P,Q] x) => (float[N,P,Q] y) { y = Identity(x) }")
    b = parse(f"""g (float[N,P,Q] x) => (float[N,P,Q] y)
        <float{list(factors.shape)} k = {{1, 1, 1, 1, 0, 0}}> {{ y = Mul(x, k) }}""")
    result = compare(a, b, inputs=x, require=require)
    assert result.verdict == "mismatch" and "require 'boxes'" in result.reason


def test_a_binary_mask_has_an_iou():
    a, b = (
        parse(f"""g (float[N,1,H,W] x) => (float[N,1,H,W] mask)
            <float[1,1,1,1] w = {{{gain}}}> {{ mask = Conv(x, w) }}""")
        for gain in (1, 0.9)
    )
    x = RANDOM.random((1, 1, 8, 8))
    kept, was = (0.9 * x > 0.5).sum(), (x > 0.5).sum()
    result = compare(a, b, inputs=x, require="iou >= 0.99")
    assert result.verdict == "mismatch" and result.draw()
    assert result.scores["mean"][0] == pytest.approx((kept / was + (64 - was) / (64 - kept)) / 2)


@pytest.mark.parametrize("last", ["Identity(scores)", "ArgMax<axis = 2, keepdims = 0>(scores)"])
def test_padding_does_not_dilute_a_token_classifier(last):
    a, b = (
        parse(f"""g (float[N,T,3] x, int64[N,T] attention_mask) => (logits)
            <float[3] k = {{{k}}}, int64[1] two = {{2}}>
            {{ m = Unsqueeze(attention_mask, two) real = Cast<to = 9>(m) t = Mul(x, k)
               scores = Where(real, t, x) logits = {last} }}""")
        for k in ("1, 1, 1", "-1, -1, -1")
    )
    data = {"x": RANDOM.normal(size=(6, 20, 3)), "attention_mask": np.tile(np.arange(20) < 1, (6, 1)) * 1}
    result = compare(a, b, inputs=data, require="top1 >= 0.9", class_axis=-1)
    assert result.verdict == "mismatch" and result.scores["mean"][0] == 0


@pytest.mark.parametrize("zipmap", [False, True])
@pytest.mark.parametrize("kind", ["linear_model.LogisticRegression", "naive_bayes.GaussianNB"])
def test_a_classifier_may_number_its_classes_as_it_likes(kind, zipmap):
    module, name = kind.split(".")
    labels = np.array([1, 2, 7])[LOGITS.argmax(axis=1)]
    fitted = getattr(pytest.importorskip(f"sklearn.{module}"), name)().fit(LOGITS, labels)
    model = pytest.importorskip("skl2onnx").to_onnx(fitted, LOGITS[:1], options={"zipmap": zipmap})
    result = compare(model, model, inputs={"X": LOGITS, "y": labels}, labels="y", require="accuracy_b >= 0.8")
    assert result and result.scores["mean"].tolist() == pytest.approx([fitted.score(LOGITS, labels)] * 2)
