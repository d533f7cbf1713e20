"""Temporary files that do not outlast their process, even one that is killed.

They lie in one folder for each process, which holds a lock on it. The system frees a lock however its process
ends, so the next process that loads a model can tell which folders are abandoned, and removes them.
"""

import errno
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from onnxlab.errors import ModelError, RunError

_PREFIX = "onnxlab-scratch-"
_LOCKED = "locked"  # a file that the owner makes once it holds the lock; a folder without it is being set up
_PROBE_BYTES = 1 << 16


class File:
    """The `path` for a temporary file, which is removed with this object. Write to it within `writing()`."""

    def __init__(self, suffix: str = "") -> None:
        home = _home()
        self.path = str(home.path / f"{uuid.uuid4().hex}{suffix}")
        weakref.finalize(self, _remove_file, self.path, home)

    def __deepcopy__(self, memo: dict[int, Any]) -> "File":
        return self  # A copy would not keep the file alive.


@contextmanager
def folder() -> Iterator[Path]:
    """An empty temporary folder for the length of the block. If it fills up, a `ModelError` says so."""
    home = _home()
    with writing():
        made = tempfile.TemporaryDirectory(dir=home.path, ignore_cleanup_errors=True)
    with made as path:
        try:
            yield Path(path)
        except (ModelError, RunError):
            # ONNX Runtime does not say why a write failed, and may just leave the file cut short.
            with writing():
                for each in [*filter(Path.is_file, Path(path).iterdir()), Path(path, "probe")]:
                    with each.open("ab") as file:
                        file.write(bytes(_PROBE_BYTES))
            raise


@contextmanager
def writing() -> Iterator[None]:
    """Turn a failure to write a temporary file into a `ModelError` that names the folder and the remedy."""
    try:
        yield
    except OSError as error:
        cause = "it is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror or str(error)
        place = tempfile.tempdir or os.environ.get("TMPDIR") or "of this system"
        raise ModelError(
            f"Cannot write to the temporary folder {place}: {cause}. Make room there, or name another folder "
            "in the environment variable TMPDIR or in tempfile.tempdir."
        ) from error


@cache
def remove_abandoned() -> None:
    """Remove the folders of processes that were killed. It runs once in a process."""
    with suppress(OSError):
        for mark in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCKED}"):
            with suppress(OSError):  # The folder is in use, or it is another user's.
                _lock(mark.parent).release()
                shutil.rmtree(mark.parent)


class _Home:
    """This process's folder. It lasts as long as any file in it."""

    def __init__(self, parent: str) -> None:
        self.path, self.owner = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve(), os.getpid()
        weakref.finalize(self, _remove_home, self.path, self.owner, _lock(self.path))
        (self.path / _LOCKED).touch()


_homes: weakref.WeakValueDictionary[tuple[int, str], _Home] = weakref.WeakValueDictionary()


def _home() -> _Home:
    remove_abandoned()
    with writing():
        parent = tempfile.gettempdir()
        home = _homes.get((os.getpid(), parent))
        if home is None or not home.path.is_dir():  # A system's cleaner removes folders that look idle.
            home = _homes[os.getpid(), parent] = _Home(parent)
    return home


def _lock(folder: Path) -> BaseFileLock:
    """Lock a folder. Raises `OSError` if another process holds it."""
    lock = FileLock(folder / "lock", thread_local=False)
    lock.acquire(blocking=False)
    return lock


def _remove_file(path: str, home: _Home) -> None:
    if os.getpid() == home.owner:  # A forked child must leave its parent's files alone.
        with suppress(OSError):
            os.remove(path)


def _remove_home(path: Path, owner: int, lock: BaseFileLock) -> None:
    if os.getpid() == owner:
        lock.release()
        shutil.rmtree(path, ignore_errors=True)
