"""Give every weight of a freshly read model its place: on disk when it is large, inline when it is small."""

import os
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from onnx import ModelProto, TensorProto

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.storage import scratch, weights


def spill(model: ModelProto) -> scratch.File | None:
    """Move large inline weights to a temporary file, so that copies of `model` are cheap."""
    large = [
        tensor
        for tensor, may_leave in walk.tensors(model)
        if may_leave and tensor.HasField("raw_data") and weights.belongs_on_disk(tensor)
    ]
    if not large:
        return None
    file, places = write_temporary(tensor.raw_data for tensor in large)
    for tensor, place in zip(large, places, strict=True):
        explicit = int(tensor.HasField("data_location"))
        tensor.ClearField("raw_data")
        weights.point_at(tensor, place._replace(explicit=explicit))
    return file


def write_temporary(contents: Iterable[bytes]) -> tuple[scratch.File, list[weights.Place]]:
    """A temporary file with all of these contents, and the place of each."""
    file = scratch.File(".weights")
    with scratch.writing():
        with open(file.path, "wb") as opened:
            spans = [(opened.tell(), opened.write(content)) for content in contents]
        stamp = weights.stamp(os.stat(file.path))
    return file, [weights.Place(file.path, offset, length, stamp) for offset, length in spans]


def link(model: ModelProto, path: Path | None, skimmed: str = "") -> dict[str, weights.Place]:
    """Resolve external data against the folder of the model at `path`. `skimmed` is that file's stamp.

    Returns a place in each data file, by the file's real path.
    """
    data_files: dict[str, weights.Place] = {}
    for tensor, may_leave in walk.tensors(model):
        if not weights.is_external(tensor):
            continue
        if tensor.HasField("raw_data"):  # It is marked for saving as external data, but not saved yet.
            tensor.ClearField("data_location")
            del tensor.external_data[:]
            continue
        placed_by_skimming = skimmed and weights.entries(tensor).get("stamp") == skimmed
        if not placed_by_skimming:
            place = _locate(tensor, path)
            if isinstance(place, str):
                weights.mark_unread(tensor, place)
                continue
            weights.point_at(tensor, place)
            data_files[place.location] = place
        if not (may_leave and weights.belongs_on_disk(tensor)):
            weights.inline(tensor)
    return data_files


def _locate(tensor: TensorProto, path: Path | None) -> weights.Place | str:
    """Where an external tensor is, or why it cannot be read."""
    found = weights.entries(tensor)
    location = found.get("location", "")
    if path is None:
        return f"its data is in {location!r}, and a model in memory has no folder; pass the model's path"
    file = _data_file(location, path)
    if path.parent.joinpath(location).is_symlink() and not file.is_file():
        return f"its data file {location!r} is a broken symbolic link; put the file itself beside {path.name}"
    if not file.is_file():
        return f"its data file {location!r} is missing; put it beside {path.name}"
    if not os.access(file, os.R_OK):
        return f"its data file {location!r} may not be read; check its permissions"
    numbers = found.get("offset") or "0", found.get("length") or "0"
    needed = weights.byte_size(tensor)
    if needed is None or not all(number.isdecimal() for number in numbers):
        return f"its offset or length in {location!r} is invalid"
    offset, length = map(int, numbers)
    length = length or needed  # As in ONNX Runtime, a length of 0 means that none is stated.
    status = file.stat()
    if offset + length > status.st_size:
        return f"its data file {location!r} is too short; copy or export it again"
    return weights.Place(str(file), offset, length, weights.stamp(status), explicit=1)


def _data_file(location: str, path: Path) -> Path:
    """The real path of a data file. A model from a stranger must not make us read just any file."""
    folder, real_folder = path.parent.resolve(), path.resolve().parent
    relative = PureWindowsPath(os.path.normpath(location.replace("\\", "/")))  # It reads both kinds of path.
    if relative.anchor or ".." in relative.parts or "\0" in location:
        raise ModelError(
            f"{path} keeps weights in {location!r}, outside its own folder, which is refused. "
            "Save the model again with its data file beside it."
        )
    named = folder.joinpath(*relative.parts)
    if not os.path.lexists(named):  # The model is a link, and its data may lie beside its target.
        named = real_folder.joinpath(*relative.parts)
    file = Path(os.path.realpath(named))
    # In a download cache the model is a link into a store, and its data may link into the same store.
    shared = (parent for parent in (folder, *folder.parents) if real_folder.is_relative_to(parent))
    if not file.is_relative_to(next(shared, real_folder)):
        raise ModelError(
            f"{path} keeps weights in {location!r}, which a symbolic link leads to {file}, outside its own "
            "folder. That is refused: put the file itself, or a hard link to it, beside the model."
        )
    return file
