"""`diff` and its result."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd

from onnxlab.alignment import interface
from onnxlab.alignment.alignment import Alignment, align
from onnxlab.alignment.nameless_graph import Tensor, Vertex
from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing import block_table, details, metadata, overview, pictures, report, weight_table
from onnxlab.diffing.metadata import Field
from onnxlab.diffing.outline import Outline, Tally
from onnxlab.errors import OptionError
from onnxlab.graph import ModelLike, as_model, blocks
from onnxlab.views import html
from onnxlab.views.tables import frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from networkx import DiGraph

_NODE_COLUMNS = {
    **dict.fromkeys(
        ("status", "op_a", "op_b", "name_a", "name_b", "output_a", "output_b", "scope"), "string"
    ),
    "region": "Int64",
    "detail": "string",
    "block": "string",
}
_REGION_COLUMNS = {
    "region": "int64",
    "kind": "string",
    "nodes_a": "int64",
    "nodes_b": "int64",
    "block": "string",
}


def diff(a: ModelLike, b: ModelLike) -> "Diff":
    """What changed from model `a` to model `b`, however their nodes are named and ordered."""
    return Diff(align(as_model(a), as_model(b)))


def _kept(build: Callable[["Diff"], pd.DataFrame]) -> Callable[["Diff"], pd.DataFrame]:
    """Build a table once and hand out copies, so that changing one alters no later answer."""

    @wraps(build)
    def copy(result: "Diff") -> pd.DataFrame:
        if build not in result._tables:
            result._tables[build] = build(result)
        return result._tables[build].copy()

    return copy


class Diff:
    """The structural difference of two models. Tables are computed on first use, and yours to change."""

    def __init__(self, alignment: Alignment) -> None:
        self._alignment = alignment
        self._tables: dict[object, pd.DataFrame] = {}

    @property
    def identical(self) -> bool:
        """Nothing differs but how weights are stored."""
        return self._identical

    @property
    def same_graph(self) -> bool:
        """The same interface, operators, opset versions in use, wiring and weights."""
        return self._same_graph

    @property
    def score(self) -> float:
        """The share of weights, inputs, outputs and nodes that match. It is 1 exactly when `same_graph`."""
        if self.same_graph:
            return 1.0
        counts = list(self._counts.values())[:4]
        total = sum(total_a + total_b for _, total_a, total_b in counts)
        # What differs may be in no row, such as an opset version, so one more item stands for that.
        return 2 * sum(matched for matched, _, _ in counts) / (total + 1)

    @property
    @_kept
    def summary(self) -> pd.DataFrame:
        """How many parts of each kind match. Constant nodes count as initializers."""
        table = frame(self._counts.values(), dict.fromkeys(("matched", "total_a", "total_b"), "int64"))
        return table.set_axis(list(self._counts))

    @property
    @_kept
    def validity(self) -> pd.DataFrame:
        """Whether the ONNX checker passes each model, and what it says."""
        models = self._alignment.a, self._alignment.b
        rows = [(model.name, not model.problems, "; ".join(model.problems)) for model in models]
        return frame(rows, {"model": "string", "valid": "bool", "message": "string"}).set_axis(["a", "b"])

    @property
    @_kept
    def nodes(self) -> pd.DataFrame:
        """A row for each pair of nodes and each unpaired node. Constant nodes are in `weights`."""
        flow_a, flow_b = self._alignment.flows
        rows = [self._node_row(vertex, vertex.partner) for vertex in flow_a.vertices if vertex.node]
        rows += [
            self._node_row(None, vertex) for vertex in flow_b.vertices if vertex.node and not vertex.pair
        ]
        return frame(rows, _NODE_COLUMNS)

    @property
    @_kept
    def weights(self) -> pd.DataFrame:
        """Initializers and Constant nodes, paired through the nodes that read them."""
        return frame(
            (weight_table.row(self._alignment, both) for both in self._alignment.weights),
            weight_table.COLUMNS,
        )

    @property
    @_kept
    def interface(self) -> pd.DataFrame:
        """The inputs and outputs."""
        return frame(self._ports, interface.COLUMNS)

    @property
    @_kept
    def metadata(self) -> pd.DataFrame:
        """Opsets, producer, properties and the other fields."""
        return frame(self._fields, metadata.COLUMNS)

    @property
    @_kept
    def regions(self) -> pd.DataFrame:
        """A row for each connected change, with how many nodes of each model it holds."""
        rows = []
        for number, region in enumerate(self._alignment.regions):
            block = blocks.common(self._alignment.blocks[v.node] for v in region.vertices if v.node)
            rows.append((number, region.kind, len(region.a), len(region.b), block))
        return frame(rows, _REGION_COLUMNS)

    @property
    @_kept
    def blocks(self) -> pd.DataFrame:
        """A row for each block, parents included, with its nodes, how many of them differ, and its bytes."""
        return frame(block_table.rows(self._alignment), block_table.COLUMNS)

    @cached_property
    def outline(self) -> Outline:
        """The verdict, its counts and the blocks that changed, as plain data."""
        alignment = self._alignment
        changed = [] if self.same_graph else block_table.changed_blocks(alignment)
        return Outline(
            name_a=alignment.a.name,
            name_b=alignment.b.name,
            identical=self.identical,
            same_graph=self.same_graph,
            score=self.score,
            nodes=Tally(*self._counts["nodes"]),
            weights=Tally(*self._counts["initializers"]),
            remarks=tuple(self._remarks),
            changed_blocks=blocks.phrase(changed, set(alignment.blocks.values())) if changed else "",
        )

    @property
    @_kept
    def changes(self) -> pd.DataFrame:
        """The regions grouped by kind, commonest first."""
        regions, numbers = self._alignment.regions, dict[str, list[int]]()
        for number, region in enumerate(regions):
            numbers.setdefault(region.kind, []).append(number)
        rows = [
            (kind, len(group), *(sum(len(regions[n][side]) for n in group) for side in (0, 1)), tuple(group))
            for kind, group in sorted(numbers.items(), key=lambda item: -len(item[1]))
        ]
        counts = dict.fromkeys(("count", "nodes_a", "nodes_b"), "int64")
        return frame(rows, {"kind": "string", **counts, "regions": "object"})

    def to_networkx(self, region: int | str | None = None) -> "DiGraph":
        """Both models as one graph, a region with a little context, or the collapsed "overview"."""
        if region is None:
            return pictures.merged(self._alignment)
        if region == "overview":
            return overview.overview(self._alignment)
        count = len(self._alignment.regions)
        if not (isinstance(region, Integral) and 0 <= int(region) < count):
            known = f"Regions count from 0 to {count - 1}" if count else "No nodes differ"
            raise OptionError(f"There is no region {region!r}. {known}; see `regions`.")
        return pictures.region(self._alignment, int(region))

    def draw(self, region: int | None = None) -> "Figure":
        """A region of A and B side by side, or an overview in which unchanged stretches collapse."""
        from onnxlab.views.drawing.graph_figure import draw

        names = self._alignment.a.name, self._alignment.b.name
        if region in (None, "overview"):
            return draw(self.to_networkx("overview"), " → ".join(names))
        graph = self.to_networkx(region)
        return draw(graph, f"Region {region}: {self.regions.kind[region]}", names)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, also written to `path` if that is given."""
        title = f"{self._alignment.a.name} → {self._alignment.b.name}"
        return html.page(title, report.as_html(self, full=True), path)

    def _repr_html_(self) -> str:
        return str(report.as_html(self, full=False))

    def __repr__(self) -> str:
        return report.as_text(self)

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its `identical` or its `same_graph`.")

    @cached_property
    def _fields(self) -> list[Field]:
        return metadata.rows(self._alignment.a, self._alignment.b)

    @cached_property
    def _ports(self) -> list[dict[str, Any]]:
        alignment = self._alignment
        rewired = {vertex.role for vertex, pair in alignment.pairs.items() if vertex.role and pair.rewired}
        return interface.rows(alignment.a, alignment.b, alignment.interface, rewired)

    @cached_property
    def _unequal(self) -> set[Tensor]:
        """The weights of either model that are changed, added or removed."""
        return {t for both in self._alignment.weights if both.status not in EQUAL for t in both if t}

    @cached_property
    def _counts(self) -> dict[str, tuple[int, int, int]]:
        flows, pairs = self._alignment.flows, self._alignment.pairs
        equal = min(sum(tensor not in self._unequal for tensor in flow.weights) for flow in flows)
        counts = {"initializers": (equal, len(flows[0].weights), len(flows[1].weights))}
        for kind in ("input", "output"):
            counts[f"{kind}s"] = _tally(row["status"] for row in self._ports if row["kind"] == kind)
        nodes_a, nodes_b = ([vertex for vertex in flow.vertices if vertex.node] for flow in flows)
        matched = sum(vertex in pairs and not pairs[vertex].changed for vertex in nodes_a)
        counts["nodes"] = matched, len(nodes_a), len(nodes_b)
        for level in ("graph", "model"):
            counts[f"{level} fields"] = _tally(field.status for field in self._fields if field.level == level)
        return counts

    @cached_property
    def _remarks(self) -> list[str]:
        """What rules out `same_graph` and shows in no node's status."""
        alignment = self._alignment
        found = metadata.differences(alignment.a, alignment.b, alignment.values)
        if any(row["status"] != "same" for row in self._ports):
            found.append("inputs or outputs differ")
        ends = (v for flow in alignment.flows for v in flow.vertices if v.role and v.owner is None)
        if any(v.scope.path and v.operands and v.pair and alignment.pairs[v].differs for v in ends):
            found.append("a function returns something else")
        if unread := sum(tensor.value < 0 for tensor in self._unequal):
            found.append(f"{unread:,} weight{'s' * (unread > 1)} unread")
        return found

    @cached_property
    def _same_graph(self) -> bool:
        flows, pairs = self._alignment.flows, self._alignment.pairs
        return (
            all(vertex.pair and not pairs[vertex].differs for flow in flows for vertex in flow.vertices)
            and not self._unequal
            and not self._remarks
        )

    @cached_property
    def _identical(self) -> bool:
        a, b, values = self._alignment.a, self._alignment.b, self._alignment.values
        return (
            self.same_graph
            and all(pair.status == "same" for pair in self._alignment.pairs.values())
            and a.origin.originals == b.origin.originals
            and metadata.without_storage(a, values).SerializeToString(deterministic=True)
            == metadata.without_storage(b, values).SerializeToString(deterministic=True)
        )

    def _node_row(self, a: Vertex | None, b: Vertex | None) -> tuple[Any, ...]:
        x, y = a and a.node, b and b.node
        node, pair = x or y, self._alignment.pairs.get(a) if a else None
        assert node
        return (
            pair.status if pair else "removed" if a else "added",
            *(side and getattr(side, field) for field in ("op", "name", "id") for side in (x, y)),
            node.scope.path,
            self._alignment.region.get(node),
            details.difference(pair, self._alignment.values) if pair else "",
            self._alignment.blocks[node],
        )


def _tally(statuses: Iterator[str]) -> tuple[int, int, int]:
    counts = Counter(statuses)
    return counts["same"], counts.total() - counts["added"], counts.total() - counts["removed"]
