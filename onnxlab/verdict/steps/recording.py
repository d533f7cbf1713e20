"""Records that must be gone through again, and may be too many to hold in memory."""

import pickle
import tempfile
import threading
import weakref
from array import array
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from onnxlab.graph.storage import scratch

_Record = TypeVar("_Record")
_IN_MEMORY = 4 << 20  # bytes


class Recording(Generic[_Record]):
    """A list that only grows. Past a few MiB, it lies in a temporary file without a name."""

    def __init__(self, records: Iterable[_Record] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115 (it lives as long as this does)
        self._starts, self._lock = array("q"), threading.Lock()
        weakref.finalize(self, self._file.close)
        for record in records:
            self.append(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recording, (), None, (self[number] for number in range(len(self)))

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> _Record:
        with self._lock:
            self._file.seek(self._starts[number])
            return pickle.load(self._file)

    def append(self, record: _Record) -> None:
        with self._lock, scratch.writing():
            self._starts.append(self._file.seek(0, 2))
            pickle.dump(record, self._file, pickle.HIGHEST_PROTOCOL)
