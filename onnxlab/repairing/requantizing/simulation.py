"""One quantized layer in NumPy, so that a recipe can be tried on it in milliseconds."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxlab.blame.quantization.saturation import saturation_error
from onnxlab.repairing.requantizing import grids
from onnxlab.repairing.requantizing.calibration import Observer
from onnxlab.repairing.requantizing.forms import Blocked, Form, grid_of
from onnxlab.repairing.requantizing.grids import Coded, Feedback, Grid

_ROWS, _CHANNELS = 256, 96  # that an error is measured on


@dataclass(frozen=True)
class Recipe:
    """How to quantize a layer. With all of these at their defaults, it stays as it is in B."""

    how: tuple[str, ...] = ()  # the moves that led here
    is_fresh: bool = False  # whether the weight is rounded again from A's
    per_channel: bool = False
    migration: float = 0  # how much of the data's outliers moves into the weight, from 0 to 1
    outliers: int = 0  # how many terms stay in floats
    keeps_result: bool = False  # whether the result stays in floats
    corrects_bias: bool = False
    feeds_back: bool = False  # whether each term's rounding makes up for the earlier ones'
    block_size: int = 0
    bits: int = 8

    @property
    def has_factor(self) -> bool:
        return bool(self.migration or self.outliers)


class Simulation:
    """`exact` is A's weight, and `seen` what it is applied to. `grid` may replace that of B's data."""

    def __init__(
        self, form: Form, exact: np.ndarray, seen: Observer, grid: Grid | None, is_real: bool
    ) -> None:
        self.is_real = is_real  # whether that is the user's data
        self.form, self._exact, self._seen, self._grid = form, exact, seen, grid or form.grid
        self._in_b = form.weight()
        if self._in_b.integers.shape != exact.shape or (form.data and not form.grid):
            raise LookupError
        self._some = slice(None, None, -(-exact.shape[2] // _CHANNELS))
        # B's weight may have absorbed a factor that A applies elsewhere, and is then no rounding of A's.
        in_b = self._in_b.columns(self._some)
        gaps, steps = in_b.real() - exact[..., self._some], np.abs(in_b.spread(in_b.scale))
        if not np.square(gaps / steps).mean() < 1:
            raise LookupError
        data = Grid.spanning(0, 0) if form.is_dynamic else self._grid
        is_depthwise = len(exact) > 1 and exact.shape[2] == 1
        self.may_saturate = (
            bool(data and data.dtype == np.uint8) and in_b.integers.dtype == np.int8 and not is_depthwise
        )
        bits = form.bits if isinstance(form, Blocked) else 8
        self.as_in_b = Recipe(per_channel=self._in_b.scale.size > 1, block_size=in_b.block_size, bits=bits)

    @property
    def terms(self) -> int:
        return self._exact.shape[1]

    def error(self, recipe: Recipe) -> float:
        """The layer's squared relative error. Saturation counts whatever this processor does."""
        rows, weight = self._rows[:, : self._judging], self.weight(recipe, self._some)
        wanted, data = rows @ self._exact[..., self._some], rows * self.factor(recipe)
        grid = self.grid(recipe)
        errors = (grid.rounded(data) if grid else data) @ weight.real() - wanted
        terms = self.outliers(recipe)
        errors += rows[..., terms] @ self._exact[:, terms, self._some]
        if grid and self.may_saturate and not recipe.is_fresh:
            lost = np.stack(list(map(saturation_error, grid.integers(data), weight.integers)))
            errors = errors + lost * (grid.scale * weight.scale)
        if recipe.corrects_bias:
            errors -= errors.mean(axis=1, keepdims=True)
        result = self._result_grid if not recipe.keeps_result else None
        rounding = result.scale**2 / 12 if result else 0
        return float((np.square(errors).mean() + rounding) / (np.square(wanted).mean() or 1))

    def weight(self, recipe: Recipe, channels: slice = slice(None)) -> Coded:
        if not recipe.is_fresh:
            return self._in_b.columns(channels)
        factor = self.factor(recipe)
        exact = self._exact[..., channels] / np.where(factor > 0, factor, np.inf)[:, None]
        if isinstance(self.form, Blocked):
            nearest = grids.in_blocks(exact, recipe.bits, recipe.block_size, self.form.is_symmetric)
            return self._feedback.rounded(exact, nearest, recipe.bits) if recipe.feeds_back else nearest
        peak = self._peaks(exact) if recipe.per_channel else self._peaks(self._exact).max(keepdims=True)
        return grids.in_bytes(exact, peak, self._in_b.integers.dtype)

    def factor(self, recipe: Recipe) -> np.ndarray:
        """What each term of the data is multiplied by, and the weight's divided by, as in SmoothQuant."""
        if not recipe.has_factor:
            return np.ones(1, np.float32)
        factor = np.ones(self._exact.shape[1], np.float32)
        if recipe.migration:
            data, weight = self._largest_of_terms
            factor[:] = weight ** (1 - recipe.migration) / data**recipe.migration
        factor[self.outliers(recipe)] = 0
        return factor

    def outliers(self, recipe: Recipe) -> np.ndarray:
        """The terms with the largest products."""
        if not recipe.outliers:
            return np.empty(0, np.int64)
        return np.sort(np.argsort(-np.multiply(*self._largest_of_terms))[: recipe.outliers]).astype(np.int64)

    def exact_rows(self, terms: np.ndarray) -> np.ndarray:
        return self._exact[0, terms]

    def grid(self, recipe: Recipe) -> Grid | None:
        """That of the data; None if it stays in floats."""
        if not (self.form.is_dynamic or (recipe.has_factor and self._grid)):
            return self._grid
        low, high = (ends * self.factor(recipe) for ends in (self._seen.low, self._seen.high))
        room = 1 if self.form.is_dynamic else grids.HEADROOM
        return Grid.spanning(room * float(low.min()), room * float(high.max()), self._grid)

    def drift(self, recipe: Recipe, weight: Coded) -> np.ndarray:
        """How far each channel's mean is off."""
        data, grid = self._rows * self.factor(recipe), self.grid(recipe)
        made = (grid.rounded(data) if grid else data).mean(axis=1, keepdims=True) @ weight.real()
        means = self._rows.mean(axis=1, keepdims=True) * (self.factor(recipe) > 0)
        return (made - means @ self._exact).reshape(-1)

    def added_bytes(self, recipe: Recipe) -> int:
        return self._size(recipe) - self._size(self.as_in_b)

    def _size(self, recipe: Recipe) -> int:
        groups, terms, channels = self._exact.shape
        scales = (
            groups * channels * math.ceil(terms / (recipe.block_size or terms)) if recipe.per_channel else 1
        )
        return (self._exact.size + scales) * recipe.bits // 8 + 4 * (
            scales + terms * recipe.has_factor + recipe.outliers * (channels + 2)
        )

    def _peaks(self, exact: np.ndarray) -> np.ndarray:
        """Which terms of a wide kernel are neighbours is up to the runtime, so any two must fit."""
        if self.may_saturate and self.form.is_conv and math.prod(self._seen.rows.shape[2:]) > 1:
            return 2 * grids.peaks(exact, False)
        return grids.peaks(exact, self.may_saturate)

    @cached_property
    def _rows(self) -> np.ndarray:
        """As [groups, rows, terms]."""
        rows, groups = self._seen.rows, len(self._exact)
        split = rows.reshape(len(rows), groups, rows.shape[1] // groups, -1)
        return split.transpose(1, 0, 3, 2).reshape(groups, len(rows), -1)

    @cached_property
    def _largest_of_terms(self) -> tuple[np.ndarray, np.ndarray]:
        """In the data and in the weight. Other data would overrun a term that has hardly been woken yet."""
        data, weight = np.maximum(self._seen.high, -self._seen.low), np.abs(self._exact[0]).max(axis=1)
        return np.maximum(data, np.median(data) or 1), np.maximum(weight, np.median(weight) / 10 or 1)

    @cached_property
    def _feedback(self) -> Feedback:
        return Feedback(self._rows[0, min(self._judging, self._rows.shape[1] - 1) :])

    @property
    def _judging(self) -> int:
        """How many of the rows an error is measured on. Rounding is fitted to the others."""
        return min(_ROWS, math.ceil(self._rows.shape[1] / 8)) if isinstance(self.form, Blocked) else _ROWS

    @cached_property
    def _result_grid(self) -> Grid | None:
        end = self.form.round_trip
        return grid_of(self.form.model, end.input(0)) if end else None
