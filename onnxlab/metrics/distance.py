"""How far apart two tensors are. Sums are kept in float64, a chunk at a time, so memory stays bounded."""

import math

import numpy as np

from onnxlab.metrics.elements import kind
from onnxlab.metrics.masks import LEAST_MASK

CHUNK = 1 << 16  # elements; small enough for the temporaries to stay in the processor's cache


class Distance:
    """The running distance of `b` from the reference `a`.

    The same NaN or infinity at the same position is agreement. Any other non-finite element is counted in
    `unmatched`, and makes the errors infinite.
    """

    def __init__(self) -> None:
        self.size = self.nonfinite_a = self.nonfinite_b = self.unmatched = 0
        self._max_abs = self._max_rel = 0.0
        # Norms and a cosine, because sums of squares and a dot product overflow on large float64 values.
        self.norm_a = self.norm_b = self._norm_error = self._cosine = 0.0

    def add(self, a: np.ndarray, b: np.ndarray) -> "Distance":
        """Take in two numeric arrays with the same number of elements."""
        a, b = a.reshape(-1), b.reshape(-1)
        with np.errstate(all="ignore"):
            for start in range(0, a.size, CHUNK):
                self._add(a[start : start + CHUNK], b[start : start + CHUNK])
        return self

    def _add(self, a: np.ndarray, b: np.ndarray) -> None:
        self.size += a.size
        x, y = as_float(a, b)
        error = _integer_gap(a, b) if a.dtype.kind in "iu" and a.dtype == b.dtype else np.abs(x - y)
        if not math.isfinite(error.max()):
            finite_x, finite_y = np.isfinite(x), np.isfinite(y)
            both = finite_x & finite_y
            self.nonfinite_a += int(np.count_nonzero(~finite_x))
            self.nonfinite_b += int(np.count_nonzero(~finite_y))
            self.unmatched += int(np.count_nonzero(~(both | (x == y) | (np.isnan(x) & np.isnan(y)))))
            x, y, error = x[both], y[both], error[both]
        if largest := float(error.max(initial=0)):
            self._max_abs = max(self._max_abs, largest)
            self._max_rel = max(self._max_rel, float((error / np.abs(x)).max(initial=0, where=x != 0)))
            self._norm_error = math.hypot(self._norm_error, _norm(error))
        norm_x, norm_y = _norm(x), _norm(y)
        norm_a, norm_b = math.hypot(self.norm_a, norm_x), math.hypot(self.norm_b, norm_y)
        if norm_a and norm_b:
            self._cosine *= (self.norm_a / norm_a) * (self.norm_b / norm_b)
            self._cosine += _dot(x / norm_a, y / norm_b)
        self.norm_a, self.norm_b = norm_a, norm_b

    @property
    def max_abs(self) -> float:
        return math.inf if self.unmatched else self._max_abs

    @property
    def max_rel(self) -> float:
        """The largest error relative to its own reference element, among those that are not zero."""
        return math.inf if self.unmatched else self._max_rel

    @property
    def rel_l2(self) -> float:
        """‖a − b‖ / ‖a‖."""
        if self.unmatched or (self._norm_error and not self.norm_a):
            return math.inf
        return self._norm_error / self.norm_a if self._norm_error else 0.0

    @property
    def cosine(self) -> float:
        """1 for equal tensors; NaN when it is undefined, because only one side is zero or non-finite."""
        if not self.max_abs:
            return 1.0
        if self.unmatched or not (self.norm_a and self.norm_b):
            return math.nan
        return min(1.0, max(-1.0, self._cosine))


def as_float(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both arrays in float64. Complex numbers count as their two parts."""
    if "c" in (a.dtype.kind, b.dtype.kind):
        return a.astype(np.complex128).view(np.float64), b.astype(np.complex128).view(np.float64)
    return a.astype(np.float64), b.astype(np.float64)


def _integer_gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Exact even where float64 cannot tell two large integers apart."""
    return (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(np.float64)


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    return float(np.einsum("i,i->", x, y))  # BLAS would start threads, which cost more than they save here


def _norm(x: np.ndarray) -> float:
    squares = _dot(x, x)
    if 1e-280 < squares < math.inf:
        return math.sqrt(squares)
    scale = float(np.abs(x).max(initial=0))
    return scale * math.sqrt(_dot(x / scale, x / scale)) if 0 < scale < math.inf else scale


def typical(a: np.ndarray) -> float:
    """The median of the finite, non-zero magnitudes; 0 when there are none. Mask values are left out."""
    magnitudes = np.abs(a if a.dtype.kind in "fc" and a.dtype.itemsize > 2 else a.astype(np.float32))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not magnitudes.size:
        return 0.0
    middle = [(magnitudes.size - 1) // 2, magnitudes.size // 2]
    magnitudes.partition(middle)
    # A causal mask fills half of a tensor: one huge value, with nothing between it and the real ones.
    if (mask := magnitudes[middle[1]]) > LEAST_MASK:
        real = magnitudes[magnitudes < 0.99 * mask]
        if real.size and real.max() < mask / 100:
            return typical(real)
    return sum(float(magnitude) / 2 for magnitude in magnitudes[middle])  # their sum could overflow


def failing(a: np.ndarray, b: np.ndarray, atol: float, rtol: float) -> np.ndarray:
    """The places at which two flat arrays fail the element test, |a − b| ≤ atol + rtol·|a|.

    NaN and infinity must coincide, and what is no float must be equal.
    """
    if kind(a.dtype) != "float":
        return np.flatnonzero(a != b)
    found = [np.empty(0, np.intp)]
    with np.errstate(all="ignore"):
        for start in range(0, a.size, CHUNK):
            x, y = widened(a[start : start + CHUNK]), widened(b[start : start + CHUNK])
            close = (np.abs(x - y) <= atol + rtol * np.abs(x)) & np.isfinite(x) & np.isfinite(y)
            found.append(start + np.flatnonzero(~(close | (x == y) | (np.isnan(x) & np.isnan(y)))))
    return np.concatenate(found)


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
