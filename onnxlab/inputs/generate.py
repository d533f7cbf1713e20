"""Generate the values of one input, so that the models accept them and their differences show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto

from onnxlab.inputs import constraints
from onnxlab.inputs.columns import Spread
from onnxlab.inputs.ports import dtype_of
from onnxlab.inputs.specs import InputSpec
from onnxlab.metrics import elements

_WORDS = ("onnx", "Model", "the", "a b", "", "naïve", "42", "1.5")
_SEQUENCE_LENGTH = 3
_MIRRORED = 4096  # leading elements; in a larger input, chance alone gives both signs often enough

_Drawn = tuple[np.ndarray, str]  # the values, and why they have their range


@dataclass(frozen=True)
class Draw:
    """The values of one input in one sample."""

    spec: InputSpec
    shape: tuple[int, ...]
    random: np.random.Generator
    signs: np.random.Generator  # the same stream for samples 0 and 1, for 2 and 3, and so on
    sample: int
    sizes: Mapping[str, int]  # of the dynamic dimensions, and of `LONGEST` and `CACHED`
    limits: tuple[float, float] | None  # the user's range
    fill: str
    positive: bool
    threshold: float  # a magnitude that some sample should pass; 0 for none

    def value(self, type_: TypeProto) -> tuple[Any, str]:
        form = type_.WhichOneof("value")
        if form == "optional_type":
            return self.value(type_.optional_type.elem_type)
        if form == "sequence_type":
            items = [self.value(type_.sequence_type.elem_type) for _ in range(_SEQUENCE_LENGTH)]
            return [item for item, _ in items], f"{len(items)} items, {items[0][1]}"
        if form == "map_type":
            textual = type_.map_type.key_type == TensorProto.STRING
            keys = constraints.vocabulary(*self.spec.sides[0], textual) or (_WORDS if textual else range(4))
            row, why = self._tensor(dtype_of(type_.map_type.value_type), (len(keys),))
            return dict(zip(keys, row.tolist(), strict=True)), why
        return self._tensor(dtype_of(type_), self.shape)

    def _tensor(self, dtype: np.dtype, shape: tuple[int, ...]) -> _Drawn:
        if elements.kind(dtype) == "string":
            words = np.array(self.spec.vocabulary or _WORDS, object)
            why = "the models' own labels" if self.spec.vocabulary else "assorted words"
            return np.array(words[self.random.integers(len(words), size=shape)], object), why
        array, why = self._numbers(dtype, shape)
        return (self.spec.rounded(array) if dtype == self.spec.dtypes[0] else array.astype(dtype)), why

    def _numbers(self, dtype: np.dtype, shape: tuple[int, ...]) -> _Drawn:
        role = self.spec.role if self.sample else self.spec.first_role
        if self.limits is not None:
            return self._within(*self.limits, dtype, shape), "given in ranges"
        if self.fill != "random":
            return np.full(shape, self.fill == "ones", dtype), f"fill={self.fill!r}"
        if dtype.kind == "b" and math.prod(shape) == 1 and role != "mask":
            return np.full(shape, self.sample % 2 == 0), "a condition: true and false in turn"
        if role == "mask":
            return self._mask(shape), "a mask: no row is all zero"
        if elements.kind(dtype) == "float":
            return self._floats(np.float64 if dtype == np.float64 else np.float32, shape)
        if role == "flags":
            flags = self.random.random(shape) < 0.5
            flags[..., :1] |= ~flags.any(axis=-1, keepdims=True)  # it may be a mask by another name
            return flags, "true or false: no row is all false"
        if role == "category":
            return np.asarray(self.random.choice(self.spec.vocabulary, shape)), "the models' own categories"
        if role == "position":
            return self._positions(shape), "positions: counting up, after what is cached"
        if role == "integer" and self.spec.spreads and shape:
            array, why = self._floats(np.float64, shape)
            return array.round().clip(*self.spec.extremes), why
        if role == "integer" and math.prod(shape) == 1 and self.sample < len(self.spec.compared_with):
            return np.full(shape, self.spec.compared_with[self.sample]), "what the model compares it with"
        low, high, why = integer_range(self.spec, self.sizes, self.positive)
        array = self._integers(low, high, shape)
        if role == "integer" and array.size > 1 and (known := self.spec.compared_with[: array.size // 2]):
            array.flat[self.random.choice(array.size, len(known), replace=False)] = known
            return array, "what the model compares it with, among other values"
        return array, why

    def _positions(self, shape: tuple[int, ...]) -> np.ndarray:
        positions = np.arange(shape[-1]) + self.sizes[constraints.CACHED]
        if self.spec.bounds:
            low, high, _ = integer_range(self.spec, self.sizes)
            positions = low + positions % (high - low)
        return np.broadcast_to(positions, shape).copy()

    def _within(self, low: float, high: float, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        if elements.kind(dtype) != "float":
            return self._integers(math.ceil(low), math.ceil(high), shape)
        top = np.nextafter(np.array(high, dtype), np.array(low, dtype))  # rounding must not reach `high`
        return np.asarray(np.minimum(self.random.uniform(low, high, shape).astype(dtype), top))

    def _floats(self, dtype: Any, shape: tuple[int, ...]) -> _Drawn:
        if self.positive:
            return np.asarray(0.1 + 0.9 * self.random.random(shape, dtype)), "positive: signed values failed"
        array: np.ndarray = np.asarray(self.random.standard_normal(shape, dtype))
        # Each element takes both signs over two samples, or a Relu could hide a fault from all of them.
        head = array.reshape(-1)[:_MIRRORED]
        head[:] = np.copysign(head, self.signs.standard_normal(head.size) * (-1) ** self.sample)
        if shape and (spreads := self.spec.spreads):
            # An input that has one column may come without an axis for it.
            columns = range(shape[-1]) if len(shape) > 1 or len(spreads) > 1 else [0]
            centre, width = np.reshape([spreads.get(n, Spread(0, 1)) for n in columns], (-1, 2)).T
            return centre + width * array, "normal, around what the model's scaler or trees expect"
        if self.spec.is_divisor:  # a speed near 0 makes hours of speech
            array += np.copysign(0.5, array)
            return array, "a divisor: normal, but at least 0.5 from zero"
        if self.sample % 3 == 2 and self.threshold:
            array *= 2 * self.threshold
            return array, f"normal, widened past {self.threshold:g}, a limit that only one model has"
        return array, "standard normal"

    def _integers(self, low: int, high: int, shape: tuple[int, ...]) -> np.ndarray:
        """Random integers that include the ends of their range, where mistakes gather."""
        array = np.asarray(self.random.integers(low, high, shape))
        # A tiny input has room for one end at most, and only in some samples.
        ends = [high - 1, low] if array.size > 3 else {0: [high - 1], 2: [low]}.get(self.sample, [])
        if array.size:
            array.flat[self.random.choice(array.size, len(ends), replace=False)] = ends
        return array

    def _mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Ones, then padding, as a tokeniser makes them. The first sample's first row has no padding."""
        if not shape or not math.prod(shape):
            return np.ones(shape, bool)
        lengths = self.random.integers((shape[-1] + 1) // 2, max(shape[-1], 2), (*shape[:-1], 1))
        if self.sample == 0:
            lengths.flat[0] = shape[-1]
        return np.arange(shape[-1]) < lengths


def integer_range(spec: InputSpec, sizes: Mapping[str, int], positive: bool = False) -> tuple[int, int, str]:
    """The integers to draw from: the least, one past the greatest, and why."""

    def end(bound: constraints.Bound) -> int:
        return (sizes.get(bound.high, 2) if isinstance(bound.high, str) else bound.high) + bound.extra

    if spec.bounds:
        tightest = min(spec.bounds, key=end)
        low, high, why = max(bound.low for bound in spec.bounds), end(tightest), tightest.why
    elif positive:
        low, high, why = 0, 2, "0 or 1: larger or signed values failed"
    elif spec.dtypes[0].itemsize == 1:
        low, high, why = -128, 256, "the type's whole range"
    else:
        low, high, why = -100, 100, "nothing that reads it sets a limit"
    least, greatest = spec.extremes
    low, high = int(min(max(low, least), greatest)), int(min(high, greatest + 1))
    return low, max(high, low + 1), why
