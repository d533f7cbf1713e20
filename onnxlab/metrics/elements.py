"""The elements of a value, be it a tensor, a sequence, a map or an absent optional, and their kind."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np


@cache  # a dtype works out its name anew each time, which is slow
def kind(dtype: np.dtype) -> str:
    """float, int, bool or string. Values of one kind can be compared, whatever their width."""
    if dtype.kind in "OUS":
        return "string"
    if dtype.kind == "b":
        return "bool"
    return "int" if "int" in dtype.name else "float"


@cache
def float_bits(dtype: np.dtype) -> int:
    return ml_dtypes.finfo(dtype).bits if kind(dtype) == "float" else 0


def integer_limits(dtype: np.dtype) -> tuple[int, int]:
    """The least value, and one past the greatest."""
    if kind(dtype) != "int":
        return 0, 2
    return int(ml_dtypes.iinfo(dtype).min), min(int(ml_dtypes.iinfo(dtype).max) + 1, 2**63)


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest finite value of a numeric type."""
    if kind(dtype) == "float":
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    least, end = integer_limits(dtype)
    return least, end - 1


def as_array(value: Any) -> np.ndarray:
    """Anything array-like as an array. A torch tensor may be on any device, and of any type."""
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if foreign := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
        return tensor.float().numpy().astype(foreign)
    return tensor.numpy()


def flatten(value: Any) -> tuple[Any, np.ndarray]:
    """A value's structure (shapes, lengths and keys), and all its elements in one row."""
    if value is None:
        return None, np.empty(0, np.float32)
    if isinstance(value, dict):
        keys = sorted(value)
        row = np.array([value[key] for key in keys])
        if row.dtype == np.float64 and np.array_equal(row, row.astype(np.float32), equal_nan=True):
            row = row.astype(np.float32)  # a map's floats arrive as Python's, whatever they were
        return {"keys": keys}, row
    if isinstance(value, list):
        parts = [flatten(item) for item in value]
        return [structure for structure, _ in parts], np.concatenate(
            [row for _, row in parts or [flatten(None)]]
        )
    return value.shape, value.reshape(-1)


def shape(value: Any) -> tuple[int, ...] | None:
    """A tensor's shape. A sequence or map counts as one more dimension; an absent value has none."""
    if isinstance(value, list):
        shapes = {shape(item) for item in value}
        return len(value), *((shapes.pop() or ()) if len(shapes) == 1 else ())
    if isinstance(value, dict):
        return (len(value),)
    return None if value is None else tuple(value.shape)


def only_nan(value: Any) -> bool:
    row = flatten(value)[1]
    return bool(row.size and kind(row.dtype) == "float" and np.isnan(row).all())


def summary(value: Any) -> tuple[str, tuple[Any, Any] | None]:
    """A value's element type, and its least and greatest element."""
    row = flatten(value)[1]
    if kind(row.dtype) == "string":
        return "string", None
    if not row.size or row.dtype.kind == "c":
        return name(row.dtype), None
    with np.errstate(invalid="ignore"):
        return name(row.dtype), (row.min().item(), row.max().item())


@cache
def name(dtype: np.dtype) -> str:
    return dtype.name
