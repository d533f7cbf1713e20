"""Which elements of two values are apart by more than rounding.

A strict test settles most of them at once. For the rest, `Spread` collects how far each element moves in
runs whose rounding was perturbed, and that is its budget. A single layer, which is fed the reference's own
values, amplifies nothing from upstream, so `is_rounding` judges it without such runs.
"""

import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxlab.metrics import elements
from onnxlab.metrics.distance import failing, typical, widened

_SAMPLED = 4096  # elements, which are enough for a quantile
_LEAST_SLICE = 4  # elements; fewer say nothing about a scale
_MOST_COMPARED = 1 << 26  # numbers, when each row is held against each other


class FloatFormat(NamedTuple):
    """What is to be expected of values that went through one float type."""

    name: str
    eps: float
    rtol: float  # of the strict test
    noise: float  # how far one operator's rounding may move its result, relative to it
    tiny: float  # the smallest normal number, below which a value may lose all its digits

    @property
    def is_narrow(self) -> bool:
        return self.name not in ("float32", "float64")


@cache
def float_format(name: str) -> FloatFormat:
    info = ml_dtypes.finfo(np.dtype(getattr(ml_dtypes, name, name)))
    eps = float(info.eps)
    if info.bits <= 16:  # Such kernels add up in float32 and round once, where wider ones round every term.
        return FloatFormat(name, eps, 2e-2, 2 * eps, float(info.tiny))
    return FloatFormat(
        f"float{info.bits}", eps, 1e-4 if info.bits == 32 else 1e-9, 16 * eps, float(info.tiny)
    )


FLOAT16, FLOAT32 = float_format("float16"), float_format("float32")


def coarsest(names: Iterable[str]) -> FloatFormat:
    return max(map(float_format, ["float64", *names]), key=lambda each: each.eps)


