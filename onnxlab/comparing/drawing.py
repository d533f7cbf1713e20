"""The picture of a sample: what a detector or a segmenter made of its worst image."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from onnxlab.metrics import detection, elements
from onnxlab.metrics.detection import Detections
from onnxlab.metrics.scores import Score
from onnxlab.verdict.judging.criteria import Criteria
from onnxlab.verdict.records import Context, Sample, Trial
from onnxlab.verdict.tasks.scoring import Scorer, choices

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from onnxlab.views.answers import Box


def can_draw(sample: Sample) -> bool:
    answers = (each.answers for each in sample.readings.values())
    return not sample.steps and any(each.boxes or each.task == "segmenter" for each in answers)


def draw(criteria: Criteria, trial: Trial) -> "Figure":
    """The sample must be one that `can_draw` accepts."""
    from onnxlab.views.answers import boxes_figure, masks_figure

    sample = trial.sample
    scorer = Scorer(criteria, list(sample.readings), *trial.judged, Context(sample.rows))
    if counts := next(filter(None, (each.answers.boxes for each in sample.readings.values())), ()):
        row = max(range(len(counts)), key=lambda row: (-counts[row].f1, sum(counts[row])))
        (a, b), image = (scorer.detections or [])[row], _image(trial, row)
        size, scale = _canvas(image, np.concatenate([a.boxes, b.boxes]))
        in_a, in_b = detection.paired(a, b)
        boxes = list(_boxes(a, in_a, "lost", scale)), list(_boxes(b, in_b, "new", scale))
        return boxes_figure(image, size, *boxes, _title(sample, row, len(counts)))
    port, reading = max(
        (each for each in sample.readings.items() if each[1].answers.task == "segmenter"),
        key=lambda each: each[1].answers.wrong,
    )
    score = criteria.pair.options.metrics[next(iter(reading.answers.votes))]
    assert isinstance(score, Score)
    rows = scorer.rows(port, score)
    has_scores = score.about == "classes" and elements.kind(rows.a.dtype) == "float"
    shape = rows.a.shape[1 : -1 if has_scores else None]
    chosen = choices(rows, score)
    assert chosen
    first, second = chosen
    row = int((first != second).sum(axis=1).argmax())
    height, width = [size for size in shape if size > 1][-2:]
    # Of a volume, or of a mask for each of several objects, the worst plane is shown.
    planes_a, planes_b = (side[row].reshape(-1, height, width) for side in (first, second))
    plane = int((planes_a != planes_b).sum(axis=(1, 2)).argmax())
    return masks_figure(_image(trial, row), planes_a[plane], planes_b[plane], _title(sample, row, len(first)))


def _title(sample: Sample, row: int, rows: int) -> str:
    where = f"Sample {sample.number}" + (f", row {row}" if rows > 1 else "")
    return f"{where}: {sample.files[row * len(sample.files) // rows]}" if sample.files else where


def _image(trial: Trial, row: int) -> np.ndarray | None:
    """The first input that looks like an image, as RGB from 0 to 1. Stretching undoes most normalizations."""
    for value in trial.feed.a.values():
        if not isinstance(value, np.ndarray) or elements.kind(value.dtype) == "string" or not value.size:
            continue
        image = value[min(row, len(value) - 1)] if value.ndim == 4 else value
        if image.ndim != 3 or (value.ndim == 3 and 3 not in (image.shape[0], image.shape[2])):
            continue
        image = image.transpose(1, 2, 0) if image.shape[0] in (1, 3) else image
        if image.shape[2] in (1, 3):
            image = np.nan_to_num(image.astype(float), posinf=0, neginf=0)
            return ((image - image.min()) / (np.ptp(image) or 1)).repeat(3 // image.shape[2], axis=2)
    return None


def _canvas(image: np.ndarray | None, corners: np.ndarray) -> tuple[tuple[float, float], np.ndarray]:
    """Its height and width, and the factors that put corners into its pixels."""
    finite = corners[np.isfinite(corners).all(axis=1)]
    are_shares = not finite.size or np.median(finite[:, 2:]) <= 1.5
    if image is not None:
        height, width = image.shape[:2]
    else:
        width, height = (1, 1) if are_shares else finite[:, 2:].max(axis=0).clip(1)
    return (height, width), np.array([width, height] * 2 if are_shares else [1] * 4)


def _boxes(found: Detections, has_partner: np.ndarray, otherwise: str, scale: np.ndarray) -> Iterator["Box"]:
    from onnxlab.views.answers import Box

    for corners, score, label, is_kept in zip(*found, has_partner, strict=True):
        yield Box(
            np.nan_to_num(corners * scale).tolist(), f"{label}: {score:.2f}", "kept" if is_kept else otherwise
        )
