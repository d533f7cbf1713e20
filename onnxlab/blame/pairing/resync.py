"""Pair a tensor that a fault has changed, so that blame can feed A's value there and go on.

Such a tensor equals none of A's. But if B's next nodes, fed with one of A's tensors in its place, make A's
later tensors, then that is the tensor that it was meant to be.
"""

import itertools
from collections.abc import Container, Hashable, Iterable, Iterator
from dataclasses import replace

from onnxlab.alignment.tensors.pairs import Layout, Shape, TensorPair
from onnxlab.blame import pieces
from onnxlab.blame.measuring import capture
from onnxlab.blame.measuring.subgraph_runner import SubgraphRunner
from onnxlab.blame.pairing import layouts
from onnxlab.blame.pairing.by_value import Matcher, coding_of, is_like
from onnxlab.blame.pairing.cancellation import FAR
from onnxlab.blame.pairing.layouts import Fit
from onnxlab.blame.pieces import Piece, Side
from onnxlab.graph import Node
from onnxlab.metrics import Gap, elements

_NEAREST_B, _NEAREST_A = 32, 10  # tensors after the last pair that are tried
_FURTHEST_B = 200
_MOST_GUESSES = 40
_REACH = 20  # nodes after the guess that are run to test it
_MOST_REACHES = 3
_ALIKE = 0.5  # a cosine


def find(
    subgraphs: SubgraphRunner, matcher: Matcher, piece: Piece, own: Gap | None, refuted: Container[Hashable]
) -> TensorPair | None:
    """The earliest pair within a piece that adds error, after which the piece agrees with A again."""
    guesses, alike = _guesses(subgraphs, matcher, piece)
    guesses = [pair for pair in guesses if pair.key not in refuted][:_MOST_GUESSES]
    for guess in guesses:
        if _goes_on(subgraphs, matcher, piece, own, guess):
            return guess
    # When the next node with weights is wrong too, it confirms no guess. Weaker signs must then do.
    between = {guess.key: guess for guess in guesses if _is_after_first_weights(piece, guess)}
    for guess in between.values():
        computing = [
            node for node in _following(piece.b, guess.name_b)[:_REACH] if pieces.weight_class(node) == 2
        ]
        if _is_witnessed(subgraphs, matcher, piece, guess, computing):
            return guess
    likeness = {fit.pair.key: abs(fit.gap.cosine) for fit in alike if fit.pair.key in between}
    return between[max(likeness, key=likeness.__getitem__)] if likeness else None


def _is_after_first_weights(piece: Piece, pair: TensorPair) -> bool:
    """Whether, on both sides, one node with weights lies before a pair and another after it."""
    for side, name in ((piece.a, pair.name_a), (piece.b, pair.name_b)):
        before = pieces.side(side.model, name, set(side.needs)).working
        if sum(map(pieces.is_heavy, before)) != 1 or not any(map(pieces.is_heavy, _following(side, name))):
            return False
    return True


def _guesses(subgraphs: SubgraphRunner, matcher: Matcher, piece: Piece) -> tuple[list[TensorPair], list[Fit]]:
    """Pairs of the tensors that come next on both sides, and those of them that still look alike."""
    informative = [name for name in matcher.inner_a(piece) if matcher.is_informative(name)]
    nearest_a = _nearest(piece.a, informative)[:_NEAREST_A]
    nearest_b = _nearest_b(subgraphs, matcher, piece, nearest_a) if nearest_a else []
    run = subgraphs.cut(piece.sources)
    pairs = []
    for name_b in run.together(capture.in_graph_order(piece.b.model, nearest_b)):
        coding = coding_of(piece.b.model, name_b)
        if name_b in run.found and (coding or elements.kind(run.found[name_b].dtype) == "float"):
            suggested = [name for name in matcher.by_structure(name_b) if name in informative]
            pairs += [
                TensorPair(name_a, name_b, "values", None, coding_of(piece.a.model, name_a), coding)
                for name_a in dict.fromkeys([*reversed(suggested), *nearest_a])
            ]
    subgraphs.dtypes_b |= {name: info.dtype for name, info in run.found.items()}
    fits = [fit for fit in matcher.fits(run, pairs, lambda _: piece.eps) if abs(fit.gap.cosine) > _ALIKE]
    run.drop()
    # A fault that only rearranges the values is no layout, so that pair is tried as it stands.
    alike = [fit for fit in fits if not fit.gap.rounding]
    others = [
        replace(pair, layout=layout)
        for pair in pairs
        for layout in _plausible(
            piece, pair.name_b, subgraphs.reference.shapes[pair.name_a], run.found[pair.name_b].shape
        )
    ]
    order = {name: place for place, name in enumerate(nearest_b)}
    unique = {pair.key: pair for pair in (*(fit.pair for fit in alike), *others)}
    return sorted(unique.values(), key=lambda pair: order[pair.name_b]), alike


