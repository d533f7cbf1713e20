"""Find the pairs that do the same work on transposed or scaled values, so that their results differ.

Optimizers move a rearrangement or a factor along the graph, or fold it into a distant node. A detour is
where only one model has such a node. All that lies between a detour and whatever may undo it is skewed.
"""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

from onnx import TensorProto

from onnxlab.alignment.nameless_graph import DOWN, UP, Tensor, Vertex
from onnxlab.alignment.nodes.pair_differences import Pair
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.storage import weights

_LONGEST_DETOUR = 8  # nodes


class _Detour(NamedTuple):
    """Where one model takes a tensor through extra nodes, from the pair `before` to the pair `after`."""

    start: Tensor  # A's result of `before`
    before: Pair
    after: Pair


def find(listed: list[Pair], pairs: dict[Vertex, Pair], agreeing: Container[Tensor]) -> set[Vertex]:
    """A's vertex of each skewed pair. `agreeing` are the tensors that seem to have a counterpart so far."""
    return _transposed(listed, pairs, agreeing) | _scaled(listed, pairs)


def _transposed(listed: list[Pair], pairs: dict[Vertex, Pair], agreeing: Container[Tensor]) -> set[Vertex]:
    turns = _detours(listed, pairs, lambda vertex: vertex.op in traits.LAYOUT)
    moved = [pair for pair in listed if pair.rewired and pair.is_any(traits.LAYOUT)]
    # A detour that starts where the models agree leads into another layout. Any other one leads back.
    entering = [turn.after for turn in turns if turn.start in agreeing]
    leaving = [pair for pair in listed if _is_rearranged(pair.a) or _is_rearranged(pair.b)]
    return _between(listed, leaving + moved, entering + moved, _may_turn, traits.ELEMENTWISE)


def _scaled(listed: list[Pair], pairs: dict[Vertex, Pair]) -> set[Vertex]:
    factors = _detours(listed, pairs, lambda vertex: vertex.op in traits.SCALING and vertex.has_constants)
    # Where a pair next to the factor differs, it has absorbed the factor, and nothing else is skewed.
    far = [each for each in factors if not (each.before.differs or each.after.differs)]
    before, after = [each.before for each in far], [each.after for each in far]
    return _between(listed, before, after, lambda pair: pair.differs, traits.LINEAR)


def altered(pair: Pair) -> bool:
    """Whether operator or attributes differ, other than by quantization."""
    a, b = pair.a.node, pair.b.node
    if not (a and b) or pair.a.setting == pair.b.setting:
        return False
    variants = a.op != b.op and operators.family(a.op) == operators.family(b.op)
    return not (variants and any(map(operators.quantized_operands, (a, b))))


def _may_turn(pair: Pair) -> bool:
    """Whether a pair may have absorbed a rearrangement."""
    # Axes, pads and shapes are attributes in some operators and int64 weights in others.
    stored = (operands.a.root.weight for operands in pair.reweighted)
    axes = any(weight is not None and weights.element_type(weight) == TensorProto.INT64 for weight in stored)
    return axes or altered(pair) or pair.reshaped or bool(pair.rewired)


def _is_rearranged(vertex: Vertex) -> bool:
    """Whether a result is rearranged where the partner's is not."""
    consumers = [other for _, other in vertex.edges[DOWN] if other.op in traits.LAYOUT]
    return bool(consumers) and not set(_neighbours(vertex, DOWN)).issuperset(consumers)


def _detours(
    listed: list[Pair], pairs: dict[Vertex, Pair], moves: Callable[[Vertex], bool]
) -> Iterator[_Detour]:
    """Where a pair's operands differ, but come from one tensor through nodes for which `moves` holds."""
    for pair in listed:
        for operands in pair.operands:
            if not (operands.through or operands.stored):
                theirs = {tensor.identity for tensor in _upstream(operands.b, moves)}
                start = next((x for x in _upstream(operands.a, moves) if x.identity in theirs), None)
                if start and start.producer:
                    yield _Detour(start, pairs[start.producer], pair)


def _upstream(tensor: Tensor, moves: Callable[[Vertex], bool]) -> Iterator[Tensor]:
    """A tensor, and those that it was moved from."""
    for _ in range(_LONGEST_DETOUR):
        yield (tensor := tensor.root)
        if not (tensor.producer and moves(tensor.producer)):
            return
        tensor = next((each for each in tensor.producer.operands if each.root.producer), tensor)


def _between(
    listed: list[Pair],
    before: list[Pair],
    after: list[Pair],
    absorbs: Callable[[Pair], bool],
    carriers: Container[str],
) -> set[Vertex]:
    """The pairs through which a detour's effect travels until something undoes it.

    `before` and `after` are the pairs on either side of the detours. The effect passes through the operators
    `carriers`. It ends at another detour, or at a pair that `absorbs` it, which may also be where it began.
    """
    if not (before or after):
        return set()
    absorbers = [pair.a for pair in listed if pair.a.node and absorbs(pair)]
    passable = {*absorbers, *(pair.a for pair in listed if pair.is_any(carriers))}

    def reach(vertices: Iterable[Vertex], way: int) -> set[Vertex]:
        found = passable.intersection(vertices)
        pending = list(found)
        while pending:
            new = passable.intersection(_neighbours(pending.pop(), way)) - found
            found |= new
            pending += new
        return found

    below_detour = reach((pair.a for pair in after), DOWN)
    above_detour = reach((pair.a for pair in before), UP)
    below_absorber = reach(absorbers, DOWN)
    above_absorber = reach((other for vertex in absorbers for other in _neighbours(vertex, UP)), UP)
    return (below_detour & (above_detour | above_absorber)) | (below_absorber & above_detour)


def _neighbours(vertex: Vertex, way: int) -> list[Vertex]:
    """The neighbours whose partners are neighbours of the partner."""
    assert vertex.partner
    theirs = {other for _, other in vertex.partner.edges[way]}
    return [other for _, other in vertex.edges[way] if other.partner in theirs]
