"""A table to filter, sort, page through and choose from. Only the visible page goes to the browser."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import pandas as pd
import traitlets

from onnxlab.views import html
from onnxlab.views.cells import columns
from onnxlab.widgets.common.elements import box


class Table(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("table.js").read_text("utf-8")
    value = traitlets.Unicode().tag(sync=True)  # the page, as HTML
    place = traitlets.Dict().tag(sync=True)  # which rows those are, how they are sorted, and the chosen one

    def __init__(
        self, on_choose: Callable[[Any], None], on_change: Callable[[], None], rows: int = 8
    ) -> None:
        """`on_choose` gets the index label of a clicked row."""
        super().__init__()
        self._on_choose, self._on_change, self._rows = on_choose, on_change, rows
        self._all = self._shown = pd.DataFrame()
        self._lines: list[str] = []  # each row as text, made for the first search
        self._query, self._start = "", 0
        self._order: tuple[str, bool] | None = None  # a column, and whether it ascends
        self._chosen: object = None
        self.on_msg(lambda _, message, __: self._receive(message))

    @property
    def html(self) -> html.Html:
        """The page, and how many rows follow it."""
        return html.table(self._shown.iloc[self._start :], self._rows)

    def fill(self, table: pd.DataFrame, chosen: object = None) -> None:
        """Show a table whose index holds whole numbers."""
        self._all, self._chosen, self._lines = table, chosen, []
        self._arrange()

    def filter(self, query: str) -> None:
        """Keep the rows in which every word occurs."""
        self._query = query
        self._arrange()
        self._on_change()

    def choose(self, label: object) -> None:
        self._chosen = label
        self._paint()

    def with_filter(self, hint: str) -> w.Box:
        text = w.Text(description="filter", placeholder=hint, _dom_classes=["onnxlab-filter"])
        text.observe(lambda change: self.filter(change.new), "value")
        return box("onnxlab-stack", text, self)

    def _receive(self, message: dict[str, int]) -> None:
        if "sort" in message:
            self._sort(self._all.columns[message["sort"]])
        elif "turn" in message:
            last = max(len(self._shown) - 1, 0) // self._rows * self._rows
            self._start = min(max(self._start + message["turn"] * self._rows, 0), last)
            self._paint()
        elif (position := self._start + message["row"]) < len(self._shown):
            self.choose(label := int(self._shown.index[position]))
            self._on_choose(label)
        self._on_change()

    def _sort(self, column: str) -> None:
        """Figures start with the largest, text with A. A second click reverses, and a third restores."""
        first = column, self._all[column].dtype.kind not in "iuf"
        second = column, not first[1]
        self._order = second if self._order == first else None if self._order == second else first
        self._arrange()

    def _arrange(self) -> None:
        table = self._all
        if words := self._query.lower().split():
            rows = table.itertuples(index=False)
            lines = self._lines = self._lines or [" ".join(map(_searchable, row)).lower() for row in rows]
            table = table.iloc[[n for n, line in enumerate(lines) if all(word in line for word in words)]]
        if self._order and self._order[0] in table:
            table = table.sort_values(self._order[0], ascending=self._order[1], kind="stable", key=_sortable)
        self._shown, self._start = table, 0
        self._paint()

    def _paint(self) -> None:
        page, order = self._shown.iloc[self._start : self._start + self._rows], self._order
        labels, names = list(page.index), list(page.columns)
        with self.hold_sync():
            self.value = html.table(page, self._rows)
            self.place = {
                "start": self._start,
                "stop": self._start + len(page),
                "total": len(self._shown),
                "sorted": [names.index(order[0]), order[1]] if order and order[0] in names else None,
                "chosen": labels.index(self._chosen) if self._chosen in labels else None,
            }


def without_blanks(table: pd.DataFrame) -> pd.DataFrame:
    """The table less its columns that hold nothing."""
    return table.loc[:, (table.notna() & table.astype(object).ne("")).any()] if len(table) else table


def as_fields(table: pd.DataFrame) -> pd.DataFrame:
    """The first row, turned into a column."""
    fields = [(column.name, *column.cells) for column in columns(table, 1)] if len(table) else []
    return pd.DataFrame(fields, columns=["field", "value"])


def _searchable(cell: Any) -> str:
    if isinstance(cell, tuple):
        return "×".join(map(str, cell))
    return "" if pd.isna(cell) is True else str(cell)


def _sortable(column: pd.Series) -> pd.Series:
    """A column of shapes mixes sizes, names and None."""
    return column.map(_searchable) if column.dtype == object else column