def _nearest_b(subgraphs: SubgraphRunner, matcher: Matcher, piece: Piece, nearest_a: list[str]) -> list[str]:
    """B's next tensors. One node of A, such as an attention, can be dozens of B's.

    So further ones are taken too, if they are in a shape that one of A's next tensors could have.
    """
    ordered = _nearest(piece.b, matcher.inner_b(piece))
    further = capture.in_graph_order(piece.b.model, ordered[_NEAREST_B:_FURTHEST_B])
    shapes, wanted = (
        subgraphs.cut(piece.sources).shapes(further),
        {subgraphs.reference.shapes[name] for name in nearest_a},
    )
    fitting = [name for name in ordered if shapes.get(name) in wanted]
    return ordered[:_NEAREST_B] + fitting[:_NEAREST_A]


def _plausible(piece: Piece, name_b: str, shape_a: Shape, shape_b: Shape) -> Iterator[Layout | None]:
    """A's own layout, that of an input of the piece, any for a matrix, and any blocks for a node that has
    them.
    """
    works_in_blocks = "nchwc" in piece.b.model.main.producers[name_b].domain
    for layout in layouts.possible(shape_a, shape_b):
        if layout is None:
            yield layout
        elif shape_a == shape_b and not layout.permutes:
            continue
        elif (
            any(is_like(layout, source.layout) for source in piece.sources)
            or (len(shape_a) == len(shape_b) == 2 and layout.is_transposed)
            or (works_in_blocks and layout.is_blocked)
        ):
            yield layout


def _nearest(side: Side, names: list[str]) -> list[str]:
    depths = pieces.depths(side, names)
    return sorted(depths, key=depths.__getitem__)


def _goes_on(
    subgraphs: SubgraphRunner, matcher: Matcher, piece: Piece, own: Gap | None, guess: TensorPair
) -> bool:
    """Whether the piece's result comes right, or in a long piece, that of the next node with weights."""
    sources, following = [*piece.sources, guess], _following(piece.b, guess.name_b)
    reach = _reach(piece)
    if len(following) <= reach:
        gap = subgraphs.compare([piece], sources).get(piece)
        if gap and (gap.rounding or (piece.quantized and own and FAR * gap.badness < own.badness)):
            return True
    # A's values pass through a Relu or a Reshape unchanged whatever tensor they are, so those show nothing.
    from_weights = itertools.dropwhile(lambda node: not pieces.is_heavy(node), following[:reach])
    return _is_witnessed(subgraphs, matcher, piece, guess, from_weights)


def _reach(piece: Piece) -> int:
    """How many of B's nodes test a guess. It takes more where each of A's stands for many."""
    return _REACH * min(max(len(piece.b.working) // max(len(piece.a.working), 1), 1), _MOST_REACHES)


def _is_witnessed(
    subgraphs: SubgraphRunner, matcher: Matcher, piece: Piece, guess: TensorPair, nodes: Iterable[Node]
) -> bool:
    """Whether one of these nodes of B makes a later tensor of A, once the guess is fed."""
    witnesses = [node.id for node in nodes if node.id != piece.pair.name_b]
    later_a = {name for node in _following(piece.a, guess.name_a) for name in node.outputs}
    run = subgraphs.cut([*piece.sources, guess])
    for part in run.parts(witnesses):
        if matcher.matches(run, dict.fromkeys(part, piece), dict.fromkeys(part, later_a)):
            return True
    return False


def _following(side: Side, name: str) -> list[Node]:
    """The piece's nodes that depend on a tensor, in graph order."""
    reached, found = {name}, []
    for node in side.working:
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            found.append(node)
    return found
