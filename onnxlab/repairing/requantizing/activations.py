"""The statically quantized activations of B, and better ranges for them."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.repairing.requantizing.calibration import Observer
from onnxlab.repairing.requantizing.draft import Draft
from onnxlab.repairing.requantizing.forms import Operand, grid_of, store_grid
from onnxlab.repairing.requantizing.grids import HEADROOM, Grid

_WORTH = 0.5  # A new range must leave at most this share of the squared error, as it rests on little data.


class Activation(NamedTuple):
    """A tensor that B quantizes. Nodes that only move its values hand its grid on to other `tensors`."""

    seen: Observer  # of A's tensor
    grid: Grid
    tensors: list[str]
    scales: list[Operand]  # every place that takes the scale, with the zero point in the next one

    def better(self) -> tuple[Grid, float] | None:
        """A grid for the values that were seen, and the squared relative error that it removes."""
        values, low, high = self.seen.rows, float(self.seen.low[0]), float(self.seen.high[0])
        grid = Grid.spanning(HEADROOM * low, HEADROOM * high, self.grid)
        with np.errstate(all="ignore"):
            before, after = (np.square(each.rounded(values) - values).mean() for each in (self.grid, grid))
            gain = float((before - after) / np.square(values).mean())
        return (grid, gain) if after < _WORTH * before and gain > 0 else None

    def write(self, draft: Draft, grid: Grid) -> None:
        names = store_grid(draft, grid, self.tensors[0])
        for node, position in self.scales:
            for offset, name in enumerate(names):
                draft.wire(node, position + offset, name)


def find(b: Model, names_a: Mapping[str, str]) -> Iterator[Activation]:
    """`names_a` has A's tensor for each of B's that has one, but for those that A goes on to clamp."""
    met: set[str] = set()
    for node in b.main.order:
        if operators.result_scale(node) is None or node.id in met or not (grid := grid_of(b, node.id)):
            continue
        tensors, scales = list[str](), list[Operand]()
        is_whole = _follow(b, node, grid, tensors, scales)
        met.update(tensors)
        forms = [*(each.id for each in b.main.consumers[node.id] if each.op == "DequantizeLinear"), node.id]
        forms += node.inputs[:1] if node.op == "QuantizeLinear" else ()
        if is_whole and (name := next((names_a[each] for each in forms if each in names_a), None)):
            yield Activation(Observer(name), grid, tensors, scales)


def _follow(b: Model, producer: Node, grid: Grid, tensors: list[str], scales: list[Operand]) -> bool:
    """Collect what shares a node's grid. False if something relies on it that cannot be given another."""
    tensors.append(name := producer.id)
    if (position := operators.result_scale(producer)) is not None:
        scales.append(Operand(producer, position))
    is_whole = name not in b.main.outputs
    for node in b.main.consumers.get(name, ()):
        slots = [each for each in operators.quantized_operands(node) if node.input(each.data) == name]
        scales += [Operand(node, each.scale) for each in slots if each.scale is not None]
        if node.op == "DequantizeLinear":
            again = (each for each in _requantized(node) if grid_of(b, each.id) == grid)
            is_whole &= all([_follow(b, each, grid, tensors, scales) for each in again])  # noqa: C419
        elif _only_moves(node, name):
            is_whole &= _follow(b, node, grid, tensors, scales)
        elif node.op not in traits.SHAPE_ONLY:
            is_whole &= bool(slots) and all(
                each.scale is not None and each.zero_point == each.scale + 1 for each in slots
            )
    return is_whole


def _requantized(node: Node) -> Iterator[Node]:
    for mover in node.scope.consumers.get(node.id, ()):
        if _only_moves(mover, node.id):
            yield from (
                each for each in node.scope.consumers.get(mover.id, ()) if each.op == "QuantizeLinear"
            )


def _only_moves(node: Node, name: str) -> bool:
    is_plain = node.op in traits.SELECTING and node.op not in ("Concat", "Split", "Pad", *traits.CLAMPS)
    return is_plain and node.input(0) == name
