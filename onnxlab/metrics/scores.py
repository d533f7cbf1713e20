"""Figures for each row of a batch, such as whether both models choose the same class, and their means."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxlab.metrics import elements

_Z = 1.959964  # standard deviations that hold 95% of a normal distribution
_BEST_PSNR = 150.0  # decibels, beyond float32. An infinite figure for one row would hide all the others.
_TINY = 1e-30  # stands for a probability of zero


class Rows(NamedTuple):
    """One output of both models, with the rows of the batch along the first axis."""

    a: np.ndarray
    b: np.ndarray
    labels: np.ndarray | None


class Score(NamedTuple):
    """A built-in metric. `measure` gives a figure for each row, or None if it does not suit the output."""

    measure: Callable[[Rows], np.ndarray | None]
    higher_is_better: bool = True
    is_share: bool = False  # of predictions, from 0 to 1
    needs_labels: bool = False


class Tally(NamedTuple):
    """Running sums over rows. Adding two gives the tally of both."""

    rows: int
    total: float
    squares: float
    least: float
    greatest: float

    @classmethod
    def of(cls, figures: np.ndarray) -> "Tally":
        with np.errstate(all="ignore"):
            sums = figures.sum(), np.square(figures).sum(), figures.min(), figures.max()
        return cls(figures.size, *map(float, sums))

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            self.rows + other.rows,
            self.total + other.total,
            self.squares + other.squares,
            min(self.least, other.least),
            max(self.greatest, other.greatest),
        )

    @property
    def mean(self) -> float:
        return self.total / self.rows

    def interval(self, is_share: bool) -> tuple[float, float]:
        """A 95% interval for the mean. For a share it is Wilson's, which stays honest near 0 and 1."""
        mean, rows = self.mean, self.rows
        if is_share:
            weight = _Z**2 / rows
            centre = (mean + weight / 2) / (1 + weight)
            margin = math.sqrt(weight * max(mean * (1 - mean), 0) + weight**2 / 4) / (1 + weight)
            return max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin))
        if rows < 2:
            return math.nan, math.nan
        variance = max(self.squares - self.total * mean, 0) / (rows - 1)
        margin = _Z * math.sqrt(variance / rows)
        return mean - margin, mean + margin


def classes(output: np.ndarray) -> np.ndarray | None:
    """What each row predicts, at each of its positions. An output without floats is the class itself."""
    if elements.kind(output.dtype) != "float":
        return _by_row(output)
    if not _holds_scores(output):
        return None
    scores = output.astype(np.float64, copy=False) if output.dtype.itemsize < 4 else output
    return _by_row(np.where(np.isnan(scores).any(axis=-1), -1, scores.argmax(axis=-1)))


def _holds_scores(output: np.ndarray) -> bool:
    return elements.kind(output.dtype) == "float" and output.ndim > 1 and output.shape[-1] > 1


def _by_row(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1)


def _top1(rows: Rows) -> np.ndarray | None:
    in_a, in_b = classes(rows.a), classes(rows.b)
    return None if in_a is None else (in_a == in_b).mean(axis=1)


def _top5(rows: Rows) -> np.ndarray | None:
    if not _holds_scores(rows.a):
        return None
    a, b = rows.a.astype(np.float64), rows.b.astype(np.float64)
    best = a.argmax(axis=-1)[..., None]
    chosen = np.take_along_axis(b, best, axis=-1)
    # Of equal scores the first wins, as in top1. Otherwise a constant output would agree with everything.
    ahead = (b > chosen) | ((b == chosen) & (np.arange(b.shape[-1]) < best))
    return _by_row((ahead.sum(axis=-1) < 5) & ~np.isnan(chosen[..., 0])).mean(axis=1)


def _kl(rows: Rows) -> np.ndarray | None:
    if not _holds_scores(rows.a):
        return None
    a, b = rows.a.astype(np.float64), rows.b.astype(np.float64)
    if a.min() >= 0 and np.allclose(a.sum(axis=-1), 1, atol=1e-2):  # They are probabilities already.
        a, b = np.log(a.clip(_TINY)), np.log(b.clip(_TINY))
    log_p, log_q = _log_softmax(a), _log_softmax(b)
    terms = np.where(np.isneginf(log_p), 0, np.exp(log_p) * (log_p - log_q))
    return _by_row(terms.sum(axis=-1)).mean(axis=1).clip(0)


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _cosine(rows: Rows) -> np.ndarray | None:
    if elements.kind(rows.a.dtype) != "float" or rows.a.size == len(rows.a):
        return None
    a, b = _by_row(rows.a).astype(np.float64), _by_row(rows.b).astype(np.float64)
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = np.where(norms == 0, 0, (a * b).sum(axis=1) / norms)
    return np.where((a == b).all(axis=1), 1, cosines.clip(-1, 1))


def _psnr(rows: Rows) -> np.ndarray | None:
    is_image = rows.a.dtype == np.uint8
    if elements.kind(rows.a.dtype) != "float" and not is_image:
        return None
    a, b = _by_row(rows.a).astype(np.float64), _by_row(rows.b).astype(np.float64)
    peaks, errors = 255.0 if is_image else np.abs(a).max(axis=1), np.square(a - b).mean(axis=1)
    return np.where(errors == 0, _BEST_PSNR, 10 * np.log10(peaks**2 / errors)).clip(-_BEST_PSNR, _BEST_PSNR)


def _accuracy(output: np.ndarray, labels: np.ndarray | None) -> np.ndarray | None:
    chosen = classes(output)
    if chosen is None or labels is None or labels.size != chosen.size:
        return None
    if (elements.kind(labels.dtype) == "string") != (elements.kind(chosen.dtype) == "string"):
        return None
    return (chosen == labels.reshape(chosen.shape)).mean(axis=1)


BUILT_IN = {
    "top1": Score(_top1, is_share=True),
    "top5": Score(_top5, is_share=True),
    "kl": Score(_kl, higher_is_better=False),
    "cosine": Score(_cosine),
    "psnr": Score(_psnr),
    "accuracy_a": Score(lambda rows: _accuracy(rows.a, rows.labels), is_share=True, needs_labels=True),
    "accuracy_b": Score(lambda rows: _accuracy(rows.b, rows.labels), is_share=True, needs_labels=True),
}
