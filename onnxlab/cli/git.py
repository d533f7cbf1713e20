"""Serve as git's external diff, for models in Git LFS too."""

import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxlab.errors import ModelError
from onnxlab.wording import quote

if TYPE_CHECKING:
    from onnxlab.graph import Model

_OBJECT, _MODE = re.compile(r"[0-9a-f]{40,64}|\."), re.compile(r"[0-7]{6}|\.")
_POINTER = b"version https://git-lfs"


class Change(NamedTuple):
    """One model that git asks about. A version that does not exist is None."""

    path: str
    new_path: str
    old: str | None
    new: str | None


def split(arguments: Sequence[str]) -> tuple[list[str], Change | None]:
    """Our own flags, and the change if git appended one: seven arguments, or more for two paths.

    The eighth is the new path, and the ninth is a header that git does not always have.
    """
    for count in (7, 8, 9):
        if len(arguments) < count:
            continue
        path, old, old_id, old_mode, new, new_id, new_mode, *renamed = arguments[-count:]
        if all(map(_OBJECT.fullmatch, (old_id, new_id))) and all(map(_MODE.fullmatch, (old_mode, new_mode))):
            files = (None if mode == "." else file for file, mode in ((old, old_mode), (new, new_mode)))
            return list(arguments[:-count]), Change(path, renamed[0] if renamed else path, *files)
    if (
        "GIT_DIFF_PATH_TOTAL" in os.environ and arguments
    ):  # Of a file with a conflict, git gives only the path.
        return list(arguments[:-1]), Change(arguments[-1], arguments[-1], None, None)
    return list(arguments), None


def content(file: str, path: str, folder: Path) -> Path:
    """The file or, if it is only Git LFS's pointer, the model that it points to, fetched into `folder`."""
    with open(file, "rb") as pointer:
        if pointer.read(len(_POINTER)) != _POINTER:
            return Path(file)
    folder.mkdir()
    target = folder / Path(path).name
    environment = {name: value for name, value in os.environ.items() if name != "GIT_LFS_SKIP_SMUDGE"}
    with open(file, "rb") as pointer, open(target, "wb") as model:
        done = subprocess.run(
            ["git", "lfs", "smudge", "--", path],
            stdin=pointer,
            stdout=model,
            stderr=subprocess.PIPE,
            env=environment,
        )
    if done.returncode:
        raise ModelError(
            f"{quote(path)} is in Git LFS, which cannot supply this version. Run git lfs fetch --all."
        )
    return target


def comparable(*versions: Path) -> list["Model"]:
    """The models, without the values of any weight that one of them lacks.

    git hands over a model without its data files, and does not say which commit they could be taken from.
    """
    from onnxlab.graph import as_model, walk
    from onnxlab.graph.storage import weights

    models = [as_model(version) for version in versions]
    protos = [model.copy_proto() for model in models]
    tensors = [tensor for proto in protos for tensor, _ in walk.tensors(proto)]
    lacking = [tensor for tensor in tensors if weights.is_external(tensor) and weights.unread(tensor)]
    if not lacking:
        return models
    names = {tensor.name for tensor in lacking}
    data_files = {file for model in models for file in model.origin.data_files}
    for tensor in tensors:
        if (tensor.name and tensor.name in names) or (
            weights.is_external(tensor)
            and (weights.unread(tensor) or weights.place_of(tensor).location in data_files)
        ):
            weights.withhold(tensor)
    return [model.derive(proto) for model, proto in zip(models, protos, strict=True)]
