"""How a `Diff` reads: in the terminal, in a notebook and as a page."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.views import html, text
from onnxlab.wording import plain

if TYPE_CHECKING:
    from onnxlab.diffing.result import Diff

_CHANGES = ["count", "kind", "nodes_a", "nodes_b"]
_NODES = ["status", "op_a", "op_b", "output_a", "output_b", "scope", "region", "detail"]
_WEIGHTS = ["status", "name_a", "name_b", "shape_a", "shape_b", "max_abs", "rel_l2", "cosine", "detail"]


def headline(result: "Diff") -> tuple[str, str]:
    """The verdict in a word or two, and one line with the score and the counts."""
    word = "Exact match" if result.identical else "Same graph" if result.same_graph else "Difference detected"
    parts = [f"score {math.floor(result.score * 1000) / 1000:.3f}"]  # never rounded up to 1
    for row, things in (("nodes", "nodes"), ("initializers", "weights")):
        matched, total_a, total_b = result._counts[row]
        if total_a != total_b:
            parts.append(f"{matched:,} {things} match ({total_a:,} in A, {total_b:,} in B)")
        elif total_a:
            parts.append(f"{matched:,} of {total_a:,} {things} match")
    return word, "; ".join(parts + result._remarks)


def as_text(result: "Diff") -> str:
    parts = [plain(": ".join(headline(result))), text.table(result.summary)]
    if not result.same_graph and len(result.changes):
        parts.append(text.table(result.changes[_CHANGES], 8))
    return "\n\n".join(parts)


def as_html(result: "Diff", full: bool) -> html.Html:
    """A page is `full`: it has room for longer tables, and for what is slow to compute."""
    tone = "good" if result.same_graph else "warn"
    parts = [html.verdict(*headline(result), tone), html.table(result.summary)]
    if not result.same_graph and len(result.changes):
        parts.append(html.section("Changes", html.table(result.changes[_CHANGES], 200 if full else 10)))
        parts += _pictures(result, regions=6 if full else 1, overview=full)
    for title, table in differences(result, full):
        if len(table):
            body = html.table(table, 500 if full else 10)
            parts.append(html.section(f"{title} ({len(table):,})", body, open=len(table) <= 5))
    return html.join(*parts)


def _pictures(result: "Diff", regions: int, overview: bool) -> Iterator[html.Html]:
    from onnxlab.views.figure import png

    if overview:
        yield html.section("Overview", html.image(png(result.draw()), "Where the changes are"))
    for kind, numbers in result.changes[["kind", "regions"]].head(regions).itertuples(index=False):
        yield html.section(f"Example: {kind}", html.image(png(result.draw(numbers[0])), kind))


def differences(result: "Diff", full: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    yield "Inputs and outputs that differ", result.interface[result.interface.status != "same"]
    if not result.same_graph:
        nodes = result.nodes[~result.nodes.status.isin(EQUAL)]
        yield "Nodes that differ", nodes[[name for name in _NODES if name != "scope" or nodes.scope.any()]]
    if full and not result.same_graph:
        weights = result.weights[~result.weights.status.isin(EQUAL)]
        yield "Weights that differ", weights.sort_values("rel_l2", ascending=False, kind="stable")[_WEIGHTS]
    yield "Fields that differ", result.metadata[result.metadata.status != "same"]
    if full:
        yield "Models that fail the checker", result.validity[~result.validity.valid]
