"""A table to filter, sort, page through and choose from. Only the visible page goes to the browser."""

import math
from collections.abc import Callable, Collection
from typing import Any

import ipywidgets as w
import pandas as pd
import traitlets

from onnxlab.views import html
from onnxlab.views.cells import cell, columns
from onnxlab.widgets.common import STATIC
from onnxlab.widgets.common.elements import Scripted, box
from onnxlab.widgets.common.host import Host
from onnxlab.wording import count, quote


class Table(Scripted):
    """Rows are known by their labels in the table's index, which hold whole numbers."""

    _esm = STATIC / "table.js"
    value = traitlets.Unicode().tag(sync=True)  # the page, as HTML
    place = traitlets.Dict().tag(sync=True)  # which rows those are, how they are sorted, and the chosen one
    leads = traitlets.Bool().tag(sync=True)  # whether choosing a row brings the picture on screen

    def __init__(
        self, host: Host, on_choose: Callable[[int], None] | None = None, rows: int = 8, leads: bool = True
    ) -> None:
        super().__init__(leads=leads and on_choose is not None)
        self._host, self._rows = host, rows
        self._on_choose = on_choose and host.action(on_choose)
        self._all = self._shown = pd.DataFrame()
        self._lines: dict[int, str] = {}  # each row as text, made for the first search
        self._query, self._start, self._version = "", 0, 0
        self._within: tuple[str, Collection[int]] | None = None  # a block's name, and its rows
        self._order: tuple[str, bool] | None = None  # a column, and whether it ascends
        self.chosen: int | None = None
        self.on_msg(lambda _, message, __: self._receive(message))

    @property
    def html(self) -> html.Html:
        """The page, and a line that says what it leaves out."""
        page = self._shown.iloc[self._start : self._start + self._rows]
        limits = [f"in {self._within[0]}"] if self._within else []
        if self._query.strip():
            limits.append(f"with {quote(self._query.strip())}")
        words = []
        if len(page) < len(self._shown):
            words.append(f"Rows {self._start + 1:,} to {self._start + len(page):,} of {len(self._shown):,}.")
        if limits:
            words.append(f"Only those {' and '.join(limits)} are listed, of {count(len(self._all), 'row')}.")
        if self._order and self._order[0] in self._all:
            words.append(f"Sorted by {self._order[0]}, {'ascending' if self._order[1] else 'descending'}.")
        return html.join(html.table(page, self._rows), html.muted(" ".join(words)) if words else "")

    def fill(self, table: pd.DataFrame, chosen: int | None = None) -> None:
        self._all, self.chosen, self._lines = table, chosen, {}
        self._version += 1
        self._arrange()

    def filter(self, query: str) -> None:
        """Keep the rows in which every word occurs."""
        self._query = query
        self._arrange()

    def restrict(self, name: str, labels: Collection[int] | None) -> None:
        """Keep only these rows; None keeps all."""
        self._within = None if labels is None else (name, labels)
        self._arrange()

    def choose(self, label: int | None) -> None:
        """Mark a row, and turn to its page."""
        self.chosen = label
        if label in self._shown.index:
            self._start = (
                self._shown.index.get_indexer(pd.Index([label]))[0].item() // self._rows * self._rows
            )
        self._paint()

    def with_filter(self, hint: str, *beside: w.Widget) -> w.Box:
        text = w.Text(description="filter", placeholder=hint)
        text.observe(self._host.action(lambda change: self.filter(change.new)), "value")
        return box("onnxlab-stack", box("onnxlab-boxes onnxlab-filter", text, *beside), self)

    def _receive(self, message: dict[str, int]) -> None:
        if message.get("version", self._version) != self._version:
            return  # The click was meant for rows that have been replaced.
        if "sort" in message:
            self._sort(self._all.columns[message["sort"]])
        elif "turn" in message:
            last = max(len(self._shown) - 1, 0) // self._rows * self._rows
            self._start = min(max(self._start + message["turn"] * self._rows, 0), last)
            self._paint()
        elif self._on_choose:
            labels = self.place["labels"]
            label = message.get("label", labels[message["row"]] if message["row"] < len(labels) else None)
            if label is not None:
                self.choose(label)
                self._on_choose(label)
        self._host.request()

    def _sort(self, column: str) -> None:
        """Figures start with the largest, text with A. A second click reverses, and a third restores."""
        ascending = self._all[column].dtype.kind not in "iuf" and "shape" not in column
        first, second = (column, ascending), (column, not ascending)
        if self._order == first:
            self._order = second
        else:
            self._order = None if self._order == second else first
        self._arrange()

    def _arrange(self) -> None:
        table = self._all
        if self._within:
            table = table[table.index.isin(self._within[1])]
        if words := self._query.lower().split():
            self._lines = self._lines or _lines(self._all)
            table = table.loc[[row for row in table.index if all(word in self._lines[row] for word in words)]]
        if self._order and self._order[0] in table:
            column, ascending = self._order
            table = table.sort_values(column, ascending=ascending, kind="stable", key=_sortable)
        self._shown, self._start = table, 0
        self._paint()

    def _paint(self) -> None:
        page, order = self._shown.iloc[self._start : self._start + self._rows], self._order
        labels, names = [int(label) for label in page.index], list(page.columns)
        with self._host.painting, self.hold_sync():
            self.value = html.table(page, self._rows)
            self.place = {
                "version": self._version,
                "labels": labels,
                "start": self._start,
                "total": len(self._shown),
                "sorted": [names.index(order[0]), order[1]] if order and order[0] in names else None,
                "chosen": labels.index(self.chosen) if self.chosen in labels else None,
            }


def without_blanks(table: pd.DataFrame) -> pd.DataFrame:
    """The table less its columns that hold nothing."""
    return table.loc[:, (table.notna() & table.astype(object).ne("")).any()] if len(table) else table


def as_fields(table: pd.DataFrame) -> pd.DataFrame:
    """The first row, turned into a column."""
    fields = [(column.name, *column.cells) for column in columns(table, 1)] if len(table) else []
    return pd.DataFrame(fields, columns=["field", "value"])


def _lines(table: pd.DataFrame) -> dict[int, str]:
    """Each row as it reads on screen, but with whole names."""
    names = list(map(str, table.columns))
    rows = zip(table.index, table.itertuples(index=False), strict=True)
    return {label: " ".join(map(cell, row, names)).lower() for label, row in rows}


def _sortable(column: pd.Series) -> pd.Series:
    """Shapes sort by their number of elements, in which a dynamic size counts as 1."""
    if column.dtype != object:
        return column
    return column.map(_elements if "shape" in str(column.name) else lambda value: cell(value, ""))


def _elements(shape: Any) -> float:
    if not isinstance(shape, tuple):
        return math.nan
    return float(math.prod(size for size in shape if isinstance(size, int)))
