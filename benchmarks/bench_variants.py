"""Several variants at once: the cost against a bare loop, the memory, and a real detector's boxes."""

import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from harness import Row, in_turns, run_script
from support import real_pairs

from onnxlab import compare, compare_all

SENTENCES, BATCH = 512, 8
FORMS = (*real_pairs.DYNAMIC_FORMS, "qdq")
REQUIRE = "top1 >= 0.95"

FOOTPRINT = """
import json, sys
sys.path.insert(0, sys.argv[1])
import bench_variants
print(json.dumps(bench_variants.footprint(int(sys.argv[2]))))
"""


def variants():
    return {form: real_pairs.distilbert(form) for form in FORMS}


def bare_loop(data):
    import onnxruntime

    for path in (real_pairs.distilbert(), *variants().values()):
        session = onnxruntime.InferenceSession(path)
        for feed in real_pairs.batches(data, BATCH):
            session.run(None, feed)


def overhead():
    data = real_pairs.tokens(real_pairs.sentences(SENTENCES))
    a, others = real_pairs.distilbert(), variants()
    bare, ours = in_turns(
        2,
        lambda: bare_loop(data),
        lambda: compare_all(a, others, inputs=data, batch_size=BATCH, require=REQUIRE),
    )
    measured = f"{ours:.0f} s, {ours / bare:.2f}× a bare loop"
    yield Row(f"Five forms of DistilBERT on {SENTENCES:,} sentences", measured, "1.25×", ours <= 1.25 * bare)


def footprint(count):
    """The peak bytes of this process and its worker. Two tokens a sample keep it short."""
    random, peak, done = np.random.default_rng(0), [0], threading.Event()
    ones = np.ones((1, 2), np.int64)
    stream = (
        {"input_ids": random.integers(1000, 9000, (1, 2)), "attention_mask": ones} for _ in range(count)
    )

    def watch():
        while not done.wait(0.2):
            with suppress(psutil.Error):
                family = [psutil.Process(), *psutil.Process().children()]
                peak[0] = max(peak[0], sum(each.memory_info().rss for each in family))

    (watcher := threading.Thread(target=watch)).start()
    compare_all(real_pairs.distilbert(), variants(), inputs=stream, require=REQUIRE)
    done.set()
    watcher.join()
    return peak[0]


def growth():
    few, many = (run_script(sys.executable, FOOTPRINT, Path(__file__).parent, n) for n in (100, 1000))
    measured = f"{few / 2**20:.0f} to {many / 2**20:.0f} MiB, {many / few:.2f}×"
    yield Row("Their peak memory from 100 to 1,000 samples", measured, "1.1×", many <= 1.1 * few)


def counted_apart(paths, images):
    """Kept, lost and new boxes for each image, by transformers' formulas and SciPy's assignment."""
    import onnxruntime
    import torch
    from scipy.optimize import linear_sum_assignment
    from transformers.image_transforms import center_to_corners_format
    from transformers.loss.loss_for_object_detection import box_iou

    def detections(session, image):
        logits, boxes = (
            torch.from_numpy(each[0]) for each in session.run(None, {"pixel_values": image[None]})
        )
        scores, labels = logits.softmax(-1)[:, :-1].max(-1)
        return center_to_corners_format(boxes)[scores > 0.5], labels[scores > 0.5]

    sessions = [onnxruntime.InferenceSession(path) for path in paths]
    for image in images:
        (boxes_a, labels_a), (boxes_b, labels_b) = (detections(each, image) for each in sessions)
        fits = ((box_iou(boxes_a, boxes_b)[0] >= 0.5) & (labels_a[:, None] == labels_b)).numpy()
        kept = int(fits[linear_sum_assignment(fits, maximize=True)].sum())
        yield [kept, len(boxes_a) - kept, len(boxes_b) - kept]


def detector():
    paths, images = (real_pairs.detr(), real_pairs.detr("int8")), real_pairs.images(24)
    counts = compare(*paths, inputs=images, batch_size=1, require="boxes >= 0.9").boxes[
        ["kept", "lost", "new"]
    ]
    same = sum(
        ours == theirs
        for ours, theirs in zip(counts.to_numpy().tolist(), counted_apart(paths, images), strict=True)
    )
    measured = "{} kept, {} lost, {} new".format(*counts.sum()) + f"; {same} of 24 images equal another count"
    yield Row("DETR against its int8 form", measured, "24", same == 24)


def run():
    for part in (detector, overhead, growth):
        yield from part()
