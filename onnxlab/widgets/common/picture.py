"""A graph to pan, zoom and click."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import networkx as nx
import traitlets

from onnxlab.views import html
from onnxlab.views.drawing.svg import svg
from onnxlab.wording import plain, shorten


class Picture(anywidget.AnyWidget):
    _esm = Path(__file__).with_name("picture.js").read_text("utf-8")
    value = traitlets.Unicode().tag(sync=True)  # SVG
    caption = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Unicode(allow_none=True).tag(sync=True)  # a node's key

    def __init__(self, on_click: Callable[[dict[str, Any], str], None]) -> None:
        """`on_click` gets a node's attributes, and the side that it was clicked on."""
        super().__init__()
        self._on_click = on_click
        self.graph: nx.DiGraph = nx.DiGraph()
        self._sides: tuple[str, str] | None = None
        self._image: tuple[object, html.Html] = None, html.Html()
        self.on_msg(lambda _, message, __: self._receive(message))

    def show(self, graph: nx.DiGraph, caption: str, sides: tuple[str, str] | None = None) -> None:
        self.graph, self._sides = graph, sides
        with self.hold_sync():
            self.value, self.caption, self.selected = (
                svg(graph, sides) if graph else "",
                shorten(plain(caption), 200),
                None,
            )

    def clear(self) -> None:
        self.show(nx.DiGraph(), "")

    @property
    def html(self) -> html.Html:
        """As a PNG, since an untrusted notebook loses SVG."""
        from onnxlab.views.drawing.graph_figure import draw
        from onnxlab.views.figure import png

        graph, state = self.graph, (self.value, self.caption)
        if self._image[0] != state:
            figure = draw(graph, self.caption, self._sides) if graph else None
            self._image = state, html.image(png(figure), self.caption) if figure else html.Html()
        return self._image[1]

    def _receive(self, message: dict[str, str]) -> None:
        for key, node in self.graph.nodes.items():
            if plain(key) == message["key"]:
                self.selected = message["key"]
                self._on_click(node, message["side"])
                return
