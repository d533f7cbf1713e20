"""Two tensors that stand for the same values, and how to turn one into the other."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from onnxlab.graph.ops.quantization import Quantization
from onnxlab.metrics import elements

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How B arranges the elements of one of A's tensors, for one sample's sizes.

    B's tensor becomes A's in four steps: reshape it to `view`, permute those axes by `order`, reshape that to
    `padded`, and drop the padding at the end of each axis.
    """

    shape_b: Shape
    view: Shape
    order: tuple[int, ...]
    padded: Shape
    shape_a: Shape

    @property
    def permutes(self) -> bool:
        return list(self.order) != sorted(self.order)

    @property
    def is_transposed(self) -> bool:
        """Whether a Transpose alone turns B's tensor into A's, for any sizes."""
        return self.view == self.shape_b and self._permuted == self.shape_a

    @property
    def is_blocked(self) -> bool:
        """Whether this is ONNX Runtime's NCHWc, which stores N×C×H×W as N×(C/c)×H×W×c."""
        if len(self.shape_b) != 4 or self.order != (0, 1, 3, 2) or self.padded != self.shape_b:
            return False
        return self.view != self.shape_b and self.view[2] == math.prod(self.shape_b[2:])

    def to_a(self, value: np.ndarray) -> np.ndarray:
        return value.reshape(self.view).transpose(self.order).reshape(self.padded)[self._real]

    def to_b(self, value: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.padded, value.dtype)
        padded[self._real] = value
        return padded.reshape(self._permuted).transpose(np.argsort(self.order)).reshape(self.shape_b)

    def positions_in_b(self, positions: np.ndarray) -> np.ndarray:
        """Where these elements of A's flattened tensor are in B's."""
        in_padded = np.ravel_multi_index(np.unravel_index(positions, self.shape_a), self.padded)
        permuted = np.unravel_index(in_padded, self._permuted)
        return np.ravel_multi_index([permuted[axis] for axis in np.argsort(self.order)], self.view)

    @property
    def _permuted(self) -> Shape:
        return tuple(self.view[axis] for axis in self.order)

    @property
    def _real(self) -> tuple[slice, ...]:
        return tuple(slice(size) for size in self.shape_a)


@dataclass(frozen=True, eq=False)
class TensorPair:
    """A tensor of A's main graph and the one that stands for it in B's. It is equal only to itself.

    A side that holds integers in place of real numbers has its quantization here.
    """

    name_a: str
    name_b: str
    found_by: Literal["structure", "values"] = "structure"
    layout: Layout | None = None
    quantization_a: Quantization | None = None
    quantization_b: Quantization | None = None
    saturates: bool = True  # whether a value that is too large for B's type is fed as the largest that fits

    @property
    def key(self) -> tuple[str, str, Layout | None]:
        """What tells one claim about two tensors from another."""
        return self.name_a, self.name_b, self.layout

    def comparable(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Both values as real numbers in A's layout. One with an unexpected shape is left as it is."""
        a, b = dequantized(a, self.quantization_a), dequantized(b, self.quantization_b)
        if self.layout and b.shape == self.layout.shape_b:
            b = self.layout.to_a(b)
        return a, b

    def for_b(self, a: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """A's value as B's consumers expect it."""
        value = dequantized(a, self.quantization_a)
        if self.layout:
            value = self.layout.to_b(value)
        if self.quantization_b:
            return quantized(value, self.quantization_b, dtype)
        if self.saturates and 0 < elements.float_bits(dtype) < elements.float_bits(value.dtype):
            largest = float(ml_dtypes.finfo(dtype).max)
            value = np.where(np.isinf(value), value, value.clip(-largest, largest))
        with np.errstate(over="ignore"):
            return value.astype(dtype, order="C", copy=False)

    def for_a(self, b: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """B's value as A's consumers expect it."""
        _, value = self.comparable(None, b)
        if self.quantization_a:
            return quantized(value, self.quantization_a, dtype)
        with np.errstate(over="ignore"):
            return value.astype(dtype, order="C", copy=False)


def dequantized(stored: Any, quantization: Quantization | None) -> Any:
    """The real numbers that a quantized tensor stands for. Any other value is returned as it is."""
    if quantization is None or stored is None or not quantization.fits(stored.shape):
        return stored
    return quantization.dequantize(stored)


def quantized(real: np.ndarray, quantization: Quantization, dtype: np.dtype) -> np.ndarray:
    """What QuantizeLinear makes of real numbers."""
    scale, zero_point = quantization.parameters(real.shape)
    with np.errstate(all="ignore"):
        steps = real.astype(np.float32) / scale
    if elements.kind(dtype) == "float":
        largest = float(ml_dtypes.finfo(dtype).max)
        return np.asarray(steps.clip(-largest, largest)).astype(dtype, order="C")
    least, end = elements.integer_limits(dtype)
    return np.asarray((np.rint(np.nan_to_num(steps)) + zero_point).clip(least, end - 1)).astype(
        dtype, order="C"
    )
