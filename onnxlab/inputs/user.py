"""Inputs that the user gives: read from wherever they are, and checked against what a model takes."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TypeProto, numpy_helper

from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.graph.ops import types
from onnxlab.inputs import ports
from onnxlab.metrics import elements
from onnxlab.wording import quoted

Inputs = Mapping[str, Any] | Iterable[Mapping[str, Any]] | str | os.PathLike[str]

_FORMS = "Pass a dict by input name, an iterable of such dicts, an .npz file or an ONNX test-data folder."


def read(inputs: Inputs | None, model: Model) -> Mapping[str, Any] | Iterator[Mapping[str, Any]]:
    """One dict that holds for every sample, or a dict for each sample."""
    if inputs is None or isinstance(inputs, Mapping):
        return inputs or {}
    if isinstance(inputs, str | os.PathLike):
        path = Path(inputs).expanduser()
        return _test_data(path, model) if path.is_dir() else _archive(path)
    if not isinstance(inputs, Iterable):
        raise OptionError(f"inputs is a {type(inputs).__name__}. {_FORMS}")
    return map(_sample, inputs)


def _sample(item: object) -> Mapping[str, Any]:
    if not isinstance(item, Mapping):
        raise OptionError(f"inputs holds a {type(item).__name__} where a dict is expected. {_FORMS}")
    return item


def _archive(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        cause = "it is no .npz file" if path.exists() else "no such file"
        raise OptionError(
            f"Cannot read inputs from {path}: {cause}. Write it with numpy.savez(path, name=array)."
        )
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise OptionError(f"Cannot read inputs from {path}: {error}. Save plain arrays in it.") from error


def _test_data(folder: Path, model: Model) -> Iterator[dict[str, Any]]:
    for data_set in _numbered(folder, r"test_data_set_(\d+)").values() or [folder]:
        if not (files := _numbered(data_set, r"input_(\d+)\.pb")) and model.fed_inputs:
            raise OptionError(f"{data_set} holds no input_0.pb. {_FORMS}")
        yield dict(_stored_value(file, position, model) for position, file in files.items())


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    found = ((re.fullmatch(pattern, path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def _stored_value(file: Path, position: int, model: Model) -> tuple[str, Any]:
    if position >= len(model.fed_inputs):
        raise OptionError(f"{file} is one input too many: the model takes {quoted(model.fed_inputs)}.")
    name = model.fed_inputs[position]
    readers: dict[str | None, Any] = {
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "map_type": (onnx.MapProto, numpy_helper.to_dict),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
    }
    form = ports.input_type(model, name).WhichOneof("value")
    message, convert = readers.get(form, (onnx.TensorProto, numpy_helper.to_array))
    try:
        proto = message.FromString(file.read_bytes())
        return proto.name if proto.name in model.main.inputs else name, convert(proto)
    except (DecodeError, OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
        raise OptionError(f"Cannot read {file} as the input {name!r}: {error}. Write it again.") from error


def conform(name: str, value: Any, type_: TypeProto) -> Any:
    """A copy of a value in the type that an input takes, or an error that says what it takes."""
    try:
        return _conform(value, type_)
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
    array, shape = cast(np.asarray(value), ports.dtype_of(type_)), types.shape(type_)
    if shape is not None and (
        len(shape) != array.ndim
        or any(isinstance(n, int) and n != m for n, m in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"got the shape {types.shape_text(array.shape)}")
    return array


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A copy in another element type. Floats may round; other values must survive exactly."""
    if elements.kind(dtype) == "string":
        texts = [item.decode() if isinstance(item, bytes) else item for item in array.reshape(-1).tolist()]
        if not all(isinstance(text, str) for text in texts):
            raise TypeError(f"got {array.dtype.name} values")
        return np.array(texts, object).reshape(array.shape)
    if elements.kind(array.dtype) == "string" or (array.dtype.kind == "c") > (dtype.kind == "c"):
        raise TypeError(f"got {array.dtype.name} values")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if elements.kind(dtype) != "float" and not np.array_equal(converted, array):
        raise ValueError(f"got {array.dtype.name} values that do not fit that type")
    return converted
