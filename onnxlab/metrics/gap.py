"""The gap between two values of any ONNX type: tensors, sequences, maps and optionals."""

import math
from typing import Any, NamedTuple

import numpy as np

from onnxlab.metrics.distance import Distance
from onnxlab.metrics.elements import flatten, float_bits, kind, shape
from onnxlab.metrics.masks import masked
from onnxlab.metrics.rounding import is_rounding

_ROW = 2048  # elements
_STEP = 15 * _ROW  # Arrays under 128 KiB are reused by the allocator, and larger ones are mapped anew.


class Gap(NamedTuple):
    """How `b` differs from `a`, whatever the tolerance. The figures are NaN when there is a `problem`."""

    shape_a: tuple[int, ...] | None
    shape_b: tuple[int, ...] | None
    dtype_a: str = ""
    dtype_b: str = ""
    problem: str = ""  # shape or type
    equal: bool = False
    rounding: bool = False  # equal, or apart by no more than the float types' rounding explains
    max_abs: float = math.nan
    max_rel: float = math.nan
    rel_l2: float = math.nan
    cosine: float = math.nan
    nonfinite_a: int = 0
    nonfinite_b: int = 0
    unmatched: int = 0  # NaNs and infinities that the other side does not have in the same place
    bits: int = 0  # of the narrower float type; 0 for values that are compared exactly

    @property
    def badness(self) -> float:
        """For ranking: the relative error, or infinity for a difference that has no figure."""
        return 0 if self.equal else math.inf if math.isnan(self.rel_l2) else self.rel_l2


def measure(a: Any, b: Any, eps: float = 0) -> Gap:
    """`eps` is the precision of a narrower float type that the values went through."""
    (structure_a, x), (structure_b, y) = flatten(a), flatten(b)
    gap = Gap(shape(a), shape(b), x.dtype.name, y.dtype.name)
    if type(a) is not type(b) or (kind(x.dtype) != kind(y.dtype) and structure_a == structure_b):
        return gap._replace(problem="type")
    if structure_a != structure_b:
        return gap._replace(problem="shape")
    if kind(x.dtype) == "string":
        equal = bool(np.array_equal(x, y))
        return gap._replace(equal=equal, rounding=equal)
    bits = min(float_bits(x.dtype), float_bits(y.dtype))
    distance = Distance().add(x, y)
    equal = not distance.max_abs and bool(bits or np.array_equal(x, y))
    figures = ("max_abs", "max_rel", "rel_l2", "cosine", "nonfinite_a", "nonfinite_b", "unmatched")
    return gap._replace(
        equal=equal,
        rounding=equal or (bits > 0 and is_rounding(x, y, distance.rel_l2, distance.max_abs, eps)),
        bits=bits,
        **{name: getattr(distance, name) for name in figures},
    )


def measure_output(a: Any, b: Any) -> Gap:
    """As `measure`, but `rel_l2` and `cosine` are taken without A's mask values too, and the worse counts."""
    gap = measure(a, b)
    if not gap.bits or gap.equal or gap.unmatched:
        return gap
    x, y = flatten(a)[1], flatten(b)[1]
    if (masks := masked(x)) is None:
        return gap
    real = Distance().add(x[~masks], y[~masks])
    return gap._replace(
        rel_l2=max(gap.rel_l2, real.rel_l2), cosine=float(np.minimum(gap.cosine, real.cosine))
    )


def measure_quickly(a: Any, b: Any, eps: float = 0) -> Gap:
    """As `measure`, without `max_rel`. It is several times faster on float32, of which blame has a lot.

    The sums are taken over the error itself, so float32 keeps about six digits of each figure.
    """
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or (a.dtype, a.shape) != (
        b.dtype,
        b.shape,
    ):
        return measure(a, b, eps)
    if a.dtype.kind in "iub" and np.array_equal(a, b):  # Half of a transformer's tensors are such shapes.
        gap = Gap(a.shape, b.shape, a.dtype.name, b.dtype.name, equal=True, rounding=True)
        return gap._replace(max_abs=0.0, rel_l2=0.0, cosine=1.0)
    if a.dtype != np.float32:
        return measure(a, b, eps)
    x, y = a.reshape(-1), b.reshape(-1)
    signal = noise = along = largest = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, x.size, _STEP):
            part = x[start : start + _STEP]
            error = y[start : start + _STEP] - part
            signal += _dot(part, part)
            if error.any():
                noise, along = noise + _dot(error, error), along + _dot(part, error)
                largest = max(largest, float(error.max()), -float(error.min()))
    signal_b = signal + 2 * along + noise
    # NaN, infinity, and squares that float32 cannot hold are left to the careful way.
    if not (1e-25 < signal < 1e35 and signal / 100 < signal_b < 1e35 and (noise > 1e-30 or not largest)):
        return measure(a, b, eps)
    norms, rel_l2 = math.sqrt(signal) * math.sqrt(signal_b), math.sqrt(noise / signal)
    stretch = (2 * along + noise) / (math.sqrt(signal) + math.sqrt(signal_b))
    return Gap(
        a.shape,
        b.shape,
        "float32",
        "float32",
        equal=not largest,
        rounding=not largest or is_rounding(x, y, rel_l2, largest, eps),
        max_abs=largest,
        rel_l2=rel_l2,
        cosine=min(1.0, max(-1.0, 1 - (noise - stretch**2) / (2 * norms))),
        bits=32,
    )


def _dot(x: np.ndarray, y: np.ndarray) -> float:
    # Short rows keep float32's rounding small, and BLAS from starting threads, which cost time here.
    whole = x.size - x.size % _ROW
    rows = x[:whole].reshape(-1, 1, _ROW) @ y[:whole].reshape(-1, _ROW, 1)
    return float(rows.sum(dtype=np.float64)) + float(np.dot(x[whole:], y[whole:]))
