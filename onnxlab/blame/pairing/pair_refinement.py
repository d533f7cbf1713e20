"""Let the numbers decide the pairs: measure, drop the pairs that are refuted, add those that values show."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame import pieces
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.measure import Measurement, Meter
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pairing import resync
from onnxlab.blame.pairing.by_value import Matcher
from onnxlab.blame.pairing.cancellation import Cancellation, Trials
from onnxlab.blame.pieces import Piece
from onnxlab.graph import Node
from onnxlab.graph.editing import cutting
from onnxlab.metrics import Gap

_MOST_ROUNDS = 24  # A long stretch without structural pairs takes two rounds for each of its faults.


@dataclass(frozen=True)
class RefinedPairs:
    """The pairs that stood the tests, as measured pieces in B's order, and those that did not."""

    measured: dict[Piece, Measurement]
    cancelled: dict[Piece, Measurement]
    harmless: set[Piece]
    dtypes_b: dict[str, np.dtype]
    disturbance_b: Gap | None


def settle(
    subgraphs: SubgraphRunner,
    proposed: Sequence[TensorPair],
    partners: Mapping[Node, Node],
    outputs: Sequence[str],
    changed: Container[Node] = (),
) -> RefinedPairs:
    """Start from the pairs that the structure proposes. `outputs` are those of B that are compared."""
    return _Refinement(subgraphs, proposed, partners, outputs, changed).run()


class _Refinement:
    """The pairs as they stand, and what has been tried on them, so that no round repeats an earlier one."""

    def __init__(
        self,
        subgraphs: SubgraphRunner,
        proposed: Sequence[TensorPair],
        partners: Mapping[Node, Node],
        outputs: Sequence[str],
        changed: Container[Node],
    ) -> None:
        self._partners, self._changed = partners, changed
        self._subgraphs, self._outputs = subgraphs, set(outputs)
        self._a, self._b = subgraphs.reference.run.model, subgraphs.b.model
        needed = set(cutting.upstream(self._b, outputs, ()).nodes)
        self._pairs = {
            pair.name_b: pair for pair in proposed if self._b.main.producers.get(pair.name_b) in needed
        }
        self._meter, self._matcher = Meter(subgraphs), Matcher(subgraphs, partners)
        self._measured: dict[Piece, Measurement] = {}
        self._cancelled: dict[Piece, Measurement] = {}
        self._trials: Trials = {}
        self._searched: set[Piece] = set()
        self._guessed: set[Piece] = set()

    def run(self) -> RefinedPairs:
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            self._measure()
            checks = Cancellation(self._subgraphs, self._measured, self._outputs, self._trials)
            if not (
                rounds_left
                and (
                    self._drop(checks.refuted())
                    or self._add(self._equal())
                    or self._add(self._past_faults())
                    or self._add(self._past_dropped_nodes())
                )
            ):
                break
        # A tensor that was refuted as it stood may have found its counterpart in another layout since.
        cancelled = {
            piece: measurement
            for piece, measurement in self._cancelled.items()
            if piece.pair.name_b not in self._pairs and piece.pair.found_by == "structure"
        }
        pairs = [piece.pair for piece in (*cancelled, *self._measured)]
        pairs += [source for piece in cancelled for source in piece.sources]
        dtypes = {pair.name_b: self._subgraphs.dtype_b(pair) for pair in pairs}
        return RefinedPairs(self._measured, cancelled, checks.harmless(), dtypes, self._meter.disturbance)

    def _measure(self) -> None:
        ordered = [self._pairs[name] for name in capture.in_graph_order(self._b, self._pairs)]
        cuts = {
            pair.name_b: pair
            for pair in ordered
            if self._subgraphs.can_cut(pair) and not pieces.is_before_quantizer(self._b, pair, self._pairs)
        }
        known = {piece.pair.name_b: piece for piece in self._measured}
        current = list(pieces.find(self._a, self._b, ordered, cuts, known).values())
        measured = self._measured | self._meter.measure(
            [piece for piece in current if piece not in self._measured]
        )
        self._measured = {piece: measured[piece] for piece in current}

    def _drop(self, refuted: set[TensorPair]) -> bool:
        for piece, measurement in self._measured.items():
            if piece.pair in refuted:
                self._cancelled[piece] = measurement
                del self._pairs[piece.pair.name_b]
        return bool(refuted)

    def _add(self, found: list[TensorPair]) -> bool:
        self._pairs |= {pair.name_b: pair for pair in found}
        return bool(found)

    def _open(self, done: set[Piece]) -> list[Piece]:
        """The pieces that are not `done` and in which both sides have tensors without a pair."""
        matcher = self._matcher
        found = [
            piece
            for piece in self._measured
            if piece not in done
            and matcher.inner_a(piece)
            and any(name not in self._pairs for name in matcher.inner_b(piece))
        ]
        done.update(self._measured)
        return found

    def _equal(self) -> list[TensorPair]:
        progress.report("Pairing tensors by their values")
        open_pieces = self._open(self._searched)
        wrong = {piece for piece in open_pieces if self._measured[piece].is_wrong}
        found = self._matcher.split(open_pieces, wrong, self._pairs) if open_pieces else []
        refuted = {piece.pair.key for piece in self._cancelled}
        return [pair for pair in found if pair.key not in refuted]

    def _past_faults(self) -> list[TensorPair]:
        refuted = {piece.pair.key for piece in self._cancelled}
        found = []
        for piece in self._open(self._guessed):
            measurement = self._measured[piece]
            if measurement.is_wrong and not measurement.is_mild_quantization:
                progress.report("Pairing tensors past a fault")
                found.append(resync.find(self._subgraphs, self._matcher, piece, measurement.own, refuted))
        return [pair for pair in found if pair and pair.name_b not in self._pairs]

    def _past_dropped_nodes(self) -> list[TensorPair]:
        """Where B has one node for several like ones in a row, it stands for the last of them."""
        untouched = {
            piece.pair
            for piece, measurement in self._measured.items()
            if not (measurement.is_wrong or any(node in self._changed for node in piece.b.nodes))
        }
        return [
            TensorPair(name, source.name_b)
            for piece, measurement in self._measured.items()
            if measurement.is_wrong and (dropped := piece.dropped(self._changed))
            for source in untouched.intersection(piece.sources)
            if source.name_b not in self._outputs and (name := dropped[-1].id) != piece.pair.name_a
            if dropped[-1].op == self._b.main.producers[source.name_b].op
            if set(self._read_in_a(source.name_b)) == {name}
        ]

    def _read_in_a(self, name: str) -> Iterator[str]:
        """What A's nodes read where their partners read this tensor of B."""
        for node in self._b.main.consumers.get(name, ()):
            partner = self._partners.get(node)
            yield partner.input(node.inputs.index(name)) if partner and name in node.inputs else ""
