"""The pieces of A that can go into B, the cut points at which they fit, and the order to try them in."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame import pieces
from onnxlab.blame.investigation import Blame
from onnxlab.blame.layer import BREAKING, Layer
from onnxlab.blame.measuring import capture
from onnxlab.graph import Model, Node
from onnxlab.graph.storage import weights

RESTORED = "restored"
BROKEN = 1e9  # the error of a piece that breaks the model
_FREE = 1 << 12  # bytes that are not worth weighing


class CutPoint(NamedTuple):
    """A pair at which one model's nodes can hand over to the other's, with each side's element type."""

    pair: TensorPair
    dtype_a: np.dtype | None  # None for what is no tensor
    dtype_b: np.dtype | None


@dataclass(frozen=True, eq=False)
class Part:
    """One thing that can be done for the tensor `name`: restore A's `nodes`, or quantize them anew."""

    name: str
    nodes: list[Node]
    layer: Layer  # of those for that tensor, the most guilty
    cost: int  # the bytes by which its weights exceed those that it replaces
    how: str = RESTORED
    gain: float = 0  # the squared relative error that it takes out of that tensor
    error: float = 0  # that which the tensor has in B, by the same measure
    fitted_to: frozenset[int] = frozenset()  # the samples that it fits so closely that they flatter it
    grows: bool = False  # whether a new quantization adds more than a scale for each channel

    @property
    def is_restored(self) -> bool:
        return self.how == RESTORED

    @property
    def is_free(self) -> bool:
        return self.cost <= _FREE if self.is_restored else not self.grows

    @property
    def is_culprit(self) -> bool:
        return self.layer.status.is_culprit

    @property
    def is_coarser(self) -> bool:
        """Whether B does this work in a narrower type, even if no error came of that on the blamed sample."""
        piece = self.layer.piece
        return piece.quantized or piece.b.eps > piece.a.eps

    @property
    def role(self) -> tuple[object, ...]:
        """What like pieces share: the same work at the same place in different blocks."""
        names = self.layer.block, self.layer.a.node.rpartition("/")[0]
        return *(re.sub(r"\d+", "", name) for name in names), self.layer.a.op, self.is_restored


class Stage(NamedTuple):
    """Parts that are restored together. If they are ranked by their worth, the first few may do."""

    parts: list[Part]
    is_ranked: bool = False


def cut_points(blame: Blame) -> list[CutPoint]:
    """In B's order. A layout that only holds for the blamed sample's sizes makes no cut point."""
    found = []
    for layer in blame.measured:
        pair, gap = layer.piece.pair, layer.measurement.accumulated or layer.measurement.own
        if pair.layout and not (pair.layout.is_transposed or pair.layout.is_blocked):
            continue
        if not capture.is_tensor(layer.case.b.model, pair.name_b):
            found.append(CutPoint(pair, None, None))
            continue
        dtype_a, dtype_b = (
            capture.inferred_dtype(layer.case.a.model, pair.name_a),
            layer.dtypes_b[pair.name_b],
        )
        if dtype_a is None:
            dtype_a = np.dtype(np.uint8 if pair.quantization_a else gap.dtype_a if gap else dtype_b)
        found.append(CutPoint(pair, dtype_a, dtype_b))
    return found


def find(blame: Blame, joints: Sequence[CutPoint]) -> list[Part]:
    """A part for each of A's tensors that is a cut point, in graph order."""
    a, b = blame.case.a.model, blame.case.b.model
    cuts = {cut_point.pair.name_b: cut_point.pair for cut_point in joints}
    stops_a = {pair.name_a for pair in cuts.values()}
    layers: dict[str, list[Layer]] = {}
    for layer in blame.measured:
        layers.setdefault(layer.piece.pair.name_a, []).append(layer)
    parts = []
    for name in capture.in_graph_order(a, stops_a):
        side_a = pieces.side(a, name, stops_a)
        sides_b = [pieces.side(b, each.piece.pair.name_b, cuts) for each in layers[name]]
        cost = _weight_bytes(a, [side_a]) - _weight_bytes(b, sides_b)
        guiltiest = max(
            layers[name],
            key=lambda each: (each.status.is_culprit, bool(each.piece.a.nodes), each.piece.quantized),
        )
        gaps = (each.measurement.own for each in layers[name])
        error = max((min(gap.badness, BROKEN) ** 2 for gap in gaps if gap), default=0.0)
        error = BROKEN**2 if guiltiest.status.word in BREAKING or guiltiest.status.optimizer else error
        parts.append(Part(name, side_a.own_nodes, guiltiest, max(0, cost), RESTORED, error, error))
    return parts


def in_graph_order(a: Model, parts: Sequence[Part]) -> list[Part]:
    places = {
        name: place for place, name in enumerate(capture.in_graph_order(a, {part.name for part in parts}))
    }
    return sorted(parts, key=lambda part: (places[part.name], part.is_restored, part.cost))


def stages(parts: Sequence[Part], harm: Callable[[], Mapping[str, float]]) -> Iterator[Stage]:
    """All parts, in groups that are taken one after the other until the target is met.

    What costs nothing comes first and all at once, because one cause may be spread over many such pieces.
    New quantizations lead, since they cost no time either. Then come the weights, by the squared error that
    each byte removes, since independent errors add up so. The `harm` of each tensor is slow to measure, and
    is asked for only when their turn comes.
    """
    free = [part for part in parts if part.is_free]
    restored = [part for part in parts if part.is_restored]
    yield Stage([part for part in free if not part.is_restored])
    yield Stage([part for part in free if part.is_culprit])
    yield Stage([part for part in free if part.is_coarser])
    yield Stage(_by_worth(parts, harm()), is_ranked=True)
    yield Stage([part for part in restored if part.is_coarser or part.layer.region is not None])
    yield Stage(restored)


def _by_worth(parts: Sequence[Part], harm: Mapping[str, float]) -> list[Part]:
    """A part's worth is what it adds to the cheaper ones for its tensor."""
    worth: dict[Part, float] = {}
    last: dict[str, tuple[float, int, float]] = {}  # the share of the error that is gone, the cost, the worth
    for part in sorted((part for part in parts if part.name in harm), key=lambda part: part.cost):
        gone, cost, most = last.get(part.name, (0.0, 0, math.inf))
        share = part.gain / part.error if part.error else float(part.is_restored)
        if not part.is_free:
            most = worth[part] = min(most, harm[part.name] ** 2 * (share - gone) / max(part.cost - cost, 1))
        last[part.name] = max(share, gone), part.cost, most
    return sorted(worth, key=lambda part: -worth[part])


def in_effect(parts: Collection[Part]) -> list[Part]:
    """Without those that a better one for the same weight has replaced. A range belongs to no weight."""
    rivals = sorted(
        (part for part in parts if part.is_restored or part.error),
        key=lambda part: (part.is_restored, part.cost),
    )
    best = {part.name: part for part in rivals}
    return [part for part in parts if not (part.is_restored or part.error) or best[part.name] is part]


def _weight_bytes(model: Model, sides: Sequence[pieces.Side]) -> int:
    read = {name for side in sides for node in side.nodes for name in node.reads}
    return sum(
        weights.byte_size(model.main.weights[name]) or 0 for name in read if name in model.main.weights
    )
