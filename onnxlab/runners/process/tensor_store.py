"""Tensors that stay in the worker between calls, so that only their statistics cross to the caller.

These functions run in the worker. Tensors are stored in named groups, such as all that one run captured.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import psutil

from onnxlab.runners.runner import OutOfMemory

_groups: dict[str, dict[str, Any]] = {}


class Held(NamedTuple):
    """Where a tensor lies in the worker."""

    group: str
    name: str


def put(group: str, contents: Mapping[str, Any]) -> None:
    """Replace what a group holds."""
    _groups[group] = dict(contents)


def get(held: Held) -> Any:
    return _groups[held.group][held.name]


def drop(group: str) -> None:
    _groups.pop(group, None)


def clear() -> None:
    _groups.clear()


def fetch(wanted: Sequence[Held]) -> list[Any]:
    """These tensors themselves, for the caller."""
    return sendable([get(held) for held in wanted])


def sendable(results: list[Any]) -> list[Any]:
    """The results, unless the copies that it takes to send them would exhaust the memory."""
    tensors = (item for result in results for item in (result if isinstance(result, list) else [result]))
    size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors)
    if size > 1 << 24 and size > psutil.virtual_memory().available // 4:
        raise OutOfMemory(f"its results take {size / 2**30:.1f} GiB, which is too much for the free memory")
    return results
