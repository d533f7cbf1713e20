"""A layer: a piece, what was measured of it, and what that means."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from onnxlab.blame.case import Case
from onnxlab.blame.inlining import Inlined, Place
from onnxlab.blame.measuring.measure import Measurement
from onnxlab.blame.pieces import Piece, Side, weight_class
from onnxlab.graph import Node

BREAKING = ("failed", "shape", "type", "nonfinite")
_MOST_OPERATORS = 4  # that are named for a piece without a principal node


class Status(NamedTuple):
    """One of the words in the `status` column, and the sentence that goes with it."""

    word: str
    detail: str = ""
    from_quantization: bool = False  # whether quantization as such explains the error
    optimizer: str = ""  # the engine's optimizer that makes the error, if the nodes themselves do not

    @property
    def is_culprit(self) -> bool:
        return self.word == "culprit" or self.word in BREAKING


class Label(NamedTuple):
    """One side of a layer in the user's words. `node` is a node's name, or else a tensor's."""

    place: Place
    op: str
    node: str


class Fusion(NamedTuple):
    """What an optimizer or an engine made of one side's nodes.

    In `layer`, A is that side as it is meant, and B is its optimized graph, or itself on that engine.
    """

    side: Literal["a", "b"]
    layer: "Layer"


@dataclass(frozen=True, eq=False)
class Layer:
    """A row of `layers`.

    `case` has the two models that the piece is a part of, which may be a loop's bodies.
    """

    piece: Piece
    measurement: Measurement
    status: Status
    a: Label
    b: Label
    region: int | None
    block: str
    case: Case
    dtypes_b: Mapping[str, np.dtype]  # of B's paired tensors, as the runs showed them
    loop: "Layer | None" = None  # the Loop or Scan of the main graph that this layer is inside
    fusion: Fusion | None = None  # that makes this layer's error
    follows_spec: str = ""  # the side that onnx's evaluator agrees with: a, b, both or neither


def label(side: Side, inlined: Inlined, principal: Node | None = None) -> Label:
    """Name the node that does a piece's work, by its output if it has no name.

    Where there is no such node, list the operators, and name the piece's result.
    """
    place = inlined.place(side.result)
    if node := principal or side.principal or (None if side.working or not side.nodes else side.nodes[-1]):
        original = inlined.original(node)
        return Label(place, original.op, original.name or original.id)
    ops = list(dict.fromkeys(node.op for node in sorted(side.working, key=lambda node: -weight_class(node))))
    return Label(
        place, ", ".join(ops[:_MOST_OPERATORS]) + (", …" if len(ops) > _MOST_OPERATORS else ""), place.name
    )
