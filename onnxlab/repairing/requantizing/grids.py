"""Quantization in NumPy: the integers that stand for an activation or a weight.

A weight is [groups, terms, channels] here. Only a grouped convolution has more than one group.
"""

from typing import NamedTuple

import numpy as np

HEADROOM = 1.1  # of a fixed range, for data that calibration has not seen
_DAMPING = 0.01  # of the mean square of a layer's inputs, which keeps their covariance invertible
_AT_ONCE = 64  # terms whose errors are handed on to the rest together
_SHRINKS = (1.0, 0.93, 0.86)  # of a block's range, which clips its largest values for finer steps


class Grid(NamedTuple):
    """The steps of a statically quantized activation."""

    scale: float
    zero_point: int
    dtype: np.dtype

    @classmethod
    def spanning(cls, low: float, high: float, like: "Grid | None" = None) -> "Grid":
        """With the type and the symmetry of another, or as DynamicQuantizeLinear chooses it."""
        dtype = like.dtype if like else np.dtype(np.uint8)
        ends, low, high = np.iinfo(dtype), min(low, 0), max(high, 0)
        if like and like.zero_point == 0 and ends.min < 0:
            return cls(max(-low, high) / ends.max or 1.0, 0, dtype)
        scale = (high - low) / (ends.max - ends.min) or 1.0
        return cls(scale, ends.min + round(-low / scale), dtype)

    def integers(self, values: np.ndarray) -> np.ndarray:
        ends = np.iinfo(self.dtype)
        return (np.rint(values / self.scale) + self.zero_point).clip(ends.min, ends.max).astype(self.dtype)

    def rounded(self, values: np.ndarray) -> np.ndarray:
        return (self.integers(values).astype(np.float32) - self.zero_point) * np.float32(self.scale)


class Coded(NamedTuple):
    """A quantized weight. `scale` and `zero_point` have a row for each block of terms, or one for all."""

    integers: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray
    block_size: int = 0

    def real(self) -> np.ndarray:
        return (self.integers.astype(np.float32) - self.spread(self.zero_point)) * self.spread(self.scale)

    def spread(self, parameter: np.ndarray) -> np.ndarray:
        parameter = parameter.astype(np.float32)
        if not self.block_size:
            return parameter
        return parameter.repeat(self.block_size, axis=1)[:, : self.integers.shape[1]]

    def columns(self, chosen: slice) -> "Coded":
        parts = (each[..., chosen] if each.shape[-1] > 1 else each for each in self[:3])
        return Coded(*parts, self.block_size)  # type: ignore[call-arg, arg-type]


def peaks(weight: np.ndarray, spares_pairs: bool) -> np.ndarray:
    """What must become 127 in each channel. uint8 × int8 saturates where two neighbours add up past that."""
    largest = np.abs(weight).max(axis=1, keepdims=True)
    if not spares_pairs or weight.shape[1] < 2:
        return largest
    paired = weight.shape[1] // 2 * 2
    return np.maximum(
        largest, np.abs(weight[:, 0:paired:2] + weight[:, 1:paired:2]).max(axis=1, keepdims=True)
    )


def in_bytes(weight: np.ndarray, peak: np.ndarray, dtype: np.dtype) -> Coded:
    """Symmetric, which the integer kernels need of a weight with a scale for each channel."""
    scale = np.where(peak > 0, peak / 127, 1).astype(np.float32)
    zero_point = np.full(scale.shape, 128 if dtype == np.uint8 else 0, dtype)
    return Coded((np.rint(weight / scale) + zero_point).astype(dtype), scale, zero_point)


def in_blocks(weight: np.ndarray, bits: int, size: int, is_symmetric: bool) -> Coded:
    """Each value goes to the nearest step, as MatMulNBits takes them."""
    blocks, levels = _blocks(weight, size), 2**bits
    low, high = np.minimum(blocks.min(axis=2), 0), np.maximum(blocks.max(axis=2), 0)
    # There is one more step below the middle than above it, which the largest magnitude gets.
    scale = np.where(-low > high, low, high) / (-levels / 2) if is_symmetric else (high - low) / (levels - 1)
    scale = np.where(scale == 0, 1, scale).astype(np.float32)
    zero_point = np.full(scale.shape, levels // 2) if is_symmetric else np.rint(-low / scale)
    coded = Coded(np.empty(weight.shape, np.uint8), scale, zero_point.astype(np.uint8), size)
    steps = np.rint(weight / coded.spread(scale)) + coded.spread(zero_point)
    return coded._replace(integers=steps.clip(0, levels - 1).astype(np.uint8))


def _blocks(weight: np.ndarray, size: int) -> np.ndarray:
    """As [groups, blocks, terms, channels]."""
    padded = np.pad(weight, [(0, 0), (0, -weight.shape[1] % size), (0, 0)])
    return padded.reshape(len(weight), -1, size, weight.shape[2])


class Feedback:
    """Rounds a matrix term by term, and lets the later terms make up for each error, as GPTQ does."""

    def __init__(self, rows: np.ndarray) -> None:
        """`rows` are the layer's inputs. The fewer they are, the less their correlations are trusted."""
        count, terms = rows.shape
        squares = np.square(rows).mean(axis=0)
        self._importance = squares + _DAMPING * (squares.mean() or 1)
        self._order = np.argsort(-squares)  # The terms that weigh most are rounded while there is most room.
        ordered, trust = rows[:, self._order], count / (count + terms / 2)
        covariance = (ordered.T @ ordered).astype(np.float64) * (trust / count)
        covariance[np.diag_indices(terms)] = self._importance[self._order]
        upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
        self._shares = (upper / np.diag(upper)).astype(np.float32)

    def _with_fitted_scales(self, weight: np.ndarray, nearest: Coded, bits: int) -> Coded:
        """Each block gets the scale that serves its important terms best, by least squares."""
        blocks = _blocks(weight, nearest.block_size)
        importance = _blocks(self._importance[None, :, None], nearest.block_size)[..., 0]
        zero_point = nearest.zero_point[:, :, None].astype(np.float32)
        best, most = nearest.scale, np.zeros_like(nearest.scale)
        for shrink in _SHRINKS:
            steps = np.rint(blocks / (shrink * nearest.scale[:, :, None]))
            steps = steps.clip(-zero_point, 2**bits - 1 - zero_point)
            along, length = (np.einsum("gbt,gbtc->gbc", importance, steps * each) for each in (blocks, steps))
            scale = along / np.where(length > 0, length, 1)
            best, most = np.where(scale * along > most, scale, best), np.maximum(scale * along, most)
        return nearest._replace(scale=best.astype(np.float32))

    def rounded(self, weight: np.ndarray, nearest: Coded, bits: int) -> Coded:
        nearest = self._with_fitted_scales(weight, nearest, bits)
        order, terms = self._order, weight.shape[1]
        scale, zero_point = (nearest.spread(each)[0, order] for each in (nearest.scale, nearest.zero_point))
        exact, integers = weight[0, order], np.empty(weight.shape, np.uint8)
        errors = np.empty_like(exact)
        for start in range(0, terms, _AT_ONCE):
            block = slice(start, start + _AT_ONCE)
            wanted = exact[block] + self._shares[:start, block].T @ errors[:start]
            for term, value in enumerate(wanted, start):
                value = value + self._shares[start:term, term] @ errors[start:term]
                steps = (np.rint(value / scale[term]) + zero_point[term]).clip(0, 2**bits - 1)
                integers[0, order[term]] = steps
                errors[term] = exact[term] - (steps - zero_point[term]) * scale[term]
        return nearest._replace(integers=integers)
