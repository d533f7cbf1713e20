"""The gap between two values of any ONNX type: tensors, sequences, maps and optionals."""

import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from onnxlab.metrics.distance import Distance, count_failing, typical
from onnxlab.metrics.elements import flatten, float_bits, kind, shape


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
        rounding=equal or (bits > 0 and _is_rounding(x, y, distance.rel_l2, eps)),
        bits=bits,
        **{name: getattr(distance, name) for name in figures},
    )


def _is_rounding(x: np.ndarray, y: np.ndarray, rel_l2: float, eps: float) -> bool:
    # A fused kernel rounds many times; in 16 bits, more than a few roundings would hide real faults.
    eps = max(eps, *(float(ml_dtypes.finfo(row.dtype).eps) for row in (x, y)))
    limit = min(eps * (100 if eps < 1e-6 else 4), 2e-2)
    # The norm alone would let one huge mask value, or a million good elements, excuse a bad one.
    slack = 100 * limit
    return rel_l2 <= limit and not count_failing(x, y, slack * typical(x), slack)
