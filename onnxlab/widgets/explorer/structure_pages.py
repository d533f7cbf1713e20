"""The tabs that need no run: Changes, Nodes and Weights."""

from collections.abc import Collection
from functools import cached_property

import pandas as pd

from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing import Diff
from onnxlab.diffing.places import Place
from onnxlab.views import html
from onnxlab.widgets.common.elements import Text, box, show
from onnxlab.widgets.common.host import Host
from onnxlab.widgets.common.table import Table, without_blanks
from onnxlab.widgets.explorer.page import Page
from onnxlab.widgets.explorer.viewer import Viewer

_NODES = ["status", "region", "op_a", "op_b", "detail", "output_a", "output_b", "name_a", "name_b", "scope"]
_WEIGHTS = [
    *("status", "name_a", "name_b", "scope"),
    *("rel_l2", "max_abs", "cosine", "shape_a", "shape_b", "detail"),
]


class ChangesPage(Page):
    """The regions by kind; and, folded away, the interface and the other fields."""

    title = "Changes"

    def __init__(self, diff: Diff, viewer: Viewer, host: Host) -> None:
        self._diff, self._viewer = diff, viewer
        self._table, self._fields, nothing = Table(host, self._choose, rows=5), Text(), Text()
        self._regions: dict[int, tuple[int, ...]] = {}  # those that each row stands for
        self._within = ""
        self._list(diff.changes)
        nothing.value = html.muted("No nodes differ.") if diff.changes.empty else ""
        show(self._table, not diff.changes.empty)
        self.widget = box("onnxlab-stack", self._table, nothing, self._fields)

    def open(self) -> None:
        if not self._fields.value:
            diff = self._diff
            tables = [_differing_first(diff.interface), _differing_first(diff.metadata), diff.validity]
            differing = sum((table.status != "same").sum() for table in tables[:2])
            title = f"Inputs, outputs and other fields ({differing:,} differ)"
            if not diff.validity.valid.all():
                title += ", and why the checker fails"
            body = html.join(*(html.table(table, 20) for table in tables))
            self._fields.value = html.section(title, body, open=False)

    def follow(self) -> None:
        rows = (row for row, regions in self._regions.items() if self._viewer.region in regions)
        self._table.choose(next(rows, None))

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        """The counts become those of the block."""
        changes = self._diff.changes
        if keys is not None:
            nodes = self._viewer.places.map.graph.nodes
            regions = self._diff.regions
            inside = regions[regions.region.isin({nodes[key].get("region") for key in keys})]
            kinds = inside.groupby("kind", sort=False)
            changes = kinds[["nodes_a", "nodes_b"]].sum()
            changes = changes.assign(count=kinds.size(), regions=kinds.region.apply(tuple)).reset_index()
        self._list(changes)
        self._within = "" if keys is None else f"Only the changes in {name} are listed."
        self.follow()

    def snapshot(self) -> html.Html:
        return html.join(super().snapshot(), html.muted(self._within) if self._within else "")

    def _list(self, changes: pd.DataFrame) -> None:
        self._regions = dict(enumerate(changes.regions))
        self._table.fill(changes[["count", "kind", "nodes_a", "nodes_b"]])

    def _choose(self, row: int) -> None:
        """Its first region; on another click, its next."""
        regions, shown = self._regions[row], self._viewer.region
        position = regions.index(shown) + 1 if shown in regions else 0
        self._viewer.show_region(int(regions[position % len(regions)]))


class _Listing(Page):
    """A table in which each row is a place."""

    def __init__(self, diff: Diff, viewer: Viewer, host: Host, hint: str) -> None:
        self._diff, self._viewer = diff, viewer
        self._table = Table(host, lambda row: viewer.select(self._place(row)))
        self.widget = self._table.with_filter(hint)
        self._size: int | None = None  # once it is filled
        self._within: tuple[str, Collection[str] | None] = "", None

    def open(self) -> None:
        if self._size is None:
            rows = self._rows()
            self._table.fill(_differing_first(rows))
            self._size = len(rows)
            self.restrict(*self._within)

    def follow(self) -> None:
        if self._size is not None:
            self._table.choose(self._row(self._viewer.place) if self._viewer.place else None)

    def restrict(self, name: str, keys: Collection[str] | None) -> None:
        self._within = name, keys
        if self._size is not None:
            rows = None if keys is None else [row for row, key in enumerate(self._keys) if key in keys]
            self._table.restrict(name, rows)
            self.follow()

    @property
    def is_filled(self) -> bool:
        return self._size is not None

    @cached_property
    def _keys(self) -> list[str | None]:
        return [self._place(row).on_map for row in range(self._size or 0)]

    def _rows(self) -> pd.DataFrame:
        raise NotImplementedError

    def _place(self, row: int) -> Place:
        raise NotImplementedError

    def _row(self, place: Place) -> int | None:
        raise NotImplementedError


class NodesPage(_Listing):
    """`Diff.nodes`."""

    title = "Nodes"

    def __init__(self, diff: Diff, viewer: Viewer, host: Host) -> None:
        super().__init__(diff, viewer, host, "name, operator or status")

    def _rows(self) -> pd.DataFrame:
        return self._diff.nodes[_NODES]

    def _place(self, row: int) -> Place:
        return self._viewer.places.of_node(row)

    def _row(self, place: Place) -> int | None:
        return place.node


class WeightsPage(_Listing):
    """`Diff.weights`, the furthest apart first."""

    title = "Weights"

    def __init__(self, diff: Diff, viewer: Viewer, host: Host) -> None:
        super().__init__(diff, viewer, host, "name or status")

    def _rows(self) -> pd.DataFrame:
        return self._diff.weights[_WEIGHTS].sort_values("rel_l2", ascending=False, kind="stable")

    def _place(self, row: int) -> Place:
        return self._viewer.places.of_weight(row)

    def _row(self, place: Place) -> int | None:
        return place.weight


def _differing_first(table: pd.DataFrame) -> pd.DataFrame:
    return without_blanks(table.sort_values("status", key=lambda status: status.isin(EQUAL), kind="stable"))
