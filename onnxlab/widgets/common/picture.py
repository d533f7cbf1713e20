"""Drawings to pan, zoom and click."""

from collections.abc import Callable, Sequence
from typing import Any

import networkx as nx
import traitlets

from onnxlab.views import html
from onnxlab.views.drawing.boxes import Spell
from onnxlab.views.drawing.scene import Scene, compose
from onnxlab.views.drawing.svg import as_svg
from onnxlab.widgets.common import STATIC
from onnxlab.widgets.common.elements import Scripted
from onnxlab.wording import plain, shorten

_LONGEST_CAPTION = 200
_KEPT_SCENES = 6

# Given how to spell text and a title, because a PNG has fewer letters than a browser, and no caption.
Composer = Callable[[Spell, str], Scene]


class Drawing(Scripted):
    """Any scene. A click that was meant for other boxes is ignored; new labels or colours do not lose it."""

    _esm = STATIC / "picture.js"
    value = traitlets.Unicode().tag(sync=True)  # SVG
    version = traitlets.Int().tag(sync=True)
    caption = traitlets.Unicode().tag(sync=True)
    crumbs = traitlets.List(traitlets.Unicode()).tag(sync=True)  # links that stand before the caption
    selected = traitlets.Unicode(allow_none=True).tag(sync=True)  # a key
    side = traitlets.Unicode().tag(sync=True)  # on which the selection is
    fixed = traitlets.Bool().tag(sync=True)  # a chart is neither panned nor zoomed

    def __init__(
        self,
        on_click: Callable[[str, str], None],
        on_crumb: Callable[[int], None] | None = None,
        fixed: bool = False,
    ) -> None:
        """`on_click` gets a key, and the side that it was clicked on."""
        super().__init__(fixed=fixed)
        self._on_click, self._on_crumb = on_click, on_crumb
        self._composer: Composer | None = None
        self._scenes: dict[object, Scene] = {}
        self._keys: dict[str, str] = {}  # by their spelling in the SVG
        self._boxes: object = None  # what `version` stands for
        self._image: tuple[object, html.Html] = None, html.Html()
        self.on_msg(lambda _, message, __: self._receive(message))

    def paint(
        self,
        composer: Composer | None,
        caption: str,
        selected: str | None = None,
        crumbs: Sequence[str] = (),
        meaning: object = None,
    ) -> None:
        """`meaning` is what the boxes stand for, if their keys are only numbers."""
        scene = composer(plain, "") if composer else None
        self._composer = composer
        self._keys = {plain(node.key): node.key for node in scene.nodes} if scene else {}
        value = as_svg(scene) if scene else ""
        boxes = set(self._keys), caption, list(crumbs), meaning
        with self.hold_sync():
            self.version += boxes != self._boxes
            self._boxes = boxes
            self.value, self.caption = value, shorten(plain(caption), _LONGEST_CAPTION)
            self.crumbs = [shorten(plain(crumb), 30) for crumb in crumbs]
            self.select(selected, self.side)

    def paint_graph(
        self,
        graph: nx.DiGraph,
        caption: str,
        selected: str | None = None,
        crumbs: Sequence[str] = (),
        meaning: object = None,
        sides: Sequence[str] | None = None,
    ) -> None:
        """A few layouts are kept, since each new seed may bring back the sizes of an earlier one."""
        focus = selected if sides else None
        content = repr((graph.nodes(data=True), graph.edges(data=True), sides, focus))

        def composer(spell: Spell, title: str) -> Scene:
            if (key := (content, spell, title)) not in self._scenes:
                self._scenes = dict(list(self._scenes.items())[-_KEPT_SCENES:])
                self._scenes[key] = compose(graph, title, sides, spell, focus)
            return self._scenes[key]

        self.paint(composer if graph else None, caption, selected, crumbs, meaning)

    def select(self, key: str | None, side: str = "a") -> None:
        with self.hold_sync():
            self.selected, self.side = None if key is None else plain(key), side

    @property
    def html(self) -> html.Html:
        """As a PNG, since an untrusted notebook loses SVG."""
        from onnxlab.views.drawing.graph_figure import as_figure
        from onnxlab.views.figure import drawable, png

        title = " › ".join([*self.crumbs, self.caption])
        if self._image[0] != (state := (self.value, title, self.selected)):
            image = html.Html()
            if self._composer:
                figure = as_figure(self._composer(drawable, title), self._keys.get(self.selected or ""))
                image = html.image(png(figure), title)
            self._image = state, image
        return self._image[1]

    def _receive(self, message: dict[str, Any]) -> None:
        if message.get("version", self.version) != self.version:
            return
        if "crumb" in message and self._on_crumb:
            self._on_crumb(message["crumb"])
        elif message.get("key") in self._keys:
            self._on_click(self._keys[message["key"]], message["side"])


class Picture(Drawing):
    """A graph: one model's, or A's beside B's."""

    def __init__(self, on_click: Callable[[str, str], None]) -> None:
        super().__init__(on_click)
        self.graph: nx.DiGraph = nx.DiGraph()

    def show(
        self, graph: nx.DiGraph, caption: str, sides: Sequence[str] | None = None, focus: str | None = None
    ) -> None:
        self.graph = graph
        self.paint_graph(graph, caption, focus, sides=sides)

    def clear(self) -> None:
        self.show(nx.DiGraph(), "")
