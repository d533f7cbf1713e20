"""The few elements that decide the test |a − b| ≤ atol + rtol·|a|, whatever the tolerances are.

Plot each element's error against its magnitude. The test asks whether all points lie under a rising line, and
only the corners of the upper convex hull can be the first to cross one. There are seldom more than a dozen.
"""

import numpy as np

from onnxlab.metrics.distance import CHUNK, as_float


class Frontier:
    """The corners of that hull for two arrays. Places where either is NaN or infinite are left out."""

    __slots__ = ("_corners",)

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        corners = np.empty((2, 0))
        with np.errstate(all="ignore"):
            for start in range(0, a.size, CHUNK):
                x, y = as_float(a[start : start + CHUNK], b[start : start + CHUNK])
                points = np.stack([np.abs(x), np.abs(x - y)])
                if not np.isfinite(points[1].max()):
                    points = points[:, np.isfinite(x) & np.isfinite(y)]
                corners = _rising_hull(np.concatenate([corners, points], axis=1) if start else points)
        self._corners = corners.tobytes()  # An array object would take more memory than its contents.

    def excess(self, atol: float, rtol: float) -> float:
        """The largest error as a multiple of what its element is allowed. Up to 1, the test is passed."""
        magnitudes, errors = np.frombuffer(self._corners).reshape(2, -1)
        with np.errstate(all="ignore"):
            ratios = errors / (atol + rtol * magnitudes)
        return float(ratios.max(initial=0, where=~np.isnan(ratios)))


def _rising_hull(points: np.ndarray) -> np.ndarray:
    """Of points (magnitude, error): the hull's corners, from the least magnitude to the largest error."""
    if not points.size:
        return points
    magnitudes, errors = points
    # Only a point that has a larger error than all points of less magnitude can be a corner.
    candidates = np.flatnonzero(magnitudes <= magnitudes[errors.argmax()])
    candidates = candidates[magnitudes[candidates].argsort()]
    peaks = np.maximum.accumulate(errors[candidates])
    steps = points[:, candidates[np.concatenate([[True], peaks[1:] > peaks[:-1]])]]
    # A point that lies on or under the chord between its neighbours is no corner.
    while steps.shape[1] > 2:
        run, rise = steps[:, 1:] - steps[:, :-1]
        slopes = rise / run
        if not (dents := slopes[:-1] <= slopes[1:]).any():
            break
        steps = steps[:, np.concatenate([[True], ~dents, [True]])]
    return steps
