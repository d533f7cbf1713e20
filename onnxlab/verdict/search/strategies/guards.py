"""Edges that show in the way a change is built, and not in the values at any one node."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import uses
from onnxlab.graph.ports import Port
from onnxlab.graph.storage import weights
from onnxlab.inputs import columns
from onnxlab.verdict.changes import Changes
from onnxlab.verdict.search import tracing
from onnxlab.verdict.search.edge_cases import Attempt, Change, EdgeCase, each, scaled, sprinkled
from onnxlab.verdict.search.input_space import InputSpace
from onnxlab.verdict.search.strategies import lengths, masks, operands, sizes, trees
from onnxlab.wording import quote

_MOST_SPLITS = 2048
_MOST_TREE_SAMPLES = 24
_MOST_ROWS = 8  # of a table, the changed ones that are looked up
_MOST_TRIPS = 10_000  # Large values could keep a loop with a higher cap busy for too long.
_OFFSET = 1e4  # Beside it, a float32 square has no digits left for a variance of 1.
_FACTORS = (30, 1e3, 1e6)  # by which inputs grow, where nothing tells what they must be to reach a limit
_REDUCING = {"ReduceMean", "ReduceSum", "ReduceSumSquare", "GlobalAveragePool"}


def edges(space: InputSpace, changes: Changes, changed: Mapping[Node, Model]) -> Iterator[EdgeCase]:
    for node, model in changed.items():
        why = f"{node.op} {quote(node.id)}"
        if _guards_a_row(model, node):
            yield EdgeCase(
                "empty mask row", f"{why} provides for it", masks.empty_mask_row(space), "undefined"
            )
            break
    for node, model in changed.items():
        why, partner = f"{node.op} {quote(node.id)}", changes.partner.get(node)
        if node.op in trees.OPERATORS:
            yield from _trees(
                space, model, node, partner if partner and partner.op in trees.OPERATORS else None
            )
        if _subtracts_squares(node):
            floats = space.free_ports("float")
            shifted = each(floats, "the values in {0} lie far from zero", lambda array, _: array + _OFFSET)
            yield EdgeCase(
                "large offset", f"{why} takes a variance from two large sums", shifted, is_extreme=True
            )
        yield from lengths.edges(space, model, node)
        if partner and model is space.pair.a.model and partner.op == node.op:
            yield from _of_pair(space, changes, node, partner)


def _of_pair(space: InputSpace, changes: Changes, a: Node, b: Node) -> Iterator[EdgeCase]:
    why = f"{a.op} {quote(a.id)}"
    if a.op == "Reshape" and a.attributes.get("allowzero") != b.attributes.get("allowzero"):
        # Exporters differ in this by habit. It is a provision only where the shape is made as before.
        producer = uses.producer(a, 1)
        is_untouched = producer not in {node for region in changes.regions for node in region.a}
        if producer and is_untouched and changes.partner.get(producer) is uses.producer(b, 1):
            yield EdgeCase("empty tensor", f"{why} allows a size of 0 on one side only", sizes.empty(space))
    if _has_another_limit(space, a, b):
        floats = space.ports("float") if a.op == "Loop" else space.free_ports("float")
        larger = each(floats, "there are large values in {0}", *map(scaled, _FACTORS))
        yield EdgeCase("values past a limit", f"{why} has another limit in B", larger, is_extreme=True)
    if a.op not in ("Gather", "Slice") or not (a.inputs and b.inputs):
        return
    model = space.pair.a.model
    table, other = model.constant(a.inputs[0], a.scope), space.pair.b.model.constant(b.inputs[0], b.scope)
    if table is None or other is None or len(table.dims) != len(other.dims) or not table.dims:
        return
    rows = [min(both) for both in zip(table.dims, other.dims, strict=True) if both[0] != both[1]]
    if not rows and a.op == "Gather" and a.attributes["axis"] == 0:
        rows = _changed_rows(table, other)
    attempts = []
    for source in tracing.trace(model, a, 1, rows) if a.op == "Gather" else ():
        if source.kind == "input" and (port := space.port(model, source.name or "")):
            indices = source.wish.values.astype(np.int64).tolist()
            attempts += each(
                [port], "{0} picks a row of the table that changed", sprinkled(*indices, share=0.5)
            )
    # A table that no input indexes is one of positions.
    yield EdgeCase(
        "changed rows",
        f"the table of {why} changed",
        attempts or lengths.longer_than(space, max(rows, default=0)),
    )


def _has_another_limit(space: InputSpace, a: Node, b: Node) -> bool:
    """The most trips of a Loop that may also end by itself, or the range of an integer type."""
    if a.op == "Loop" and a.input(1):
        caps = {uses.number(space.pair.a.model, a, 0), uses.number(space.pair.b.model, b, 0)}
        return len(caps) == 2 and all(cap is not None and cap <= _MOST_TRIPS for cap in caps)
    is_narrow = any(map(operands.casts_to_small_integers, (a, b)))
    return is_narrow and a.attributes["to"] != b.attributes["to"]


def _changed_rows(table: weights.Weight, other: weights.Weight) -> list[int]:
    """The rows that differ most. None if nearly all differ, since any sample then meets them."""
    if (
        weights.unread(table)
        or weights.unread(other)
        or weights.element_type(table) != weights.element_type(other)
    ):
        return []
    width, start = math.prod(table.dims[1:]) or 1, 0
    largest = np.zeros(table.dims[0])
    for x, y in zip(weights.chunks(table), weights.chunks(other), strict=False):
        if x.size != y.size:
            return []
        places = np.flatnonzero(x != y)
        if places.size > x.size // 2 > 4096:
            return []
        gaps = (
            1.0
            if x.dtype == object
            else np.nan_to_num(np.abs(x[places].astype(float) - y[places].astype(float)))
        )
        np.maximum.at(largest, (start + places) // width, gaps)
        start += x.size
    return [row for row in np.argsort(-largest)[:_MOST_ROWS].tolist() if largest[row]]


def _guards_a_row(model: Model, node: Node) -> bool:
    """Whether a node mends a softmax over nothing, or keeps a count of tokens from being zero."""
    if node.op == "IsNaN":
        return operands.follows_softmax(node)
    if node.op not in ("Clip", "Max", "Add"):
        return False
    floors = [uses.number(model, node, position) for position in (0, 1)]
    has_floor = any(floor and 0 < floor <= (1e-3 if node.op == "Add" else 1) for floor in floors)
    producers = [uses.producer(node, position) for position in (0, 1)]
    return has_floor and any(
        producer and producer.op in ("ReduceSum", "Cast", "Unsqueeze") for producer in producers
    )


def _subtracts_squares(node: Node) -> bool:
    """Whether a node computes a variance as the mean of the squares less the square of the mean."""
    if node.op != "Sub":
        return False
    squares, square = uses.producer(node, 0), uses.producer(node, 1)
    if not squares or not square or squares.op not in {*_REDUCING, "Div", "Mul"}:
        return False
    is_square = square.op == "Pow" or (square.op == "Mul" and len(set(square.inputs)) == 1)
    mean = uses.producer(square, 0)
    return is_square and mean is not None and mean.op in {*_REDUCING, "Div", "Mul"}


def _trees(space: InputSpace, model: Model, node: Node, partner: Node | None) -> Iterator[EdgeCase]:
    shared = {split.key for split in trees.splits(partner)} if partner else set()
    every = list(trees.splits(node))
    # If the trees are equal, then what they read has changed.
    splits = [split for split in every if split.key not in shared] or every
    splits = splits[:: math.ceil(len(splits) / _MOST_SPLITS) or 1]
    row = columns.follow(model).get(node.inputs[0], []) if node.scope is model.main else []
    why = f"{node.op} {quote(node.id)}"
    rows = [values for split in splits for values in split.rows()]
    attempts = _tables(space, model, row, rows, "a row of {0} lies on or beside a threshold of the trees")
    yield EdgeCase("tree thresholds", f"{why} splits there", attempts)
    if trees.tracks_missing(node):
        attempts = _tables(space, model, row, [split.missing() for split in splits], "there is NaN in {0}")
        yield EdgeCase("NaN", f"{why} has a branch for missing values", attempts)


def _tables(
    space: InputSpace, model: Model, row: columns.Row, rows: list[trees.Row], when: str
) -> list[Attempt]:
    """Attempts that hold these rows: all in one, or a few in each where the number of rows is fixed."""
    ports = {column.input: space.port(model, column.input) for column in row if column}
    names = space.dims("rows", "batch")
    first = next(filter(None, ports.values()), None)
    if first is None or not rows:
        return []
    width = sum(column is not None and ports[column.input] == first for column in set(row))
    room = len(rows) if names else max(1, space.elements(first) // max(width, 1))
    attempts = []
    for start in range(0, min(len(rows), room * _MOST_TREE_SAMPLES), room):
        cells: dict[Port, list[tuple[int, int, float]]] = {}
        for number, values in enumerate(rows[start : start + room]):
            for feature, value in values.items():
                if feature < len(row) and (column := row[feature]) and (port := ports[column.input]):
                    cells.setdefault(port, []).append((number, column.number, column.source_of(value)))
        changes = {
            port: _with_cells(found, room)
            for port, found in cells.items()
            if port in space.ports("float", "integer")
        }
        attempts += [Attempt(when, changes, beside=dict.fromkeys(names, room))] if changes else []
    return attempts


def _with_cells(cells: list[tuple[int, int, float]], rows: int) -> Change:
    def change(array: np.ndarray, _: np.random.Generator) -> np.ndarray:
        table = array.astype(float).reshape(rows if array.size % rows == 0 else 1, -1)
        for row, column, value in cells:
            if row < table.shape[0] and column < table.shape[1]:
                table[row, column] = value if array.dtype.kind == "f" else np.round(value)
        return table.reshape(array.shape)

    return change
