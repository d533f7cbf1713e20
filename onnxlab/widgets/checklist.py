"""The live view of a check. A click on a finding opens its comparison in the explorer."""

from typing import Any

from onnxlab.checking import Check, check
from onnxlab.checking.result import brief_findings, call_of, experiment_of, reproduction
from onnxlab.graph import as_model
from onnxlab.views import html
from onnxlab.views.report import Section, as_html, describe
from onnxlab.widgets.common import snapshot
from onnxlab.widgets.common.elements import Text
from onnxlab.widgets.common.variables import Variable, unpack
from onnxlab.widgets.explorer.explorer import Explorer, open_on
from onnxlab.widgets.listing import Listing

_HINT = "Click a finding to read all of it, and to open its comparison below."


class Checklist(Listing):
    """What `%onnxdiff` returns for one model."""

    def __init__(self, model: Any, synchronous: bool | None = None, **options: Any) -> None:
        given, self._variables = unpack({"a": model, **options})
        self._model = as_model(given.pop("a"))
        # All that can fail comes before the first widget: closing one that is loading upsets the browser.
        self._check = check(self._model, **given)
        self._call = call_of(self._check, self._variables)

        super().__init__(brief_findings(self._check), _HINT, synchronous)
        self._title.value = html.heading([("Check", self._model.name, "against itself")])
        self._headline = Text()
        self._headline.value = as_html(describe(self._check)[:1])
        self._start(self._headline, *self._listing, below=self._pair)

    @property
    def check(self) -> Check:
        """The result, as `check` gives it."""
        return self._check

    def _sentence(self, row: int) -> html.Html:
        return as_html([describe(self._check)[1 + row]])

    def _open(self, row: int) -> Explorer | None:
        if (made := experiment_of(self._check, name := list(self._check)[row])) is None:
            return None
        code = self._variables.get("a")
        a, b = (Variable(code, each) if code and each is self._model else each for each in (made.a, made.b))
        return open_on(made.comparison, a, b, made.options, self._synchronous, f"{self._call}[{name!r}]")

    def _heading(self) -> str:
        return f"{self._model.name} against itself"

    def _parts(self) -> tuple[list[html.Html], Section]:
        code = snapshot.displaying([f"check = {self._call}"], ["check"])
        return [as_html(describe(self._check)), *self._snapshots()], reproduction(self._check, code)

    def _as_text(self) -> str:
        return repr(self._check)
