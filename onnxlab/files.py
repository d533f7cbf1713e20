"""Writing files: each appears whole or not at all, and none replaces what it was made from."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxlab.errors import OptionError
from onnxlab.wording import quote


def typed_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path of a file to write. Spaces around it are a slip, and a folder is refused."""
    text = os.fspath(path).strip()
    if not text:
        raise OptionError("The path is empty. Give the name of the file to write.")
    target = Path(os.path.expanduser(text)).absolute()
    if text.endswith(("/", os.sep)) or os.path.isdir(target):
        raise OptionError(f"{quote(text)} names a folder. Add the name of the file to write.")
    return target


def is_among(file: Path, others: Iterable[str]) -> bool:
    """Whether `file` is one of `others`, under any spelling and through any link."""
    for other in others:
        with suppress(OSError, ValueError):
            if file.samefile(other):
                return True
    return False


def spare(sources: Iterable[str], target: Path) -> None:
    """Refuse to write over one of the files that a result was made from."""
    if is_among(target, sources):
        raise OptionError(
            f"{quote(target)} is an input that this result was made from, so it was left alone. "
            "Choose another path."
        )


@contextmanager
def replacing(target: Path) -> Iterator[BinaryIO]:
    """A file that takes `target`'s place once it is whole."""
    draft = target.parent / f".{uuid.uuid4().hex}.part"
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def replacing_in(folder: Path, superseded: Iterable[Path], sources: Collection[str]) -> Iterator[Path]:
    """An empty folder whose files go into `folder` once all are whole, while the `superseded` ones go out.

    After an error `folder` is as it was, or still does not exist.
    """
    work = folder / f".{uuid.uuid4().hex}.part"
    with ExitStack() as undo:
        _make_folder(draft := work / "new", undo)
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        yield draft
        new = {folder / file.relative_to(draft): file for file in sorted(draft.rglob("*")) if file.is_file()}
        targets = dict.fromkeys([*new, *superseded])
        for target in targets:
            spare(sources, target)
        for number, target in enumerate(targets):
            if target.is_symlink() or target.is_file():
                _move(target, work / str(number), undo)
            if target in new:
                _make_folder(target.parent, undo)
                _move(new[target], target, undo)
        undo.pop_all()
    shutil.rmtree(work, ignore_errors=True)


def _move(file: Path, target: Path, undo: ExitStack) -> None:
    os.replace(file, target)
    undo.callback(os.replace, target, file)


def _make_folder(folder: Path, undo: ExitStack) -> None:
    for each in reversed([folder, *folder.parents]):
        if not each.is_dir():
            each.mkdir()
            undo.callback(_remove_if_empty, each)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def report_path(path: str | os.PathLike[str]) -> Path:
    """Where a page may be written: it replaces an earlier page, and never a model or its data."""
    target = typed_path(path)
    with suppress(OSError):  # writing will say what is wrong
        if target.is_file() and not _is_page(target):
            raise OptionError(
                f"{quote(os.fspath(path))} exists and is no report, so it was left alone. "
                "Choose a name that ends in .html."
            )
    return target


def write_report(path: str | os.PathLike[str], text: str) -> None:
    target = report_path(path)
    try:
        if target.exists() and not target.is_file():  # such as /dev/stdout
            target.write_bytes(text.encode())
            return
        with replacing(target.resolve()) as file:
            file.write(text.encode())
    except OSError as error:
        raise OptionError(
            f"cannot write {quote(os.fspath(path))}: {error.strerror}. Choose another path."
        ) from error


def _is_page(file: Path) -> bool:
    with open(file, "rb") as opened:
        head = opened.read(256).lower()
    if not head or head.lstrip().startswith((b"<!doctype html", b"<html")):
        return True
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in head)
    return is_text and file.resolve().suffix.lower() in (".html", ".htm")
