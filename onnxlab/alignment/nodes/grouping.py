"""Bring together what two sides have in common."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def alike(
    left: Iterable[Item], right: Iterable[Item], key: Callable[[Item], Hashable]
) -> list[tuple[list[Item], list[Item]]]:
    """The items of both sides that share a key, for each key but None that both sides have."""
    lefts: dict[Hashable, list[Item]] = {}
    for item in left:
        lefts.setdefault(key(item), []).append(item)
    lefts.pop(None, None)
    if not lefts:
        return []
    rights: dict[Hashable, list[Item]] = {}
    for item in right:
        if (shared := key(item)) in lefts:
            rights.setdefault(shared, []).append(item)
    if not rights:  # This is the usual case, and pairing comes here thousands of times.
        return []
    return [(items, rights[shared]) for shared, items in lefts.items() if shared in rights]
