"""The live view of a check. A click on a finding opens its comparison in the explorer."""

from typing import Any

from onnxlab.checking import Check, check
from onnxlab.checking.result import call_of, experiment_of, reproduction
from onnxlab.errors import OnnxLabError
from onnxlab.graph import as_model
from onnxlab.views import html
from onnxlab.views.report import Section, as_html, describe
from onnxlab.widgets.common import snapshot, table
from onnxlab.widgets.common.elements import Hint, Text, box, problem
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.variables import unpack
from onnxlab.widgets.explorer.explorer import Explorer, open_on


class Checklist(Panel):
    """What `%onnxdiff` returns for one model."""

    def __init__(self, model: Any, synchronous: bool | None = None, **options: Any) -> None:
        given, self._variables = unpack({"a": model, **options})
        self._model = as_model(given.pop("a"))
        # All that can fail comes before the first widget: closing one that is loading upsets the browser.
        self._check = check(self._model, **given)
        self._call = call_of(self._check, self._variables)

        super().__init__(synchronous)
        self._wanted: int | None = None
        self._opened: int | None = None
        self._title.value = html.heading([("Check", self._model.name, "against itself")])
        self._headline, self._chosen = Text(), Text()
        self._headline.value = as_html(describe(self._check)[:1])
        self._table = table.Table(self._host, self._choose, leads=False)
        self._table.fill(self._check.findings[["property", "status", "node", "detail"]])
        hint = Hint("Click a finding to read all of it, and to open its comparison below.")
        self._pair = box("onnxlab-stack")
        self._start(self._headline, self._table, hint, self._chosen, below=self._pair)

    @property
    def check(self) -> Check:
        """The result, as `check` gives it."""
        return self._check

    @property
    def explorer(self) -> Explorer | None:
        """The view of the comparison that was opened last, if any."""
        self._wait()
        return next(iter(self._pair.children), None)

    def retire(self) -> None:
        for each in self._pair.children:
            each.retire()
        super().retire()

    def _choose(self, row: int) -> None:
        self._wanted = row

    def _refresh(self) -> None:
        if (row := self._wanted) is None or row == self._opened:
            return
        earlier, opened = self._pair.children, []
        self._chosen.value = sentence = as_html([describe(self._check)[1 + row]])
        try:
            if made := experiment_of(self._check, name := list(self._check)[row]):
                code = f"{self._call}[{name!r}]"
                opened = [open_on(made.comparison, made.a, made.b, made.options, self._synchronous, code)]
                opened[0].on_settled(self._request)
        except OnnxLabError as error:
            self._chosen.value = html.join(sentence, problem(error, "Not opened"))
        self._opened, self._pair.children = row, opened
        for each in earlier:
            each.close()

    def _release(self) -> None:
        for each in self._pair.children:
            each.close()

    def _heading(self) -> str:
        return f"{self._model.name} against itself"

    def _parts(self) -> tuple[list[html.Html], Section]:
        parts = [as_html(describe(self._check)), *(each.snapshot() for each in self._pair.children)]
        return parts, reproduction(self._check, snapshot.displaying([f"check = {self._call}"], ["check"]))

    def _as_text(self) -> str:
        return repr(self._check)
