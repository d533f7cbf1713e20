"""`diff` and its result."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import pandas as pd

from onnxlab.alignment import Alignment, align, interface
from onnxlab.diffing import (
    block_table,
    drawing,
    metadata,
    node_tables,
    overview,
    pictures,
    report,
    weight_table,
)
from onnxlab.diffing.learning import table as rule_table
from onnxlab.diffing.outline import Outline, Tally
from onnxlab.diffing.tallies import Tallies
from onnxlab.graph import ModelLike, as_model, blocks, collector
from onnxlab.views import naming
from onnxlab.views.report import Part, Reported
from onnxlab.views.tables import frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from networkx import DiGraph

    from onnxlab.diffing.learning.lessons import Lesson


def diff(a: ModelLike, b: ModelLike) -> "Diff":
    """Say what changed from one model to another, however their nodes are named and ordered.

    Neither model is run, and a model that fails ONNX's checker is diffed too.

    Args:
        a: The model before: a path, bytes, a `ModelProto`, a `Graph`, an `onnx_ir.Model`, or what
            `torch.onnx.export` returns.
        b: The model after, in any of those forms.

    Raises:
        ModelError: A model cannot be read.

    Example:
        >>> result = diff("model.onnx", "model_int8.onnx")
        >>> result.same_graph
        False
        >>> result.blocks.query("changed > 0")
    """
    with collector.paused():
        return Diff(align(as_model(a), as_model(b)))


class Diff(Reported):
    """The structural difference of two models, as `diff` returns it.

    Start with `changes` and `blocks`; `nodes` and `weights` have the details. Tables are computed on first
    use. Each use gives a copy, which is yours to change.
    """

    def __init__(self, alignment: Alignment) -> None:
        self._alignment, self._tallies = alignment, Tallies(alignment)
        self._tables: dict[str, pd.DataFrame] = {}

    @property
    def identical(self) -> bool:
        """Nothing differs but how weights are stored."""
        return self._tallies.identical

    @property
    def same_graph(self) -> bool:
        """The same interface, operators, opset versions in use, wiring and weights."""
        return self._tallies.same_graph

    @property
    def score(self) -> float:
        """The share of weights, inputs, outputs and nodes that match. It is 1 exactly when `same_graph`."""
        return self._tallies.score

    @cached_property
    def outline(self) -> Outline:
        """The verdict, its counts and the blocks that changed, as plain data."""
        alignment = self._alignment
        changed = [] if self.same_graph else block_table.changed_blocks(alignment)
        name_a, name_b = naming.labels([alignment.a, alignment.b])
        return Outline(
            name_a=name_a,
            name_b=name_b,
            identical=self.identical,
            same_graph=self.same_graph,
            score=self.score,
            nodes=self._tallies.counts["nodes"],
            weights=self._tallies.counts["initializers"],
            remarks=tuple(self._tallies.remarks),
            changed_blocks=blocks.phrase(changed, set(alignment.blocks.values())) if changed else "",
        )

    @property
    def summary(self) -> pd.DataFrame:
        """How many parts of each kind match. Constant nodes count as initializers."""
        counts = self._tallies.counts
        return frame(counts.values(), dict.fromkeys(Tally._fields, "int64")).set_axis(list(counts))

    @property
    def validity(self) -> pd.DataFrame:
        """Whether the ONNX checker passes each model, and what it says."""
        models = self._alignment.a, self._alignment.b
        rows = [(model.name, not model.problems, "; ".join(model.problems)) for model in models]
        return frame(rows, {"model": "string", "valid": "bool", "message": "string"}).set_axis(["a", "b"])

    @property
    def nodes(self) -> pd.DataFrame:
        """A row for each pair of nodes and each unpaired node. Constant nodes are in `weights`."""
        return self._table("nodes", node_tables.nodes, node_tables.NODE_COLUMNS)

    @property
    def weights(self) -> pd.DataFrame:
        """Initializers and Constant nodes, paired through the nodes that read them."""
        return self._table("weights", weight_table.rows, weight_table.COLUMNS)

    @property
    def interface(self) -> pd.DataFrame:
        """The inputs and outputs."""
        return frame(self._tallies.ports, interface.COLUMNS)

    @property
    def metadata(self) -> pd.DataFrame:
        """Opsets, producer, properties and the other fields."""
        return frame(self._tallies.fields, metadata.COLUMNS)

    @property
    def regions(self) -> pd.DataFrame:
        """A row for each connected change, with how many nodes of each model it holds."""
        return self._table("regions", node_tables.regions, node_tables.REGION_COLUMNS)

    @property
    def changes(self) -> pd.DataFrame:
        """The regions grouped by kind, commonest first."""
        return self._table("changes", node_tables.changes, node_tables.CHANGE_COLUMNS)

    @property
    def blocks(self) -> pd.DataFrame:
        """A row for each block, parents included, with its nodes, how many of them differ, and its bytes."""
        return self._table("blocks", block_table.rows, block_table.COLUMNS)

    @property
    def rules(self) -> pd.DataFrame:
        """A row for each distinct change, commonest first, with the rule that makes it or a `reason`.

        Each rule is tested alone in ONNX Runtime, and `status` says whether it `holds`.
        """
        return frame(rule_table.rows(self._alignment, self._lessons), rule_table.COLUMNS)

    def to_rules(self) -> str:
        """The rules that hold, as one text for `rewrite`. A comment names each change that is left out.

        Example:
            >>> rewrite("other.onnx", diff("model.onnx", "fused.onnx").to_rules())
        """
        return rule_table.text(self._alignment, self._lessons)

    @cached_property
    def _lessons(self) -> "list[Lesson]":
        from onnxlab.diffing.learning.lessons import learn  # A plain diff needs no patterns and no runner.

        return learn(self._alignment)

    def to_networkx(self, region: int | str | None = None) -> "DiGraph":
        """Both models as one graph, in which a pair of nodes is one node.

        Args:
            region: A number from `regions`, for that region with a little context. "overview" collapses the
                unchanged stretches, and None gives all.

        Raises:
            OptionError: There is no such region.

        Example:
            >>> graph = diff(a, b).to_networkx(0)
        """
        if region is None:
            return pictures.merged(self._alignment)
        if region == "overview":
            return overview.overview(self._alignment)
        return pictures.region(self._alignment, drawing.checked_region(self._alignment, region))

    def draw(
        self,
        region: int | None = None,
        *,
        block: str | None = None,
        node: int | None = None,
        weight: int | None = None,
    ) -> "Figure":
        """Draw a map of the model's blocks that shows where the changes are, or else one place.

        Args:
            region: A number from `regions`, drawn with A beside B.
            block: A path from `blocks`, for the map of that block.
            node: A row number of `nodes`, framed in its surroundings.
            weight: A row number of `weights`, framed in its surroundings.

        Raises:
            OptionError: There is no such place.

        Example:
            >>> diff(a, b).draw(0).savefig("region.png")
        """
        return drawing.figure(self._alignment, region, block, node, weight)

    def _describe(self, full: bool) -> Iterable[Part]:
        return report.parts(self, full, with_rules=full)

    def _title(self) -> str:
        return f"{self.outline.name_a} → {self.outline.name_b}"

    def __bool__(self) -> NoReturn:
        raise TypeError("A Diff is neither true nor false. Test its `identical` or its `same_graph`.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Diff, (self._alignment,)

    def _table(
        self, name: str, rows: Callable[[Alignment], Iterable[Any]], columns: Mapping[str, str]
    ) -> pd.DataFrame:
        """Build a table once and hand out copies, so that changing one alters no later answer."""
        if name not in self._tables:
            self._tables[name] = frame(rows(self._alignment), columns)
        return self._tables[name].copy()
