"""The integers and the quantization of a weight that is packed into bytes."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxlab.graph import Node
from onnxlab.graph.ops.quantization import Quantization, stored_array

_TYPES = {2: ml_dtypes.uint2, 4: ml_dtypes.uint4, 8: np.uint8}  # by bits


class Unpacked(NamedTuple):
    """A MatMulNBits weight with one integer to an element, and a row for each column of the product."""

    integers: np.ndarray
    coding: Quantization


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


def pack(integers: np.ndarray, bits: int) -> np.ndarray:
    """Rows of small integers as MatMulNBits stores them."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    padded = np.pad(integers.astype(np.uint8), [(0, 0), (0, -integers.shape[1] % len(shifts))])
    return np.bitwise_or.reduce(padded.reshape(len(padded), -1, len(shifts)) << shifts, axis=2)


def _spread(packed: np.ndarray, rows: int, columns: int, bits: int) -> np.ndarray:
    """Each byte holds several numbers, the first in its lowest bits. Rows end in padding."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    numbers = (packed.reshape(rows, -1, 1) >> shifts) & (2**bits - 1)
    return numbers.reshape(rows, -1)[:, :columns].reshape(rows, columns)
