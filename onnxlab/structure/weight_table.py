"""How the values of paired weights differ, across number formats too."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from onnxlab.graph import Model, types, weights
from onnxlab.metrics import Distance
from onnxlab.structure.alignment import Alignment
from onnxlab.structure.flow import Tensor
from onnxlab.structure.quantization import quantization
from onnxlab.structure.weight_pairs import EQUAL, WeightPair

COLUMNS = {
    **dict.fromkeys(("status", "name_a", "name_b", "dtype_a", "dtype_b"), "string"),
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "detail": "string",
}


def row(alignment: Alignment, both: WeightPair) -> dict[str, Any]:
    found: dict[str, Any] = {"status": both.status}
    notes = []
    for side, tensor in zip("ab", both, strict=True):
        if tensor and tensor.weight is not None:
            dtype = types.dtype_name(weights.element_type(tensor.weight))
            found |= {f"name_{side}": tensor.name, f"dtype_{side}": dtype, f"shape_{side}": tensor.shape}
            if both.status not in EQUAL and (why := weights.unread(tensor.weight)):
                notes.append(f"unread in {side.upper()}: {why}")
    a, b = both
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
    elif _squeezed(a) == _squeezed(b):
        distance, words = _measure(_Numbers(alignment.a, a, b), _Numbers(alignment.b, b, a))
        found |= {"max_abs": distance.max_abs, "rel_l2": distance.rel_l2, "cosine": distance.cosine}
        notes.append(words)
    return found | {"detail": "; ".join(notes)}


def _squeezed(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape or () if size != 1]


class _Numbers:
    """A weight as the real numbers that it stands for, and what its format can hold."""

    def __init__(self, model: Model, tensor: Tensor, other: Tensor) -> None:
        assert tensor.weight is not None
        self.weight, self.shape = tensor.weight, tensor.shape or ()
        self.dtype = helper.tensor_dtype_to_np_dtype(weights.element_type(tensor.weight))
        self.is_float = "float" in self.dtype.name
        scope = tensor.readers[0].scope if tensor.readers else tensor.scope
        plain = weights.element_type(tensor.weight) in (TensorProto.FLOAT, TensorProto.DOUBLE)
        coding = None if plain else quantization(model, tensor.name, scope)
        self.coding = coding if coding and coding.fits(self.shape) else None
        self.bits = (weights.byte_size(tensor.weight) or 0) - bool(self.coding) / 2

    def real(self, stored: np.ndarray, start: int) -> np.ndarray:
        return self.coding.dequantize(stored, self.shape, start) if self.coding else stored

    def faults(self, stored: np.ndarray, start: int, exact: np.ndarray) -> dict[str, np.ndarray]:
        """Which elements are not merely `exact` rounded to this format, and why."""
        exact, real = exact.astype(np.float64), self.real(stored, start).astype(np.float64)
        raw = stored.astype(np.float64)
        if self.is_float:
            info = ml_dtypes.finfo(self.dtype)
            step = np.maximum(np.abs(raw) * float(info.eps), float(info.smallest_subnormal))
            low, high = float(info.min), float(info.max)
        else:
            limits = ml_dtypes.iinfo(self.dtype)
            step, low, high = np.ones(1), limits.min + (limits.min < 0), limits.max
        step = np.abs(self.real(raw + step, start) - real)
        broken = np.isfinite(exact) & ~np.isfinite(real)
        flushed = (real == 0) & (exact != 0) & (not self.coding and self.is_float)
        off = ~(
            (np.abs(real - exact) <= step) | (real == exact) | (np.isnan(real) & np.isnan(exact)) | broken
        )
        peak = np.abs(real[np.isfinite(real)]).max(initial=0)
        # Converters clamp to the type's range, or to a round bound inside it, such as 1e4 and 1e-7.
        capped = ((raw <= low) | (raw >= high) | ((np.abs(real) == peak) & (peak >= 1e4))) & (
            np.abs(exact) > np.abs(real)
        )
        clamped = (
            off & (capped | ((np.abs(exact) < np.abs(real)) & (np.abs(real) < 2e-7))) & (real * exact > 0)
        )
        return {
            "made non-finite": broken,
            "flushed to zero": flushed & ~off,
            "clamped": clamped,
            "differ by more than rounding": off & ~clamped,
        }


def _measure(a: _Numbers, b: _Numbers) -> tuple[Distance, str]:
    distance, faults, differing = Distance(), Counter[str](), 0
    converted = a.dtype != b.dtype and all(_is_real(side) for side in (a, b))
    for start, x, y in _chunks(a, b):
        real_x, real_y = a.real(x, start), b.real(y, start)
        distance.add(real_x, real_y)
        if converted:
            with np.errstate(all="ignore"):
                found = a.faults(x, start, real_y) if a.bits < b.bits else b.faults(y, start, real_x)
            faults.update({why: int(np.count_nonzero(where)) for why, where in found.items()})
        else:
            differing += int(np.count_nonzero((real_x != real_y) & ((real_x == real_x) | (real_y == real_y))))
    prefix = "dequantised, " if a.coding or b.coding else ""
    if converted:
        words = ", ".join(f"{count:,} {why}" for why, count in faults.items() if count)
        return distance, prefix + (words or ("rounding only" if distance.max_abs else "equal values"))
    if differing:
        return distance, f"{prefix}{differing:,} of {distance.size:,} values differ"
    same_form = a.dtype == b.dtype and a.shape == b.shape and not prefix
    return distance, "only signs of zeros or NaN payloads differ" if same_form else f"{prefix}equal values"


def _is_real(side: _Numbers) -> bool:
    return side.is_float or side.coding is not None


def _chunks(a: _Numbers, b: _Numbers) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    for index, (x, y) in enumerate(zip(weights.chunks(a.weight), weights.chunks(b.weight), strict=True)):
        yield index * weights.CHUNK, x, y
