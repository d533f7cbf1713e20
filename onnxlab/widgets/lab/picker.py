"""Find nodes in the pattern lab, and click a selection together."""

from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets as w
import networkx as nx

from onnxlab.graph import Model, Node
from onnxlab.graph.names import find_scope
from onnxlab.graph.picture import key_of, neighbourhood
from onnxlab.views.tables import frame
from onnxlab.widgets.common.elements import show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.wording import count

_COLUMNS = dict.fromkeys(("op", "name", "node", "scope"), "string")
_FIRST_NODES = 5


class Picker:
    """While nodes are selected, the lab's picture shows them in place of a match."""

    def __init__(self, model: Model, host: Host, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self.search = w.Text(description="find", placeholder="a node's name or operator")
        self.search.observe(host.action(lambda change: self._find(change.new)), "value")
        self.table = Table(host, lambda row: self.select([self._listed[row]]), rows=6)
        self.reset(model)

    def reset(self, model: Model) -> None:
        self._model = model
        self._listed: list[Node] = []
        self.selection: list[Node] = []
        self.focus: str | None = None  # the key of the node that was clicked last
        self.table.fill(frame([], _COLUMNS))
        self.search.value = ""
        show(self.table, False)

    def node_of(self, box: Mapping[str, Any]) -> Node | None:
        if box["kind"] != "node":
            return None
        return find_scope(self._model, box["scope"]).producers.get(box["output_a"] or "")

    def toggle(self, box: Mapping[str, Any]) -> None:
        """Add a picture's node to the selection, or drop it."""
        if node := self.node_of(box):
            others = [each for each in self.selection if each.scope is node.scope and each is not node]
            self.select(others if node in self.selection else [*others, node])

    def select(self, nodes: list[Node]) -> None:
        self.selection = nodes
        self.focus = key_of(nodes[-1].id, nodes[-1].scope.path) if nodes else None
        self._on_change()

    def clear(self) -> None:
        self.search.value = ""
        self.select([])

    def picture(self) -> tuple[nx.DiGraph, str]:
        """The selection in its neighbourhood, or else the model's first nodes; and a caption."""
        if selection := self.selection:
            return neighbourhood(
                self._model, selection, "selected"
            ), f"{count(len(selection), 'node')} selected"
        first = [node for node in self._model.main.order if node.op != "Constant"][:_FIRST_NODES]
        return neighbourhood(self._model, first, "same"), "The model's first nodes"

    def _find(self, query: str) -> None:
        if query and not self._listed:
            self._listed = [n for scope in self._model.scopes for n in scope.nodes if n.op != "Constant"]
            rows = ((node.label, node.name, node.id, node.scope.path) for node in self._listed)
            self.table.fill(without_blanks(frame(rows, _COLUMNS)))
        self.table.filter(query)
        show(self.table, bool(query))
