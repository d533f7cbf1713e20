"""The real numbers that a weight stands for, when it is quantized or packed."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.ops.quantization import Quantization, quantization, stored_array
from onnxlab.graph.storage import weights

_TYPES = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 8: np.uint8}  # by bits


class Unpacked(NamedTuple):
    """A MatMulNBits weight with one integer to an element, and a row for each column of the product."""

    integers: np.ndarray
    coding: Quantization


def real_values(model: Model, name: str, scope: Scope | None = None) -> np.ndarray | None:
    """A stored tensor as real numbers, all in memory; None if it is not stored or cannot be read.

    A quantized one is dequantized. That of a MatMulNBits becomes the K×N matrix that a MatMul would read.
    """
    scope = scope or model.main
    weight = model.constant(name, scope)
    if weight is None or weights.unread(weight):
        return None
    for consumer in scope.consumers.get(name, ()):
        if packed := unpack(consumer, name):
            return dequantized(packed.integers, packed.coding).T
    stored = weights.to_array(weight)
    is_narrow = stored.dtype.itemsize == 1 or "int" in stored.dtype.name
    coding = quantization(model, name, scope) if is_narrow else None
    return dequantized(stored, coding) if coding and coding.fits(stored.shape) else stored


def dequantized(stored: np.ndarray, coding: Quantization) -> np.ndarray:
    flat, real = stored.reshape(-1), np.empty(stored.size, np.float32)
    for start in range(0, flat.size, weights.CHUNK):
        piece = slice(start, start + weights.CHUNK)
        real[piece] = coding.dequantize(flat[piece], stored.shape, start)
    return real.reshape(stored.shape)


def unpack(consumer: Node, name: str) -> Unpacked | None:
    """None unless `name` is the weight of this MatMulNBits, and all that describes it is stored and fits."""
    if (
        consumer.op != "MatMulNBits" or consumer.input(1) != name or consumer.input(4)
    ):  # Input 4 shuffles the blocks.
        return None
    attributes = {"bits": 4} | consumer.attributes
    bits, rows, columns, block = settings = [
        attributes.get(key, 0) for key in ("bits", "N", "K", "block_size")
    ]
    if not all(isinstance(number, int) and number > 0 for number in settings) or bits not in _TYPES:
        return None
    packed, scale, zero = (stored_array(consumer, consumer.input(position)) for position in (1, 2, 3))
    if packed is None or scale is None or (zero is None and consumer.input(3)):
        return None
    blocks = math.ceil(columns / block)
    try:
        integers = _spread(packed, rows, columns, bits).astype(_TYPES[bits])
        if zero is None:
            zero = np.full((rows, blocks), 2 ** (bits - 1))
        elif zero.dtype == np.uint8:
            zero = _spread(zero, rows, blocks, bits)
        scale, zero = (each.astype(np.float64).reshape(rows, blocks) for each in (scale, zero))
    except (ValueError, TypeError):
        return None
    return Unpacked(integers, Quantization(scale, zero, axis=1, block_size=block))


def _spread(packed: np.ndarray, rows: int, columns: int, bits: int) -> np.ndarray:
    """Each byte holds several numbers, the first in its lowest bits. Rows end in padding."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)
    return numbers.reshape(rows, -1)[:, :columns].reshape(rows, columns)
