"""Measure every paired tensor twice: as B computes it, and as B's piece computes it from A's values.

The first is accumulated error. The second is the layer's own, and takes one run for all layers: B is cut at
every paired tensor, and each cut is fed with A's value.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.measuring import capture, reference, statistics
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.statistics import Conversion
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pieces import Piece
from onnxlab.blame.quantization import error_sources
from onnxlab.blame.quantization.error_sources import Breakdown
from onnxlab.metrics import Gap, elements
from onnxlab.metrics.rounding import FLOAT32
from onnxlab.runners.process.tensor_store import Held

_GROSS = 0.25  # a relative error that quantization alone rarely makes


@dataclass(frozen=True)
class Measurement:
    """What the two runs showed of one piece. A gap is None where its run did not get that far."""

    accumulated: Gap | None
    own: Gap | None
    failure: str = ""  # of A or of B, at this piece
    own_failure: str = ""  # of B's piece on A's values
    overflow: str = ""  # an unpaired float16 tensor of the piece that is not finite
    too_large: bool = False  # whether A's value is beyond what B's type holds
    breakdown: Breakdown | None = None  # of a quantized piece's own error
    from_equal_inputs: bool = False  # whether the piece's inputs and result all equalled A's in the plain run

    @property
    def adds_error(self) -> bool:
        """Whether the piece makes more error than rounding explains."""
        if self.own is None or self.own.rounding:
            return False
        # One kernel flushes subnormal numbers to zero, and another keeps them.
        if self.own.bits == 32 and self.own.max_abs < FLOAT32.tiny:
            return False
        # In the plain run, this layer's inputs and output all equalled A's, so it added no error.
        # Running it alone can still differ, because cutting the graph forces float16 rounding that the CPU
        # skips.
        if self.from_equal_inputs:
            return False
        # An integer on the edge between two quantization steps goes either way at the slightest rounding.
        tipped = not self.own.bits and self.breakdown is not None and self.own.max_abs <= 1
        return not (tipped and self.own.rel_l2 < 1e-3)

    @property
    def is_mild_quantization(self) -> bool:
        """Whether the own error is what any quantized layer has, or saturation that has been computed."""
        if not (self.own and self.breakdown and self.breakdown.is_expected):
            return False
        return self.own.badness < _GROSS or self.breakdown.saturates

    @property
    def overflows(self) -> bool:
        """Whether the result is infinite because A's value is beyond B's type."""
        return self.too_large and self.own is not None and self.own.unmatched > 0

    @property
    def is_wrong(self) -> bool:
        """Whether the piece fails or adds error when it is fed A's values."""
        return self.adds_error or bool(self.own_failure)


