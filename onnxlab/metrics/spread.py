"""How much A's answers vary over the data, which tells what a constant answer would score.

Each row becomes a point, such that a metric's loss is about a squared distance. The best constant is then the
points' mean, and its loss is their variance. The points are projected onto a few random directions, which
roughly keeps their distances, so that a sample leaves only a few numbers behind.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from onnxlab.metrics.masks import masked

MOST_ROWS = 8  # of a sample
_DIRECTIONS = 32
_ROUNDING = 1e-14  # Less variance than this is float64's own.
_AS_GOOD = 4  # A loss within this factor of a constant's is no proof that B follows its inputs.


class Spread(NamedTuple):
    """The sums of some projected points, and of their squares."""

    rows: int
    total: Sequence[float]
    squares: float

    @classmethod
    def of(cls, points: np.ndarray) -> "Spread":
        signed = points * np.resize(_signs(), points.shape[1])
        padded = np.pad(signed, ((0, 0), (0, -points.shape[1] % _DIRECTIONS)))
        projected = padded.reshape(len(points), -1, _DIRECTIONS).sum(axis=1)
        return cls(len(points), array("d", projected.sum(axis=0)), float(np.square(projected).sum()))

    @classmethod
    def joined(cls, spreads: Iterable["Spread"]) -> "Spread":
        rows, total, squares = 0, np.zeros(_DIRECTIONS), 0.0
        for each in spreads:
            rows, total, squares = rows + each.rows, total + each.total, squares + each.squares
        return cls(rows, array("d", total), squares)

    @property
    def variance(self) -> float:
        if self.rows < 2:
            return 0.0
        return (self.squares - float(np.square(self.total).sum()) / self.rows) / (self.rows - 1)


class Geometry(NamedTuple):
    """How a metric makes points of rows, and what loss a figure of it stands for."""

    points: Callable[[np.ndarray], np.ndarray]
    loss: Callable[[float], float]
    figure: Callable[[float], float]  # the inverse of `loss`

    def of_a_constant(self, spread: Spread, figure_of_b: float) -> float | None:
        """About what a constant answer would score. None if B does clearly better, or no rows differ."""
        variance = spread.variance
        is_as_good = _ROUNDING < variance <= _AS_GOOD * self.loss(figure_of_b)
        return self.figure(variance) if is_as_good else None


@cache
def _signs() -> np.ndarray:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.int8), 1 << 16)


def _scaled(rows: np.ndarray) -> np.ndarray:
    """Flat, with a peak of 1, and without what the metrics leave out."""
    flat = np.nan_to_num(rows.reshape(len(rows), -1).astype(np.float64), posinf=0, neginf=0)
    if (masks := masked(flat)) is not None:
        flat[masks] = 0
    peaks = 255 if rows.dtype == np.uint8 else np.abs(flat).max(axis=1, keepdims=True)
    return flat / np.where(peaks, peaks, 1)


def _directions(rows: np.ndarray) -> np.ndarray:
    scaled = _scaled(rows)
    return scaled / (math.sqrt(2) * np.linalg.norm(scaled, axis=1, keepdims=True).clip(1))


def of_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Between near distributions, the divergence is twice the squared distance of their square roots."""
    positions = probabilities[0].size / probabilities.shape[-1]
    return np.sqrt(2 / positions * np.nan_to_num(probabilities)).reshape(len(probabilities), -1)


COSINE = Geometry(_directions, lambda cosine: 1 - cosine, lambda loss: 1 - loss)
PSNR = Geometry(
    lambda rows: _scaled(rows) / math.sqrt(rows[0].size),
    lambda decibels: 10 ** (-decibels / 10),
    lambda loss: -10 * math.log10(loss),
)
