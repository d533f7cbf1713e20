"""Result tables: DataFrames with fixed columns and dtypes, also when empty."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

# pandas 3's own text type. With `pd.NA` for missing values, `if row.op == "Add"` would raise.
# Before pandas 2.3 there is no such type, and plain objects behave as it does.
_TEXT: Any = object if pd.__version__.startswith("2.2.") else pd.StringDtype("python", na_value=np.nan)


def frame(rows: Iterable[Sequence[Any] | Mapping[str, Any]], columns: Mapping[str, str]) -> pd.DataFrame:
    """A table of `rows`: tuples in column order, or dicts in which a missing key is a missing value.

    `columns` maps names to dtypes. Missing text in a "string" column is NaN, so test it with `pd.isna`.
    """
    records = [[row.get(name) for name in columns] if isinstance(row, Mapping) else row for row in rows]
    cells = zip(*records, strict=True) if records else [()] * len(columns)
    index = pd.RangeIndex(len(records))
    pairs = zip(columns.items(), cells, strict=True)
    return pd.DataFrame({name: _column(values, dtype, index) for (name, dtype), values in pairs}, index)


def _column(values: Sequence[Any], dtype: str, index: pd.Index) -> Any:
    """A bare array where one will do. A Series costs ten times as much, and a slider makes many tables."""
    if dtype in ("float64", "int64"):
        return np.array(values, dtype)
    if dtype not in ("string", "object"):
        return pd.Series(values, index, dtype=dtype)
    if dtype == "string" and _TEXT is object:
        values = [np.nan if value is None else value for value in values]
    cells = np.fromiter(values, object, len(values))  # keeps a tuple in one cell
    if dtype == "object" or _TEXT is object:
        return pd.Series(cells, index, dtype=object)  # pandas 3 would turn a bare array of words into text.
    return pd.array(cells, dtype=_TEXT)
