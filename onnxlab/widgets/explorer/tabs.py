"""The explorer's tables, a tab each. A tab is filled when it is first opened."""

from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as w
import pandas as pd

from onnxlab import progress
from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.comparing import Comparison, report
from onnxlab.diffing import Diff
from onnxlab.errors import OnnxLabError
from onnxlab.views import html
from onnxlab.widgets.common import markup
from onnxlab.widgets.common.elements import Text, box, close_all, show
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.viewer import Viewer

_NEED_A_RUN = ("Culprits", "Layers", "Outputs", "Inputs")
_NODES = ["status", "region", "op_a", "op_b", "detail", "output_a", "output_b", "name_a", "name_b", "scope"]
_WEIGHTS = ["status", "name_a", "name_b", "rel_l2", "max_abs", "cosine", "shape_a", "shape_b", "detail"]


class Tabs:
    def __init__(
        self,
        diff: Diff,
        viewer: Viewer,
        action: Callable[[Callable[..., object]], Callable[..., None]],
        request: Callable[[], None],
        run: bool,
        first: str,
    ) -> None:
        self._diff, self._viewer = diff, viewer
        self._changes = Table(action(self._choose_change), request, rows=6)
        self._nodes = Table(action(self._choose_node), request)
        self._weights = Table(action(self._choose_weight), request)
        self._culprits = Table(action(lambda row: self._choose_layer("culprits", row)), request, rows=5)
        self._layers = Table(action(lambda row: self._choose_layer("layers", row)), request)
        self._outputs, self._inputs = Table(lambda _: None, request), Table(lambda _: None, request)
        self._plot, self._notes, self._fields = Text("onnxlab-plot"), Text(), Text()
        self._pages = {
            "Changes": box("onnxlab-stack", self._changes),
            "Culprits": box("onnxlab-stack", self._plot, self._culprits),
            "Layers": self._layers.with_filter("name, operator or status"),
            "Nodes": self._nodes.with_filter("name, operator or status"),
            "Weights": self._weights.with_filter("name or status"),
            "Outputs": self._outputs.with_filter("name or status"),
            "Inputs": box("onnxlab-stack", self._inputs, self._notes),
            "Fields": self._fields,
        }
        titles = [title for title in self._pages if run or title not in _NEED_A_RUN]
        self.widget = w.Tab([self._pages[title] for title in titles], titles=titles)
        self.widget.selected_index = titles.index(first)
        self.widget.observe(lambda _: request(), "selected_index")
        self._filled: set[str] = set()
        self._comparison: Comparison | None = None
        self._blame: dict[str, pd.DataFrame] | None = None  # empty if the layers could not be compared
        self._changes.fill(diff.changes[["count", "kind", "nodes_a", "nodes_b"]], chosen=0)
        if diff.changes.empty:
            self._changes.value = markup.muted("No nodes differ.")

    @property
    def current(self) -> str:
        return self.widget.titles[self.widget.selected_index or 0]

    def update(self, comparison: Comparison | None) -> None:
        if comparison is not self._comparison:
            if _runs(comparison) is not _runs(self._comparison):
                self._forget_blame()
            self._comparison = comparison
            self._filled -= {"Outputs"}
            self._inputs.fill(pd.DataFrame() if comparison is None else comparison.inputs)
        wanted = self.current in ("Culprits", "Layers") or "scope" in (self._viewer.node or ())
        if wanted and self._blame is None and comparison is not None:
            self._investigate(comparison)
        self._notes.value = html.bullets(() if comparison is None else comparison.notes)
        if (title := self.current) not in self._filled:
            self._fill(title)
            self._filled.add(title)
        if comparison is None:
            for page in (self._plot, self._layers, self._outputs, self._inputs):
                page.value = markup.muted("The models were not compared, for the reason given above.")
        self._follow(self._viewer.region)

    def close(self) -> None:
        self._comparison = None
        close_all(self._pages.values())

    def parts(self) -> Iterator[html.Html]:
        """For the snapshot: every tab that was filled, with the open one unfolded."""
        if self._blame is not None:
            culprits = self._culprits.html if self._blame else ""
            yield html.section("Culprits", html.join(self._plot.html, culprits))
        pages: dict[str, Table | Text] = {
            "Layers": self._layers,
            "Nodes": self._nodes,
            "Weights": self._weights,
            "Outputs": self._outputs,
            "Fields": self._fields,
        }
        for title, page in pages.items():
            if title in self._filled:
                yield html.section(title, page.html, open=title == self.current)
        if self._comparison is not None:
            body = html.join(self._inputs.html, self._notes.html)
            yield html.section("Inputs and notes", body, open=self.current == "Inputs")

    @property
    def changes(self) -> html.Html:
        return html.section("Changes", self._changes.html) if len(self._diff.changes) else html.Html()

    def _follow(self, region: int | None) -> None:
        """Mark the change that the picture shows."""
        if len(changes := self._diff.changes):
            rows = (row for row, regions in enumerate(changes.regions) if region in regions)
            self._changes.choose(next(rows, None))

    def _fill(self, title: str) -> None:
        diff = self._diff
        if title == "Nodes":
            self._nodes.fill(_differing_first(diff.nodes[_NODES]))
        elif title == "Weights":
            progress.report("Comparing weights")
            worst = diff.weights[_WEIGHTS].sort_values("rel_l2", ascending=False, kind="stable")
            self._weights.fill(_differing_first(worst))
        elif title == "Outputs":
            self._outputs.fill(pd.DataFrame() if self._comparison is None else self._comparison.samples)
        elif title == "Fields":
            tables = {"Inputs and outputs": diff.interface, "Fields": diff.metadata}
            parts = [html.section(name, html.table(_differing_first(t), 12)) for name, t in tables.items()]
            self._fields.value = html.join(*parts, html.section("Checker", html.table(diff.validity)))

    def _forget_blame(self) -> None:
        self._blame, self._plot.value = None, ""
        show(self._culprits, False)
        self._layers.fill(pd.DataFrame())
        self._viewer.show_errors(None)

    def _investigate(self, comparison: Comparison) -> None:
        from onnxlab.views.figure import png

        progress.report("Comparing layers")
        try:
            layers, culprits = comparison.layers, comparison.culprits
        except OnnxLabError as error:
            self._blame, self._plot.value = {}, html.verdict("No layers", str(error), "warn")
            self._layers.value = self._plot.value
            return
        self._blame = {"layers": layers, "culprits": culprits}
        self._viewer.show_errors(layers)
        self._layers.fill(report.brief_layers(layers))
        self._culprits.fill(report.brief_layers(culprits))
        show(self._culprits, len(culprits) > 0)
        clean = markup.muted("No layer adds error of its own.") if culprits.empty else ""
        self._plot.value = html.join(html.image(png(comparison.plot()), "Error by depth"), clean)

    def show_first_culprit(self) -> None:
        if self._blame and len(self._blame["culprits"]):
            self._culprits.choose(0)
            self._choose_layer("culprits", 0)

    def _choose_change(self, row: int) -> None:
        """Its first region; on another click, its next."""
        regions, shown = self._diff.changes.regions[row], self._viewer.region
        self._viewer.show_region(
            regions[(regions.index(shown) + 1) % len(regions) if shown in regions else 0]
        )

    def _choose_node(self, row: int) -> None:
        node: Any = self._diff.nodes.loc[row]
        self._viewer.show_node(node.region, node.scope, node.output_a, node.output_b)

    def _choose_weight(self, row: int) -> None:
        """The first node that reads it."""
        weight, alignment, nodes = self._diff.weights.loc[row], self._diff._alignment, self._diff.nodes
        for side, model in (("a", alignment.a), ("b", alignment.b)):
            for reader in model.main.consumers.get(str(weight[f"name_{side}"]), ()):
                self._choose_node(
                    nodes.index[(nodes[f"output_{side}"] == reader.id) & (nodes.scope == "")][0]
                )
                return

    def _choose_layer(self, table: str, row: int) -> None:
        if self._blame:
            layer: Any = self._blame[table].loc[row]
            region = layer.region if pd.notna(layer.region) else self._region_inside(layer.name_a)
            self._viewer.show_node(region, "", layer.name_a, layer.name_b)

    def _region_inside(self, output: str) -> int | None:
        """An If or a Loop is one layer, and looks the same on both sides when its body has changed."""
        node, nodes = self._diff._alignment.a.main.producers.get(output), self._diff.nodes
        paths = [scope.path for body in node.bodies.values() for scope in body.walk()] if node else []
        return next(iter(nodes.region[nodes.scope.isin(paths)].dropna()), None)


def _runs(comparison: Comparison | None) -> object:
    """What a comparison shares with those rejudged from it."""
    return None if comparison is None else comparison._inquiry


def _differing_first(table: pd.DataFrame) -> pd.DataFrame:
    return without_blanks(table.sort_values("status", key=lambda status: status.isin(EQUAL), kind="stable"))
