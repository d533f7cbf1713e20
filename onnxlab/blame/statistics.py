"""Figures about tensors that lie in the worker. These functions run there."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
from onnx import helper

from onnxlab import metrics
from onnxlab.metrics import elements
from onnxlab.runners.process import shelves
from onnxlab.runners.process.shelves import Held


def measure(pairs: Sequence[tuple[Held, Held, float]]) -> list[metrics.Gap]:
    return [metrics.measure(shelves.get(a), shelves.get(b), eps) for a, b, eps in pairs]


def steps(a: Held, b: Held, scale: np.ndarray, axis: int | None, block: int) -> float:
    """The largest error in units of a quantisation scale: one in all, along `axis`, or per block."""
    error = np.abs(shelves.get(a).astype(np.float64) - shelves.get(b).astype(np.float64))
    if axis is not None and block:
        scale = scale.take(np.arange(error.shape[axis]) // block, axis)
    elif axis is not None:
        error, scale = np.moveaxis(error, axis, -1), scale.reshape(-1)
    return float((error / np.abs(scale)).max(initial=0))


def peaks(wanted: Sequence[Held]) -> list[tuple[float, bool]]:
    """Each float tensor's largest finite magnitude, and whether all of it is finite."""
    magnitudes = (np.abs(shelves.get(held).astype(np.float64)) for held in wanted)
    return [(m.max(initial=0, where=np.isfinite(m)), bool(np.isfinite(m).all())) for m in magnitudes]


def fit(shelf: str, wanted: Mapping[str, tuple[Held, int]]) -> None:
    """Shelve values in other element types. They saturate, so that no infinity is made up."""
    fitted = {}
    for name, (held, element_type) in wanted.items():
        value, dtype = shelves.get(held), helper.tensor_dtype_to_np_dtype(element_type)
        if 0 < elements.float_bits(dtype) < elements.float_bits(value.dtype):
            largest = float(ml_dtypes.finfo(dtype).max)
            value = np.where(np.isinf(value), value, value.clip(-largest, largest))
        fitted[name] = value.astype(dtype, copy=False)
    shelves.put(shelf, fitted)
