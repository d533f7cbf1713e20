"""Put each difference to the test: is it a fault, does B make up for it later, or does nothing feel it?

Two tensors may pair by their place and yet not be meant to be equal, as when a factor or a Transpose has
moved. They give themselves away when a later layer does far better on B's values than on A's.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from onnxlab import progress
from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.measuring import statistics
from onnxlab.blame.measuring.measure import Measurement
from onnxlab.blame.measuring.statistics import Question
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pairing import layouts
from onnxlab.blame.pieces import Piece
from onnxlab.blame.quantization.error_sources import has_infinite_range
from onnxlab.metrics import Gap

FAR = 4  # times, by which one error must exceed another to mean anything
_DEPTH, _WIDEST = 8, 64  # how far a difference is followed: layers in a row, and in all
_LARGEST_GROUP = 6  # differences that are tried together
_MOST_ASKED_OF_A = 4  # differences, each of which costs a run of A
_FADED = 10  # machine epsilons; an error below that has died out

# The errors of some pieces by where B was cut, which spares later rounds the same runs.
Trials = dict[tuple[tuple[Piece, ...], frozenset[TensorPair]], dict[Piece, Gap]]


class Cancellation:
    """The tests on one set of measured pieces. `outputs` are B's, whose pairs are never in doubt."""

    def __init__(
        self,
        subgraphs: SubgraphRunner,
        measured: Mapping[Piece, Measurement],
        outputs: Collection[str],
        tried: Trials,
    ) -> None:
        self._subgraphs, self._measured, self._outputs, self._tried = subgraphs, measured, outputs, tried
        self._place = {piece: place for place, piece in enumerate(measured)}
        self._producers = {piece.pair: piece for piece in measured}
        self._consumers: dict[Piece, list[Piece]] = {piece: [] for piece in measured}
        for piece in measured:
            for source in piece.sources:
                self._consumers[self._producers[source]].append(piece)

    def refuted(self) -> set[TensorPair]:
        """The pairs whose difference B makes up for later."""
        found = self._refuted_by_plain_run() or self._refuted_by_trials()
        return {piece.pair for piece in found if piece.pair.name_b not in self._outputs}

    def harmless(self) -> set[Piece]:
        """The pieces that add error which dies out on every way to the outputs."""
        unfelt = self._unfelt_in_plain_run()
        wrong = [piece for piece, measurement in self._measured.items() if measurement.adds_error]
        # The CPU may pass a float16 tensor on in float32, so the plain run says nothing about an overflow.
        unfelt -= {piece for piece in wrong if self._measured[piece].overflows}
        found = {
            piece for piece in wrong if piece in unfelt or (self._is_suspect(piece) and self._dies_out(piece))
        }
        found |= self._unfelt_by_a([piece for piece in wrong if piece not in found])
        results = (
            each.accumulated for piece, each in self._measured.items() if piece.pair.name_b in self._outputs
        )
        if len(found) == len(wrong) and any(gap and not gap.rounding for gap in results):
            # Something makes the outputs differ, so an error that only shrank may have grown again.
            return {piece for piece in found if self._dies_out(piece, exactly=True)}
        return found

    def _refuted_by_plain_run(self) -> set[Piece]:
        """B's plain run is a trial of all differences together.

        It is free, but a real fault upstream spoils it.
        """
        plain = {piece: each.accumulated for piece, each in self._measured.items() if each.accumulated}
        found: set[Piece] = set()
        for piece, gap in plain.items():
            if self._does_better(piece, gap):
                found |= self._differing_before(piece, plain, FAR * gap.badness)
        return found

    def _refuted_by_trials(self) -> set[Piece]:
        """Try the differences that lead to each wrong layer: together, each alone, and all but one."""
        suspects = [piece for piece in self._measured if self._is_suspect(piece)]
        windows = {suspect: self._window(suspect) for suspect in suspects}
        leading_to: dict[Piece, list[Piece]] = {}
        for suspect, window in windows.items():
            for piece in window:
                if self._measured[piece].is_wrong:
                    leading_to.setdefault(piece, []).append(suspect)
        found: set[Piece] = set()
        for done, (piece, nearest) in enumerate(leading_to.items()):
            progress.report("Checking the pairs", done, len(leading_to))
            for group in _groups(nearest, leading_to) if found.isdisjoint(nearest) else ():
                gaps = self._trial(group)
                if piece in gaps and (
                    self._does_better(piece, gaps[piece])
                    or self._mends_shape(group, gaps[piece])
                    or self._is_only_layout(group, piece, gaps)
                ):
                    found |= self._differing_before(
                        piece,
                        {
                            each: gaps[each]
                            for each in gaps
                            if each in group or not self._measured[each].is_wrong
                        },
                        0,
                    )
                    break
        return found

    def _does_better(self, piece: Piece, on_own_values: Gap) -> bool:
        """Whether a wrong piece does far better on B's own values than on A's."""
        measurement = self._measured[piece]
        on_values_of_a = measurement.own.badness if measurement.own else math.inf
        return measurement.is_wrong and (
            on_own_values.rounding or FAR * on_own_values.badness < on_values_of_a
        )

    def _mends_shape(self, group: Sequence[Piece], on_own_values: Gap) -> bool:
        """Whether a consumer that is wrong on A's tensor makes the right shape of B's, which has another.

        It was then built for B's tensor, even if a fault further up keeps its values from agreeing.
        """
        own = self._measured[group[0]].own
        return len(group) == 1 and own is not None and own.problem == "shape" and not on_own_values.problem

    def _is_only_layout(self, group: Sequence[Piece], consumer: Piece, gaps: Mapping[Piece, Gap]) -> bool:
        """Whether a difference is A's values in another layout, and A's does its wrong consumer no good.

        The consumer then has a fault of its own, which would hide that the layout is intended.
        """
        own = self._measured[consumer].own
        if len(group) > 1 or (own and FAR * own.badness < gaps[consumer].badness):
            return False
        subgraphs, pair = self._subgraphs, group[0].pair
        run = subgraphs.alone(group[0])
        if not run.together([pair.name_b]):
            return False
        question = Question(
            pair, subgraphs.reference.hold([pair.name_a])[pair.name_a], run.at(pair.name_b), group[0].eps
        )
        (fit,) = subgraphs.worker.call(layouts.fits, [question])
        if fit is None or fit.pair.layout is None:
            return False
        as_it_stands = self._measured[group[0]].own
        # The piece may hold a fault as well, so it is enough that the layout makes the two far more alike.
        return fit.gap.rounding or bool(as_it_stands and FAR * (1 - fit.gap.cosine) < 1 - as_it_stands.cosine)

    def _differing_before(self, piece: Piece, gaps: Mapping[Piece, Gap], bar: float) -> set[Piece]:
        """The pieces that carry a difference above `bar` to this one, back to where it starts."""
        found: set[Piece] = set()
        # Where shapes differ, that is what the piece could not take, whatever else is wrong with its inputs.
        misshapen = [
            each for each in piece.sources if (gap := gaps.get(self._producers[each])) and gap.problem
        ]
        pending = misshapen or list(piece.sources)
        while pending:
            source = self._producers[pending.pop()]
            gap = gaps.get(source)
            if source not in found and gap and gap.badness > bar and not (gap.rounding or gap.unmatched):
                found.add(source)
                pending += [] if self._measured[source].adds_error else source.sources
        return found

    def _is_suspect(self, piece: Piece) -> bool:
        """Ordinary quantization error is never cancelled, and there is too much of it to try."""
        measurement = self._measured[piece]
        if not (measurement.own and measurement.is_wrong and self._consumers[piece]):
            return False
        if piece.pair.name_b in self._outputs:
            return False
        return not (measurement.is_mild_quantization or has_infinite_range(piece, measurement.own))

    def _window(self, suspect: Piece) -> list[Piece]:
        """The layers that follow a difference, up to the next that is wrong itself."""
        window: dict[Piece, None] = {}
        front = [suspect]
        for _ in range(_DEPTH):
            front = [
                consumer for piece in front for consumer in self._consumers[piece] if consumer not in window
            ]
            window.update(dict.fromkeys(front[: _WIDEST - len(window)]))
            front = [
                piece
                for piece in dict.fromkeys(front)
                if piece in window and not self._measured[piece].is_wrong
            ]
        return list(window)

    def _trial(self, group: Collection[Piece]) -> dict[Piece, Gap]:
        """The errors in the windows of these differences, when they alone are let through."""
        following = {piece for suspect in group for piece in self._window(suspect)}
        pieces = tuple(sorted({*group, *following}, key=self._place.__getitem__))
        passed_on = {piece.pair for piece in pieces if piece in group or not self._measured[piece].is_wrong}
        sources = frozenset(source for piece in pieces for source in piece.sources) - passed_on
        if (pieces, sources) not in self._tried:
            self._tried[pieces, sources] = self._subgraphs.compare(pieces, sources)
        return self._tried[pieces, sources]

    def _dies_out(self, suspect: Piece, exactly: bool = False) -> bool:
        """Whether a difference is gone before it reaches an output or leaves its window."""
        window = self._window(suspect)
        if self._measured[suspect].overflows:
            sources = {source for piece in window for source in piece.sources} - {
                piece.pair for piece in (suspect, *window)
            }
            gaps = self._subgraphs.compare(
                sorted(window, key=self._place.__getitem__),
                [*sources, replace(suspect.pair, saturates=False)],
            )
        else:
            gaps = self._trial([suspect])
        followed = {piece for piece in window if not self._measured[piece].is_wrong}
        for piece in (suspect, *window):
            if piece is not suspect and self._is_undisturbed(piece, gaps.get(piece), exactly):
                continue
            consumers = self._consumers[piece]
            is_followed = piece is suspect or piece in followed
            if piece.pair.name_b in self._outputs or not is_followed or not set(consumers) <= set(window):
                return False
        return True

    def _is_undisturbed(self, piece: Piece, gap: Gap | None, exactly: bool) -> bool:
        """Whether a piece does in a trial what it does on A's values."""
        own = self._measured[piece].own
        if gap is None or own is None:
            return False
        if not own.rounding:
            return math.isclose(gap.badness, own.badness, rel_tol=1e-5) and math.isfinite(gap.badness)
        return gap.rounding and gap.rel_l2 <= 2 * own.rel_l2 + (0 if exactly else _FADED * piece.eps)

    def _unfelt_by_a(self, pieces: Sequence[Piece]) -> set[Piece]:
        """Where a difference runs into a later fault, B cannot show whether it matters, but A can.

        A mask with another value for "far below zero" is the usual case, so the largest are asked about.
        """
        hidden = {
            piece: own.badness
            for piece in pieces
            if (own := self._measured[piece].own)
            and not (own.problem or self._measured[piece].overflows)
            and self._is_suspect(piece)
            and any(self._measured[later].is_wrong for later in self._window(piece))
        }
        largest = sorted(hidden, key=hidden.__getitem__, reverse=True)[:_MOST_ASKED_OF_A]
        return {piece for piece in largest if self._leaves_a_as_it_is(piece)}

    def _leaves_a_as_it_is(self, piece: Piece) -> bool:
        subgraphs, pair, a = self._subgraphs, piece.pair, self._subgraphs.reference.run
        if a.function is not None or not a.outputs or pair.name_a in a.outputs:
            return False
        wanted = subgraphs.reference.outputs(a.outputs)
        run = subgraphs.alone(piece)
        if not run.together([pair.name_b]):
            return False
        rest = subgraphs.rest_of_a(subgraphs.for_a(pair, run))
        made = rest.together(list(a.outputs))
        gaps = [subgraphs.worker.call(statistics.gap_from, wanted[name], rest.at(name)) for name in made]
        rest.drop()
        return len(made) == len(a.outputs) and all(
            gap.equal or (gap.rounding and gap.rel_l2 <= _FADED * piece.eps) for gap in gaps
        )

    def _unfelt_in_plain_run(self) -> set[Piece]:
        unfelt: set[Piece] = set()
        felt: set[TensorPair] = set()
        for piece, measurement in reversed(list(self._measured.items())):
            agrees = measurement.accumulated and measurement.accumulated.rounding
            if agrees or not (
                piece.pair.name_b in self._outputs or piece.pair in felt or self._is_uncut(piece)
            ):
                unfelt.add(piece)
            else:
                felt.update(piece.sources)
        return unfelt

    def _is_uncut(self, piece: Piece) -> bool:
        """Whether later pieces compute this tensor themselves, so that nothing is known of what feels it."""
        return not self._consumers[piece] and piece.pair.name_b in piece.b.model.main.consumers


def _groups(nearest: list[Piece], leading_to: Mapping[Piece, list[Piece]]) -> Iterator[list[Piece]]:
    """The sets of differences that a wrong layer may be making up for, the smallest first."""
    group = list(nearest)
    for member in group:  # The list grows, because differences can come in a chain.
        group += [each for each in leading_to.get(member, ()) if each not in group][
            : _LARGEST_GROUP - len(group)
        ]
    group = group[:_LARGEST_GROUP]
    yield from ([suspect] for suspect in reversed(nearest[-_LARGEST_GROUP:]))
    if len(group) > 2:
        yield from ([each for each in group if each is not left_out] for left_out in reversed(group))
    if len(group) > 1:
        yield group
