"""What a report is made of. All text is given as it is, since each renderer escapes it in its own way.

A report is short, as in a repr or a notebook, or `full`, as on a page or with the command's `--detail`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Sentence:
    """A finding: a few words that stand out, and the rest. `tone` is good, bad, warn or neutral."""

    lead: str
    text: str = ""
    tone: str = "neutral"


@dataclass(frozen=True)
class Notes:
    """What the reader should also know, a sentence each."""

    lines: Sequence[str]


@dataclass(frozen=True)
class Remark:
    """A line in small print."""

    text: str


@dataclass(frozen=True)
class Code:
    """Fixed-width text that keeps its lines."""

    text: str


@dataclass(frozen=True)
class Table:
    """The first rows of a table, and how many more there are."""

    frame: pd.DataFrame
    rows: int = 20
    rows_in_full: int = 1_000
    minor: Sequence[str] = ()  # columns that a terminal has no room for

    def limit(self, full: bool) -> int:
        return self.rows_in_full if full else self.rows


@dataclass(frozen=True)
class Picture:
    """It is drawn only by a renderer that can show it, so text never loads matplotlib."""

    draw: Callable[[], "Figure"]
    alt: str


@dataclass(frozen=True)
class Texts:
    """What both models generate, shaded by the KL. Like a picture, it is left out of plain text."""

    tokens: Mapping[str, pd.DataFrame]  # for "a" and "b"
    rest: str = ""  # stands for what B's text lacks


@dataclass(frozen=True)
class Section:
    """Parts under a title. Text cannot fold, so there a `folded` section shows only in a full report."""

    title: str
    parts: Sequence["Part"]
    folded: bool = False

    @classmethod
    def of_table(cls, title: str, table: Table, folded: bool = False) -> "Section":
        """A table without rows makes an empty section, which no renderer shows."""
        return cls(title, [table] if len(table.frame) else [], folded)


Part = Sentence | Notes | Remark | Code | Table | Picture | Texts | Section
Printable = Sentence | Remark | Code | Table


def printable(parts: Iterable[Part], unfold: bool) -> Iterator[tuple[str, Printable]]:
    """The parts that text can show, in a row. The first of each section comes with that section's title."""
    for part in parts:
        match part:
            case Section() if unfold or not part.folded:
                for place, (title, inner) in enumerate(printable(part.parts, unfold)):
                    yield title or ("" if place else part.title), inner
            case Notes():
                yield from (("", Sentence("Note", line)) for line in part.lines)
            case Sentence() | Remark() | Code() | Table():
                yield "", part
