"""The pattern lab."""

import os
import threading
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd

from onnxlab.comparing import Comparison
from onnxlab.errors import OptionError, PatternError
from onnxlab.graph import Graph, Model, ModelLike, as_model, collector
from onnxlab.patterns import Matches, Pattern, rewrite
from onnxlab.patterns.starters import STARTERS
from onnxlab.views import html
from onnxlab.widgets.common import markup, snapshot
from onnxlab.widgets.common.check import Check, known_options
from onnxlab.widgets.common.elements import Text, box, mark, show
from onnxlab.widgets.common.panel import Panel
from onnxlab.widgets.common.picture import Picture
from onnxlab.widgets.common.table import Table
from onnxlab.widgets.lab.history import History
from onnxlab.widgets.lab.picker import Picker
from onnxlab.widgets.lab.search import Search, mistake
from onnxlab.wording import count

_PLACEHOLDER = "s = Sigmoid(x)\ny = Mul(x, s)\n=>\ny = HardSwish(x)"
_INVITATION = "Type a pattern, choose a starter, or click nodes in the picture."


class PatternLab(Panel):
    """Edit a pattern and see its matches as you type. With `=>`, preview, check and apply the rewrite.

    The `options` are those of `compare`, for checking a rewrite. `synchronous` is as for `explore`.
    """

    def __init__(
        self, model: ModelLike, text: str = "", *, synchronous: bool | None = None, **options: Any
    ) -> None:
        known_options(options)
        if not isinstance(text, str):
            raise OptionError(f"text is a {type(text).__name__}. Give the pattern as a string.")
        self._spelled, loaded = snapshot.spell(model, "model"), as_model(model)
        self._history, self._identity = History(loaded), snapshot.identities({"model": loaded})
        super().__init__(synchronous)
        self._search: Search | None = None  # the last good one
        self._searched: tuple[Model, str] | None = None
        self._row = 0
        self._painting = threading.Lock()  # a click and a new result may both want the pictures
        self._editor = w.Textarea(text, description="pattern", placeholder=_PLACEHOLDER, rows=_rows(text))
        self._editor.observe(self._edited, "value")
        self._mistake, self._report, self._outlook, self._news = Text(), Text(), Text(), Text()
        self._table = Table(self._action(self._choose), self._request, rows=6)
        self._picker = Picker(loaded, self._action(self._paint), self._request)
        self._before = Picture(self._action(lambda node, _: self._picker.toggle(node)))
        self._after = Picture(lambda *_: None)
        self._check = Check(options, self._request)
        self._frame(self._bench(), self._rewriting(loaded))
        Pattern(_PLACEHOLDER)  # builds the parser, so that the first keystroke need not
        self._start()

    @property
    def text(self) -> str:
        """What the pattern box holds. Setting it is like typing."""
        return self._editor.value

    @text.setter
    def text(self, text: str) -> None:
        self._editor.value = text

    @property
    def graph(self) -> Graph:
        """A copy of the model, with the rules that were applied."""
        return Graph(self._history.model)

    @property
    def matches(self) -> Matches | None:
        """Those of the last text that was a pattern."""
        self._wait()
        return self._search.matches if self._search else None

    @property
    def comparison(self) -> Comparison | None:
        """The check of the rule in the box or, failing that, of the last one applied."""
        self._wait()
        return self._check.comparison

    def apply(self) -> None:
        """Rewrite the lab's graph by the rule in the box."""
        model, text, search = self._history.model, self.text, self._search
        ready = search.preview if search and (search.model, search.pattern.text) == (model, text) else None
        result = ready or rewrite(model, text)
        self._history.apply(text, result)
        self._moved(f"Applied: {count(result.count, 'match', 'matches')} replaced.")

    def undo(self) -> None:
        """Take back the last rule that was applied."""
        self._history.undo()
        self._moved("Undone.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the lab's graph to a file."""
        self._history.save(path)
        applied = count(len(self._history.steps), "rule", "rules")
        self._moved(f"Saved as {Path(path).name}, with {applied} applied.")

    def _bench(self) -> w.Box:
        starters = w.Dropdown(options=[("choose…", ""), *STARTERS.items()], description="starter")
        starters.observe(self._start_from, "value")
        self._picking = box(
            "onnxlab-tools",
            self._button("Use as pattern", self._adopt, "Write the pattern for the selected nodes"),
            self._button("Clear selection", self._picker.clear),
        )
        self._listing = box("onnxlab-listing", self._table)  # an anywidget ignores changes to its classes
        bench = box(
            "onnxlab-bench",
            box("onnxlab-stack", self._editor, self._mistake, self._report),
            self._listing,
            box("onnxlab-pictures", box("onnxlab-canvas", self._before, self._picking), self._after),
        )
        return box(
            "onnxlab-lab", box("onnxlab-boxes", starters, self._picker.search), self._picker.table, bench
        )

    def _rewriting(self, model: Model) -> w.Box:
        self._apply = self._button("Apply", self.apply, "Rewrite the lab's graph by this rule")
        self._apply.button_style = "primary"
        self._undo = self._button("Undo", self.undo, "Take back the last rule")
        self._path = w.Text(f"{Path(model.name).stem}_rewritten.onnx", description="path")
        save = self._button("Save", self._save_as_typed, "Write the lab's graph to this path")
        self._checking = box("onnxlab-stack", self._check.verdict, self._check.outputs, self._check.controls)
        self._actions = box("onnxlab-actions", self._apply, self._undo, self._path, save, self._news)
        return box("onnxlab-stack", self._outlook, self._checking, self._actions)

    def _edited(self, change: Any) -> None:
        self._editor.rows, self._news.value, self._trouble.value = _rows(change.new), "", ""
        self._picker.selection = []
        self._check.fade(True)
        self._request(cancel=True)

    def _start_from(self, change: Any) -> None:
        if change.new:
            self.text, change.owner.value = change.new, ""

    def _adopt(self) -> None:
        self.text = self._picker.pattern()
        self._picker.clear()

    def _save_as_typed(self) -> None:
        self._history.claim(self._path.value)
        self.save(self._path.value)

    def _moved(self, news: str) -> None:
        self._news.value = markup.muted(news)
        self._picker.reset(self._history.model)
        self._request(cancel=True)

    def _choose(self, row: int) -> None:
        self._row = row
        self._picker.clear()

    def _refresh(self) -> None:
        model, text = self._history.model, self.text
        if (model, text) != self._searched:
            with collector.paused():  # until the matches and their picture are on their way
                self._name(model)
                self._match(model, text)
                self._paint()
            self._searched = model, text
        self._verify(model)

    def _name(self, model: Model) -> None:
        remark = count(sum(len(scope.nodes) for scope in model.scopes), "node", "nodes")
        if steps := self._history.steps:
            remark += f", {count(len(steps), 'rule', 'rules')} applied"
        self._title.value = markup.heading([("Pattern lab", model.name, remark)])

    def _match(self, model: Model, text: str) -> None:
        last, search = self._history.last, self._search
        try:
            applied = last.result if last and last.rule == text else None
            search = Search(model, text, applied) if text.strip() else None
            self._mistake.value = ""
        except PatternError as error:
            self._mistake.value = mistake(error)
            if search and search.model is model:
                return
            search = None
        self._search, self._row = search, 0
        self._report.value = search.report if search else markup.muted(_INVITATION)
        self._table.fill(search.table if search else pd.DataFrame(), chosen=0)
        show(self._table, search is not None and len(search.table) > 0)
        mark(self._listing, "onnxlab-wide", not (search and search.matches))  # near misses are sentences

    def _paint(self) -> None:
        with self._painting:
            self._paint_pictures(None if self._picker.selection else self._search, self._row)

    def _paint_pictures(self, search: Search | None, row: int) -> None:
        self._before.show(*((search and search.picture(row)) or self._picker.picture()))
        show(self._picking, bool(self._picker.selection))
        if preview := search and search.preview:
            self._after.show(preview.to_networkx(row), "After the rewrite")
        else:
            self._after.clear()
        show(self._after, bool(preview))

    def _verify(self, model: Model) -> None:
        search, last = self._search, self._history.last
        preview, outlook = (search.preview, search.outlook) if search else (None, "")
        pair = (model, as_model(preview.graph)) if preview else None
        if last and not outlook:
            pair, outlook = (last.before, model), markup.muted("The check of the last rule applied:")
        self._outlook.value = outlook
        self._apply.disabled, self._undo.disabled = not preview or bool(self._mistake.value), not last
        show(self._actions, bool(outlook or self._history.steps or self._news.value))
        show(self._checking, pair is not None)
        for part in (self._report, self._listing, self._outlook, self._checking):
            mark(part, "onnxlab-stale", bool(search and self._mistake.value))
        if pair:
            self._check.update(*pair)
        else:
            self._check.clear()

    def _release(self) -> None:
        self._check.close()

    def _parts(self) -> tuple[list[html.Html], html.Html]:
        search, check = self._search, self._check
        parts = [
            html.code(self.text) if self.text.strip() else html.Html(),
            self._mistake.html,
            markup.muted("For the last text that was a pattern:") if search and self._mistake.value else "",
            self._report.html,
            self._table.html if search and len(search.table) else "",
            markup.beside(self._before.html, self._after.html),
            *(text.html for text in (self._outlook, check.verdict, check.outputs, self._news)),
        ]
        return [html.join(part) for part in parts], snapshot.source(self._code(), self._identity)

    def _code(self) -> list[str]:
        search, steps = self._search, self._history.steps
        code = [f"graph = onnxlab.Graph({self._spelled})"]
        code += [f"before, graph = graph, onnxlab.rewrite(graph, {step.rule!r}).graph" for step in steps]
        if search:
            shown = f"pattern.find(graph).draw({self._row})" if search.matches else "pattern.explain(graph)"
            code += [f"pattern = onnxlab.Pattern({search.pattern.text!r})", shown]
        if self._check.verdict.value and search and search.preview:
            code.append(self._check.code("graph", "onnxlab.rewrite(graph, pattern).graph"))
        elif self._check.verdict.value:
            code.append(self._check.code("before", "graph"))
        return code

    def _as_text(self) -> str:
        results = self._search and self._search.matches, self._check.comparison
        return "\n\n".join(repr(each) for each in results if each is not None) or "<PatternLab>"


def _rows(text: str) -> int:
    return min(max(text.count("\n") + 2, 5), 18)
