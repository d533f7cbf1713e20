"""Names for models and paths: enough to tell them apart, without saying where their owner keeps things."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

ELIDED = "…"  # stands for the folders that a path leaves out

_NEAR = 2  # a file at most this many folders above the working one keeps a path that leads to it
_ABSOLUTE = re.compile(r"(?<![\w.~…/\\])(/|[A-Za-z]:\\)")
_SEPARATOR = re.compile(r"[/\\]")


class Named(Protocol):
    """Something with a name, which may be a file."""

    @property
    def name(self) -> str: ...
    @property
    def path(self) -> Path | None: ...


def labels(models: Sequence[Named]) -> tuple[str, ...]:
    """Each model's name. Different files of one name get as much of their paths as tells them apart."""
    paths = [model.path for model in models if model.path]
    found = []
    for model in models:
        if model.path is None or len(_ending(model.path, paths)) == 1:
            found.append(model.name)
        else:
            found.append(discreet(model.path, paths).removeprefix(f"{ELIDED}/"))
    return tuple(found)


def discreet(path: Path, others: Sequence[Path] = ()) -> str:
    """A path from the working folder if the file is near it, and otherwise only its end.

    The end starts with "…/", so that it cannot lead to another file of the same name.
    """
    here, path = Path.cwd(), path.absolute()
    if path.is_relative_to(here):
        return path.relative_to(here).as_posix()
    for steps, above in enumerate(here.parents[:_NEAR], 1):
        if above != above.parent and path.is_relative_to(above):
            return "../" * steps + path.relative_to(above).as_posix()
    return "/".join([ELIDED, *_ending(path, others)])


def without_folders(message: str) -> str:
    """A message with its absolute paths made discreet. Tensor names look alike, but name no real folder."""
    done, position = [], 0
    while start := _ABSOLUTE.search(message, position):
        rest = message[start.start() :][:1000]
        ends = [each.end() for each in _SEPARATOR.finditer(rest, len(start[0]))]
        end = max((end for end in ends if os.path.isdir(rest[:end])), default=0)
        if end:
            done += [message[position : start.start()], discreet(Path(rest[:end], "x")).removesuffix("x")]
            position = start.start() + end
        else:
            done.append(message[position : start.end()])
            position = start.end()
    return "".join([*done, message[position:]])


def file_size(size: float) -> str:
    """Such as "90.4 MB"."""
    units = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    return next((f"{size / n:.1f} {unit}" for n, unit in units if size >= n), f"{size:.0f} B")


def _ending(path: Path, others: Sequence[Path]) -> tuple[str, ...]:
    """The fewest last parts of a path that none of the other paths ends in."""
    length = 1
    while any(other != path and other.parts[-length:] == path.parts[-length:] for other in others):
        length += 1
    return path.parts[max(1, len(path.parts) - length) :]
