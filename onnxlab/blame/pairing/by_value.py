"""Split large pieces, by pairing their inner tensors through the values that they hold.

B's piece runs on A's values, so up to its first fault its tensors equal some of A's. Cheap summaries say
which to try. Past a fault nothing is equal, and `past_faults` takes over.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxlab.alignment.tensors.pairs import Layout, TensorPair
from onnxlab.blame import pieces
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.capture import Capture
from onnxlab.blame.measuring.statistics import Question
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pairing import layouts
from onnxlab.blame.pairing.layouts import Fit, Summary
from onnxlab.blame.pieces import Piece
from onnxlab.graph import Model, Node
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.ops.quantization import Quantization, quantization
from onnxlab.metrics.rounding import FLOAT32

_MOST_CANDIDATES = 4  # of A's tensors that are compared in full with one of B's
_NEAR = 100  # machine epsilons by which the summaries of equal tensors may differ
_QUANTIZED_ERROR = 0.1  # relative; integers that come this close to a float tensor stand for it
_LONGEST_FUSION = 4  # nodes of A that one node of B may have absorbed


class _Wanted(NamedTuple):
    """An inner tensor of B that has no counterpart yet."""

    name: str
    piece: Piece
    size: int  # bytes


class Matcher:
    """Finds the tensors of A that some tensors of B are equal to. It summarises each of A's only once."""

    def __init__(self, subgraphs: SubgraphRunner, partners: Mapping[Node, Node]) -> None:
        self._subgraphs, self._partners = subgraphs, partners
        self._a, self._b = subgraphs.reference.run.model, subgraphs.b.model
        self._summaries: dict[str, Summary | None] = {}
        self._by_norm: list[tuple[float, str]] = []
        self._inner_sets: dict[Piece, set[str]] = {}
        self._from_inputs = set(capture.computed_from_inputs(self._b))

    def inner_b(self, piece: Piece) -> list[str]:
        """B's tensors in a piece that are worth a layer. One that is only converted further is not."""
        made = (name for node in piece.b.working for name in node.outputs if name in self._from_inputs)
        return [name for name in made if name != piece.pair.name_b and not self._is_only_converted(name)]

    def inner_a(self, piece: Piece) -> list[str]:
        made = (name for node in piece.a.working for name in node.outputs)
        return [
            name for name in made if name != piece.pair.name_a and name in self._subgraphs.reference.shapes
        ]

    def is_informative(self, name_a: str) -> bool:
        return self._summaries.get(name_a) is not None

    def split(
        self, open_pieces: Sequence[Piece], wrong: Collection[Piece], paired: Collection[str]
    ) -> list[TensorPair]:
        """New pairs within these pieces, of which the `wrong` ones add error. `paired` are names of B."""
        self.summarise(name for piece in open_pieces for name in (*self.inner_a(piece), piece.pair.name_a))
        subgraphs = self._subgraphs
        owners = {name: piece for piece in open_pieces for name in self.inner_b(piece) if name not in paired}
        shapes = self._shapes(owners)
        wanted = [
            _Wanted(name, owners[name], capture.byte_size(self._b, name, shapes[name]))
            for name in capture.in_graph_order(self._b, shapes)
        ]
        taken: set[str] = set()
        found = []
        for batch in subgraphs.batches(wanted, lambda each: _sources(each.piece), lambda each: each.size):
            run = subgraphs.cut(source for each in batch for source in each.piece.sources)
            for part in run.parts([each.name for each in batch]):
                allowed = {name: self._allowed(name, owners[name]) for name in part}
                for name, matches in self.matches(
                    run, {name: owners[name] for name in part}, allowed
                ).items():
                    piece = owners[name]
                    usable = [fit for fit in matches if piece not in wrong or self._is_safe(fit.pair, piece)]
                    if pair := self._choose(usable, taken):
                        taken.add(pair.name_a)
                        found.append(pair)
            run.drop()
        return found

    def summarise(self, names: Iterable[str]) -> None:
        subgraphs = self._subgraphs
        new = capture.in_graph_order(self._a, set(names) - self._summaries.keys())
        for batch in subgraphs.batches(new, lambda name: [name]):
            held = subgraphs.reference.hold(batch)
            wanted = [(place, coding_of(self._a, name)) for name, place in held.items()]
            self._summaries |= dict(zip(held, subgraphs.worker.call(layouts.summaries, wanted), strict=True))
        if new:
            self._by_norm = sorted((each.norm, name) for name, each in self._summaries.items() if each)

    def matches(
        self, run: Capture, owners: Mapping[str, Piece], allowed: Mapping[str, Collection[str]]
    ) -> dict[str, list[Fit]]:
        """For each tensor of B that `run` holds, those among the `allowed` of A that it is equal to."""
        subgraphs = self._subgraphs
        coded = {name: coding_of(self._b, name) if name in run.found else None for name in owners}
        summaries = subgraphs.worker.call(layouts.summaries, [(run.at(name), coded[name]) for name in owners])
        guesses = [
            TensorPair(name_a, name, "values", None, coding_of(self._a, name_a), coded[name])
            for name, summary in zip(owners, summaries, strict=True)
            if summary
            for name_a in self._candidates(name, summary, owners[name], allowed[name])
        ]
        subgraphs.dtypes_b |= {name: info.dtype for name, info in run.found.items()}
        found: dict[str, list[Fit]] = {}
        for fit in self.fits(run, guesses, lambda pair: owners[pair.name_b].eps):
            if _agrees(fit):
                found.setdefault(fit.pair.name_b, []).append(fit)
        return found

    def fits(
        self, run: Capture, pairs: list[TensorPair], eps: Callable[[TensorPair], float]
    ) -> Iterator[Fit]:
        """Each of these pairs with the layout that suits it best. `run` holds B's tensors."""
        subgraphs = self._subgraphs
        for batch in subgraphs.batches(pairs, lambda pair: [pair.name_a]):
            held = subgraphs.reference.hold([pair.name_a for pair in batch])
            questions = [Question(pair, held[pair.name_a], run.at(pair.name_b), eps(pair)) for pair in batch]
            yield from filter(None, subgraphs.worker.call(layouts.fits, questions))

    def by_structure(self, name_b: str) -> list[str]:
        """The result of the node's partner, and of the nodes after that which B may have absorbed."""
        node_b = self._b.main.producers[name_b]
        node = self._partners.get(node_b)
        found: list[str] = []
        while node and len(found) <= _LONGEST_FUSION:
            found.append(node.id)
            consumers = self._a.main.consumers.get(node.id, [])
            node = consumers[0] if len(consumers) == 1 and consumers[0] not in self._partners else None
        return found

    def _candidates(self, name: str, summary: Summary, piece: Piece, allowed: Collection[str]) -> list[str]:
        near = _QUANTIZED_ERROR if piece.quantized else _NEAR * max(piece.eps, FLOAT32.eps)
        first = bisect_left(self._by_norm, (summary.norm * (1 - near), ""))
        last = bisect_right(self._by_norm, (summary.norm * (1 + near), ""))
        distances = {}
        for _, name_a in self._by_norm[first:last]:
            if name_a in allowed and (other := self._summaries[name_a]):
                distances[name_a] = abs(other.total / summary.total - 1) + abs(other.norm / summary.norm - 1)
        alike = sorted(
            (name_a for name_a in distances if distances[name_a] <= 2 * near), key=distances.__getitem__
        )
        # Padding that is not zero spoils a summary, so the partner's results are always tried as well.
        suggested = [
            each for each in self.by_structure(name) if each in allowed and self.is_informative(each)
        ]
        padded = not operators.is_nchw(self._b.main.producers[name]) or any(
            each.layout for each in piece.sources
        )
        return list(dict.fromkeys([*alike[:_MOST_CANDIDATES], *(suggested if padded and not alike else ())]))

    def _allowed(self, name: str, piece: Piece) -> Collection[str]:
        """A's inner tensors; and its result, for a tensor of B that other pieces read as well."""
        inner = self._inner_sets.get(piece) or self._inner_sets.setdefault(piece, set(self.inner_a(piece)))
        return inner | {piece.pair.name_a} if self._leaves_early(name, piece) else inner

    def _leaves_early(self, name: str, piece: Piece) -> bool:
        consumers = self._b.main.consumers.get(name, [])
        return len(consumers) > 1 and any(consumer.id == piece.pair.name_b for consumer in consumers)

    def _is_safe(self, pair: TensorPair, piece: Piece) -> bool:
        """Whether a pair may be made in a piece that adds error.

        A wrong Transpose also gives A's values in another layout. Pairing those would blame the next node.
        """
        producer = self._b.main.producers[pair.name_b]
        if pair.layout is None or pieces.is_heavy(producer) or not operators.is_nchw(producer):
            return True
        return any(is_like(pair.layout, source.layout) for source in piece.sources)

    def _choose(self, matches: list[Fit], taken: set[str]) -> TensorPair | None:
        """Of A's tensors that are all equal to B's, the one whose node is most like B's."""

        def distance(fit: Fit) -> tuple[float, bool, bool, int]:
            node_a = self._a.main.producers[fit.pair.name_a]
            node_b = self._b.main.producers[fit.pair.name_b]
            error = 0 if fit.gap.rounding else fit.gap.rel_l2
            return error, fit.pair.layout is not None, node_a.op != node_b.op, node_a.index

        free = [fit for fit in matches if fit.pair.name_a not in taken]
        return min(free, key=distance).pair if free else None

    def _shapes(self, owners: Mapping[str, Piece]) -> dict[str, tuple[int, ...]]:
        found: dict[str, tuple[int, ...]] = {}
        for batch in self._subgraphs.batches(owners, lambda name: _sources(owners[name])):
            run = self._subgraphs.cut(source for name in batch for source in owners[name].sources)
            found |= run.shapes(capture.in_graph_order(self._b, batch))
        return found

    def _is_only_converted(self, name: str) -> bool:
        consumers = self._b.main.consumers.get(name, [])
        return all(node.op in traits.ADAPTERS or node.op == "ReorderOutput" for node in consumers)


def is_like(layout: Layout | None, other: Layout | None) -> bool:
    """Whether two tensors are arranged in the same way, whatever their sizes."""
    if layout is None or other is None:
        return layout is other
    blocks = [each.view[-1] if each.view != each.shape_b else 0 for each in (layout, other)]
    return layout.order == other.order and blocks[0] == blocks[1]


def _sources(piece: Piece) -> Iterator[str]:
    return (source.name_a for source in piece.sources)


def _agrees(fit: Fit) -> bool:
    quantized = fit.pair.quantization_a or fit.pair.quantization_b
    return fit.gap.rounding or bool(quantized and fit.gap.rel_l2 < _QUANTIZED_ERROR)


def coding_of(model: Model, name: str) -> Quantization | None:
    """A tensor's quantization, unless it is known to hold floats."""
    dtype = capture.inferred_dtype(model, name)
    return None if dtype is not None and dtype.kind == "f" else quantization(model, name)
