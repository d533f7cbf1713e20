"""Tell a firm difference from rounding, by moving the inputs as little as rounding would."""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxlab.graph.ports import Port
from onnxlab.inputs.feeds import Feed
from onnxlab.metrics import elements
from onnxlab.verdict.records import Trial
from onnxlab.verdict.referee import precision
from onnxlab.verdict.search.input_space import InputSpace

_NUDGE = 8  # roundings by which the inputs are moved
_CLEAR = 8  # times as far as a nudge moves A, from which a difference is more than rounding
_NORMALISING = ("Norm", "ReduceMean")


class Nudging:
    """Runs a sample again with its float inputs moved by a few roundings, to see how firm a difference is."""

    def __init__(self, trial: Trial, space: InputSpace, run: Callable[[Feed], Trial]) -> None:
        self._trial, self._space, self._run = trial, space, run
        self._trials: dict[tuple[float, bool], list[Trial]] = {}

    def breaks_a(self, port: Port) -> bool:
        """Whether A itself is a rounding away from failing, from another shape, or from NaN."""
        structure, row = elements.flatten(self._trial.a.get(port.a or ""))
        for nudged in self._nudged(port, is_absolute=False):
            other, moved = elements.flatten(nudged.a.get(port.a or ""))
            if other != structure or (
                elements.kind(row.dtype) == "float" and (np.isfinite(row) != np.isfinite(moved)).any()
            ):
                return True
        return False

    def withstands(self, port: Port, atol: float, rtol: float) -> bool:
        """Whether some element differs after every nudge, and by far more than the nudges move A."""
        name_a, name_b = port.a or "", port.b or ""
        structure, a = elements.flatten(self._trial.a[name_a])
        b = elements.flatten(self._trial.b[name_b])[1]
        differs, gap = failing(a, b, atol, rtol), _distance(a, b)
        firm = differs.copy()
        # A normalisation of nearly equal values blows up the rounding of any bias that was added to them.
        # Only a nudge that does not shrink along with the inputs shows that.
        nodes = (node for model in self._space.models for scope in model.scopes for node in scope.nodes)
        normalises = any(part in node.op for node in nodes for part in _NORMALISING)
        for nudged in self._nudged(port, is_absolute=normalises):
            (form_a, x), (form_b, y) = (
                elements.flatten(nudged.a.get(name_a)),
                elements.flatten(nudged.b.get(name_b)),
            )
            if form_a != structure:
                return False
            if form_b == structure:
                firm &= failing(x, y, atol, rtol)
            moves = failing(a, x, gap / _CLEAR, 0)
            if normalises and np.count_nonzero(moves & differs) > 0.75 * np.count_nonzero(differs):
                return False  # The few elements that stay put do so by chance.
            firm &= ~moves
        return bool(firm.any())

    def _nudged(self, port: Port, is_absolute: bool) -> list[Trial]:
        bits = self._trial.sample.readings[port].gap.bits
        size = _NUDGE * precision.epsilon(self._space.pair.precisions[port], bits)
        if (size, is_absolute) not in self._trials:
            ways = [(1, 1), (-1, -1), (-1, 1), (-1, 1)] if self._space.ports("float") else []
            feeds = (
                self._feed(number, size, way, is_absolute and way[0] != way[1])
                for number, way in enumerate(ways)
            )
            self._trials[size, is_absolute] = [self._run(feed) for feed in feeds]
        return self._trials[size, is_absolute]

    def _feed(self, number: int, size: float, signs: tuple[int, int], is_absolute: bool) -> Feed:
        feed, random = self._trial.feed, np.random.default_rng(number)

        def moved(port: Port, value: Any) -> Any:
            if isinstance(value, list):
                return [moved(port, item) for item in value]
            if not isinstance(value, np.ndarray) or value.dtype.kind == "c":
                return value
            spec, wide = self._space.feeds.specs[port], value.astype(np.float64)
            steps = size * random.uniform(0.5, 1, value.shape) * random.choice(signs, value.shape)
            shifts = size * random.uniform(0, 4, value.shape) * self._space.magnitude(port) * is_absolute
            with np.errstate(all="ignore"):
                result = wide * (1 + steps) + shifts
                return spec.rounded(np.where(np.isfinite(wide), result.clip(*spec.extremes), wide))

        values = feed.values()
        values |= {port: moved(port, values[port]) for port in self._space.ports("float")}
        return self._space.feeds.assemble(values, feed.why, feed.sizes)


def failing(a: np.ndarray, b: np.ndarray, atol: float | np.ndarray, rtol: float) -> np.ndarray:
    """Which elements of two flat arrays differ by more than the tolerances allow."""
    if elements.kind(a.dtype) != "float":
        return np.asarray(a != b)
    a, b = _wide(a), _wide(b)
    with np.errstate(all="ignore"):
        is_close = (np.abs(a - b) <= atol + rtol * np.abs(a)) & np.isfinite(a) & np.isfinite(b)
    return ~(is_close | (a == b) | (np.isnan(a) & np.isnan(b)))


def _distance(a: np.ndarray, b: np.ndarray) -> np.ndarray | float:
    with np.errstate(all="ignore"):
        return np.abs(_wide(a) - _wide(b)) if elements.kind(a.dtype) == "float" else 0.0


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
