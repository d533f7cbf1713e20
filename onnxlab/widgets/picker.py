"""Find nodes in the pattern lab, and click a selection together."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import ipywidgets as w
import networkx as nx
import pandas as pd

from onnxlab.graph import Graph, Model
from onnxlab.patterns import Pattern
from onnxlab.patterns.matches import counted
from onnxlab.views.tables import frame
from onnxlab.widgets.elements import show
from onnxlab.widgets.picture import restyled
from onnxlab.widgets.table import Table, without_blanks

_COLUMNS = dict.fromkeys(("op", "name", "node", "scope"), "string")
_FIRST_NODES = 5


class Picker:
    """While nodes are selected, the lab's picture shows them in place of a match."""

    def __init__(self, model: Model, on_change: Callable[[], None], request: Callable[[], None]) -> None:
        self._on_change = on_change
        self.search = w.Text(description="find", placeholder="a node's name or operator")
        self.search.observe(lambda change: self._find(change.new), "value")
        self.table = Table(self._choose, request, rows=6)
        self.reset(model)

    def reset(self, model: Model) -> None:
        self._model, self._scope = model, ""
        self._nodes: pd.DataFrame | None = None
        self.selection: list[str] = []
        self.search.value = ""
        show(self.table, False)

    def toggle(self, node: dict[str, Any]) -> None:
        if node["kind"] == "node":
            name = node["output_a"]
            kept = self.selection if node["scope"] == self._scope else []
            self._select(node["scope"], [each for each in kept if each != name] + [name] * (name not in kept))

    def clear(self) -> None:
        self.search.value = ""
        self._select("", [])

    def pattern(self) -> str:
        return Pattern.from_nodes(self._model, self.selection, scope=self._scope).text

    def picture(self) -> tuple[nx.DiGraph, str]:
        """The selection in its neighbourhood, or else the model's first nodes; and a caption."""
        graph = Graph(self._model)
        if selection := self.selection:
            picture = restyled(graph.to_networkx(selection, scope=self._scope), "selected")
            return picture, f"{counted(len(selection), 'node', 'nodes')} selected"
        first = islice((node.id for node in self._model.main.order if node.op != "Constant"), _FIRST_NODES)
        return restyled(graph.to_networkx(list(first), scope=""), "same"), "The model's first nodes"

    def _find(self, query: str) -> None:
        if self._nodes is None and query:
            nodes = (node for scope in self._model.scopes for node in scope.nodes if node.op != "Constant")
            self._nodes = frame(((n.label, n.name, n.id, n.scope.path) for n in nodes), _COLUMNS)
            self.table.fill(without_blanks(self._nodes))
        self.table.filter(query)
        show(self.table, bool(query))

    def _choose(self, row: int) -> None:
        if self._nodes is not None:
            self._select(self._nodes.scope[row], [self._nodes.node[row]])

    def _select(self, scope: str, nodes: list[str]) -> None:
        self._scope, self.selection = scope, nodes
        self._on_change()
