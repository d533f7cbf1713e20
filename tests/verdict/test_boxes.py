import numpy as np
import pytest
from support import parse

from onnxlab import OptionError, compare
from onnxlab.metrics import detection

REQUIRE = "boxes >= 0.9"


def detr(logits="Identity(l)", boxes="Identity(b)"):
    return parse(f"""g (float[N,40,5] l, float[N,40,4] b) => (logits, pred_boxes)
        <int64[40] order = {{{", ".join(map(str, range(39, -1, -1)))}}}, float[5] idle = {{0, 0, 0, 0, 99}},
        float[4] moved = {{0.3, 0, 0, 0}}, float[5] blind = {{-99, 0, 0, 0, 0}}>
        {{ logits = {logits} pred_boxes = {boxes} }}""")


def queries():
    """Image n holds one object, of the class n."""
    logits = np.tile(np.float32([0, 0, 0, 0, 6]), (4, 40, 1))
    logits[range(4), range(4), range(4)] = 12
    return {"l": logits, "b": np.random.default_rng(0).uniform(0.1, 0.3, (4, 40, 4))}


def on_queries(b, **options):
    return compare(detr(), b, inputs=queries(), batch_size=2, **{"require": REQUIRE, **options})


def test_permuted_queries_are_the_same_detections():
    permuted = detr("Gather<axis = 1>(l, order)", "Gather<axis = 1>(b, order)")
    result = on_queries(permuted)
    assert result and result.reason.startswith("B keeps 4 of A's 4 boxes and adds 0 in 4 images (F1 100%")
    assert on_queries(permuted, require={"logits": REQUIRE})
    assert "require 'boxes'" in on_queries(permuted, require="top1 >= 0.9").reason


def test_a_detector_that_detects_nothing_never_passes():
    blind = detr("Add(l, idle)")
    assert on_queries(blind).boxes.lost.tolist() == [1] * 4
    result = on_queries(blind, require="top1 >= 0.95")
    assert result.verdict == "inconclusive" and "require 'boxes'" in result.reason
    assert "Neither model detects anything" in on_queries(blind, threshold=0.9999).reason


def test_boxes_are_counted_for_each_image_and_drawn():
    result = on_queries(detr("Add(l, blind)"))
    assert result.boxes[["kept", "lost", "new"]].to_numpy().tolist() == [[0, 1, 0], *[[1, 0, 0]] * 3]
    assert result.scores[["mean", "worst"]].to_numpy().tolist() == [[pytest.approx(6 / 7), 0]]
    assert [axes.get_title("left") for axes in result.draw().axes] == ["A: 1 found", "B: 0 found"]
    assert result.impact().boxes.tolist() == [pytest.approx(2 / 3)] and "<img" in result.to_html()
    assert on_queries(detr(boxes="Add(b, moved)")).boxes.new.sum() == 4


def test_yolo_is_suppressed_before_it_is_paired():
    anchors = np.zeros((1, 6, 30), np.float32)
    anchors[0, :, :4] = np.transpose(
        [[50, 50, 20, 20, 0.9, 0], [51, 50, 20, 20, 0.8, 0], [50, 50, 20, 20, 0, 0.7], [9, 9, 4, 4, 0.55, 0]]
    )
    text = "g (float[N,6,30] x) => (y) <float k = {{{}}}> {{ y = Mul(x, k) }}"
    result = compare(
        parse(text.format(1)), parse(text.format(0.9)), inputs=anchors, threshold=0.5, metrics="boxes"
    )
    assert result.boxes[["kept", "lost", "new"]].sum().tolist() == [0, 3, 2]
    result = compare(parse(text.format(1)), parse(text.format(0.99)), inputs=anchors, require=REQUIRE)
    assert result and result.boxes.kept.tolist() == [3]


def listed(least):
    return parse(f"""g (float[K,4] b, float[K] s, int64[K] c) => (dets, confidence, category)
        <float least = {{{least}}}> {{ keep = Greater(s, least) dets = Compress<axis = 0>(b, keep)
        confidence = Compress<axis = 0>(s, keep) category = Compress<axis = 0>(c, keep) }}""")


FOUND = {"b": [[0, 0, 9, 9], [20, 0, 29, 9], [0, 20, 9, 29]], "s": [0.9, 0.6, 0.2], "c": [1, 2, 3]}


def test_lists_of_detections_may_differ_in_length():
    assert compare(listed(0.1), listed(0.3), inputs=FOUND, require=REQUIRE)
    for least, lost in ((0.7, 1), (1, 2)):
        result = compare(listed(0.1), listed(least), inputs=FOUND, require=REQUIRE)
        assert result.verdict == "mismatch" and result.boxes.lost.tolist() == [lost] and result.to_html()
    assert not compare(listed(0.1), listed(0.3), inputs=FOUND, metrics="boxes")


def test_any_other_layout_goes_through_postprocess():
    def ragged(outputs):
        rows = [image[image[:, 4] > 0] for image in outputs["y"].reshape(-1, 2, 5)]
        return {"boxes": [each[:, :4] for each in rows], "scores": [each[:, 4] for each in rows]}

    a, b = (parse(f"g (float[N,10] x) => (y) {{ y = {op}(x) }}") for op in ("Identity", "Abs"))
    data = np.float32([[0, 0, 5, 5, 1, 6, 6, 9, 9, -1], [0, 0, 5, 5, 1, 6, 6, 9, 9, 1]])
    with pytest.raises(OptionError, match=r"'boxes' suits no output.*postprocess"):
        compare(a, b, inputs=data, require=REQUIRE)
    result = compare(a, b, inputs=data, require=REQUIRE, postprocess=ragged)
    assert result.boxes[["kept", "lost", "new"]].to_numpy().tolist() == [[1, 0, 1], [2, 0, 0]]
    with pytest.raises(OptionError, match="corners"):
        compare(listed(0), listed(0), inputs=FOUND | {"b": [[5, 5, 2, 2]] * 3}, require=REQUIRE)


def test_as_many_boxes_as_possible_are_paired():
    def found(*lefts):
        boxes = np.array([[left, 0, left + 10, 10] for left in lefts], float)
        return detection.Detections(boxes, np.ones(len(lefts)), np.zeros(len(lefts)))

    assert detection.counts(found(0, 3), found(1, -3)) == (2, 0, 0)
    assert detection.counts(found(0, 0), found(0)) == (1, 1, 0)


def test_queries_without_a_class_for_nothing_are_scored_by_sigmoid():
    logits = np.random.default_rng(0).normal(-5, 1, (1, 30, 4))
    logits[0, 3, -1] = 2
    outputs = {"logits": logits, "boxes": np.full((1, 30, 4), 0.2)}
    assert detection.recognize(outputs).read(outputs, 0.5)[0].labels.tolist() == [3]
