"""How values read in a table, in HTML and in the terminal alike."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from onnxlab.wording import count, plain, shorten

_LONGEST_CELL, _LONGEST_NAME = 120, 44


class Column(NamedTuple):
    """A column's heading and its cells, as text."""

    name: str
    cells: list[str]
    numeric: bool


def number(value: float, is_cosine: bool = False) -> str:
    """Three significant digits. There are more where those could read as 1, and where cosines differ."""
    if (0.99 if is_cosine else 0.999) < abs(value) < 1:
        return f"{min(abs(value), 0.999999) * np.sign(value):.6g}"
    if 1000 <= abs(value) < 1e6:
        return f"{value:,.0f}"
    if 0 < abs(value) < 0.001:
        return f"{value:.2e}"
    return f"{value:.3g}"


def columns(df: pd.DataFrame, limit: int) -> list[Column]:
    """The first `limit` rows as text. An index of labels comes first; row numbers are left out."""
    shown = df.head(limit) if len(df) > limit else df
    series = [(plain(name), values) for name, values in shown.items()]
    if not pd.api.types.is_integer_dtype(df.index) and len(df):
        series.insert(0, (plain(df.index.name or ""), shown.index.to_series()))
    return [
        Column(
            name,
            [fitted(cell(value, name), _LONGEST_CELL) for value in values],
            values.dtype.kind in "iuf",
        )
        for name, values in series
    ]


def more_rows(df: pd.DataFrame, limit: int) -> str:
    """The line under a table that says what it leaves out, or nothing."""
    hidden = len(df) - limit
    if hidden > 0:
        return f"… {count(hidden, 'more row')}"
    return "" if len(df) else "(no rows)"


def fitted(text: str, width: int) -> str:
    """A long name loses its middle. A sentence keeps every word, and only the names in it are shortened."""
    if len(text) <= width or " " not in text:
        return shorten(text, width)
    return shorten(" ".join(shorten(word, _LONGEST_NAME) for word in text.split(" ")), 3 * width)


def cell(value: Any, column: str) -> str:
    """One value, whole."""
    if isinstance(value, tuple | list):
        if "shape" in column:
            return "×".join("?" if size is None else plain(size) for size in value) or "scalar"
        return ", ".join(cell(item, column) for item in value)
    if pd.isna(value) is True:
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return number(float(value), "cosine" in column)
    if "bytes" in column.split("_") and isinstance(value, int | np.integer):
        return f"{value:,}"
    return plain(value)
