"""Tables as plain text for reprs, and as rich tables for the terminal."""

from shutil import get_terminal_size
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.views.cells import Column, columns, fitted, more_rows
from onnxlab.views.palette import STATUSES
from onnxlab.wording import plain

if TYPE_CHECKING:
    from rich.table import Table

__all__ = ["plain", "rich_table", "table"]

_SHORT = 12  # a column up to this wide is never folded


def table(df: pd.DataFrame, limit: int = 20) -> str:
    """The first `limit` rows in aligned columns."""
    padded = []
    for column in columns(df, limit):
        cells = [column.name, *(fitted(cell, 80) for cell in column.cells)]
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([*lines, more_rows(df, limit)]).rstrip("\n")


def rich_table(df: pd.DataFrame, title: str = "", limit: int = 20) -> "Table":
    """The first `limit` rows for a rich console. Cells are `Text`, so that names are never read as markup.

    Long names fold and figures stay whole. If the columns cannot fit so, each row is written as a record.
    """
    from rich.box import SIMPLE_HEAD
    from rich.table import Table
    from rich.text import Text

    result = Table(
        title=Text(plain(title), "bold"),
        caption=Text(more_rows(df, limit), "dim"),
        title_justify="left",
        caption_justify="left",
        box=SIMPLE_HEAD,
        show_edge=False,
        padding=0,
    )
    shown = columns(df, limit)
    narrowest = sum(min(_width(column), _SHORT) + 1 for column in shown) - 1
    if len(shown) > 2 and narrowest > get_terminal_size().columns:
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
