"""Data that is not yet arrays, such as a folder of images: its items, and the user's function for each."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from onnxlab.errors import OptionError
from onnxlab.inputs.sources import files
from onnxlab.wording import count, quote, quoted

Preprocess = Callable[[Any], Any]

_SOUNDS = {".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".wma"}
_MEDIA = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".heic"),
    *(".ppm", ".pgm", ".dcm", ".mp4", ".avi", ".mov", ".mkv", ".webm", *_SOUNDS),
}
_HIDDEN = (".", "__MACOSX", "Thumbs.db", "desktop.ini")  # what systems leave in a folder, and do not show


class Item(NamedTuple):
    """One thing for `preprocess`. `file` is its name, if it is a file."""

    value: Any
    file: str = ""


class Items(NamedTuple):
    """All of them. `size` is 0 if it is not known in advance."""

    each: Iterable[Item]
    size: int
    note: str = ""


class Prepared(dict[str, Any]):
    """A sample's entries, with the file behind each of its rows, or the one behind all of them."""

    def __init__(self, entries: Mapping[str, Any], files: Sequence[str]) -> None:
        super().__init__(entries)
        self.files = tuple(files) if any(files) else ()


def items(inputs: Any) -> Items:
    if inputs is None:
        raise OptionError("preprocess makes a feed from each item of inputs. Give inputs too.")
    if isinstance(inputs, str | os.PathLike):
        return _files(Path(os.path.expanduser(inputs)))
    if isinstance(inputs, pd.DataFrame):
        return Items((Item(row) for _, row in inputs.iterrows()), len(inputs))
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        return Items([Item(inputs)], 1)
    return Items((Item(each, _file_name(each)) for each in inputs), length(inputs))


def length(items: Any) -> int:
    try:
        return len(items)
    except TypeError:  # a DataLoader over a stream has the method, but no length
        return 0


def apply(preprocess: Preprocess, item: Item, number: int) -> Any:
    which = quote(item.file) if item.file else f"item {number} of inputs"
    try:
        made = preprocess(item.value)
    except Exception as error:  # the user's own code
        raise OptionError(f"preprocess failed on {which}: {error!r}. Mend it, or leave that out.") from error
    if not (isinstance(made, Mapping | tuple | list) or hasattr(made, "__array__")):
        raise OptionError(
            f"preprocess returned {type(made).__name__} for {which}. Return a dict of arrays by input name."
        )
    return made


def stacked(pieces: Iterable[tuple[Prepared, Sequence[str]]], size: int) -> Iterator[Prepared]:
    """Join neighbours into batches of up to `size` rows. Each comes with the names of its entries with rows.

    Nothing is padded, so a piece of another shape starts a new batch.
    """
    batch: Prepared | None = None
    for piece, by_rows in pieces:
        if batch is not None and _fits(batch, piece, by_rows, size):
            joined = {name: np.concatenate([batch[name], piece[name]]) for name in by_rows}
            batch = Prepared(batch | joined, batch.files + piece.files)
            continue
        if batch is not None:
            yield batch
        batch = piece
    if batch is not None:
        yield batch


def refuse_media(path: Path, name: str, shape: Sequence[Any] | None) -> None:
    """Images and sounds can be fed in many ways, of which a model knows one. So none is guessed."""
    if not (found := media(path)):
        return
    if found[0].suffix.lower() in _SOUNDS:
        reading, value = 'sound, rate = soundfile.read(path, dtype="float32")', "sound[None]"
    else:
        sizes = [size if isinstance(size, int) else 224 for size in shape or ()]
        is_last = len(sizes) == 4 and sizes[3] in (1, 3)
        height, width = (sizes[1:3] if is_last else sizes[2:]) if len(sizes) == 4 else (224, 224)
        reading = f'image = PIL.Image.open(path).convert("RGB").resize(({width}, {height}))'
        value = f"numpy.float32(image){'' if is_last else '.transpose(2, 0, 1)'}[None] / 255"
    raise OptionError(
        f"inputs holds files such as {quote(found[0].name)}, and only you know how the model wants them. "
        f"Pass preprocess=preprocess, with the sizes and scaling that it was trained on:\n\n"
        f"def preprocess(path):\n    {reading}\n    return {{{name!r}: {value}}}"
    )


def media(path: Path) -> list[Path]:
    """The images, sounds and videos in a folder, or the file itself if it is one."""
    found = _listed(path) if path.is_dir() else [path] * path.exists()
    return [each for each in found if each.suffix.lower() in _MEDIA]


def _listed(folder: Path) -> list[Path]:
    """The files in a folder and in those below it, with 2.png before 10.png. Hidden ones are left out."""
    found: list[Path] = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
        found += [Path(root, name) for name in names if not name.startswith(_HIDDEN)]
    return sorted(found, key=files.natural_order)


def _files(path: Path) -> Items:
    """Beside images or sounds, a folder often holds a list of labels or a licence."""
    if not path.exists():
        raise OptionError(f"Cannot read inputs from {path}: no such file or folder. Check the path.")
    if not path.is_dir():
        return Items([Item(path, path.name)], 1)
    found = [Item(each, each.relative_to(path).as_posix()) for each in _listed(path)]
    if not found:
        raise OptionError(f"{path} holds no file for preprocess. Check the path.")
    others = [each.file for each in found if each.value.suffix.lower() not in _MEDIA]
    if len(others) in (0, len(found)):
        return Items(found, len(found))
    read = [each for each in found if each.value.suffix.lower() in _MEDIA]
    note = f"Only images, sounds and videos were read, and not {count(len(others), 'other file')}"
    return Items(read, len(read), f"{note}: {quoted(others, 3)}.")


def _file_name(item: Any) -> str:
    is_file = isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item))
    return Path(item).name if is_file else ""


def _fits(batch: Prepared, piece: Prepared, by_rows: Sequence[str], size: int) -> bool:
    if batch.keys() != piece.keys() or bool(batch.files) != bool(piece.files):
        return False
    return all(
        np.shape(batch[name])[1:] == value.shape[1:] and len(batch[name]) + len(value) <= size
        if name in by_rows
        else np.array_equal(batch[name], value)
        for name, value in piece.items()
    )
