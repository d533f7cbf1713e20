"""How a `Diff` reads: in the terminal, in a notebook and as a page."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing.outline import Outline
from onnxlab.views import html, text
from onnxlab.wording import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHANGES = ["count", "kind", "nodes_a", "nodes_b"]
_NODES = ["status", "op_a", "op_b", "output_a", "output_b", "scope", "region", "detail"]
_WEIGHTS = ["status", "name_a", "name_b", "shape_a", "shape_b", "max_abs", "rel_l2", "cosine", "detail"]


class Reported(Protocol):
    """What a report reads of a diff: its outline, and the tables, which are computed only when shown."""

    @property
    def outline(self) -> Outline: ...
    @property
    def summary(self) -> pd.DataFrame: ...
    @property
    def changes(self) -> pd.DataFrame: ...
    @property
    def nodes(self) -> pd.DataFrame: ...
    @property
    def weights(self) -> pd.DataFrame: ...
    @property
    def interface(self) -> pd.DataFrame: ...
    @property
    def metadata(self) -> pd.DataFrame: ...
    @property
    def validity(self) -> pd.DataFrame: ...
    def draw(self, region: int | None = None) -> "Figure": ...


def headline(result: Reported) -> tuple[str, str]:
    """The verdict in a word or two, and one line with the score, the counts and the blocks that changed."""
    outline = result.outline
    if outline.identical:
        word = "Exact match"
    else:
        word = "Same graph" if outline.same_graph else "Difference detected"
    parts = [f"score {math.floor(outline.score * 1000) / 1000:.3f}"]  # never rounded up to 1
    for tally, things in ((outline.nodes, "nodes"), (outline.weights, "weights")):
        if tally.total_a != tally.total_b:
            parts.append(f"{tally.matched:,} {things} match ({tally.total_a:,} in A, {tally.total_b:,} in B)")
        elif tally.total_a:
            parts.append(f"{tally.matched:,} of {tally.total_a:,} {things} match")
    parts += outline.remarks
    if outline.changed_blocks:
        parts.append(f"changes in {outline.changed_blocks}")
    return word, "; ".join(parts)


def banner(result: Reported) -> html.Html:
    return html.verdict(*headline(result), "good" if result.outline.same_graph else "warn")


def as_text(result: Reported) -> str:
    parts = [plain(": ".join(headline(result))), text.table(result.summary)]
    if not result.outline.same_graph and len(result.changes):
        parts.append(text.table(result.changes[_CHANGES], 8))
    return "\n\n".join(parts)


def as_html(result: Reported, full: bool) -> html.Html:
    """A page is `full`: it has room for longer tables, and for what is slow to compute."""
    parts = [banner(result), html.table(result.summary)]
    if not result.outline.same_graph and len(result.changes):
        parts.append(html.section("Changes", html.table(result.changes[_CHANGES], 200 if full else 10)))
        parts += _pictures(result, regions=6 if full else 1, with_map=full)
    for title, table in differences(result, full):
        if len(table):
            body = html.table(table, 500 if full else 10)
            parts.append(html.section(f"{title} ({len(table):,})", body, open=len(table) <= 5))
    return html.join(*parts)


def _pictures(result: Reported, regions: int, with_map: bool) -> Iterator[html.Html]:
    from onnxlab.views.figure import png

    if with_map:
        yield html.section("Overview", html.image(png(result.draw()), "Where the changes are"))
    for kind, numbers in result.changes[["kind", "regions"]].head(regions).itertuples(index=False):
        yield html.section(f"Example: {kind}", html.image(png(result.draw(numbers[0])), kind))


def differences(result: Reported, full: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    """A title and a table for each kind of part, with the rows that differ."""
    same_graph = result.outline.same_graph
    yield "Inputs and outputs that differ", result.interface[result.interface.status != "same"]
    if not same_graph:
        nodes = result.nodes[~result.nodes.status.isin(EQUAL)]
        columns = _NODES if (nodes.scope != "").any() else [name for name in _NODES if name != "scope"]
        yield "Nodes that differ", nodes[columns]
    if full and not same_graph:
        weights = result.weights[~result.weights.status.isin(EQUAL)]
        yield "Weights that differ", weights.sort_values("rel_l2", ascending=False, kind="stable")[_WEIGHTS]
    yield "Fields that differ", result.metadata[result.metadata.status != "same"]
    if full:
        yield "Models that fail the checker", result.validity[~result.validity.valid]
