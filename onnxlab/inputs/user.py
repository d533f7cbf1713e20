"""A value that the user gives, checked against the type that a model takes."""

from typing import Any

import ml_dtypes
import numpy as np
from onnx import TypeProto

from onnxlab.errors import OptionError
from onnxlab.graph.ops import types
from onnxlab.inputs import ports
from onnxlab.metrics import elements


class Overflow(ValueError):
    """A finite number is too large for a float type."""


def conform(name: str, value: Any, type_: TypeProto) -> Any:
    """A copy of a value in the type that an input takes, or an error that says what it takes."""
    try:
        return _conform(value, type_)
    except OptionError:  # A file could not be read, and says so itself.
        raise
    except (TypeError, ValueError, OverflowError) as error:
        raise OptionError(
            f"The input {name!r} expects {ports.describe(type_)}, but {str(error).rstrip('.')}."
        ) from error


def _conform(value: Any, type_: TypeProto) -> Any:
    form = type_.WhichOneof("value")
    if form == "optional_type":
        return None if value is None else _conform(value, type_.optional_type.elem_type)
    if form == "sequence_type":
        return [_conform(item, type_.sequence_type.elem_type) for item in value]
    if form == "map_type":
        return dict(value)
    if value is None:
        raise TypeError("got None")
    array, shape = cast(_as_array(value), ports.dtype_of(type_)), types.shape(type_)
    if shape is not None and not fits(array.shape, shape):
        has_other_rows = bool(shape) and array.ndim > 0 and fits(array.shape[1:], shape[1:])
        remedy = f". Give batch_size={shape[0]}, and a multiple of that many rows" if has_other_rows else ""
        raise ValueError(f"got the shape {types.shape_text(array.shape)}{remedy}")
    return array


def _as_array(value: Any) -> np.ndarray:
    try:
        return elements.as_array(value)
    except ValueError as error:
        if not isinstance(value, list | tuple):
            raise
        raise ValueError("got rows of unequal length. Pad them, or feed one row at a time") from error


def fits(shape: tuple[int, ...], declared: types.Shape) -> bool:
    if len(shape) != len(declared):
        return False
    return all(
        size == wanted for size, wanted in zip(shape, declared, strict=True) if isinstance(wanted, int)
    )


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in another element type. Floats may round; other values must survive exactly."""
    if elements.kind(dtype) == "string":
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.reshape(-1).tolist()]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"got {array.dtype.name} values")
        return np.array(texts, object).reshape(array.shape)
    if array.dtype == dtype:
        return array.copy()
    array = _with_its_type(array, dtype)
    if elements.kind(array.dtype) == "string" or (array.dtype.kind == "c") > (dtype.kind == "c"):
        raise TypeError(f"got {array.dtype.name} values")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if elements.kind(dtype) != "float":
            if not np.array_equal(converted, array):
                raise ValueError(f"got {array.dtype.name} values that do not fit that type")
        elif (lost := np.isfinite(array) & ~np.isfinite(converted)).any():
            largest = elements.extremes(dtype)[1]
            raise Overflow(f"got {float(array[lost].flat[0]):g}, and that type ends at {largest:g}")
    return converted


def _with_its_type(array: np.ndarray, wanted: np.dtype) -> np.ndarray:
    """NumPy saves bfloat16 and the 8-bit floats as bare bytes, so their type must be put back."""
    if array.dtype.type is not np.void:
        return array
    if array.dtype.itemsize == 2 and not array.dtype.names:
        return array.view(ml_dtypes.bfloat16)
    if array.dtype.itemsize == wanted.itemsize and wanted.type.__module__ != "numpy":
        return array.view(wanted)
    raise TypeError("got records or bytes of an unknown type")
