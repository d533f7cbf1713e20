"""The pattern lab's upper half: the text, its matches, and where in the model they are."""

from collections import Counter
from collections.abc import Callable, Collection

import pandas as pd

from onnxlab.errors import PatternError
from onnxlab.graph import Model, collector, picture
from onnxlab.patterns import Pattern, Rewrite
from onnxlab.patterns.starters import LIBRARY, STARTERS, applicable
from onnxlab.views import html
from onnxlab.views.block_map import BlockMap, Figures
from onnxlab.widgets.common.elements import Text, box, mark, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.map import Map
from onnxlab.widgets.common.picture import Picture
from onnxlab.widgets.common.table import Table
from onnxlab.widgets.lab.editor import Editor
from onnxlab.widgets.lab.picker import Picker
from onnxlab.widgets.lab.search import Search, Shown, mistake
from onnxlab.wording import count

_INVITATION = "Type a pattern, choose a starter, or click nodes in the picture."


class Bench:
    """`search` is that of the last text that was a pattern, and `row` the chosen row of its table."""

    def __init__(
        self, model: Model, text: str, search: Search | None, host: Host, on_edit: Callable[[], None]
    ) -> None:
        self._host, self._on_edit = host, on_edit
        self.search, self.row = search, 0
        self.searched: tuple[Model, str] | None = None
        self._model: Model | None = None
        self._wanted: tuple[str, Collection[str], str] | None = None  # a text, and nodes with their scope
        self.editor = Editor(text, host, self._edited)
        self._mistake, self._report = Text(), Text()
        self._table = Table(host, self._choose, rows=5)
        self._picker = Picker(model, host, self._paint)
        self._before = Picture(host.action(lambda key, _: self._picker.toggle(self._before.graph.nodes[key])))
        self._after = Picture(lambda *_: None)
        self._map = Map(BlockMap(picture.for_map(model), "model"), host, self._pick_on_map)
        self._mapped = model
        self._picking = box(
            "onnxlab-tools",
            host.button("Use as pattern", self._adopt, "Write the pattern for the selected nodes"),
            host.button("Clear selection", self._picker.clear),
        )
        self._results = box("onnxlab-stack", self._report, self._table)
        self.widget = box(
            "onnxlab-stack",
            box("onnxlab-boxes", self.editor.starters, self._picker.search, self.editor.back),
            self._picker.table,
            box("onnxlab-bench", box("onnxlab-stack", self.editor.widget, self._mistake), self._results),
            box(
                "onnxlab-panes onnxlab-viewer",
                self._map.widget,
                box("onnxlab-canvas", self._before, self._picking),
                self._after,
            ),
        )

    @property
    def has_mistake(self) -> bool:
        return bool(self._mistake.value)

    def show_match(self, nodes: Collection[str], scope: str, text: str) -> None:
        """Once this text has been searched for, choose the match that has these nodes."""
        self._wanted, self.searched = (text, nodes, scope), None

    def update(self, model: Model, text: str, applied: Rewrite | None) -> None:
        if self.searched == (model, text):
            return
        with collector.paused():  # until the matches and their picture are on their way
            if model is not self._model:
                self._move_to(model)
            search, error = self._find(model, text, applied)
            with self._host.painting:
                self._mistake.value = mistake(error) if error else ""
                self.editor.underline(text, error)
                mark(self._results, "onnxlab-faded", bool(search and error))
                if search is None or not error:
                    self._list(search, text)
                self._paint()
        self.searched = model, text

    def snapshot(self) -> list[html.Html]:
        search, text = self.search, self.editor.text
        parts = [
            html.code(text) if text.strip() else "",
            self._mistake.html,
            html.muted("For the last text that was a pattern:") if search and self.has_mistake else "",
            self._report.html if search else "",
            self._table.html if search and len(search.table) else "",
            html.beside(self._map.drawing.html, self._before.html, self._after.html),
        ]
        return [html.join(part) for part in parts]

    def _move_to(self, model: Model) -> None:
        with self._host.painting:
            self._model = model
            self._picker.reset(model)
            if model is not self._mapped:
                self._mapped = model
                self._map.reset(BlockMap(picture.for_map(model), "model"))
        self.editor.suit(model, _starters(model))

    def _find(
        self, model: Model, text: str, applied: Rewrite | None
    ) -> tuple[Search | None, PatternError | None]:
        """After a mistake, the last good search stands if it is of this model."""
        last = self.search if self.search and self.search.model is model else None
        if last and last.pattern.text == text and last.applied is applied:
            return last, None
        try:
            return Search(model, text, applied) if text.strip() else None, None
        except PatternError as error:
            return last, error

    def _list(self, search: Search | None, text: str) -> None:
        self.search, self.row = search, 0
        if search and self._wanted and self._wanted[0] == text:
            (_, nodes, scope), self._wanted = self._wanted, None
            self.row = search.row_of(nodes, scope)
        self._report.value = search.report if search else html.muted(_INVITATION)
        self._table.fill(search.table if search else pd.DataFrame())
        self._table.choose(self.row)
        show(self._table, search is not None and len(search.table) > 0)
        marks = Counter(search.keys if search else ())
        figures = Figures([marks], sum, lambda n: count(int(n), "match", "matches"), "matched")
        self._map.colour(figures, paint=False)

    def _paint(self, follow: bool = False) -> None:
        with self._host.painting:
            search = None if self._picker.selection else self.search
            shown = (search and search.picture(self.row)) or Shown(
                *self._picker.picture(), self._picker.focus
            )
            self._before.show(shown.graph, shown.caption, focus=shown.focus)
            show(self._picking, bool(self._picker.selection))
            key = search.keys[self.row] if search and search.matches else shown.focus
            self._map.mark(key if key in self._map.blocks.graph else None, follow)
            if preview := search and search.preview:
                self._after.show(preview.to_networkx(self.row), "After the rewrite")
            else:
                self._after.clear()
            show(self._after, bool(preview))

    def _edited(self) -> None:
        self._picker.selection, self._picker.focus = [], None
        self._on_edit()

    def _choose(self, row: int) -> None:
        self.row, self._picker.selection, self._picker.search.value = row, [], ""
        self._paint(follow=True)

    def _pick_on_map(self, key: str) -> None:
        """A match's node shows that match. Any other starts a selection."""
        if self.search and key in self.search.keys:
            self._table.choose(self.search.keys.index(key))
            self._choose(self.search.keys.index(key))
        elif node := self._picker.node_of(self._map.blocks.graph.nodes[key]):
            self._picker.select([node])

    def _adopt(self) -> None:
        """It does nothing once the selection is gone, as after the first half of a double click."""
        if not (selection := self._picker.selection) or self._model is None:
            return
        nodes, scope = [node.id for node in selection], selection[0].scope.path
        text = Pattern.from_nodes(self._model, nodes, scope=scope).text
        self.show_match(nodes, scope, text)
        self._picker.selection, self._picker.search.value = [], ""
        self.editor.offer(text)


def _starters(model: Model) -> dict[str, str]:
    """By label: the library's rules that match, with their counts; the patterns; and the other rules."""
    counts = applicable(model)
    fitting = {f"rules.{name} ({count(n, 'match', 'matches')})": LIBRARY[name] for name, n in counts.items()}
    return (
        fitting | STARTERS | {f"rules.{name}": text for name, text in LIBRARY.items() if name not in counts}
    )
