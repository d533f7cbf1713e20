"""The tables of a profile: node times, joined by the diff's pairing and summed by region and by block."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from onnxlab.alignment import Alignment
from onnxlab.graph import Node, blocks
from onnxlab.views.tables import frame

_TIMES = {"ms_a": "float64", "ms_b": "float64"}
SUMMARY = {
    "model": "string",
    **dict.fromkeys(("median_ms", "low_ms", "high_ms"), "float64"),
    "file_bytes": "int64",
}
NODES = {
    **dict.fromkeys(("output_a", "output_b", "name_a", "name_b", "op_a", "op_b"), "string"),
    "region": "Int64",
    "block": "string",
    **_TIMES,
}
REGIONS = {"region": "Int64", "kind": "string", "block": "string", **_TIMES}
BLOCKS = {"block": "string", "depth": "int64", **_TIMES}

UNCHANGED, UNPLACED = "(unchanged nodes)", "(not placed)"


def nodes(
    alignment: Alignment, times: Sequence[Mapping[Node, float]], wholes: Sequence[float]
) -> pd.DataFrame:
    """A row per pair of nodes that took time, the slowest first, and a last one for the rest of a run."""
    rows: list[dict[str, Any]] = []
    for pair in _pairs(alignment, len(times)):
        sides = dict(zip("ab", pair, strict=False))
        present = [node for node in pair if node]
        row: dict[str, Any] = {
            f"ms_{letter}": each.get(node, 0.0) if node else 0.0
            for (letter, node), each in zip(sides.items(), times, strict=True)
        }
        if any(row.values()):
            for letter, node in sides.items():
                row |= (
                    {f"output_{letter}": node.id, f"name_{letter}": node.name, f"op_{letter}": node.op}
                    if node
                    else {}
                )
            region = next((alignment.region[node] for node in present if node in alignment.region), None)
            rows.append(row | {"region": region, "block": alignment.blocks.get(present[0], "")})
    rows.sort(key=lambda row: -max(row["ms_a"], row.get("ms_b", 0)))
    rest = {
        f"ms_{letter}": max(0.0, whole - sum(each.values()))
        for letter, whole, each in zip("ab", wholes, times, strict=False)
    }
    return frame([*rows, rest | {"op_a": UNPLACED, "op_b": UNPLACED}], NODES)


def regions(by_node: pd.DataFrame, alignment: Alignment) -> pd.DataFrame:
    """A row per region of the diff, the largest change first. Then come the other nodes, and the rest."""
    placed = by_node[:-1]
    groups = dict(list(placed.groupby("region")))
    rows: list[dict[str, Any]] = []
    for number, region in enumerate(alignment.regions):
        inside = groups.get(number, placed[:0])
        block = blocks.common(
            alignment.blocks.get(vertex.node, "") for vertex in region.vertices if vertex.node
        )
        rows.append({"region": number, "kind": region.kind, "block": block} | _sums(inside, by_node))
    rows.sort(key=lambda row: -abs(row["ms_b"] - row["ms_a"]))
    rows.append({"kind": UNCHANGED} | _sums(placed[placed.region.isna()], by_node))
    return frame([*rows, {"kind": UNPLACED} | _sums(by_node[-1:], by_node)], REGIONS)


def by_block(by_node: pd.DataFrame) -> pd.DataFrame:
    """A row per block, parents included and first, and a last one for the rest."""
    totals: dict[str, dict[str, float]] = {}
    for block, inside in by_node[:-1].groupby("block"):
        for holder in blocks.lineage(str(block)):
            total = totals.setdefault(holder, dict.fromkeys(_TIMES, 0.0))
            for column, value in _sums(inside, by_node).items():
                total[column] += value
    rows = [
        {"block": block, "depth": len(blocks.lineage(block)) - 1} | total for block, total in totals.items()
    ]
    return frame([*rows, {"block": UNPLACED, "depth": 0} | _sums(by_node[-1:], by_node)], BLOCKS)


def _sums(some: pd.DataFrame, by_node: pd.DataFrame) -> dict[str, Any]:
    """B's time stays missing where there is no B."""
    return {
        column: some[column].sum() if pd.notna(by_node[column].iloc[-1]) else math.nan for column in _TIMES
    }


def _pairs(alignment: Alignment, sides: int) -> Iterator[tuple[Node | None, ...]]:
    if sides == 1:
        yield from ((node,) for node in alignment.a.main.nodes)
        return
    partners = {node: alignment.partner.get(node) for node in alignment.a.main.nodes}
    yield from partners.items()
    taken = set(partners.values())
    yield from ((None, node) for node in alignment.b.main.nodes if node not in taken)
