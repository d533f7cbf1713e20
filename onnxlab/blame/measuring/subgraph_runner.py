"""Run parts of B on A's values, and compare what they make with A's tensors, within a memory budget."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

import numpy as np
from onnx import TypeProto

from onnxlab.alignment.tensors.pairs import TensorPair
from onnxlab.blame.measuring import capture, statistics
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.reference import Reference
from onnxlab.blame.measuring.statistics import Conversion, Question
from onnxlab.blame.pieces import Piece
from onnxlab.errors import RunError
from onnxlab.graph.analysis import flow
from onnxlab.graph.editing import cutting
from onnxlab.metrics import Gap
from onnxlab.runners import Run
from onnxlab.runners.process.tensor_store import Held
from onnxlab.runners.process.worker import Worker
from onnxlab.wording import quote

_Item = TypeVar("_Item")


def share_of(budget: int) -> int:
    """The bytes that each side may hold. The remaining third is for the tensors in flight."""
    return budget // 3


class SubgraphRunner:
    """Both models on one sample. Every measurement in blame is a run of B that is cut at some pairs."""

    def __init__(self, worker: Worker, reference: Reference, b: Run, budget: int) -> None:
        self.worker, self.reference, self.b = worker, reference, b
        self.room = share_of(budget)
        self.dtypes_b: dict[str, np.dtype] = {}  # as earlier runs have shown them

    def can_cut(self, pair: TensorPair) -> bool:
        """Only a tensor can be fed, and only if A gets as far as computing it."""
        is_folded = not self.b.runtime.is_built_in and (self.b.model.main, pair.name_b) not in self._varying
        return (
            pair.name_a in self.reference.shapes
            and capture.is_tensor(self.b.model, pair.name_b)
            and not is_folded
        )

    @cached_property
    def _varying(self) -> set[flow.Value]:
        """Other engines work out sizes and weights as they load, and many operators need that."""
        return flow.from_inputs(self.b.model)

    def dtype_b(self, pair: TensorPair) -> np.dtype:
        """B's element type for a pair. It is inferred where B fails before it gets there."""
        for known in (
            self.dtypes_b.get(pair.name_b),
            capture.inferred_dtype(self.b.model, pair.name_b),
            capture.inferred_dtype(self.reference.run.model, pair.name_a),
        ):
            if known is not None:
                return known
        return np.dtype(np.float32)

    def cut(self, sources: Iterable[TensorPair], also_hold: Collection[str] = ()) -> Capture:
        """B, fed with A's values at these pairs. A's tensors in `also_hold` stay held during its runs."""
        pairs = {pair.name_b: pair for pair in sources}
        cuts: dict[str, TypeProto] = {
            name: capture.tensor_type(self.dtype_b(pair)) for name, pair in pairs.items()
        }

        def supply(names: list[str]) -> dict[str, Held]:
            held = self.reference.hold({*also_hold, *(pairs[name].name_a for name in names)})
            if lost := [pairs[name].name_a for name in names if pairs[name].name_a not in held]:
                raise RunError(f"A does not give {quote(lost[0])} when it is exposed")
            wanted = {
                name: Conversion(pairs[name], held[pairs[name].name_a], self.dtype_b(pairs[name]))
                for name in names
            }
            self.worker.call(statistics.store_for_b, "fed", wanted)
            return {name: Held("fed", name) for name in names}

        return Capture(self.worker, self.b, "b", cuts, supply)

    def alone(self, piece: Piece) -> Capture:
        """B's piece on A's values. A's value of its result stays held too."""
        return self.cut(piece.sources, [each.name_a for each in (piece.pair, *piece.sources)])

    def for_a(self, pair: TensorPair, run: Capture) -> Held:
        """B's value of a pair, which `run` has just captured, in the form and under the name that A reads."""
        value = Conversion(pair, run.at(pair.name_b), self.reference.dtype(pair.name_a))
        self.worker.call(statistics.store_for_a, "swapped", {pair.name_a: value})
        return Held("swapped", pair.name_a)

    def rest_of_a(self, swapped: Held) -> Capture:
        """A, going on from this value in place of its own."""
        cuts = {swapped.name: capture.tensor_type(self.reference.dtype(swapped.name))}
        return Capture(self.worker, self.reference.run, "rest", cuts, lambda _: {swapped.name: swapped})

    def sources_of(self, names: Iterable[str], cuts: Mapping[str, TensorPair]) -> list[TensorPair]:
        """The cuts that B reads on its way to these tensors."""
        return [cuts[name] for name in cutting.upstream(self.b.model, names, cuts).needs if name in cuts]

    def compare(self, pieces: Sequence[Piece], sources: Collection[TensorPair]) -> dict[Piece, Gap]:
        """The error of these pieces' results when B is cut at `sources` only. Those that fail are missing."""
        found: dict[Piece, Gap] = {}
        for batch in self.batches(pieces, lambda piece: [piece.pair.name_a]):
            by_name = {piece.pair.name_b: piece for piece in batch}
            needed = [each.name_a for each in (*sources, *(piece.pair for piece in batch))]
            run = self.cut(sources, needed)
            for part in run.parts(list(by_name)):
                found |= self.gaps([by_name[name] for name in part], run, self.reference.hold(needed))
            run.drop()
        return found

    def gaps(self, pieces: Sequence[Piece], run: Capture, in_a: Mapping[str, Held]) -> dict[Piece, Gap]:
        """The error of these pieces' results, which `run` has just captured."""
        self.dtypes_b |= {name: info.dtype for name, info in run.found.items()}
        ready = [piece for piece in pieces if piece.pair.name_a in in_a]
        questions = [
            Question(piece.pair, in_a[piece.pair.name_a], run.at(piece.pair.name_b), piece.eps)
            for piece in ready
        ]
        return dict(zip(ready, self.worker.call(statistics.gaps, questions), strict=True))

    def batches(
        self,
        items: Iterable[_Item],
        needs: Callable[[_Item], Iterable[str]],
        extra: Callable[[_Item], int] = lambda _: 0,
    ) -> Iterator[list[_Item]]:
        """Runs of items that fit in one side's room. Each `needs` some tensors of A, and `extra` bytes."""
        batch: list[_Item] = []
        held: set[str] = set()
        used = 0
        for item in items:
            names = set(needs(item))
            if batch and used + extra(item) + sum(map(self.reference.size, names - held)) > self.room:
                yield batch
                batch, held, used = [], set(), 0
            used += extra(item) + sum(map(self.reference.size, names - held))
            batch.append(item)
            held |= names
        if batch:
            yield batch
