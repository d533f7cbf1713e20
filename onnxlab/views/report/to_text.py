"""A report as plain text, for reprs and the messages of assertions."""

from collections.abc import Iterable

import pandas as pd

from onnxlab.views.cells import columns, fitted, more_rows
from onnxlab.views.report.parts import Code, Part, Printable, Remark, Sentence, Table, printable
from onnxlab.wording import plain


def as_text(parts: Iterable[Part], unfold: bool = False) -> str:
    """Tables stay short, also with `unfold`, which shows the folded sections."""
    return "\n\n".join(
        f"{plain(title)}\n{block(part)}" if title else block(part) for title, part in printable(parts, unfold)
    )


def block(part: Printable) -> str:
    match part:
        case Sentence():
            return plain(f"{part.lead}: {part.text}" if part.text else part.lead)
        case Remark():
            return plain(part.text)
        case Code():
            return "\n".join(f"    {plain(line)}" for line in part.text.expandtabs(4).splitlines())
        case Table():
            return _table(part.frame, part.rows)


def _table(df: pd.DataFrame, limit: int) -> str:
    padded = []
    for column in columns(df, limit):
        cells = [column.name, *(fitted(cell, 80) for cell in column.cells)]
        width = max(map(len, cells))
        padded.append([cell.rjust(width) if column.numeric else cell.ljust(width) for cell in cells])
    lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
    return "\n".join([*lines, more_rows(df, limit)]).rstrip("\n")
