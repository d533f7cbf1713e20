"""How the values of paired weights differ, across number formats and layouts too."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from onnxlab.alignment import Alignment
from onnxlab.alignment.nameless_graph import Tensor, Vertex
from onnxlab.alignment.tensors.weight_pairs import EQUAL, WeightPair
from onnxlab.diffing.weight_numbers import Numbers
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.metrics import CHUNK, Distance

COLUMNS = {
    **dict.fromkeys(("status", "name_a", "name_b", "dtype_a", "dtype_b"), "string"),
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "detail": "string",
    "scope": "string",
}

_UNRELATED = 0.5  # Weights of one shape that are further apart than this may be in another order.


class _Measured(NamedTuple):
    """How far apart two weights are, in figures and in words."""

    distance: Distance
    words: str


def rows(alignment: Alignment) -> list[dict[str, Any]]:
    return [_row(alignment, both) for both in alignment.weights]


def _row(alignment: Alignment, both: WeightPair) -> dict[str, Any]:
    a, b = both.a, both.b
    found: dict[str, Any] = {"status": both.status}
    found["scope"] = next(tensor.scope.path for tensor in (a, b) if tensor)
    notes = []
    for side, tensor in (("a", a), ("b", b)):
        if tensor and tensor.weight is not None:
            dtype = types.dtype_name(weights.element_type(tensor.weight))
            found |= {f"name_{side}": tensor.name, f"dtype_{side}": dtype, f"shape_{side}": tensor.shape}
            if both.status not in EQUAL and (why := weights.unread(tensor.weight)):
                notes.append(f"unread in {side.upper()}: {why}")
    if not (a and b) or notes:
        return found | {"detail": "; ".join(notes)}
    if bool(a.handle) != bool(b.handle):
        notes.append("overridable → constant" if a.handle else "constant → overridable")
    if found["dtype_a"] != found["dtype_b"]:
        notes.append(f"{found['dtype_a']} → {found['dtype_b']}")
    if a.shape != b.shape:
        notes.append(f"shape: {types.shape_text(a.shape)} → {types.shape_text(b.shape)}")
    if a.value == b.value:
        found |= {"max_abs": 0.0, "rel_l2": 0.0, "cosine": 1.0}
    elif "string" in (found["dtype_a"], found["dtype_b"]):
        notes.append("values differ")
    elif measured := _compare(alignment, a, b):
        distance = measured.distance
        found |= {"max_abs": distance.max_abs, "rel_l2": distance.rel_l2, "cosine": distance.cosine}
        notes.append(measured.words)
    return found | {"detail": "; ".join(notes)}


def _compare(alignment: Alignment, a: Tensor, b: Tensor) -> _Measured | None:
    """As the elements are stored, or in the other order that fits much better."""
    x, y = Numbers.of(alignment.a, a), Numbers.of(alignment.b, b)
    straight = _measure(x, y) if x.squeezed == y.squeezed else None
    if straight and not straight.distance.rel_l2 > _UNRELATED:
        return straight
    turned = _measure_rearranged(x, y)
    if not (straight and turned):
        return straight or turned
    if not turned.distance.rel_l2 < _UNRELATED / 2:
        return straight
    if _read_alike(a):  # Nothing makes up for the other order, so the plain figures tell the harm.
        return _Measured(straight.distance, f"{turned.words}, but read in the same way")
    return turned


def _measure_rearranged(a: Numbers, b: Numbers) -> _Measured | None:
    """The side that is not quantized is moved, so that the other can still tell rounding from faults."""
    if a.is_blocked or (b.coding and not a.coding):
        moved = a.arranged_like(b)
        return _measure(moved, b) if moved else None
    moved = b.arranged_like(a)
    return _measure(a, moved) if moved else None


def _read_alike(weight: Tensor) -> bool:
    """Whether the layers that read one of A's weights have the same operator and attributes in B."""
    return all(
        consumer.partner
        and consumer.setting == consumer.partner.setting
        and not _computes_its_weight(consumer.partner)
        for consumer in weight.consumers
    )


def _computes_its_weight(consumer: Vertex) -> bool:
    return any(
        operand.producer and operand.fixed and not operand.producer.adapter for operand in consumer.operands
    )


def _measure(a: Numbers, b: Numbers) -> _Measured:
    distance, faults, differing = Distance(), Counter[str](), 0
    converted = a.dtype != b.dtype and all(side.is_float or side.coding for side in (a, b))
    for start, x, y in _pieces(a, b):
        with np.errstate(all="ignore"):
            real_x, real_y = a.real(x, start), b.real(y, start)
            distance.add(real_x, real_y)
            if not converted:
                both_nan = (real_x != real_x) & (real_y != real_y)
                differing += int(np.count_nonzero((real_x != real_y) & ~both_nan))
            elif a.precision < b.precision:
                faults += a.faults(x, start, real_y)
            else:
                faults += b.faults(y, start, real_x)
    steps = [*filter(None, (a.how, b.how)), *(["dequantized"] if a.coding or b.coding else [])]
    if faults:
        words = ", ".join(f"{count:,} {why}" for why, count in faults.items())
    elif differing:
        words = f"{differing:,} of {distance.size:,} values differ"
    elif a.dtype == b.dtype and a.shape == b.shape and not steps:
        words = "only signs of zeros or NaN payloads differ"
    else:
        words = "rounding only" if distance.max_abs else "equal values"
    return _Measured(distance, ", ".join([*steps, words]))


def _pieces(a: Numbers, b: Numbers) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Both weights in step, with the position of each piece."""
    for index, (x, y) in enumerate(zip(a.chunks(), b.chunks(), strict=True)):
        for at in range(0, x.size, CHUNK):
            yield index * weights.CHUNK + at, x[at : at + CHUNK], y[at : at + CHUNK]
