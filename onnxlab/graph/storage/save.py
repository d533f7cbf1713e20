"""Write a model to disk, all or nothing."""

import itertools
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import ModelProto, TensorProto

from onnxlab import files
from onnxlab.errors import ModelError, OptionError
from onnxlab.graph import walk
from onnxlab.graph.model import Model
from onnxlab.graph.storage import encoding, weights
from onnxlab.graph.storage.load import load

INLINE_LIMIT = 2**31 - 2**20  # bytes; protobuf reads no message of 2 GiB
_ALIGNMENT = 4096  # so that a runtime can map each weight


def save(model: Model, path: str | os.PathLike[str]) -> Path:
    """Save in one file, in the format that the suffix names. Past 2 GB the weights go beside it."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"A model is saved to a path, not to {type(path).__name__}. See also to_onnx().")
    try:
        target = files.typed_path(path)
        spared = _to_spare(model, target)
        files.spare(spared, target)
    except OptionError as error:
        raise ModelError(f"Cannot save: {error}") from None
    for tensor, _ in walk.tensors(model.proto):
        if weights.is_external(tensor) and (why := weights.entries(tensor).get("unread")):
            raise ModelError(f"Cannot save {target} without the weight {tensor.name!r}: {why}.")
    try:
        if model.proto.ByteSize() + sum(place.length for place in model.places) < INLINE_LIMIT:
            _write(model.to_proto(), target)
        else:
            _write_with_data(model, target, spared)
    except OSError as error:
        raise ModelError(f"Cannot save {target}: {error.strerror}. Choose another path.") from error
    return target


def _to_spare(model: Model, target: Path) -> frozenset[str]:
    """All that the model was made from. Over its own path, it may replace that file and its data."""
    origin = model.origin
    if origin.file and files.is_among(target, [origin.file]):
        return frozenset(file for file in origin.other_files if not files.is_among(target, [file]))
    return origin.sources


def _write(proto: ModelProto, target: Path) -> None:
    form = onnx.serialization.registry.get_format_from_file_extension(target.suffix.lower()) or "protobuf"
    with files.replacing(target) as file:
        file.write(proto.SerializeToString() if form == "protobuf" else _text(proto, form, target))


def _text(proto: ModelProto, form: str, target: Path) -> bytes:
    """Text formats cannot hold every model, and do not say so. So read the text back."""
    serializer = onnx.serialization.registry.get(form)
    refusal = ModelError(f"Cannot save {target}: {form} cannot hold this model. Use the suffix .onnx.")
    try:
        with warnings.catch_warnings(action="ignore"):  # onnx calls its own text format experimental
            data = serializer.serialize_proto(proto)
            intact = _digests(serializer.deserialize_proto(data, ModelProto())) == _digests(proto)
    except Exception as error:  # each format has its own error types
        raise refusal from error
    if not intact:
        raise refusal
    return data


def _digests(proto: ModelProto) -> list[int]:
    return [weights.digest(tensor) for tensor, _ in walk.tensors(proto) if not weights.is_external(tensor)]


def _write_with_data(model: Model, target: Path, spared: frozenset[str]) -> None:
    """The weights go to a file of a new name, so replacing the model file switches both at once."""
    names = (f"{target.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    data = next(path for path in map(target.with_name, names) if not os.path.lexists(path))
    superseded, proto = _own_data_files(target), model.copy_proto()
    with files.replacing(data) as file:
        for tensor, _ in walk.tensors(proto):
            if weights.is_external(tensor) or (
                tensor.HasField("raw_data") and weights.belongs_on_disk(tensor)
            ):
                _move(tensor, file, data.name)
    try:
        encoding.restore(proto, model.origin.originals)
        _write(proto, target)
    except BaseException:
        data.unlink()
        raise
    for path in superseded:
        if not files.is_among(path, spared):
            with suppress(OSError):
                path.unlink()


def _own_data_files(target: Path) -> set[Path]:
    """The data files of the model about to be overwritten, if they are named after it."""
    try:
        used = {Path(place.location) for place in load(target).places}
    except ModelError:
        return set()
    name = re.compile(re.escape(target.name) + r"(\.\d+)?\.data")
    return {path for path in used if path.parent == target.parent.resolve() and name.fullmatch(path.name)}


def _move(tensor: TensorProto, file: BinaryIO, location: str) -> None:
    """Append a weight to the data file, and make it point there."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset = file.tell()
    file.writelines(weights.read_bytes(tensor) if weights.is_external(tensor) else [tensor.raw_data])
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in (("location", location), ("offset", offset), ("length", file.tell() - offset)):
        tensor.external_data.add(key=key, value=str(value))
