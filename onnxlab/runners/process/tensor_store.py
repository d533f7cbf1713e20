"""Tensors that stay in the worker between calls, so that only their statistics cross to the caller.

These functions run in the worker. A shelf is a named set of tensors, such as all that one run captured.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil

_shelves: dict[str, dict[str, Any]] = {}


class Held(NamedTuple):
    """Where a tensor lies in the worker."""

    shelf: str
    name: str


def put(shelf: str, contents: Mapping[str, Any]) -> None:
    """Replace what a shelf holds."""
    _shelves[shelf] = dict(contents)


def get(held: Held) -> Any:
    return _shelves[held.shelf][held.name]


def drop(*names: str) -> None:
    for shelf in names:
        _shelves.pop(shelf, None)


def clear() -> None:
    _shelves.clear()


def fetch(wanted: Sequence[Held]) -> list[Any]:
    """These tensors themselves, for the caller."""
    return sendable([get(held) for held in wanted])


def sendable(results: list[Any]) -> list[Any]:
    """The results, unless the copies that it takes to send them would exhaust the memory."""
    tensors = (item for result in results for item in (result if isinstance(result, list) else [result]))
    size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors)
    if size > 1 << 24 and size > psutil.virtual_memory().available // 4:
        raise MemoryError(f"its results take {size / 2**30:.1f} GiB, which is too much for the free memory")
    return results
