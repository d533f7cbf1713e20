"""A report for the command: in colour where the terminal has it, and fitted to its width.

Everything reaches rich as `Text`, so that a name is never read as markup.
"""

from collections.abc import Iterable

import pandas as pd
import rich.table
from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.text import Text

from onnxlab.views.cells import Column, columns, more_rows
from onnxlab.views.palette import STATUSES, TONES
from onnxlab.views.report.parts import Part, Sentence, Table, printable
from onnxlab.views.report.to_text import block
from onnxlab.wording import plain

_SHORT = 12  # a column up to this wide is never folded


class Terminal(Console):
    """Standard output. What is shown in several calls reads as one report."""

    _has_printed = False

    def show(self, parts: Iterable[Part], full: bool = False) -> None:
        for title, part in printable(parts, unfold=full):
            if self._has_printed:
                self.print()
            self._has_printed = True
            if title:
                self.print(Text(plain(title), "bold"), soft_wrap=True)
            if isinstance(part, Table):
                frame = part.frame.drop(columns=list(part.minor), errors="ignore")
                self.print(_table(frame, part.limit(full), self.width))
                if footer := more_rows(frame, part.limit(full)):
                    self.print(Text(footer, "dim"))
                continue
            text = Text(block(part))
            if isinstance(part, Sentence):
                text.stylize(f"bold {TONES[part.tone].colour}", 0, len(plain(part.lead)))
            self.print(text, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means a mismatch, and makes git stop."""
        raise BrokenPipeError


def _table(df: pd.DataFrame, limit: int, width: int) -> rich.table.Table:
    """Long names fold and figures stay whole. If the columns cannot fit so, each row becomes a record."""
    result = rich.table.Table(box=SIMPLE_HEAD, show_edge=False, padding=0)
    shown = columns(df, limit)
    narrowest = sum(min(_width(column), _SHORT) + 1 for column in shown) - 1
    if len(shown) > 2 and narrowest > width:
        shown = [shown[0], _records(shown[1:])]
    cells = []
    for column in shown:
        result.add_column(
            Text(column.name),
            justify="right" if column.numeric else "left",
            overflow="fold",
            no_wrap=_width(column) <= _SHORT,
        )
        colours = STATUSES if column.name == "status" else {}
        cells.append([Text(cell, colours[cell].colour if cell in colours else "") for cell in column.cells])
    for row in zip(*cells, strict=True):
        result.add_row(*row)
    return result


def _width(column: Column) -> int:
    return max(map(len, [column.name, *column.cells]))


def _records(merged: list[Column]) -> Column:
    fields = [[f"{column.name}={cell}" if cell else "" for cell in column.cells] for column in merged]
    return Column("", ["  ".join(filter(None, row)) for row in zip(*fields, strict=True)], numeric=False)
