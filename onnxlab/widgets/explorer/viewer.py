"""The explorer's graph view: one region at a time, A beside B, and the details of a clicked node."""

from collections.abc import Callable
from typing import Any

import networkx as nx
import pandas as pd

from onnxlab.diffing import Diff, around, node_details
from onnxlab.errors import OptionError
from onnxlab.graph import Model
from onnxlab.patterns import Pattern
from onnxlab.views import html
from onnxlab.widgets.common.elements import Text, show
from onnxlab.widgets.common.picture import Picture
from onnxlab.widgets.common.table import as_fields, without_blanks
from onnxlab.wording import plain

_ERRORS = ["name_a", "status", "own_rel_l2", "rel_l2", "max_abs"]


class Viewer:
    def __init__(self, diff: Diff, action: Callable[[Callable[..., object]], Callable[..., None]]) -> None:
        self._diff, self._alignment = diff, diff._alignment
        self._names = self._alignment.a.name, self._alignment.b.name
        self.picture, self.details = Picture(action(self._click)), Text("onnxlab-details")
        self.region: int | None = None
        self.node: dict[str, Any] | None = None  # the one whose details are shown
        self._side = "a"
        self._layers: pd.DataFrame | None = None

    def show_region(self, region: int | None) -> None:
        """None is the overview."""
        if region is None:
            self._show(self._diff.to_networkx("overview"), "Overview", None, sides=None)
        else:
            graph = self._diff.to_networkx(region)
            scopes = (node.get("scope") for node in graph.nodes.values() if node.get("region") == region)
            where = f", in {scope}" if (scope := next(scopes, "")) else ""
            caption = f"Region {region}: {self._diff.regions.kind[region]}{where}"
            self._show(graph, caption, region, self._names)

    def step(self, steps: int) -> None:
        """To the next or previous region, in the order of the graphs."""
        start = self.region if self.region is not None else -(steps > 0)
        self.show_region((start + steps) % len(self._diff.regions))

    def show_node(self, region: Any, scope: str, output_a: Any, output_b: Any) -> None:
        """A row of `Diff.nodes` or of `Comparison.layers`, in its surroundings."""
        if pd.notna(region):
            self.show_region(int(region))
        elif not scope and output_a in self._alignment.a.main.producers:
            self._show(around(self._alignment, output_a), f"Around {output_a}", None, self._names)
        else:
            self.show_region(None)
        ends = {"output_a": output_a, "output_b": output_b}
        wanted = {"scope": scope} | {end: name if pd.notna(name) else None for end, name in ends.items()}
        for end in ("output_a", "output_b"):
            for key, node in self.picture.graph.nodes.items():
                if node.get("scope") == scope and wanted[end] and node[end] == wanted[end]:
                    self.picture.selected = plain(key)
                    return self._describe(node)
        return self._describe(wanted)

    def show_errors(self, layers: pd.DataFrame | None) -> None:
        self._layers = layers
        self._describe(self.node)

    def pattern(self) -> tuple[Model, str]:
        """The region as a pattern: A's side, unless that is empty or a node of B was clicked."""
        if self.region is None:
            raise OptionError("Only a region opens as a pattern. Choose a change first.")
        graph = self.picture.graph
        sides = {
            side: [key for key, node in graph.nodes.items() if _is_member(node, self.region, side)]
            for side in (self._side, "a", "b")
        }
        side, keys = next((side, keys) for side, keys in sides.items() if keys)
        wires = [ends for ends, edge in graph.subgraph(keys).edges.items() if edge["side"] in (side, "both")]
        joined: nx.Graph = nx.Graph(wires)
        joined.add_nodes_from(keys)
        largest = [graph.nodes[key] for key in max(nx.connected_components(joined), key=len)]
        model, scope = getattr(self._alignment, side), largest[0]["scope"]
        nodes = [node[f"output_{side}"] for node in largest if node["scope"] == scope]
        return model, Pattern.from_nodes(model, nodes, scope=scope).text

    def _show(
        self, graph: nx.DiGraph, caption: str, region: int | None, sides: tuple[str, str] | None
    ) -> None:
        self.region, self._side = region, "a"
        self.picture.show(graph, caption, sides)
        self._describe(None)

    def _click(self, node: dict[str, Any], side: str) -> None:
        if "scope" not in node and "region" in node:  # a box of the overview
            self.show_region(node["region"])
        elif node is self.node or node["kind"] == "collapsed":
            self.picture.selected = None
            self._describe(None)
        else:
            self._side = "b" if side == "b" else "a"
            self._describe(node)

    def _describe(self, node: dict[str, Any] | None) -> None:
        self.node = node
        self.details.value = "" if node is None else self._facts(node)
        show(self.details, node is not None)

    def _facts(self, node: dict[str, Any]) -> html.Html:
        if "scope" not in node:
            table = self._diff.weights if node["kind"] == "constant" else self._diff.interface
            rows = without_blanks(table[_named(table, node["name"], node["name"])])
            return html.table(as_fields(rows), 20)
        facts = node_details(self._alignment, node["scope"], node["output_a"], node["output_b"])
        return html.join(self._errors(node), html.table(without_blanks(facts), 40))

    def _errors(self, node: dict[str, Any]) -> html.Html:
        """Of the node's own result or, where that has no counterpart, of its region's."""
        if (layers := self._layers) is None or node["scope"]:
            return html.Html()
        rows = layers[_named(layers, node["output_a"], node["output_b"])]
        if rows.empty and "region" in node:
            rows = layers[layers.region.eq(node["region"]).fillna(False)]
        return html.table(rows[_ERRORS].rename(columns={"name_a": "tensor"}), 3) if len(rows) else html.Html()


def _named(table: pd.DataFrame, a: str | None, b: str | None) -> pd.Series:
    return (table.name_a == a) | (table.name_b == b)


def _is_member(node: dict[str, Any], region: int, side: str) -> bool:
    return node.get("region") == region and bool(node.get(f"output_{side}"))
