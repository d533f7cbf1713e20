"""Arrays in .npy and .npz files, read a few rows at a time so that a large file needs little memory."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from onnxlab.errors import OptionError

SUFFIXES = (".npy", ".npz")
UNNAMED = "arr_0"  # what NumPy calls an array that was saved without a name
_CHUNK_BYTES = 1 << 20
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


class StoredArray:
    """One array on disk: a .npy file, or a `member` of an .npz file."""

    def __init__(self, path: Path, member: str | None = None) -> None:
        self._path, self._member = path, member
        with self._opened() as file:
            self.shape, self._by_columns, self._dtype = _header(file)

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        with self._opened() as file:
            return npy.read_array(file, allow_pickle=False)

    def batches(self, size: int) -> Iterator[np.ndarray]:
        if self._by_columns or self._dtype.hasobject:  # its rows do not lie one after the other
            whole = np.asarray(self)
            yield from (whole[start : start + size] for start in range(0, len(self), size))
            return
        with self._opened() as file:
            # An archive's checksum is tested at the end of a member, which is too late for the first batches.
            while self._member and file.read(_CHUNK_BYTES):
                pass
            file.seek(0)
            _header(file)
            for start in range(0, len(self), size):
                shape = (min(size, len(self) - start), *self.shape[1:])
                wanted = math.prod(shape) * self._dtype.itemsize
                if len(data := file.read(wanted)) < wanted:
                    raise EOFError("it ends too early")
                yield np.frombuffer(data, self._dtype).reshape(shape)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with _explained(self._path):
            if self._member is None:
                with open(self._path, "rb") as file:
                    yield file
            else:
                with zipfile.ZipFile(self._path) as archive, archive.open(self._member) as member:
                    yield member


def arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a file, by name."""
    if not path.is_file():
        raise OptionError(f"Cannot read inputs from {path}: no such file. Check the path.")
    with _explained(path):
        with open(path, "rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                return {UNNAMED: StoredArray(path)}
        with zipfile.ZipFile(path) as archive:
            members = archive.namelist()
    return {member.removesuffix(".npy"): StoredArray(path, member) for member in members}


def listed(folder: Path) -> list[Path]:
    """The array files of a folder, with 2.npz before 10.npz. Hidden files are left out."""
    found = (path for path in folder.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] != ".")
    return sorted(found, key=natural_order)


def natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.as_posix())


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_old = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if is_old else npy.read_array_header_2_0(file)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OptionError:
        raise
    except _DAMAGE as error:
        raise OptionError(
            f"Cannot read inputs from {path}: it is damaged, or is no .npz or .npy file of plain arrays "
            f"({str(error).rstrip('.')}). Write it with numpy.savez(path, name=array)."
        ) from error
