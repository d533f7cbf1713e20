"""Find nodes in the pattern lab, and click a selection together."""

from collections.abc import Callable
from typing import Any

import ipywidgets as w
import networkx as nx

from onnxlab.graph import Model, Node
from onnxlab.graph.names import find_nodes
from onnxlab.graph.picture import neighbourhood
from onnxlab.patterns import Pattern
from onnxlab.views.tables import frame
from onnxlab.widgets.common.elements import show
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.wording import count

_COLUMNS = dict.fromkeys(("op", "name", "node", "scope"), "string")
_FIRST_NODES = 5


class Picker:
    """While nodes are selected, the lab's picture shows them in place of a match."""

    def __init__(self, model: Model, on_change: Callable[[], None], request: Callable[[], None]) -> None:
        self._on_change = on_change
        self.search = w.Text(description="find", placeholder="a node's name or operator")
        self.search.observe(lambda change: self._find(change.new), "value")
        self.table = Table(lambda row: self._select([self._listed[row]]), request, rows=6)
        self.reset(model)

    def reset(self, model: Model) -> None:
        self._model = model
        self._listed: list[Node] = []
        self.selection: list[Node] = []
        self.search.value = ""
        show(self.table, False)

    def toggle(self, box: dict[str, Any]) -> None:
        """Add a picture's node to the selection, or drop it."""
        if box["kind"] == "node":
            (node,) = find_nodes(self._model, box["output_a"], box["scope"])
            others = [each for each in self.selection if each.scope is node.scope and each is not node]
            self._select(others if node in self.selection else [*others, node])

    def clear(self) -> None:
        self.search.value = ""
        self._select([])

    def pattern(self) -> str:
        names, scope = [node.id for node in self.selection], self.selection[0].scope.path
        return Pattern.from_nodes(self._model, names, scope=scope).text

    def picture(self) -> tuple[nx.DiGraph, str]:
        """The selection in its neighbourhood, or else the model's first nodes; and a caption."""
        if selection := self.selection:
            caption = f"{count(len(selection), 'node', 'nodes')} selected"
            return neighbourhood(self._model, selection, "selected"), caption
        first = [node for node in self._model.main.order if node.op != "Constant"][:_FIRST_NODES]
        return neighbourhood(self._model, first, "same"), "The model's first nodes"

    def _find(self, query: str) -> None:
        if query and not self._listed:
            self._listed = [n for scope in self._model.scopes for n in scope.nodes if n.op != "Constant"]
            rows = ((node.label, node.name, node.id, node.scope.path) for node in self._listed)
            self.table.fill(without_blanks(frame(rows, _COLUMNS)))
        self.table.filter(query)
        show(self.table, bool(query))

    def _select(self, nodes: list[Node]) -> None:
        self.selection = nodes
        self._on_change()
