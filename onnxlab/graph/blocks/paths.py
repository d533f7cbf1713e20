"""Arithmetic on block paths."""

import re
from collections.abc import Iterable
from typing import NamedTuple

# PyTorch writes `layer.3`, or `3` alone for a top-level Sequential. Keras writes `layer_3` or `layer_._3`.
_NUMBERED = re.compile(r"(?:(.+?)(?:_\._|[._]))?([0-9]{1,6})")


class Numbered(NamedTuple):
    """One of a series of modules, such as `layer.3`."""

    series: str
    number: int


def numbered(part: str) -> Numbered | None:
    """The series and number in one part of a path, if it has them."""
    found = _NUMBERED.fullmatch(part)
    return Numbered(found[1] or "", int(found[2])) if found else None


def parts(path: str) -> list[str]:
    return path.split("/") if path else []


def lineage(path: str) -> list[str]:
    """The whole model, each block on the way down, and the block itself."""
    names = parts(path)
    return ["/".join(names[:depth]) for depth in range(len(names) + 1)]


def common(paths: Iterable[str]) -> str:
    """The smallest block that holds all of these."""
    shared = []
    for level in zip(*map(parts, set(paths)), strict=False):
        if len(set(level)) > 1:
            break
        shared.append(level[0])
    return "/".join(shared)


def layer_of(path: str) -> str:
    """The outermost numbered block that holds this one, or the whole model if there is none."""
    return next((block for block in lineage(path) if numbered(block.rpartition("/")[2])), "")
