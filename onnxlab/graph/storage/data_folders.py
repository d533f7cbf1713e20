"""ONNX test-data folders: `test_data_set_N/` with `input_N.pb` and `output_N.pb` in each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxlab.errors import OptionError
from onnxlab.graph.model import Model
from onnxlab.wording import quoted

End = Literal["input", "output"]

_READERS: dict[str | None, Any] = {
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


def data_sets(folder: Path) -> list[Path]:
    """The data sets in a folder, in order. A folder without any may be one itself."""
    return list(_numbered(folder, r"test_data_set_(\d+)").values()) or [folder]


def holds(folder: Path, end: End) -> bool:
    """Whether a folder's first data set stores inputs, or outputs."""
    return folder.is_dir() and bool(_numbered(data_sets(folder)[0], rf"{end}_(\d+)\.pb"))


def files(folder: Path) -> list[Path]:
    """The stored inputs and outputs of all data sets."""
    ends = ("input", "output")
    return [
        file
        for each in data_sets(folder)
        for end in ends
        for file in _numbered(each, rf"{end}_(\d+)\.pb").values()
    ]


def read(data_set: Path, end: End, model: Model) -> dict[str, Any]:
    """The stored inputs or outputs. One that has none of the model's names is named by its position."""
    return dict(_values(data_set, end, model))


def _values(data_set: Path, end: End, model: Model) -> Iterator[tuple[str, Any]]:
    names = model.fed_inputs if end == "input" else model.main.outputs
    known = model.main.inputs if end == "input" else names
    for position, file in _numbered(data_set, rf"{end}_(\d+)\.pb").items():
        if position >= len(names):
            raise OptionError(f"{file} is one {end} too many: the model has {quoted(names)}.")
        name = names[position]
        form = model.main.declared.get(name, onnx.TypeProto()).WhichOneof("value")
        message, convert = _READERS.get(form, (onnx.TensorProto, numpy_helper.to_array))
        try:
            proto = message.FromString(file.read_bytes())
            yield proto.name if proto.name in known else name, convert(proto)
        except (DecodeError, OSError, TypeError, ValueError, onnx.checker.ValidationError) as error:
            raise OptionError(
                f"Cannot read {file} as the {end} {name!r}: {error}. Write it again."
            ) from error


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    found = ((re.fullmatch(pattern, path.name), path) for path in folder.iterdir())
    return dict(sorted((int(match[1]), path) for match, path in found if match))
