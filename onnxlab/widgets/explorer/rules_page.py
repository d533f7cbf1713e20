"""The Rules tab: what was done to A, as rules that can be read and taken to another model."""

from collections.abc import Callable, Collection

import pandas as pd

from onnxlab import progress
from onnxlab.diffing import Diff
from onnxlab.errors import OnnxLabError
from onnxlab.views import html
from onnxlab.widgets.common.elements import Text, box, problem, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import Code, Page
from onnxlab.widgets.explorer.viewer import Viewer


class RulesPage(Page):
    """`Diff.rules`, which are learnt when the tab is first opened. The viewer draws the chosen place."""

    title = "Rules"

    def __init__(self, diff: Diff, viewer: Viewer, host: Host, open_lab: Callable[[str], None]) -> None:
        self._diff, self._viewer, self._host = diff, viewer, host
        self._rules: pd.DataFrame | None = None
        self._row: int | None = None
        self._within: tuple[str, Collection[str] | None] = "", None
        self._note, self._text = Text(), Text()
        self._table = Table(host, self._choose, rows=5)
        self._places = Table(host, viewer.show_region, rows=5)
        self._open = host.button(
            "Open as rule",
            lambda: open_lab(self._rule),
            "Try this rule in the pattern lab, also on another model",
        )
        side = box("onnxlab-stack", self._places, box("onnxlab-actions", self._open))
        self._chosen = box("onnxlab-figures", self._text, side)
        show(self._table, False)
        show(self._chosen, False)
        self.widget = box("onnxlab-stack", self._note, self._table, self._chosen)

    def work(self, is_open: bool) -> None:
        if self._rules is not None or not is_open:
            return
        progress.report("Learning rules")
        try:
            rules = self._diff.rules
        except OnnxLabError as error:
            self._note.value = problem(error, "No rules", "warn")
            return
        with self._host.painting:
            self._rules = rules
            self._note.value = html.muted("No nodes differ.") if rules.empty else ""
            self._table.fill(without_blanks(rules[["count", "kind", "status", "reason"]]))
            show(self._table, not rules.empty)
            self.restrict(*self._within)
            if self._row is None and not rules.empty:
                self._choose(0)

    def follow(self) -> None:
        if self._rules is None:
            return
        region = self._viewer.region
        row = next((row for row, regions in enumerate(self._rules.regions) if region in regions), self._row)
        if row is not None and row != self._row:
            self._row, regions = row, self._diff.regions.set_index("region", drop=False)
            places = regions.loc[list(self._rules.regions[row]), ["region", "block"]].rename_axis(None)
            self._places.fill(without_blanks(places))
            self._text.value = html.code(self._rule) if self._rule else ""
            show(self._text, bool(self._rule))
            show(self._open, bool(self._rule))
            show(self._chosen, True)
        self._table.choose(row)
        self._places.choose(region if row is not None and region in self._rules.regions[row] else None)

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        self._within = name, keys
        if self._rules is not None:
            nodes = self._viewer.places.map.graph.nodes
            inside = {nodes[key].get("region") for key in keys or ()}
            rows = [row for row, regions in enumerate(self._rules.regions) if inside.intersection(regions)]
            self._table.restrict(name, None if keys is None else rows)
            self.follow()

    @property
    def is_filled(self) -> bool:
        return self._rules is not None

    def code(self) -> Code:
        return Code(shown=("diff.rules",)) if self.is_filled else Code()

    @property
    def _rule(self) -> str:
        return "" if self._rules is None or self._row is None else str(self._rules.rule[self._row])

    def _choose(self, row: int) -> None:
        """Its first place; on another click, its next."""
        assert self._rules is not None
        regions, shown = self._rules.regions[row], self._viewer.region
        position = regions.index(shown) + 1 if shown in regions else 0
        self._viewer.show_region(int(regions[position % len(regions)]))
