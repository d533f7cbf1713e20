"""Figures for each row of a batch, such as whether both models choose the same class.

A NaN or an infinity that both sides have in the same place is no error, and no evidence either. So it is
left out, and so is a row that holds nothing else.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from onnxlab.errors import OptionError
from onnxlab.metrics import elements, spread
from onnxlab.metrics.masks import masked
from onnxlab.metrics.spread import Geometry

IGNORED_LABEL = -100  # torch's ignore index
DEFAULT_THRESHOLD = 0.5
_MOST_VOTES = 10  # of a sample. A constant answer can only do well with a common class.
_BEST_PSNR = 150.0  # decibels, beyond float32. An infinite figure for one row would hide all the others.
_TINY = 1e-30  # stands for a probability of zero


class Rows(NamedTuple):
    """One output of both models, with the batch's rows along the first axis, and classes along the last."""

    a: np.ndarray
    b: np.ndarray
    labels: np.ndarray | None
    threshold: float = DEFAULT_THRESHOLD
    padding: np.ndarray | None = None  # true at each position that holds no token
    names: np.ndarray | None = None  # of the classes, where they are not the columns' numbers

    @property
    def tokens(self) -> np.ndarray | bool:
        return True if self.padding is None else ~self.padding


Votes = tuple[tuple[Any, float], ...]  # the commonest answers, each with the total that it would earn


class Score(NamedTuple):
    """A built-in metric. `measure` gives a figure for each row that counts, or None if it does not suit."""

    measure: Callable[[Rows], np.ndarray | None]
    higher_is_better: bool = True
    is_share: bool = False  # of predictions
    needs_labels: bool = False
    bounds: tuple[float, float] = (0.0, 1.0)
    about: Literal["values", "classes", "score", "boxes"] = "values"  # what an output must hold
    votes: Callable[[Rows], Votes] | None = None
    guesses: int = 1  # how many classes an answer names
    geometry: Geometry | None = None  # in place of votes, where answers are not counted


def classes(output: np.ndarray) -> np.ndarray | None:
    """What each row predicts, at each of its positions. An output without floats is the class itself.

    Scores with a NaN among them predict the class -1.
    """
    if elements.kind(output.dtype) != "float":
        return _by_row(output)
    if not _holds_scores(output):
        return None
    scores = output.astype(np.float64, copy=False) if output.dtype.itemsize < 4 else output
    return _by_row(np.where(np.isnan(scores).any(axis=-1), -1, scores.argmax(axis=-1)))


def classes_of_both(rows: Rows) -> tuple[np.ndarray, np.ndarray] | None:
    """What each side predicts, among the scores that are not NaN on both."""
    a, b = _scores(rows)[:2] if _holds_scores(rows.a) else (rows.a, rows.b)
    in_a, in_b = classes(a), classes(b)
    if in_a is None or in_b is None:
        return None
    return _named(in_a, rows), _named(
        np.where(rows.tokens, in_b, in_a) if rows.padding is not None else in_b, rows
    )


def _named(chosen: np.ndarray, rows: Rows) -> np.ndarray:
    return chosen if rows.names is None else np.where(chosen < 0, -1, rows.names[chosen])


def check_labels(labels: np.ndarray, outputs: Iterable[np.ndarray]) -> None:
    """Refuse a label that no output could ever choose, since it would count as a wrong answer."""
    faulty, wanted = pd.isna(labels), "a class"
    if elements.kind(labels.dtype) != "string":
        numbers = labels.astype(np.float64)
        faulty = ~np.isfinite(numbers) | (numbers != np.round(numbers))
        # An output that is the class itself does not say which classes there are.
        counts = [_class_count(each) for each in outputs if each.size and _suits(each, labels)]
        if counts and math.isfinite(most := max(counts)):
            faulty |= ((numbers < 0) | (numbers >= most)) & (numbers != IGNORED_LABEL)
            wanted = f"a class from 0 to {most - 1}"
    if faulty.any():
        raise OptionError(
            f"The labels hold {labels[faulty].tolist()[0]!r}. Give {wanted} for each prediction, "
            f"or {IGNORED_LABEL} to leave it out of the accuracy."
        )


def _class_count(output: np.ndarray) -> float:
    return output.shape[-1] if _holds_scores(output) else math.inf


