"""Writing files: each appears whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
        head = opened.read(256).lstrip().lower()
    if not head or head.startswith((b"<!doctype html", b"<html")):
        return True
    is_text = all(byte >= 32 or byte in b"\t\r\n" for byte in head)
    return is_text and file.resolve().suffix.lower() in (".html", ".htm")
