"""A view with a table of comparisons. A click on a row opens that one in an explorer below."""

import ipywidgets as w
import pandas as pd

from onnxlab.errors import OnnxLabError
from onnxlab.views import html
from onnxlab.widgets.common.elements import Hint, Text, box, problem
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.table import Table
from onnxlab.widgets.explorer.explorer import Explorer


class Listing(Panel):
    """What the variants and the checklist share."""

    def __init__(self, rows: pd.DataFrame, hint: str, synchronous: bool | None) -> None:
        super().__init__(synchronous)
        self._wanted: int | None = None
        self._opened: int | None = None
        self._table = Table(self._host, self._choose, rows=12, leads=False)
        self._table.fill(rows)
        self._about_row, self._pair = Text(), box("onnxlab-stack")
        self._listing: list[w.Widget] = [self._table, Hint(hint), self._about_row]

    @property
    def explorer(self) -> Explorer | None:
        """The view of the comparison that was opened last, if any."""
        self._wait()
        return next(iter(self._pair.children), None)

    def retire(self) -> None:
        for each in self._pair.children:
            each.retire()
        super().retire()

    def _open(self, row: int) -> Explorer | None:
        """None if nothing was compared for that row."""
        raise NotImplementedError

    def _sentence(self, row: int) -> html.Html:
        """What stands below the table while that row is chosen."""
        return html.Html()

    def _choose(self, row: int) -> None:
        self._wanted = row

    def _refresh(self) -> None:
        if (row := self._wanted) is None or row == self._opened:
            return
        earlier, opened = self._pair.children, None
        self._about_row.value = sentence = self._sentence(row)
        try:
            if opened := self._open(row):
                opened.on_settled(self._request)
        except OnnxLabError as error:
            self._about_row.value = html.join(sentence, problem(error, "Not opened"))
        self._opened, self._pair.children = row, [opened] if opened else []
        for each in earlier:
            each.close()

    def _release(self) -> None:
        for each in self._pair.children:
            each.close()

    def _snapshots(self) -> list[html.Html]:
        return [each.snapshot() for each in self._pair.children]
