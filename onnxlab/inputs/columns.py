"""The columns of a table, followed from the inputs to the scalers and trees that read them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis.uses import constant, items, operand_shape
from onnxlab.graph.facts import once_per_model
from onnxlab.graph.ops import types

_KEEPING = {"Identity", "Cast", "Imputer", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}


class Column(NamedTuple):
    """A column of some tensor, which holds `scale` × an input's column + `shift`."""

    input: str
    number: int  # of the input's column
    scale: float = 1.0
    shift: float = 0.0

    def source_of(self, value: float) -> float:
        """What the input must hold for this column to hold `value`."""
        return (value - self.shift) / self.scale

    def then(self, scale: float, shift: float) -> "Column | None":
        if not scale or not math.isfinite(scale + shift):
            return None
        return self._replace(scale=self.scale * scale, shift=self.shift * scale + shift)


class Spread(NamedTuple):
    """Where the values of a column are expected to lie."""

    centre: float
    width: float


Row = list[Column | None]  # None for a column that is no plain copy of an input's


def follow(model: Model) -> dict[str, Row]:
    """The columns of each main-graph tensor that has any from an input. Empty without classical ML nodes."""
    if not any(node.domain == "ai.onnx.ml" for node in model.main.nodes):
        return {}
    rows: dict[str, Row] = {}
    for name in model.fed_inputs:
        shape = types.shape(model.main.declared.get(name)) or (None,)
        rows[name] = [Column(name, number) for number in range(_width(shape) or 1)]
    for node in model.main.order:
        if not rows.keys().isdisjoint(node.inputs) and (row := _through(model, node, rows)):
            rows[node.id] = row
    return rows


@once_per_model
def spreads(model: Model) -> dict[str, dict[int, Spread]]:
    """For each input, the spread of its columns, as a scaler or the splits of trees reveal it."""
    rows, found = follow(model), dict[str, dict[int, Spread]]()
    for node in model.main.order if rows else ():
        if node.domain != "ai.onnx.ml" or not node.inputs or not (row := rows.get(node.inputs[0])):
            continue
        for number, spread in _expected(node, len(row)):
            if 0 <= number < len(row) and (column := row[number]):
                at_input = Spread(column.source_of(spread.centre), spread.width / abs(column.scale))
                found.setdefault(column.input, {})[column.number] = at_input
    return found


def _expected(node: Node, width: int) -> Iterator[tuple[int, Spread]]:
    if node.op == "Scaler":
        for number, (offset, scale) in enumerate(_scaler(node, width)):
            yield number, Spread(offset, 1 / (scale or 1))
    splits: dict[int, list[float]] = {}
    limits = items(node, "nodes_values", "nodes_values_as_tensor", "nodes_splits")
    nodes = zip(items(node, "nodes_featureids"), limits, items(node, "nodes_modes"), strict=False)
    for number, limit, mode in nodes:
        if mode != "LEAF" and math.isfinite(limit):
            splits.setdefault(number, []).append(limit)
    for number, known in splits.items():
        yield number, Spread(float(np.mean(known)), float(np.std(known)) or abs(known[0]) or 1)


def _scaler(node: Node, width: int) -> Iterator[tuple[float, float]]:
    """The offset and the scale of each column. A single number stands for all of them."""
    offsets, scales = (np.resize(items(node, name) or [0], width).tolist() for name in ("offset", "scale"))
    return zip(offsets, scales, strict=True)


def _through(model: Model, node: Node, rows: dict[str, Row]) -> Row:
    if node.op in ("Concat", "FeatureVectorizer"):
        return _joined(model, node, rows)
    row = rows.get(node.inputs[0], [])
    if node.op in _KEEPING:
        return row
    if node.op == "Scaler":
        steps = zip(row, _scaler(node, len(row)), strict=True)
        return [column and column.then(scale, -offset * scale) for column, (offset, scale) in steps]
    if not row or (operand := constant(model, node, 1)) is None:
        return []
    if node.op == "ArrayFeatureExtractor" or (node.op == "Gather" and node.attributes["axis"] in (1, -1)):
        return [row[int(n)] if -len(row) <= n < len(row) else None for n in operand.reshape(-1)]
    if node.op not in ("Add", "Sub", "Mul", "Div") or operand.size not in (1, len(row)):
        return []
    numbers = np.resize(operand, len(row)).tolist()
    return [column and column.then(*affine(node.op, n)) for column, n in zip(row, numbers, strict=True)]


def affine(op: str, number: float) -> tuple[float, float]:
    """The scale and the shift that Add, Sub, Mul or Div applies when `number` is its second operand."""
    if op in ("Add", "Sub"):
        return 1.0, number if op == "Add" else -number
    return (number if op == "Mul" or not number else 1 / number), 0.0


def _joined(model: Model, node: Node, rows: dict[str, Row]) -> Row:
    if node.attributes.get("axis") == 0:
        return []
    joined: Row = []
    for position, name in enumerate(node.inputs):
        if name in rows:
            joined += rows[name]
        elif width := _width(operand_shape(model, node, position) or (None,)):
            joined += [None] * width
        else:
            break  # the place of every later column is unknown
    return joined


def _width(shape: types.Shape) -> int | None:
    return shape[-1] if isinstance(shape[-1], int) else None
