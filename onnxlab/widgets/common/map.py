"""The map of a model: a click opens a block, and the breadcrumb leads back."""

from collections.abc import Callable

import networkx as nx

from onnxlab.views.block_map import BlockMap, Figures, Part
from onnxlab.widgets.common.elements import box
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.picture import Drawing

_ENOUGH_BOXES = 4  # a level with fewer says too little about where a node is


class Map:
    """It shows one level of a `BlockMap`, and marks the box that holds one node."""

    def __init__(
        self,
        blocks: BlockMap,
        host: Host,
        on_node: Callable[[str], None],
        on_open: Callable[[Part], None] = lambda _: None,
    ) -> None:
        """`on_node` gets the key of a clicked node, and `on_open` each level that the user goes to."""
        self._host, self._on_node, self._on_open = host, on_node, on_open
        self.drawing = Drawing(host.action(self._click), host.action(self._go_back))
        self.widget = box("onnxlab-map", self.drawing)
        self.labeller: Callable[[nx.DiGraph], None] = lambda _: None  # may improve the edges' labels
        self.reset(blocks)

    def reset(self, blocks: BlockMap) -> None:
        self.blocks, self._way = blocks, [blocks.whole]
        self._opened = [blocks.whole]  # the way to the level that `on_open` was last told of
        self._figures: Figures | None = None
        self._marked: str | None = None
        self.graph: nx.DiGraph = nx.DiGraph()
        self.parts: list[Part] = []  # those on show

    @property
    def level(self) -> Part:
        return self._way[-1]

    def colour(self, figures: Figures | None, paint: bool = True) -> None:
        """None colours by what changed."""
        self._figures = figures
        if paint:
            self.paint()

    def mark(self, key: str | None, follow: bool = True) -> None:
        """With `follow`, go to the level on which the node's surroundings can be seen.

        A block that the user has opened is left only for a node outside it, and then it is open no longer.
        """
        self._marked = key
        if key is not None and follow:
            self._way = self.blocks.way_to_node(key, self._figures)
            while len(self._way) > 1 and len(self.blocks.parts(self.level, self._figures)) < _ENOUGH_BOXES:
                self._way.pop()
            if key not in self._opened[-1].keys:
                self._opened = [self.blocks.whole]
                self._on_open(self.blocks.whole)
            elif len(self.level.keys) > len(self._opened[-1].keys):
                self._way = self._opened
        self.paint()

    def open_block(self, block: str) -> None:
        self._go(self.blocks.way_to_block(block, self._figures))

    def paint(self) -> None:
        with self._host.painting:
            self.parts = self.blocks.parts(self.level, self._figures)
            self.graph = self.blocks.picture(self.parts, self._figures)
            self.relabel()

    def relabel(self) -> None:
        """The same boxes, with the labels that the edges have now."""
        with self._host.painting:
            graph = self.graph
            self.labeller(graph)
            holder = next((str(n) for n, part in enumerate(self.parts) if self._marked in part.keys), None)
            crumbs = [part.label for part in self._way[:-1]]
            self.drawing.paint_graph(
                graph, self.level.label, holder, crumbs, [part.keys for part in self.parts]
            )

    def _click(self, key: str, _: str) -> None:
        if (part := self.parts[int(key)]).opens:
            self._go([*self._way, part])
        else:
            self._on_node(part.keys[0])

    def _go_back(self, crumb: int) -> None:
        self._go(self._way[: crumb + 1])

    def _go(self, way: list[Part]) -> None:
        self._way = self._opened = way
        self.paint()
        self._on_open(self.level)
