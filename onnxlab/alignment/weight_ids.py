"""Number the stored values of two models, so that equal ones share a number. Read as little as that takes."""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import Message
from onnx import SparseTensorProto, TensorProto, helper

from onnxlab.graph.storage import weights
from onnxlab.graph.storage.weights import Weight

HEAD = 256  # elements of a `head`, and bytes of a beginning; retrained weights already differ there
_BYTES: dict[int, int] = {  # in an element, for the common types
    helper.np_dtype_to_tensor_dtype(dtype): dtype.itemsize
    for dtype in map(np.dtype, ("float16", "float32", "float64", "int8", "uint8", "int32", "int64", "bool"))
}


class _Beginning(NamedTuple):
    """What can be told of a weight without reading all of it, the same however it is stored."""

    element_type: int
    dims: tuple[int, ...]
    first_bytes: bytes


class Values:
    """Hands out numbers for weights and attributes, the same one for equal values.

    Equality is by bits, so -0.0 is not 0.0 and a NaN equals only itself. What is unread equals nothing,
    except that withheld weights are told apart by their type and shape alone.
    """

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = defaultdict(count(1).__next__)
        self._digests: dict[Hashable, int] = {}
        self._heads: dict[int, tuple[Weight, np.ndarray]] = {}  # by `id`, which the kept weight makes safe

    def number(self, key: Hashable) -> int:
        return self._numbers[key]

    def numbers(self, stored: Sequence[Weight]) -> list[int]:
        """A weight is read whole only when another one begins alike. An unread one gets a negative number."""
        beginnings = list(map(self._beginning, stored))
        counts, found = Counter(beginnings), []
        for index, (weight, beginning) in enumerate(zip(stored, beginnings, strict=True)):
            if beginning is None and weights.is_withheld(weight):
                found.append(-len(stored) - self.number(_outline(weight)))
            elif beginning is None:
                found.append(-1 - index)
            elif counts[beginning] == 1 or len(beginning.first_bytes) < HEAD:
                found.append(self.number(beginning))
            else:
                found.append(self.number(self.digest(weight)))
        return found

    def digest(self, weight: Weight) -> int:
        """A hash of a whole weight. One on disk is read only once, also if both models point to it."""
        if not (isinstance(weight, TensorProto) and weights.is_external(weight)):
            return weights.digest(weight)
        key = weights.place_of(weight), weight.data_type, tuple(weight.dims)
        if key not in self._digests:
            self._digests[key] = weights.digest(weight)
        return self._digests[key]

    def key(self, value: Any) -> Hashable:
        """What an attribute's value is compared by."""
        if isinstance(value, float):
            return "float", struct.pack("d", value)
        if isinstance(value, list):
            return tuple(map(self.key, value))
        if isinstance(value, TensorProto | SparseTensorProto):
            if weights.is_withheld(value):
                return _outline(value)
            kind = type(value).__name__
            return object() if weights.unread(value) else (kind, self.digest(value))
        return value.SerializeToString(deterministic=True) if isinstance(value, Message) else value

    def head(self, weight: Weight) -> np.ndarray:
        """The first values of a readable weight. They are read once."""
        if id(weight) not in self._heads:
            self._heads[id(weight)] = weight, _read_head(weight)
        _, values = self._heads[id(weight)]
        return values

    def _beginning(self, weight: Weight) -> _Beginning | None:
        """None when the weight is unread."""
        dims, kind = tuple(weight.dims[:]), weights.element_type(weight)
        if isinstance(weight, TensorProto) and kind in _BYTES and min(dims, default=1) > 0:
            data = weight.raw_data  # This is the usual case, of which a model has thousands.
            if len(data) == math.prod(dims) * _BYTES[kind] and not weights.is_external(weight):
                return _Beginning(kind, dims, data[:HEAD])
        if weights.unread(weight):
            return None
        first = self.head(weight)
        data = repr(first.tolist()).encode() if first.dtype == object else first.tobytes()
        return _Beginning(kind, dims, data[:HEAD])


def _outline(weight: Weight) -> Hashable:
    return "withheld", weights.element_type(weight), tuple(weight.dims)


def _read_head(weight: Weight) -> np.ndarray:
    if isinstance(weight, TensorProto) and weights.is_external(weight) and weight.data_type in _BYTES:
        data = next(weights.read_bytes(weight, HEAD * _BYTES[weight.data_type]), b"")
        return np.frombuffer(data, helper.tensor_dtype_to_np_dtype(weight.data_type))
    return next(weights.chunks(weight), np.empty(0))[:HEAD].copy()
