"""Give every weight of a freshly read model its place: on disk when it is large, inline when it is small."""

import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from onnx import ModelProto, TensorProto

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.storage import weights


class Spill:
    """A temporary file for the weights of a model that came from memory. It lives as long as this object."""

    def __init__(self) -> None:
        handle, path = tempfile.mkstemp(prefix="onnxlab-", suffix=".weights")
        os.close(handle)
        self.path = os.path.realpath(path)
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's file alone
        with suppress(OSError):
            os.remove(path)


def spill(model: ModelProto) -> Spill | None:
    """Move large inline weights to a temporary file, so that copies of `model` are cheap."""
    large = [
        tensor
        for tensor, may_stay in walk.tensors(model)
        if may_stay and tensor.HasField("raw_data") and (weights.byte_size(tensor) or 0) >= weights.LARGE
    ]
    if not large:
        return None
    store, offsets = Spill(), [0]
    with open(store.path, "wb") as file:
        for tensor in large:
            offsets.append(offsets[-1] + file.write(tensor.raw_data))
    stamp = weights.stamp(os.stat(store.path))
    for tensor, start, end in zip(large, offsets, offsets[1:], strict=False):
        explicit = int(tensor.HasField("data_location"))
        tensor.ClearField("raw_data")
        weights.point_at(tensor, weights.Place(store.path, start, end - start, stamp, explicit=explicit))
    return store


def link(model: ModelProto, path: Path | None, skimmed: str = "") -> None:
    """Resolve external data against the folder of the model at `path`. `skimmed` is that file's stamp."""
    for tensor, may_stay in walk.tensors(model):
        if not weights.is_external(tensor):
            continue
        if tensor.HasField("raw_data"):  # marked for saving as external data, but not saved yet
            tensor.ClearField("data_location")
            del tensor.external_data[:]
            continue
        if weights.entries(tensor).get("stamp") != skimmed or not skimmed:
            place = _locate(tensor, path)
            if isinstance(place, str):
                weights.mark_unread(tensor, place)
                continue
            weights.point_at(tensor, place)
        if not may_stay or weights.place_of(tensor).length < weights.LARGE:
            weights.inline(tensor)


def _locate(tensor: TensorProto, path: Path | None) -> weights.Place | str:
    """Where an external tensor is, or why it cannot be read."""
    found = weights.entries(tensor)
    location = found.get("location", "")
    if path is None:
        return f"its data is in {location!r}, and a model in memory has no folder; pass the model's path"
    file = _data_file(location, path)
    if not file.is_file():
        return f"its data file {location!r} is missing; put it beside {path.name}"
    if not os.access(file, os.R_OK):
        return f"its data file {location!r} may not be read; check its permissions"
    numbers = found.get("offset") or "0", found.get("length") or str(weights.byte_size(tensor))
    if not all(number.isdecimal() for number in numbers):
        return f"its offset or length in {location!r} is invalid"
    offset, length = map(int, numbers)
    status = file.stat()
    if offset + length > status.st_size:
        return f"its data file {location!r} is too short; copy or export it again"
    return weights.Place(str(file), offset, length, weights.stamp(status), explicit=1)


def _data_file(location: str, path: Path) -> Path:
    folder, real_folder = path.parent.resolve(), path.resolve().parent
    relative = PureWindowsPath(os.path.normpath(location.replace("\\", "/")))  # reads both kinds of path
    if not (relative.anchor or ".." in relative.parts or "\0" in location):
        file = folder.joinpath(*relative.parts)
        file = Path(
            os.path.realpath(file if os.path.lexists(file) else real_folder.joinpath(*relative.parts))
        )
        # In a download cache the model is a link into a store, and its data may link into the same store.
        root = next(
            (home for home in (folder, *folder.parents) if real_folder.is_relative_to(home)), real_folder
        )
        if file.is_relative_to(root):
            return file
    raise ModelError(
        f"{path} keeps weights in {location!r}, outside its own folder, which is refused. "
        "Save the model again with its data file beside it."
    )
