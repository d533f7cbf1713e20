"""Check a finished pairing edge by edge: what differs between the two vertices of each pair."""

from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import NamedTuple

from onnxlab.alignment.nameless_graph import EXACT, UP, Flow, Tensor, Vertex
from onnxlab.alignment.nodes.grouping import alike
from onnxlab.graph.ops import operators

# For a tensor, the results of pairs that it comes from.
Origins = Callable[[Tensor], frozenset[Hashable]]

_MOST_ORIGINS = 64
# How swappable operands are told apart: the same tensor, the same but for adapters, weights of one shape,
# any two weights.
_LIKENESS: list[Callable[[Tensor], Hashable]] = [
    lambda tensor: tensor.identity,
    lambda tensor: tensor.root.identity,
    lambda tensor: tensor.root.shape,
    lambda tensor: "weight" if tensor.root.producer is None else None,
]


class Operands(NamedTuple):
    """What the two vertices of a pair read in the same role."""

    a: Tensor
    b: Tensor
    guessed: bool = False  # one of several swappable operands that nothing tells apart

    @property
    def direct(self) -> bool:
        """Whether they are equal weights, or the same result of one pair."""
        return self.a.identity == self.b.identity

    @property
    def through(self) -> bool:
        """Whether they are the same but for adapters."""
        return self.direct or self.a.root.identity == self.b.root.identity

    @property
    def stored(self) -> bool:
        """Whether both are weights, perhaps behind adapters."""
        return self.a.root.producer is None and self.b.root.producer is None


class Pair(NamedTuple):
    """Two vertices that stand for each other, and how they differ."""

    a: Vertex
    b: Vertex
    operands: list[Operands]
    extra: Sequence[Tensor] = ()  # operands that only one of the two has
    reweighted: Sequence[Operands] = ()  # weights of other values
    rewired: Sequence[Operands] = ()  # tensors from unrelated places
    rewired_bodies: bool = False

    def is_any(self, ops: Container[str]) -> bool:
        """Whether either vertex has one of these operators."""
        return self.a.op in ops or self.b.op in ops

    @property
    def changed(self) -> bool:
        """Whether more differs than the weights."""
        return self.a.setting != self.b.setting or bool(self.extra or self.rewired or self.rewired_bodies)

    @property
    def reshaped(self) -> bool:
        """Whether a weight has another shape."""
        return any(each.a.root.shape != each.b.root.shape for each in self.reweighted)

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
    pairs: dict[Vertex, Pair] = {}
    for a in flow_a.vertices:  # the vertices of a body come before its owner
        if a.partner:
            pairs[a] = _check(a, a.partner, origins)
            if a.node and a.node.bodies and _bodies_rewired(a, a.partner, pairs):
                pairs[a] = pairs[a]._replace(rewired_bodies=True)
    return pairs | {pair.b: pair for pair in pairs.values()}


def _bodies_rewired(a: Vertex, b: Vertex, pairs: dict[Vertex, Pair]) -> bool:
    """Whether the bodies of two owners differ in their inputs or in what they return."""
    ends_a, ends_b = ([v for _, v in owner.edges[UP] if v.role and v.owner is owner] for owner in (a, b))
    if len(ends_a) != len(ends_b):
        return True
    return any(end not in pairs or pairs[end].differs or pairs[end].b.owner is not b for end in ends_a)


def _origins(flows: Iterable[Flow]) -> Origins:
    """For any tensor, the results of pairs that it repeats, or is computed from by unpaired nodes alone."""
    known: dict[Tensor, frozenset[Hashable]] = {}

    def origins(tensor: Tensor) -> frozenset[Hashable]:
        if tensor.producer is None or tensor.producer.pair:
            return frozenset([tensor.identity])
        return known.get(tensor, frozenset())

    for flow in flows:
        unpaired = [vertex for vertex in flow.vertices if not vertex.pair]
        repeated = _repeated(flow) if unpaired else {}
        for vertex in unpaired:
            found = frozenset[Hashable]().union(*(origins(t) for t in vertex.operands if t.producer))
            if len(found) > _MOST_ORIGINS:
                continue
            for tensor in vertex.results:
                known[tensor] = found.union(("made", pair, tensor.slot) for pair in repeated.get(vertex, ()))
    return origins


def _repeated(flow: Flow) -> dict[Vertex, list[int]]:
    """For each vertex, the pairs that compute the very same. Optimizers keep only one of these."""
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
        return Pair(a, b, list(map(Operands, a.operands, b.operands)))
    matched, extra, reweighted, rewired = [], [], [], []
    for left, right in _by_port(a, b):
        matched += _match(left, right, origins)
        extra += left + right
    for operands in matched:
        if operands.direct:
            continue
        x, y = operands.a, operands.b
        producers = [tensor.producer for tensor in (x, y) if tensor.producer]
        # Only an unpaired node, which is reported itself, can excuse an operand that is not the same.
        excused = not all(producer.pair for producer in producers)
        if operands.stored and (excused or not producers):
            if x.root.value != y.root.value:
                reweighted.append(operands)
            elif x.root.handle and y.root.handle and not operands.through:
                rewired.append(operands)
        elif not excused or _unrelated(x, y, origins):
            rewired.append(operands)
    return Pair(a, b, matched, extra, reweighted, rewired)


def _unrelated(x: Tensor, y: Tensor, origins: Origins) -> bool:
    """A neighbour that was added, removed or folded to a constant does not change the wiring; this does."""
    return bool(x.producer and y.producer and origins(x) and origins(y) and origins(x).isdisjoint(origins(y)))


def _by_port(a: Vertex, b: Vertex) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
    """The operands of both vertices, for each role."""
    groups: dict[Hashable, tuple[list[Tensor], list[Tensor]]] = {}
    swappable = "either" in a.ports or "either" in b.ports  # Add against Sub has no ports in common
    for side, vertex in enumerate((a, b)):
        for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
            role = "either" if swappable and not operators.is_parameter(port) else port
            groups.setdefault(role, ([], []))[side].append(tensor)
    return groups.values()


def _match(left: list[Tensor], right: list[Tensor], origins: Origins) -> list[Operands]:
    """Take pairs out of two lists of operands that share a role. What has no counterpart stays in them."""
    found = _take_alike(left, right) if len(left) + len(right) > 2 else []
    guessed = len({*left, *right}) > 2
    if len(left) == len(right) == 2:  # of the two ways to pair them, take the one with more in common
        straight, crossed = (
            sum(len(origins(x) & origins(y)) for x, y in zip(left, order, strict=True))
            for order in (right, right[::-1])
        )
        if crossed > straight:
            right.reverse()
        guessed = guessed and straight == crossed
    count = min(len(left), len(right))
    found += [Operands(x, y, guessed) for x, y in zip(left, right, strict=False)]
    del left[:count], right[:count]
    return found


def _take_alike(left: list[Tensor], right: list[Tensor]) -> list[Operands]:
    found: list[Operands] = []
    for key in _LIKENESS:
        new = [Operands(x, y) for xs, ys in alike(left, right, key) for x, y in zip(xs, ys, strict=False)]
        if new:
            left[:] = _without(left, [each.a for each in new])
            right[:] = _without(right, [each.b for each in new])
            found += new
    return found


def _without(tensors: list[Tensor], taken: list[Tensor]) -> list[Tensor]:
    """A node may read one tensor several times."""
    return list((Counter(tensors) - Counter(taken)).elements()) if len(taken) < len(tensors) else []