class Meter:
    """Measures pieces. It remembers each pair's accumulated error, which no change of the cuts affects."""

    def __init__(self, subgraphs: SubgraphRunner) -> None:
        self._subgraphs, self._reference = subgraphs, subgraphs.reference
        self._plain = subgraphs.cut(())
        self._accumulated: dict[TensorPair, Gap | None] = {}
        self._too_large: set[TensorPair] = set()
        self.disturbance: Gap | None = None  # how exposing B's tensors changed an output

    def measure(self, pieces: Sequence[Piece]) -> dict[Piece, Measurement]:
        """`pieces` are in graph order."""
        found: dict[Piece, Measurement] = {}
        batches = list(self._subgraphs.batches(pieces, _needs, self._inner_bytes))
        for done, batch in enumerate(batches):
            progress.report("Comparing layers", done, len(batches))
            needed = {name for piece in batch for name in _needs(piece)}
            self._reference.hold(needed)
            self._accumulate([piece for piece in batch if piece.pair not in self._accumulated], needed)
            found |= self._own_errors(batch, needed)
        return found

    def _accumulate(self, batch: list[Piece], needed: set[str]) -> None:
        subgraphs, by_name = self._subgraphs, {piece.pair.name_b: piece for piece in batch}
        self._accumulated |= dict.fromkeys(piece.pair for piece in batch)
        for part in self._plain.parts(_exposed(batch)):
            in_a = self._reference.hold(needed)
            for piece, gap in subgraphs.gaps(
                [by_name[name] for name in part if name in by_name], self._plain, in_a
            ).items():
                self._accumulated[piece.pair] = gap
                if self._narrows(piece.pair, gap) and subgraphs.worker.call(
                    statistics.exceeds, in_a[piece.pair.name_a], np.dtype(gap.dtype_b)
                ):
                    self._too_large.add(piece.pair)
            self.disturbance = self.disturbance or reference.disturbance(
                subgraphs.worker, subgraphs.b, self._plain, part
            )
        self._plain.drop()

    def _narrows(self, pair: TensorPair, gap: Gap) -> bool:
        """Whether B holds a tensor in a narrower float type, and has it wrong."""
        if gap.problem or gap.rounding or not self._subgraphs.can_cut(pair):
            return False
        return 0 < gap.bits < elements.float_bits(np.dtype(gap.dtype_a))

    def _own_errors(self, batch: list[Piece], needed: set[str]) -> dict[Piece, Measurement]:
        subgraphs, by_name = self._subgraphs, {piece.pair.name_b: piece for piece in batch}
        run = subgraphs.cut((source for piece in batch for source in piece.sources), needed)
        found: dict[Piece, Measurement] = {}
        taps = [name for piece in batch for name in error_sources.taps(piece)]
        for part in run.parts(
            capture.in_graph_order(subgraphs.b.model, dict.fromkeys([*_exposed(batch), *taps]))
        ):
            pieces, held = [by_name[name] for name in part if name in by_name], set(part)
            in_a = self._reference.hold(needed)
            rounded = [piece for piece in pieces if _reads_integers(piece)]
            plain = [piece for piece in pieces if not _reads_integers(piece)]
            for group, wanted in ((plain, in_a), (rounded, in_a | self._from_rounded(rounded, in_a))):
                gaps = subgraphs.gaps(group, run, wanted)
                breakdowns = error_sources.break_down(subgraphs, gaps, run, held, wanted, in_a)
                for piece, gap in gaps.items():
                    halves = [run.at(name) for name in _inner_halves(piece) if name in held]
                    found[piece] = self._record(
                        piece, gap, breakdowns.get(piece), self._overflow(piece, halves)
                    )
        run.drop()
        for piece in batch:
            if piece not in found:
                found[piece] = self._record(piece, None, own_failure=run.failed.get(piece.pair.name_b, ""))
        return found

    def _from_rounded(self, pieces: list[Piece], in_a: Mapping[str, Held]) -> dict[str, Held]:
        """What A's nodes make of the rounded values that B's are fed.

        The rounding and clipping of an integer input are the error of the layer that made it, not of this
        one.
        """
        if not pieces:
            return {}
        subgraphs = self._subgraphs
        sources = [source for piece in pieces for source in piece.sources if source.quantization_b]
        wanted = {
            each.name_a: Conversion(each, in_a[each.name_a], subgraphs.dtype_b(each)) for each in sources
        }
        subgraphs.worker.call(statistics.store_rounded, "rounded", wanted)
        fed = {name: in_a[name] for piece in pieces for name in _cut_inputs(piece) if name in in_a}
        fed |= {name: Held("rounded", name) for name in wanted}
        cuts = {name: capture.tensor_type(self._reference.dtype(name)) for name in fed}
        run = Capture(subgraphs.worker, self._reference.run, "from rounded", cuts, lambda _: fed)
        lives = subgraphs.worker.lives
        made = next(run.parts([piece.pair.name_a for piece in pieces]), [])
        return {name: run.at(name) for name in made if lives == subgraphs.worker.lives}

    def _record(
        self,
        piece: Piece,
        own: Gap | None,
        breakdown: Breakdown | None = None,
        overflow: str = "",
        own_failure: str = "",
    ) -> Measurement:
        pair, accumulated = piece.pair, self._accumulated[piece.pair]
        inputs = [self._accumulated.get(source) for source in piece.sources]
        if own and self._is_from_clamping(piece, own):
            own = None
        return Measurement(
            accumulated,
            own,
            failure=self._failure(pair, own_failure),
            own_failure=own_failure,
            overflow=overflow,
            too_large=pair in self._too_large,
            breakdown=breakdown,
            from_equal_inputs=all(gap and gap.equal for gap in (accumulated, *inputs)),
        )

    def _is_from_clamping(self, piece: Piece, own: Gap) -> bool:
        """Whether an own error only comes from squeezing A's values into B's narrower type to feed them."""
        plain = self._accumulated[piece.pair] or own
        if self._too_large.isdisjoint(piece.sources) or own.rounding or plain.unmatched:
            return False
        return piece.pair in self._too_large or plain.rounding

    def _failure(self, pair: TensorPair, own_failure: str) -> str:
        if error := self._reference.failed.get(pair.name_a):
            return f"A fails here: {error}"
        if error := self._plain.failed.get(pair.name_b):
            return f"B fails here: {error}"
        if own_failure and pair.name_b in self._plain.lost:
            return f"B fails here on A's values: {own_failure}"
        return ""

    def _overflow(self, piece: Piece, halves: list[Held]) -> str:
        """The first of a piece's unpaired float16 tensors that is not finite, although A's values are."""
        around = (self._accumulated.get(pair) for pair in (piece.pair, *piece.sources))
        if not halves or any(gap and gap.nonfinite_a for gap in around):
            return ""
        return self._subgraphs.worker.call(statistics.first_nonfinite, halves)

    def _inner_bytes(self, piece: Piece) -> int:
        return self._reference.size(piece.pair.name_a) * (_reads_integers(piece) + len(_inner_halves(piece)))


def _needs(piece: Piece) -> list[str]:
    """The tensors of A that it takes to measure a piece."""
    also = _cut_inputs(piece) if _reads_integers(piece) else []
    # A quantized layer's error is broken down by what it reads, which may be an input of the model.
    also += [name for name in piece.a.needs if piece.quantized and name in piece.a.model.main.inputs]
    return [piece.pair.name_a, *(source.name_a for source in piece.sources), *also]


def _exposed(batch: list[Piece]) -> list[str]:
    """B's tensors to capture. The CPU keeps a float16 tensor in float32 unless it is an output."""
    return [name for piece in batch for name in (*_inner_halves(piece), piece.pair.name_b)]


def _cut_inputs(piece: Piece) -> list[str]:
    return [name for name in piece.a.needs if name in piece.a.model.main.producers]


def _reads_integers(piece: Piece) -> bool:
    return bool(piece.a.nodes) and any(source.quantization_b for source in piece.sources)


def _inner_halves(piece: Piece) -> list[str]:
    return [name for name in piece.b.inner if capture.inferred_dtype(piece.b.model, name) == np.float16]
