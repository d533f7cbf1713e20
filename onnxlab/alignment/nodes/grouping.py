"""Bring together what two sides have in common."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def alike(
    left: Iterable[Item], right: Iterable[Item], key: Callable[[Item], Hashable]
) -> Iterator[tuple[list[Item], list[Item]]]:
    """The items of both sides that share a key, for each key but None that both sides have."""
    groups: dict[Hashable, tuple[list[Item], list[Item]]] = {}
    for item in left:
        groups.setdefault(key(item), ([], []))[0].append(item)
    groups.pop(None, None)
    for item in right if groups else ():
        if group := groups.get(key(item)):
            group[1].append(item)
    return (group for group in groups.values() if group[1])
