"""The explorer's one selection, and what shows it: the map, a picture of A beside B, and the details."""

from collections.abc import Callable
from typing import NamedTuple

import ipywidgets as w
import networkx as nx
import pandas as pd

from onnxlab.diffing import Diff
from onnxlab.diffing.places import Place, Places, Surroundings
from onnxlab.errors import OptionError
from onnxlab.views import html, naming
from onnxlab.views.block_map import Figures, Part
from onnxlab.views.tables import frame
from onnxlab.widgets.common.elements import Text, box, hint, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.map import Map
from onnxlab.widgets.common.picture import Picture
from onnxlab.widgets.common.table import Table, as_fields, without_blanks

_NEED_A_RUN = ("own error", "impact", "time")
_FOUND = dict.fromkeys(("kind", "name", "block"), "string")


class Piece(NamedTuple):
    """Connected nodes of one model, by their first outputs."""

    side: str
    scope: str
    nodes: list[str]


class Viewer:
    """`place` is the selection. With none, the picture shows a whole `region`; with neither, only the map."""

    def __init__(
        self, diff: Diff, places: Places, host: Host, run: bool, open_lab: Callable[[], None]
    ) -> None:
        self._diff, self.places, self._host = diff, places, host
        self.place: Place | None = None
        self.region: int | None = None
        self.on_select: Callable[[], None] = lambda: None
        self.on_level: Callable[[Part | None], None] = lambda _: None
        self.errors: Callable[[Place], html.Html] = lambda _: html.Html()  # what blame says of a place
        self._figures: dict[str, Figures | None] = {}
        self._shown: Surroundings | None = None
        self._drawn: str | None = None  # the argument with which `Diff.draw` gives the picture

        self.picture, self.details = Picture(host.action(self._click)), Text("onnxlab-details")
        self.map = Map(places.map, host, self._choose_on_map, self._opened)
        colourings = ["changes", *(_NEED_A_RUN if run else ()), "size"]
        self._colouring = w.Dropdown(options=colourings, description="colour", **hint("What the map shows"))
        self._colouring.observe(host.action(lambda _: self._recolour()), "value")
        self._search = w.Text(description="find", placeholder="a node or a block")
        self._search.observe(host.action(lambda change: self._find(change.new)), "value")
        self._found, self._findable = Table(host, self._choose_found, rows=5), list[str]()
        show(self._found, False)
        self._as_pattern = host.button("Open as pattern", open_lab, "Look for this in the pattern lab")
        steps = [
            w.Button(description="‹ Previous", tooltip="The previous region"),
            w.Button(description="Next ›", tooltip="The next region"),
        ]
        for button, direction in zip(steps, (-1, 1), strict=True):
            button.on_click(host.action(lambda _, direction=direction: self._step(direction)))
            show(button, len(diff.regions) > 0)
        overview = host.button("Overview", self.show_overview, "The map of the whole model")
        bar = box("onnxlab-boxes onnxlab-bar", self._search, self._colouring)
        bar.children += (box("onnxlab-buttons", *steps, overview, self._as_pattern),)
        self._canvas = box("onnxlab-canvas", self.picture)
        panes = box("onnxlab-panes", self.map.widget, self._canvas)
        self.widget = box("onnxlab-stack onnxlab-viewer", bar, self._found, panes)

    @property
    def colouring(self) -> str:
        return self._colouring.value

    def offer(self, colouring: str, figures: Figures | None) -> None:
        """Figures from a run, for the map to be coloured by; None withdraws them."""
        self._figures[colouring] = figures
        if colouring == self.colouring:
            self._recolour()

    def select(self, place: Place | None, follow: bool = True) -> None:
        """Bring a place on screen everywhere. Without `follow`, the map stays on its level."""
        if place is None:
            return self.show_overview()
        self._show(self.places.surroundings(place), place, _argument(place))
        return self.map.mark(place.on_map, follow)

    def show_region(self, region: int, follow: bool = True) -> None:
        self._show(self.places.region(region), None, str(region))
        self.map.mark(self.places.start_of(region).on_map, follow)

    def show_overview(self) -> None:
        self._show(None, None, None)
        self.map.mark(None)
        self.map.open_block("")

    def describe(self) -> None:
        """Write the details of the selection."""
        with self._host.painting:
            self.details.value = self._facts(self.place) if self.place else ""
            show(self.details, self.place is not None)

    def repaint(self) -> None:
        """The same picture, with the labels that its edges have now."""
        with self._host.painting:
            if self._shown:
                self.map.labeller(self._shown.graph)
                focus = self.place.box if self.place else None
                self.picture.show(self._shown.graph, self._shown.caption, self.places.labels, focus)

    def piece(self) -> Piece:
        """The region, or else the node: A's side, unless that is empty or the selection is on B's."""
        if self.region is None:
            if self.place is None or self.place.node is None:
                raise OptionError("Only a region or a node opens as a pattern. Choose one first.")
            return Piece(self.place.side, self.place.scope, [self.place.name])
        sides = (self.place.side if self.place else "a", "a", "b")
        members = next(filter(None, (self.places.members(self.region, side) for side in sides)))
        graph, side = self.picture.graph, members[0].side
        shown = {place.box: place for place in members if place.box in graph}
        joined: nx.Graph = nx.empty_graph(shown)
        joined.add_edges_from(
            (source, target)
            for (source, target), edge in graph.subgraph(shown).edges.items()
            if edge["side"] in (side, "both") and shown[source].scope == shown[target].scope
        )
        wanted = self.place.box if self.place else None
        keys = max(nx.connected_components(joined), key=lambda keys: (wanted in keys, len(keys)))
        chosen = [place for place in shown.values() if place.box in keys]
        return Piece(side, chosen[0].scope, [place.name for place in chosen])

    def snapshot(self) -> html.Html:
        return html.join(html.beside(self.map.drawing.html, self.picture.html), self.details.html)

    def shown_code(self) -> list[str]:
        """Expressions for the map and the picture."""
        block = self.map.level.block
        code = [f"diff.draw(block={block!r})" if block else "diff.draw()"]
        return code if self._drawn is None else [*code, f"diff.draw({self._drawn})"]

    def _show(self, shown: Surroundings | None, place: Place | None, drawn: str | None) -> None:
        with self._host.painting:
            self._shown, self.place, self._drawn = shown, place, drawn
            self.region = shown.region if shown else None
            with self.picture.hold_sync():
                self.picture.side = place.side if place else "a"
                if shown:
                    self.repaint()
                else:
                    self.picture.clear()
            show(self._canvas, shown is not None)
            self._settle()

    def _settle(self) -> None:
        self._as_pattern.disabled = self.region is None and (self.place is None or self.place.node is None)
        self.describe()
        self.on_select()

    def _step(self, steps: int) -> None:
        """To the next or previous region, in the order of the graphs."""
        start = self.region if self.region is not None else -(steps > 0)
        self.show_region((start + steps) % len(self._diff.regions))

    def _click(self, key: str, side: str) -> None:
        """The picture stays as it is. A second click lets go."""
        place = self.places.of_box(self.picture.graph, key, side)
        self.place = None if place == self.place else place
        self.picture.select(self.place.box if self.place else None, side)
        if self.place:
            self.map.mark(self.place.on_map)
        self._settle()

    def _choose_on_map(self, key: str) -> None:
        self.select(self.places.of_box(self.places.map.graph, key, "a"), follow=False)

    def _opened(self, level: Part) -> None:
        self.on_level(None if level is self.places.map.whole else level)

    def _recolour(self) -> None:
        if self.colouring == "size":
            self.map.colour(Figures(self.places.weight_bytes, sum, naming.file_size))
        elif self.colouring == "changes":
            self.map.colour(None)
        else:  # Until its run is done, the map is blank and does not show the last colouring.
            self.map.colour(self._figures.get(self.colouring) or Figures([{}], max, str))

    def _find(self, query: str) -> None:
        if query and not self._findable:
            blocks, nodes = self.places.map.blocks, self.places.map.graph.nodes
            self._findable = [*blocks, *(key for key, node in nodes.items() if node["kind"] == "node")]
            rows = [("block", block, "") for block in blocks]
            for node in map(nodes.__getitem__, self._findable[len(blocks) :]):
                ops = dict.fromkeys(filter(None, (node["op"], node.get("op_b"))))
                names = (node["name"] or node["output_a"], node.get("name_b") or node["output_b"])
                rows.append((" → ".join(ops), ", ".join(dict.fromkeys(filter(None, names))), node["block"]))
            self._found.fill(frame(rows, _FOUND))
        self._found.filter(query)
        show(self._found, bool(query))

    def _choose_found(self, row: int) -> None:
        self._search.value = ""
        if row < len(self.places.map.blocks):
            self.map.open_block(self._findable[row])
        else:
            self.select(self.places.of_box(self.places.map.graph, self._findable[row], "a"))

    def _facts(self, place: Place) -> html.Html:
        if place.node is not None:
            return html.join(self.errors(place), html.table(without_blanks(self.places.details(place)), 40))
        if place.weight is not None:
            rows = self._diff.weights.iloc[[place.weight]]
        elif place.scope:
            rows = pd.DataFrame({"name": [place.name], "scope": [place.scope]})
        else:
            ports = self._diff.interface
            rows = ports[ports[f"name_{place.side}"] == place.name]
        return html.table(as_fields(without_blanks(rows)), 20)


def _argument(place: Place) -> str | None:
    """With which `Diff.draw` shows a place. It has none for an input or an output."""
    if place.weight is not None:
        return f"weight={place.weight}"
    return None if place.node is None else f"node={place.node}"
