"""Tables as plain text for reprs, and as rich tables for the terminal."""

from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.views.cells import columns, more_rows, plain, shorten
from onnxlab.views.palette import STATUSES

if TYPE_CHECKING:
    from rich.table import Table

__all__ = ["plain", "rich_table", "table"]


def table(df: pd.DataFrame, limit: int = 20) -> str:
    """The first `limit` rows in aligned columns."""
    padded = []
    for column in columns(df, limit):
        cells = [column.name, *(shorten(cell, 80) for cell in column.cells)]
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([*lines, more_rows(df, limit)]).rstrip("\n")


def rich_table(df: pd.DataFrame, title: str = "", limit: int = 20) -> "Table":
    """The first `limit` rows for a rich console. Cells are `Text`, so that names are never read as markup."""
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
    cells = []
    for column in columns(df, limit):
        result.add_column(Text(column.name), justify="right" if column.numeric else "left", overflow="fold")
        colours = STATUSES if column.name == "status" else {}
        cells.append([Text(cell, colours[cell].colour if cell in colours else "") for cell in column.cells])
    for row in zip(*cells, strict=True):
        result.add_row(*row)
    return result