def is_rounding(x: np.ndarray, y: np.ndarray, rel_l2: float, max_abs: float, eps: float = 0) -> bool:
    """Whether one layer's rounding explains these errors between two flat float arrays.

    `eps` is that of a narrower float type that the values went through.
    """
    eps = max(eps, *(float_format(row.dtype.name).eps for row in (x, y)))
    # A fused kernel rounds many times; in 16 bits, more than a few roundings would hide real faults.
    limit = 100 * eps if eps <= FLOAT32.eps else min(4 * eps, FLOAT16.rtol)
    if not rel_l2 <= limit:
        return False
    if max_abs >= 1 and _are_whole(x, eps) and _are_whole(y, eps):
        return False  # Positions and counts are exact, however large they are.
    # The norm alone would let one huge mask value, or a million good elements, excuse a bad one.
    slack = 100 * limit
    if max_abs <= 0.05 * slack * typical(x[:: x.size // 1000 | 1]):
        return True  # It is so far within the limit that the median of a few elements settles it.
    allowed = slack * typical(x)
    return max_abs <= allowed or not failing(x, y, allowed, slack).size


def _are_whole(values: np.ndarray, eps: float) -> bool:
    """Whether they are whole numbers by nature, and not only for lack of digits."""
    return bool((values == np.round(values)).all() and eps * float(np.abs(values).max()) < 0.25)


def own_scale(a: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The size of the small values among which each of these elements stands, but at most that of all.

    One output may hold a column of scores beside columns of pixels, and pixels must not excuse a score.
    """
    magnitudes = np.abs(a if a.dtype.kind in "fc" and a.dtype.itemsize > 2 else a.astype(np.float32))
    magnitudes = np.where(np.isfinite(magnitudes), magnitudes, 0)
    scale = np.full(places.size, min(low_decile(magnitudes), typical(_sampled(magnitudes)) or math.inf))
    for axis, indices in enumerate(np.unravel_index(places, a.shape) if a.ndim > 1 else ()):
        if 1 < a.shape[axis] <= a.size // _LEAST_SLICE:
            with np.errstate(over="ignore"):
                means = magnitudes.mean(tuple(other for other in range(a.ndim) if other != axis))[indices]
            scale = np.where(means > 0, np.minimum(scale, means), scale)
    return scale


def low_decile(values: np.ndarray) -> float:
    """Of those that are above zero; 0 if there are none."""
    positive = _sampled(values[values > 0])
    return float(np.partition(positive, positive.size // 10)[positive.size // 10]) if positive.size else 0.0


def _sampled(values: np.ndarray) -> np.ndarray:
    row = values.reshape(-1)
    return row if row.size <= _SAMPLED else row[_some_places(row.size)]


@lru_cache(16)
def _some_places(size: int) -> np.ndarray:
    """They are random, since a stride could fall in step with the columns."""
    return np.random.default_rng(0).integers(size, size=_SAMPLED)


class Spread:
    """The elements in which `b` fails the strict test against `a`, and how far perturbed runs move them.

    An element passes that test when |a − b| ≤ rtol·|a| + `slack`·(its own scale). `least_typical` keeps the
    scale from shrinking along with an unusual input.
    """

    def __init__(self, a: Any, b: Any, format: FloatFormat, slack: float, least_typical: float = 0) -> None:
        self._a, self._b, self._format = a, b, format
        (self._structure, x), (other, y) = elements.flatten(a), elements.flatten(b)
        self._is_float, self._is_aligned = elements.kind(x.dtype) == "float", self._structure == other
        self._first: Any = None  # the first perturbed run's value
        self._axis: int | None = None  # along which the perturbed runs differ in length
        self._rows_moved = 0
        self._usual = typical(_sampled(x)) if self._is_float else 0.0
        self._typical = max(self._usual, least_typical)
        # An output that is tiny throughout must not pass for that.
        underflow = min(format.tiny, format.rtol * self._typical)
        self._places = failing(x, y, underflow, format.rtol) if self._is_aligned else np.empty(0, int)
        self._jumps = np.zeros(self._places.size, bool)
        self.scale, self._reach = 0.0, 1.0
        if self._is_float and self._places.size:
            self._weigh(x, y, slack)

    def _weigh(self, x: np.ndarray, y: np.ndarray, slack: float) -> None:
        """Keep the elements whose error is beyond their scale too. Some others are watched with them."""
        watched = np.concatenate([self._places, _sampled(np.arange(x.size))])
        scale = own_scale(self._a if isinstance(self._a, np.ndarray) else x, watched)
        scale = scale * self._typical / self._usual if self._usual else scale + self._typical
        self.scale = float(np.median(scale))
        with np.errstate(all="ignore"):
            in_a, in_b = widened(x[self._places]), widened(y[self._places])
            error, strict = np.abs(in_a - in_b), self._format.rtol * np.abs(in_a) + slack * scale[: in_a.size]
            kept = ~(error <= strict) | np.isinf(error)
        self._error, self._strict = np.where(np.isfinite(error), error, math.inf)[kept], strict[kept]
        self._magnitude = np.abs(in_a[kept])
        both = np.concatenate([kept, np.ones(watched.size - kept.size, bool)])
        self._places, self._watched, self._scale = self._places[kept], watched[both], scale[both]
        self._low, self._high = np.full(both.sum(), math.inf), np.full(both.sum(), -math.inf)
        self._jumps = np.zeros(self._places.size, bool)
        self._was_finite = np.zeros(self._places.size, bool)
        self._was_not = np.zeros(self._places.size, bool)

    def add(self, value: Any) -> None:
        """Take in the value of one perturbed run."""
        if self._first is None:
            self._first = value
        (structure, row), (first_structure, first) = elements.flatten(value), elements.flatten(self._first)
        if structure != first_structure:
            self._axis = _differing_axis(value, self._first)
            self._rows_moved = max(self._rows_moved, self._unmatched_rows(self._first, value))
        if structure != self._structure or not self._places.size:
            return
        if not self._is_float:
            self._jumps |= (
                (row[self._places] != first[self._places]) if structure == first_structure else False
            )
            return
        moved = widened(row[self._watched])
        moved = moved.real + moved.imag
        is_finite = np.isfinite(moved)
        self._low = np.where(is_finite, np.minimum(self._low, moved), self._low)
        self._high = np.where(is_finite, np.maximum(self._high, moved), self._high)
        self._was_finite |= is_finite[: self._places.size]
        self._was_not |= ~is_finite[: self._places.size]
        self._jumps = self._was_finite & self._was_not

    def allow_tails(self) -> None:
        """Where flipped choices set the spread, B strays as far as any run, and its worst element further.

        The furthest of n normal draws lies √(2 ln n) deviations out, and a few dozen runs may span only two.
        """
        self._reach = max(math.sqrt(math.log(max(self._places.size, 1))), 1)

    def unexplained(self, may_jump: bool = True) -> int:
        """How many elements are beyond their budgets; 1 if that is only the shape.

        Unless they `may_jump`, no choice is excused, and no element that keeps less than half of its digits.
        """
        if (
            may_jump
            and self._rows_moved
            and 0 <= self._unmatched_rows(self._a, self._b) <= 2 * self._rows_moved
        ):
            return 0  # A near tie decides whether a row is there at all, and so where all later ones stand.
        if not self._is_aligned:
            return 1
        excused = self._jumps & may_jump
        if self._is_float and self._places.size:
            excused = excused | (self._ratios(may_jump) <= 1)
        return int(np.count_nonzero(~excused))

    def excess(self, may_jump: bool = True) -> float:
        """The largest error of a float as a multiple of its budget; 0 if all pass the strict test."""
        return float(self._ratios(may_jump).max()) if self._is_float and self._places.size else 0.0

    @property
    def slack(self) -> float:
        """The multiple of their own scale that nearly all elements which move at all have as their budget."""
        if not (self._is_float and self._places.size):
            return 0.0
        others = slice(self._places.size, None)
        with np.errstate(all="ignore"):
            ratios = (self._high - self._low)[others] / self._scale[others]
        return low_decile(ratios[np.isfinite(ratios)])

    @property
    def largest_budget(self) -> float:
        """Among the elements that needed one."""
        return float(self._budgets(True).max()) if self._is_float and self._places.size else 0.0

    def _budgets(self, may_jump: bool) -> np.ndarray:
        budgets = np.maximum(self._high - self._low, 0)[: self._places.size]
        if may_jump:
            return budgets * self._reach
        return np.fmin(budgets, math.sqrt(self._format.eps) * (self._magnitude + self._typical))

    def _ratios(self, may_jump: bool) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.nan_to_num(
                self._error / (self._strict + self._budgets(may_jump)), nan=math.inf, posinf=math.inf
            )

    def _unmatched_rows(self, a: Any, b: Any) -> int:
        """How many rows of either value the other lacks, in any order; −1 if they are not lists of rows."""
        axis = self._axis
        if axis is None or not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
            return -1
        if a.shape != b.shape and _differing_axis(a, b) != axis:
            return -1
        width = math.prod(size for other, size in enumerate(a.shape) if other != axis)
        x, y = (np.moveaxis(each, axis, 0).reshape(each.shape[axis], width) for each in (a, b))
        if x.size * len(y) > _MOST_COMPARED:
            return -1
        if self._is_float:
            x, y = widened(x), widened(y)
            columns = np.abs(x).sum(0) / max(len(x), 1)
            alike = np.abs(x[:, None] - y) <= self._format.rtol * (np.abs(x) + columns)[:, None]
        else:
            alike = x[:, None] == y
        pairs = alike.all(axis=2)
        lone = np.count_nonzero(~pairs.any(axis=0)) + np.count_nonzero(~pairs.any(axis=1))
        return max(int(lone), abs(len(x) - len(y)))


def _differing_axis(a: Any, b: Any) -> int | None:
    """The one axis along which two tensors differ in length."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or a.ndim != b.ndim:
        return None
    axes = [axis for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]]
    return axes[0] if len(axes) == 1 else None
