"""The report of a `Diff`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from onnxlab.alignment.tensors.weight_pairs import EQUAL
from onnxlab.diffing.outline import Outline
from onnxlab.errors import OnnxLabError
from onnxlab.views.report import (
    Code,
    Part,
    Picture,
    Section,
    Sentence,
    Table,
)

if TYPE_CHECKING:
    from onnxlab.diffing.result import Diff

_CHANGES = ["count", "kind", "nodes_a", "nodes_b"]
_NODES = ["status", "op_a", "op_b", "output_a", "output_b", "scope", "region", "detail"]
_WEIGHTS = ["status", "name_a", "name_b", "shape_a", "shape_b", "max_abs", "rel_l2", "cosine", "detail"]


def parts(result: "Diff", full: bool, with_rules: bool) -> Iterator[Part]:
    """Learning the rules runs ONNX Runtime, which nothing else here does."""
    yield headline(result.outline)
    yield Section("Summary", [Table(result.summary)])
    if not result.same_graph and len(changes := result.changes):
        yield Section("Changes", [Table(changes[_CHANGES], rows_in_full=200)])
        if full:
            yield Section("Overview", [Picture(result.draw, "Where the changes are")])
        for kind, regions in changes[["kind", "regions"]].head(6 if full else 1).itertuples(index=False):
            yield Section(f"Example: {kind}", [Picture(partial(result.draw, regions[0]), kind)])
        if with_rules:
            yield _rules(result)
    for title, table in _differences(result, full):
        yield Section.of_table(f"{title} ({len(table):,})", Table(table, 10, 500), folded=len(table) > 10)
    if full:
        yield from checker_failures(result)


def headline(outline: Outline) -> Sentence:
    """The verdict in a word or two, and one line with the score, the counts and the blocks that changed."""
    if outline.identical:
        word = "Exact match"
    else:
        word = "Same graph" if outline.same_graph else "Difference detected"
    facts = [f"score {math.floor(outline.score * 1000) / 1000:.3f}"]  # never rounded up to 1
    for tally, things in ((outline.nodes, "nodes"), (outline.weights, "weights")):
        if tally.total_a != tally.total_b:
            facts.append(f"{tally.matched:,} {things} match ({tally.total_a:,} in A, {tally.total_b:,} in B)")
        elif tally.total_a:
            facts.append(f"{tally.matched:,} of {tally.total_a:,} {things} match")
    facts += outline.remarks
    if outline.changed_blocks:
        facts.append(f"changes in {outline.changed_blocks}")
    return Sentence(word, "; ".join(facts), "good" if outline.same_graph else "warn")


def _rules(result: "Diff") -> Section:
    try:
        return Section("Rules", [Code(result.to_rules().strip())] if len(result.regions) else [])
    except OnnxLabError as error:
        return Section("Rules", [Sentence("No rules", str(error), "warn")])


def checker_failures(result: "Diff") -> Iterator[Sentence]:
    for side, row in result.validity.iterrows():
        if not row.valid:
            yield Sentence(f"{str(side).upper()} fails the checker", row.message, "warn")


def _differences(result: "Diff", full: bool) -> Iterator[tuple[str, pd.DataFrame]]:
    """A title and a table for each kind of part, with the rows that differ."""
    same_graph = result.same_graph
    yield "Inputs and outputs that differ", result.interface[result.interface.status != "same"]
    if not same_graph:
        nodes = result.nodes[~result.nodes.status.isin(EQUAL)]
        columns = _NODES if (nodes.scope != "").any() else [name for name in _NODES if name != "scope"]
        yield "Nodes that differ", nodes[columns]
    if full and not same_graph:
        weights = result.weights[~result.weights.status.isin(EQUAL)]
        yield "Weights that differ", weights.sort_values("rel_l2", ascending=False, kind="stable")[_WEIGHTS]
    yield "Fields that differ", result.metadata[result.metadata.status != "same"]
