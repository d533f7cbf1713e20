"""Check a finished pairing edge by edge: what differs between the two vertices of each pair."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from onnxlab.alignment.nameless_graph import EXACT, UP, Flow, Tensor, Vertex
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.graph.ops import operators

Origins = Callable[[Tensor], frozenset[Hashable]]

_MOST_ORIGINS = 64
_LIKENESS: list[Callable[[Tensor], Hashable]] = [
    lambda tensor: tensor.identity,
    lambda tensor: tensor.root.identity,
    lambda tensor: tensor.root.shape,
    lambda tensor: tensor.root.maker is None or None,
]


class Operands(NamedTuple):
    """What the two vertices of a pair read in the same role."""

    a: Tensor
    b: Tensor
    guessed: bool = False  # one of several swappable operands that nothing tells apart

    @property
    def direct(self) -> bool:
        return self.a.identity == self.b.identity

    @property
    def through(self) -> bool:
        """Whether they are the same but for adapters."""
        return self.direct or self.a.root.identity == self.b.root.identity

    @property
    def stored(self) -> bool:
        return self.a.root.maker is None and self.b.root.maker is None


@dataclass(slots=True)
class Pair:
    a: Vertex
    b: Vertex
    operands: list[Operands]
    extra: list[Tensor]  # operands that only one of the two has
    reweighted: list[Operands]
    rewired: list[Operands]
    rewired_bodies: bool = False

    def is_any(self, ops: Container[str]) -> bool:
        return self.a.op in ops or self.b.op in ops

    @property
    def changed(self) -> bool:
        return self.a.setting != self.b.setting or bool(self.extra or self.rewired or self.rewired_bodies)

    @property
    def reshaped(self) -> bool:
        """Whether a weight has another shape."""
        return any(x.root.shape != y.root.shape for x, y, _ in self.reweighted)

    @property
    def differs(self) -> bool:
        return bool(self.reweighted) or self.changed

    @property
    def status(self) -> str:
        if self.differs:
            return "changed" if self.changed else "reweighted"
        a, b = self.a.node, self.b.node
        return "renamed" if a and b and (a.name, a.outputs) != (b.name, b.outputs) else "same"


def check(flow_a: Flow, flow_b: Flow) -> dict[Vertex, Pair]:
    """Each pair under both of its vertices, with A's first and in A's order."""
    origins = _origins((flow_a, flow_b))
    pairs = {a: _check(a, a.partner, origins) for a in flow_a.vertices if a.partner}
    for a, pair in pairs.items():
        if a.node and a.node.bodies:
            ends = [[v for _, v in each.edges[UP] if v.role and v.owner is each] for each in (a, pair.b)]
            pair.rewired_bodies = len(ends[0]) != len(ends[1]) or any(
                end not in pairs or pairs[end].differs or pairs[end].b.owner is not pair.b for end in ends[0]
            )
    return pairs | {pair.b: pair for pair in pairs.values()}


def _origins(flows: Iterable[Flow]) -> Origins:
    """For any tensor, the results of pairs that it repeats, or is computed from by unpaired nodes alone."""
    known: dict[Tensor, frozenset[Hashable]] = {}

    def origins(tensor: Tensor) -> frozenset[Hashable]:
        if tensor.maker is None or tensor.maker.pair:
            return frozenset([tensor.identity])
        return known.get(tensor, frozenset())

    for flow in flows:
        unpaired = [vertex for vertex in flow.vertices if not vertex.pair]
        repeated = _repeated(flow) if unpaired else {}
        for vertex in unpaired:
            found = frozenset[Hashable]().union(*(origins(t) for t in vertex.operands if t.maker))
            for tensor in vertex.results if len(found) <= _MOST_ORIGINS else ():
                known[tensor] = found.union(("made", pair, tensor.slot) for pair in repeated.get(vertex, ()))
    return origins


def _repeated(flow: Flow) -> dict[Vertex, list[int]]:
    """For each vertex, the pairs that compute the very same. Optimisers keep only one of these."""
    computations: dict[Vertex, int] = {}
    alike_pairs: dict[int, list[int]] = {}
    for vertex in flow.vertices:
        operands = sum(hash((tag, computations.get(other))) for tag, other in vertex.edges[UP])
        computations[vertex] = computation = hash((vertex.keys[EXACT], operands))
        if vertex.pair and len(pairs := alike_pairs.setdefault(computation, [])) < _MOST_ORIGINS:
            pairs.append(vertex.pair)
    return {vertex: alike_pairs.get(computation, []) for vertex, computation in computations.items()}


def _check(a: Vertex, b: Vertex, origins: Origins) -> Pair:
    if a.ports == b.ports and all(
        x.identity == y.identity for x, y in zip(a.operands, b.operands, strict=True)
    ):
        return Pair(a, b, list(map(Operands, a.operands, b.operands)), [], [], [])
    pair = Pair(a, b, [], [], [], [])
    for left, right in _by_port(a, b):
        pair.operands += _match(left, right, origins)
        pair.extra += left + right
    for operands in pair.operands:
        if operands.direct:
            continue
        x, y, _ = operands
        makers = [tensor.maker for tensor in (x, y) if tensor.maker]
        # Only an unpaired node, which is reported itself, can excuse an operand that is not the same.
        excused = not all(maker.pair for maker in makers)
        if operands.stored and (excused or not makers):
            if x.root.value != y.root.value:
                pair.reweighted.append(operands)
            elif x.root.handle and y.root.handle and not operands.through:
                pair.rewired.append(operands)
        elif not excused or _unrelated(x, y, origins):
            pair.rewired.append(operands)
    return pair


def _unrelated(x: Tensor, y: Tensor, origins: Origins) -> bool:
    """A neighbour that was added, removed or folded to a constant does not change the wiring; this does."""
    return bool(x.maker and y.maker and origins(x) and origins(y) and origins(x).isdisjoint(origins(y)))


def _by_port(a: Vertex, b: Vertex) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    groups: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = {}
    swappable = "either" in a.ports or "either" in b.ports  # Add against Sub has no ports in common
    for side, vertex in enumerate((a, b)):
        for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
            role = "either" if swappable and not operators.is_parameter(port) else port
            groups.setdefault(role, ([], []))[side].append(tensor)
    return groups.values()


def _match(left: list[Tensor], right: list[Tensor], origins: Origins) -> list[Operands]:
    """Take pairs out of two lists of operands that share a role."""
    found: list[Operands] = []
    for key in _LIKENESS if len(left) + len(right) > 2 else ():
        new = [Operands(x, y) for xs, ys in alike(left, right, key) for x, y in zip(xs, ys, strict=False)]
        if new:
            left[:], right[:] = (
                _without(left, [x for x, _, _ in new]),
                _without(right, [y for _, y, _ in new]),
            )
            found += new
    guessed = len({*left, *right}) > 2
    if len(left) == len(right) == 2:
        straight, crossed = (
            sum(len(origins(x) & origins(y)) for x, y in zip(left, order, strict=True))
            for order in (right, right[::-1])
        )
        right[:] = right[::-1] if crossed > straight else right
        guessed = guessed and straight == crossed
    count = min(len(left), len(right))
    found += [Operands(x, y, guessed) for x, y in zip(left, right, strict=False)]
    del left[:count], right[:count]
    return found


def _without(tensors: list[Tensor], taken: list[Tensor]) -> list[Tensor]:
    """A node may read one tensor several times."""
    return list((Counter(tensors) - Counter(taken)).elements()) if len(taken) < len(tensors) else []
