"""A weight as the real numbers that it stands for, and in the order of another weight's elements."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import permutations

import ml_dtypes
import numpy as np
from onnx import helper

from onnxlab.alignment.nameless_graph import Tensor
from onnxlab.graph import Model
from onnxlab.graph.ops import packing
from onnxlab.graph.ops.quantization import Quantization, quantization
from onnxlab.graph.storage import weights

_CONVERTER_LEAST, _CONVERTER_MOST = 1e-7, 1e4  # to which the usual float16 converters clamp magnitudes
_MOST_ELEMENTS = 1 << 28  # of a weight that is rearranged, since that needs all of it in memory
_MOST_AXES = 5
_SAMPLE = 4096  # elements, by which an arrangement is chosen
_CHANNEL_BLOCKS = (16, 8, 4)  # ONNX Runtime takes the width of the processor's vectors.


@dataclass(frozen=True)
class Numbers:
    """A weight's stored elements, on disk or in memory, and how they stand for real numbers."""

    source: weights.Weight | np.ndarray
    shape: tuple[int, ...]
    dtype: np.dtype
    coding: Quantization | None = None
    how: str = ""  # what was done to bring it into this shape, such as "transposed"
    is_blocked: bool = False  # whether ONNX Runtime has reordered its channels

    @classmethod
    def of(cls, model: Model, tensor: Tensor) -> "Numbers":
        assert tensor.weight is not None
        consumers = [vertex.node for vertex in tensor.consumers if vertex.node]
        for consumer in consumers:
            if tensor.size <= _MOST_ELEMENTS and (packed := packing.unpack(consumer, tensor.name)):
                return cls(
                    packed.integers, packed.integers.shape, packed.integers.dtype, packed.coding, "unpacked"
                )
        shape = tensor.shape or ()
        dtype = helper.tensor_dtype_to_np_dtype(weights.element_type(tensor.weight))
        coding = None
        if dtype.itemsize == 1 or "int" in dtype.name:
            coding = quantization(model, tensor.name, consumers[0].scope if consumers else tensor.scope)
        is_blocked = any("nchwc" in consumer.domain for consumer in consumers)
        return cls(
            tensor.weight, shape, dtype, coding if coding and coding.fits(shape) else None, "", is_blocked
        )

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype.name

    @property
    def squeezed(self) -> list[int]:
        return [size for size in self.shape if size != 1]

    @property
    def precision(self) -> tuple[bool, float]:
        """Lower for the coarser of two formats."""
        if self.is_float:
            return not self.coding, ml_dtypes.finfo(self.dtype).nmant
        return False, ml_dtypes.iinfo(self.dtype).max

    def chunks(self) -> Iterator[np.ndarray]:
        """The flattened, stored elements, `weights.CHUNK` at a time."""
        if not isinstance(self.source, np.ndarray):
            return weights.chunks(self.source)
        flat = self.source.reshape(-1)
        return (flat[start : start + weights.CHUNK] for start in range(0, flat.size, weights.CHUNK))

    def real(self, stored: np.ndarray, start: int) -> np.ndarray:
        if self.coding is None:
            return stored
        return self.coding.of_chunk(self.shape, start, stored.size).dequantize(stored, np.float64)

    def arranged_like(self, other: "Numbers") -> "Numbers | None":
        """The arrangement of these elements that is nearest to the other weight, if any has its shape."""
        if not 0 < math.prod(self.shape) <= _MOST_ELEMENTS or not (self.is_blocked or self._orders(other)):
            return None
        whole = self.source if isinstance(self.source, np.ndarray) else weights.to_array(self.source)
        if self.coding:
            whole = self.coding.dequantize(whole)
        options = [
            (whole.reshape(self.squeezed).transpose(order), "transposed") for order in self._orders(other)
        ]
        options += [(view, "unblocked") for view in _unblocked(whole, other.shape) if self.is_blocked]
        if not options:
            return None
        wanted = other.real(next(other.chunks())[:_SAMPLE], 0).astype(np.float64)
        with np.errstate(all="ignore"):
            errors = [
                np.nansum(np.abs(view.flat[:_SAMPLE].astype(np.float64) - wanted)) for view, _ in options
            ]
        best, how = options[int(np.argmin(errors))]
        how = ", ".join(filter(None, (self.how, how)))
        return replace(self, source=best, shape=best.shape, dtype=best.dtype, coding=None, how=how)

    def _orders(self, other: "Numbers") -> list[tuple[int, ...]]:
        """The other orders of this weight's axes that give the other's shape."""
        mine = self.squeezed
        orders = list(permutations(range(len(mine))))[1:] if len(mine) <= _MOST_AXES else []
        return [order for order in orders if [mine[axis] for axis in order] == other.squeezed]

    def faults(self, stored: np.ndarray, start: int, exact: np.ndarray) -> Counter[str]:
        """How many elements are not merely `exact` rounded to this format, and why."""
        stored, exact = stored.astype(np.float64), exact.astype(np.float64)
        real = self.real(stored, start)
        step = np.abs(self.real(stored + self._spacing(stored), start) - real)
        rounded = (np.abs(real - exact) <= step) | (real == exact) | (np.isnan(real) & np.isnan(exact))
        flushed = 0 if self.coding else np.count_nonzero((real == 0) & (exact != 0) & rounded)
        stored, real, exact = stored[~rounded], real[~rounded], exact[~rounded]
        broken = np.isfinite(exact) & ~np.isfinite(real)
        clamped = ~broken & (real * exact > 0) & self._at_limit(stored, np.abs(exact) > np.abs(real))
        return Counter(
            {
                "made non-finite": int(broken.sum()),
                "flushed to zero": int(flushed),
                "clamped": int(clamped.sum()),
                "differ by more than rounding": int((~broken & ~clamped).sum()),
            }
        )

    def _spacing(self, stored: np.ndarray) -> np.ndarray | int:
        """How far the next value of this format is, at most."""
        if not self.is_float:
            return 1
        info = ml_dtypes.finfo(self.dtype)
        return np.maximum(np.abs(stored) * float(info.eps), float(info.smallest_subnormal))

    def _at_limit(self, stored: np.ndarray, shrunk: np.ndarray) -> np.ndarray:
        if not self.is_float:
            limits = ml_dtypes.iinfo(self.dtype)
            lowest = limits.min + 1 if limits.min < 0 else 0  # Symmetric quantizers leave the lowest unused.
            return shrunk & ((stored <= lowest) | (stored >= limits.max))
        top = np.isin(np.abs(stored), [float(ml_dtypes.finfo(self.dtype).max), _CONVERTER_MOST])
        return np.where(shrunk, top, np.abs(stored) < 2 * _CONVERTER_LEAST)


def _unblocked(stored: np.ndarray, wanted: tuple[int, ...]) -> Iterator[np.ndarray]:
    """What a Conv's weight or bias may have been before its channels were padded and put into blocks."""
    if stored.ndim != len(wanted) or any(
        size < least for size, least in zip(stored.shape, wanted, strict=True)
    ):
        return
    unpadded = tuple(slice(size) for size in wanted)
    if stored.ndim != 4:
        yield stored[unpadded]
        return
    outputs, inputs, height, width = stored.shape
    for block in _CHANNEL_BLOCKS:
        for inner in (block, 1):  # The input channels are in blocks too, unless there are few of them.
            if outputs % block == inputs % inner == 0:
                blocks = stored.reshape(outputs // block, inputs // inner, height, width, inner, block)
                yield blocks.transpose(0, 5, 1, 4, 2, 3).reshape(stored.shape)[unpadded]