def _suits(output: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the labels are of the kind of an output's classes, and as many."""
    if (elements.kind(labels.dtype) == "string") != (elements.kind(output.dtype) == "string"):
        return False
    if elements.kind(output.dtype) != "float":
        return labels.size == output.size
    return _holds_scores(output) and labels.size * output.shape[-1] == output.size


def _holds_scores(output: np.ndarray) -> bool:
    return elements.kind(output.dtype) == "float" and output.ndim > 1 and output.shape[-1] > 1


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _row_means(figures: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each row's mean over the positions that count. A row without any is left out."""
    totals, sizes = _by_row(np.where(counts, figures, 0)).sum(axis=1), _by_row(counts).sum(axis=1)
    return totals[sizes > 0] / sizes[sizes > 0]


def _shared_nonfinite(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (np.isnan(a) & np.isnan(b)) | (np.isinf(a) & (a == b))


def _scores(rows: Rows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Both sides' scores, in which a shared NaN ranks last; and which positions hold a prediction."""
    a, b = rows.a.astype(np.float64), rows.b.astype(np.float64)
    lost = np.isnan(a) & np.isnan(b)
    a[lost] = b[lost] = -np.inf
    return a, b, np.asarray(((a != -np.inf) | (b != -np.inf)).any(axis=-1) & rows.tokens)


def _top1(rows: Rows) -> np.ndarray | None:
    if elements.kind(rows.a.dtype) != "float":
        return _row_means(rows.a == rows.b, np.broadcast_to(rows.tokens, rows.a.shape))
    if not _holds_scores(rows.a):
        return None
    a, b, counts = _scores(rows)
    has_nan = np.isnan(a).any(axis=-1) | np.isnan(b).any(axis=-1)
    return _row_means((a.argmax(axis=-1) == b.argmax(axis=-1)) & ~has_nan, counts)


def _top5(rows: Rows) -> np.ndarray | None:
    if not _holds_scores(rows.a):
        return None
    a, b, counts = _scores(rows)
    best = a.argmax(axis=-1)[..., None]
    chosen = np.take_along_axis(b, best, axis=-1)
    # Of equal scores the first wins, as in top1. Otherwise a constant output would agree with everything.
    ahead = (b > chosen) | ((b == chosen) & (np.arange(b.shape[-1]) < best))
    has_nan = np.isnan(a).any(axis=-1) | np.isnan(b).any(axis=-1)
    return _row_means((ahead.sum(axis=-1) < 5) & ~has_nan, counts)


def _kl(rows: Rows) -> np.ndarray | None:
    if not _holds_scores(rows.a):
        return None
    a, b = rows.a.astype(np.float64), rows.b.astype(np.float64)
    shared, lost = _shared_nonfinite(a, b), 0
    if _are_probabilities(a):
        a, b = np.log(a.clip(_TINY)), np.log(b.clip(_TINY))
        # B's need not sum to what A's do, and the softmax below would hide that.
        ratio = np.exp(b).sum(axis=-1, where=~shared) / np.exp(a).sum(axis=-1, where=~shared)
        lost = ratio - 1 - np.log(ratio)
    a[shared] = b[shared] = -np.inf
    log_p, log_q = _log_softmax(a), _log_softmax(b)
    terms = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q))
    return _row_means(terms.sum(axis=-1) + lost, np.asarray(~shared.all(axis=-1) & rows.tokens)).clip(0)


def _are_probabilities(scores: np.ndarray) -> bool:
    whole = scores[np.isfinite(scores).all(axis=-1)]
    return bool(whole.size and whole.min() >= 0 and np.allclose(whole.sum(axis=-1), 1, atol=1e-2))


def _distributions(scores: np.ndarray) -> np.ndarray:
    scores = scores.astype(np.float64)
    return spread.of_probabilities(scores if _are_probabilities(scores) else np.exp(_log_softmax(scores)))


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _likeness(rows: Rows, measure: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Each row's figure with its mask values or without them, whichever is lower.

    `measure` takes both sides with zeros for what is left out, and how many elements each row has left. A
    NaN or an infinity on one side only makes the figure NaN.
    """
    a, b = _by_row(rows.a).astype(np.float64), _by_row(rows.b).astype(np.float64)

    def over(kept: np.ndarray) -> np.ndarray:
        x, y = np.where(kept, a, 0), np.where(kept, b, 0)
        scales = np.maximum(np.abs(x), np.abs(y)).max(axis=1, keepdims=True)  # Squares could overflow.
        scales[scales == 0] = 1
        return measure(x / scales, y / scales, kept.sum(axis=1))

    kept = ~_shared_nonfinite(a, b)
    figures = over(kept)
    if (masks := masked(a)) is not None:
        figures = np.minimum(figures, over(kept & ~masks))
    return figures[kept.any(axis=1)]


def _cosine(rows: Rows) -> np.ndarray | None:
    def measure(a: np.ndarray, b: np.ndarray, _: np.ndarray) -> np.ndarray:
        norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
        cosines = np.where(norms == 0, 0, (a * b).sum(axis=1) / norms)
        return np.where((a == b).all(axis=1), 1, cosines.clip(-1, 1))

    suits = elements.kind(rows.a.dtype) == "float" and rows.a.size > len(rows.a)
    return _likeness(rows, measure) if suits else None


def _psnr(rows: Rows) -> np.ndarray | None:
    def decibels(peaks: np.ndarray | float, errors: np.ndarray) -> np.ndarray:
        ratios = np.where(errors == 0, _BEST_PSNR, 10 * np.log10(peaks**2 / errors))
        return ratios.clip(-_BEST_PSNR, _BEST_PSNR)

    def measure(a: np.ndarray, b: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return decibels(np.abs(a).max(axis=1), np.square(a - b).sum(axis=1) / sizes.clip(1))

    if rows.a.dtype == np.uint8:
        return decibels(255.0, _by_row(np.square(rows.a.astype(np.float64) - rows.b)).mean(axis=1))
    return _likeness(rows, measure) if elements.kind(rows.a.dtype) == "float" else None


def _accuracy(output: np.ndarray, rows: Rows) -> np.ndarray | None:
    if (labels := rows.labels) is None or not _suits(output, labels) or (chosen := classes(output)) is None:
        return None
    labels = labels.reshape(chosen.shape)
    return _row_means(_named(chosen, rows) == labels, labels.astype(object) != IGNORED_LABEL)


def _masks(rows: Rows) -> tuple[np.ndarray, np.ndarray] | None:
    """A single score for each of many positions makes two classes, on either side of the threshold."""
    if rows.a.size == len(rows.a):
        return None
    return _by_row(rows.a > rows.threshold).astype(int), _by_row(rows.b > rows.threshold).astype(int)


def _iou(rows: Rows) -> np.ndarray | None:
    """The mean over the classes that either side chooses somewhere in the row."""
    if (chosen := classes_of_both(rows) or _masks(rows)) is None:
        return None
    figures = []
    for in_a, in_b in zip(*chosen, strict=True):
        codes = np.unique(np.stack([in_a, in_b]), return_inverse=True)[1].reshape(2, -1)
        either = np.bincount(codes.ravel())
        both = np.bincount(codes[0][codes[0] == codes[1]], minlength=len(either))
        figures.append((both / (either - both)).mean())
    return np.array(figures)


def _decisions(rows: Rows) -> np.ndarray | None:
    if elements.kind(rows.a.dtype) != "float":
        return None
    a, b = rows.a.astype(np.float64), rows.b.astype(np.float64)
    agree = ((a > rows.threshold) == (b > rows.threshold)) & (np.isnan(a) == np.isnan(b))
    return _row_means(agree, ~(np.isnan(a) & np.isnan(b)))


def _votes(answers: np.ndarray, weights: np.ndarray) -> Votes:
    """Both have a row for each row of the batch."""
    distinct, codes = np.unique(answers, return_inverse=True)
    totals = np.bincount(codes.ravel(), np.broadcast_to(weights, answers.shape).ravel())
    commonest = np.argsort(-totals)[:_MOST_VOTES]
    return tuple(zip(distinct[commonest].tolist(), totals[commonest].tolist(), strict=True))


def _shares(counts: np.ndarray) -> np.ndarray:
    """The weight of each position in its row's mean."""
    return counts / counts.sum(axis=1, keepdims=True).clip(1)


def _class_votes(rows: Rows) -> Votes:
    if (chosen := classes(rows.a)) is None:
        return ()
    counts = chosen != -1 if _holds_scores(rows.a) else np.ones(chosen.shape, bool)
    return _votes(chosen, _shares(counts & rows.tokens))


def _iou_votes(rows: Rows) -> Votes:
    if (chosen := classes(rows.a)) is None:
        chosen = _by_row(rows.a > rows.threshold)
    return _votes(chosen, 1 / np.array([[len(np.unique(row)) * len(row)] for row in chosen]))


def _label_votes(rows: Rows) -> Votes:
    labels = np.reshape(rows.labels, (len(rows.a), -1))  # type: ignore[arg-type]
    return _votes(labels, _shares(labels.astype(object) != IGNORED_LABEL))


def _side_votes(rows: Rows) -> Votes:
    scores = _by_row(rows.a).astype(np.float64)
    return _votes(scores > rows.threshold, _shares(~np.isnan(scores)))


def _of_classes(measure: Callable[[Rows], np.ndarray | None], **traits: Any) -> Score:
    return Score(measure, about="classes", **{"is_share": True, **traits})


BUILT_IN = {
    "top1": _of_classes(_top1, votes=_class_votes),
    "top5": _of_classes(_top5, votes=_class_votes, guesses=5),
    "kl": _of_classes(
        _kl,
        is_share=False,
        higher_is_better=False,
        bounds=(0.0, math.inf),
        geometry=Geometry(_distributions, float, float),
    ),
    "cosine": Score(_cosine, bounds=(-1.0, 1.0), geometry=spread.COSINE),
    "psnr": Score(_psnr, bounds=(-_BEST_PSNR, _BEST_PSNR), geometry=spread.PSNR),
    "accuracy_a": _of_classes(lambda rows: _accuracy(rows.a, rows), needs_labels=True),
    "accuracy_b": _of_classes(lambda rows: _accuracy(rows.b, rows), needs_labels=True, votes=_label_votes),
    "iou": _of_classes(_iou, votes=_iou_votes),
    "decisions": Score(_decisions, is_share=True, about="score", votes=_side_votes),
    "boxes": Score(lambda _: None, is_share=True, about="boxes"),  # It reads several outputs together.
}
