"""How the values of paired weights differ, across number formats too."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from onnxlab.alignment.alignment import Alignment
from onnxlab.alignment.nameless_graph import Tensor
from onnxlab.alignment.tensors.weight_pairs import EQUAL, WeightPair
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.graph.ops.quantization import quantization
from onnxlab.graph.storage import weights
from onnxlab.metrics import CHUNK, Distance

COLUMNS = {
    **dict.fromkeys(("status", "name_a", "name_b", "dtype_a", "dtype_b"), "string"),
    **dict.fromkeys(("shape_a", "shape_b"), "object"),
    **dict.fromkeys(("max_abs", "rel_l2", "cosine"), "float64"),
    "detail": "string",
}

_CONVERTER_RANGE = 1e-7, 1e4  # to which the usual float16 converters clamp magnitudes


def rows(alignment: Alignment) -> list[dict[str, Any]]:
    return [_row(alignment, both) for both in alignment.weights]


def _row(alignment: Alignment, both: WeightPair) -> dict[str, Any]:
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
        distance, words = _measure(_Numbers(alignment.a, a), _Numbers(alignment.b, b))
        found |= {"max_abs": distance.max_abs, "rel_l2": distance.rel_l2, "cosine": distance.cosine}
        notes.append(words)
    return found | {"detail": "; ".join(notes)}


def _squeezed(tensor: Tensor) -> list[int]:
    return [size for size in tensor.shape or () if size != 1]


class _Numbers:
    """A weight as the real numbers that it stands for, and what its format can hold."""

    def __init__(self, model: Model, tensor: Tensor) -> None:
        assert tensor.weight is not None
        self.weight, self.shape = tensor.weight, tensor.shape or ()
        self.dtype = helper.tensor_dtype_to_np_dtype(weights.element_type(tensor.weight))
        self.is_float = "float" in self.dtype.name
        coding = quantization(model, tensor.name, tensor.readers[0].scope if tensor.readers else tensor.scope)
        narrow = self.dtype.itemsize == 1 or "int" in self.dtype.name
        self.coding = coding if coding and narrow and coding.fits(self.shape) else None

    @property
    def precision(self) -> tuple[bool, float]:
        """Lower for the coarser of two formats."""
        if self.is_float:
            return not self.coding, ml_dtypes.finfo(self.dtype).nmant
        return False, ml_dtypes.iinfo(self.dtype).max

    def real(self, stored: np.ndarray, start: int) -> np.ndarray:
        return self.coding.dequantize(stored, self.shape, start) if self.coding else stored

    def faults(self, stored: np.ndarray, start: int, exact: np.ndarray) -> Counter[str]:
        """How many elements are not merely `exact` rounded to this format, and why."""
        stored, exact = stored.astype(np.float64), exact.astype(np.float64)
        real = self.real(stored, start)
        step = np.abs(self.real(stored + self._spacing(stored), start) - real)
        off = ~((np.abs(real - exact) <= step) | (real == exact) | (np.isnan(real) & np.isnan(exact)))
        flushed = 0 if self.coding else np.count_nonzero((real == 0) & (exact != 0) & ~off)
        stored, real, exact = stored[off], real[off], exact[off]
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
        if not self.is_float:
            return 1
        info = ml_dtypes.finfo(self.dtype)
        return np.maximum(np.abs(stored) * float(info.eps), float(info.smallest_subnormal))

    def _at_limit(self, stored: np.ndarray, shrunk: np.ndarray) -> np.ndarray:
        if not self.is_float:
            limits = ml_dtypes.iinfo(self.dtype)
            return shrunk & ((stored <= limits.min + (limits.min < 0)) | (stored >= limits.max))
        top = np.isin(np.abs(stored), [float(ml_dtypes.finfo(self.dtype).max), _CONVERTER_RANGE[1]])
        return np.where(shrunk, top, np.abs(stored) < 2 * _CONVERTER_RANGE[0])


def _measure(a: _Numbers, b: _Numbers) -> tuple[Distance, str]:
    distance, faults, differing = Distance(), Counter[str](), 0
    converted = a.dtype != b.dtype and all(side.is_float or side.coding for side in (a, b))
    for start, x, y in _pieces(a, b):
        with np.errstate(all="ignore"):
            real_x, real_y = a.real(x, start), b.real(y, start)
            distance.add(real_x, real_y)
            if converted:
                faults += (
                    a.faults(x, start, real_y) if a.precision < b.precision else b.faults(y, start, real_x)
                )
            else:
                both_nan = (real_x != real_x) & (real_y != real_y)
                differing += int(np.count_nonzero((real_x != real_y) & ~both_nan))
    if faults:
        words = ", ".join(f"{count:,} {why}" for why, count in faults.items())
    elif differing:
        words = f"{differing:,} of {distance.size:,} values differ"
    elif a.dtype == b.dtype and a.shape == b.shape and not (a.coding or b.coding):
        words = "only signs of zeros or NaN payloads differ"
    else:
        words = "rounding only" if distance.max_abs else "equal values"
    return distance, f"dequantised, {words}" if a.coding or b.coding else words


def _pieces(a: _Numbers, b: _Numbers) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Both weights in step, with the position of each piece."""
    for index, (x, y) in enumerate(zip(weights.chunks(a.weight), weights.chunks(b.weight), strict=True)):
        for at in range(0, x.size, CHUNK):
            yield index * weights.CHUNK + at, x[at : at + CHUNK], y[at : at + CHUNK]
