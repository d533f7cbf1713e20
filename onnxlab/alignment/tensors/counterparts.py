"""Which tensors of two aligned models are meant to hold the same value.

Paired nodes do not settle that: a Conv that has absorbed a BatchNormalization is still the same Conv, with
another result. A wrong link makes a false culprit and a missing one only a larger region, so doubt means no.
"""

from collections.abc import Iterator
from typing import NamedTuple

from onnx import TypeProto

from onnxlab.alignment.nameless_graph import DOWN, Flow, Tensor, Vertex
from onnxlab.alignment.nodes.pair_differences import Operands, Pair
from onnxlab.alignment.tensors import encodings, transposed_or_scaled
from onnxlab.graph import Model
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import types


class Link(NamedTuple):
    """A tensor of A and one of B that stand for the same value, perhaps in another number format."""

    a: Tensor
    b: Tensor


class Counterparts:
    """Finds the `links`. Each rests on the nodes that make its tensors, or else on those that read them."""

    def __init__(self, flow_a: Flow, flow_b: Flow, pairs: dict[Vertex, Pair]) -> None:
        self._flows, self._pairs = (flow_a, flow_b), pairs
        self._listed = [pairs[vertex] for vertex in flow_a.vertices if vertex.pair]

        self._made: dict[Tensor, Tensor] = {}  # the results of pairs that agree, both ways round
        confirmed = {tensor for pair in self._listed for tensor in self._read_alike(pair)}
        for pair in self._listed:
            if pair.a.role or not confirmed.isdisjoint(pair.a.results) or self._computes_alike(pair):
                self._link_results(pair)
        self._skewed = transposed_or_scaled.find(self._listed, pairs, self._made)
        self._made = {
            x: y for x, y in self._made.items() if self._skewed.isdisjoint((x.producer, y.producer))
        }

        self._read = [link for pair in self._listed for link in self._operand_links(pair)]
        self._read += [Link(x, y) for x, y in _norm_results(flow_a, flow_b)]
        self._read += [Link(x, y) for y, x in _norm_results(flow_b, flow_a)]

        results = (x for pair in self._listed for x in pair.a.results if x in self._made)
        self.links = [Link(x, self._made[x]) for x in results] + self._read

    def comparable(self, a: Model, b: Model) -> list[tuple[str, str]]:
        """The computed tensors of the main graphs that compare as they are, one of A's for each of B's."""
        flow_a, flow_b = self._flows
        read_as: dict[Tensor, set[Tensor]] = {}
        for x, y in self._read:
            if self._made.get(x) is y or not _clash(a.type_of(x.name), b.type_of(y.name)):
                read_as.setdefault(y, set()).add(x)
        ports = {_tensor(pair.b): _tensor(pair.a) for pair in reversed(self._listed) if pair.a.is_port}
        encoded = encodings.find(flow_a) | encodings.find(flow_b)
        main_a, main_b = set(flow_a.tensors.values()), set(flow_b.tensors.values())
        found = []
        for y in (result for vertex in flow_b.vertices for result in vertex.results if result in main_b):
            chosen = ports.get(y) or self._choose(y, read_as.get(y, set()), encoded)
            if chosen and chosen.producer and chosen in main_a:
                found.append((chosen.name, y.name))
        return found

    def _choose(
        self, y: Tensor, read: set[Tensor], encoded: dict[Tensor, encodings.Encoding]
    ) -> Tensor | None:
        """A's tensor for B's `y`. `read` is what A's nodes read where their partners read `y`."""
        if y in encoded:  # B reads integers where A may read them dequantized
            read = set(map(_before_dequantizing, read))
        if len(read) > 1:
            read = {x.root for x in read}
        made = self._made.get(y)
        options = [made]
        if len(read) == 1:
            (x,) = read
            # If only adapters lie between A's two candidates, the one that is read shows their error.
            # Any other node between them may live on in B's consumer, so then the producers decide.
            if made is None or x.root is made.root:
                options.insert(0, x)
        return next((x for x in options if x and encoded.get(x) == encoded.get(y)), None)

    def _read_alike(self, consumer: Pair) -> Iterator[Tensor]:
        """A's tensors that both nodes of a pair take from the same pair, which confirms that pair's place."""
        if consumer.is_any(traits.SHAPE_ONLY):
            return
        for operands in consumer.operands:
            for x, y in {(operands.a, operands.b), (operands.a.root, operands.b.root)}:
                if x.producer and x.identity == y.identity and not _undoes(consumer, self._pairs[x.producer]):
                    yield x

    def _computes_alike(self, pair: Pair) -> bool:
        """Whether the results agree by how they are made, when no consumer confirms it."""
        if not any(tensor.consumers for tensor in (*pair.a.results, *pair.b.results)):
            return True
        if pair.changed or (pair.reweighted and _may_have_absorbed(pair)):
            return False
        doubtful = [each for each in pair.operands if not (each.stored or self._agree(each))]
        if not doubtful:
            return True
        # A layer or an activation is seldom paired by chance, and nor is a node with an operand that agrees.
        landmark = bool(pair.a.main_weight) or pair.a.op in traits.ACTIVATIONS or pair.a.op == "Softmax"
        trusted = landmark or any(self._agree(each) for each in pair.operands)
        return trusted and all(map(self._unclaimed, doubtful))

    def _link_results(self, pair: Pair) -> None:
        theirs = {tensor.slot: tensor for tensor in pair.b.results}
        for x in pair.a.results:
            if y := theirs.get(x.slot):
                self._made[x], self._made[y] = y, x

    def _agree(self, operands: Operands) -> bool:
        x, y = operands.a, operands.b
        return self._made.get(x) is y or self._made.get(x.root) is y.root

    def _unclaimed(self, operands: Operands) -> bool:
        """Whether neither tensor is already known to be some other tensor's counterpart."""
        return operands.a.root not in self._made and operands.b.root not in self._made

    def _operand_links(self, consumer: Pair) -> Iterator[Link]:
        for operands in consumer.operands:
            x, y = operands.a, operands.b
            if not (x.root.producer and y.root.producer):
                continue
            if self._agree(operands):
                yield Link(x, y)
            elif self._expects_alike(consumer, operands):
                yield Link(x, y)
                both_or_neither_clamped = (x.root.producer.op in traits.CLAMPS) == (
                    y.root.producer.op in traits.CLAMPS
                )
                if self._unclaimed(operands) and both_or_neither_clamped:
                    yield Link(x.root, y.root)

    def _expects_alike(self, consumer: Pair, operands: Operands) -> bool:
        """Whether two operands end a change, as opposed to being part of one that the consumer completes."""
        if operands.through or operands.guessed or operands in consumer.rewired or consumer.a in self._skewed:
            return False
        if consumer.a.role:
            return True
        is_layer = consumer.a.main_weight and consumer.b.main_weight
        results_agree = any(tensor in self._made for tensor in consumer.a.results)
        if not (is_layer or results_agree) or consumer.is_any(traits.SHAPE_ONLY):
            return False
        if self._may_do_the_framing(consumer, operands):
            return False
        return not consumer.differs or self._unclaimed(operands) or self._clamp_dropped(operands)

    def _may_do_the_framing(self, consumer: Pair, operands: Operands) -> bool:
        """Whether one consumer may itself pad, expand or rearrange what the other has had done for it."""
        producers = {tensor.root.producer.op for tensor in (operands.a, operands.b) if tensor.root.producer}
        if producers.isdisjoint(traits.LAYOUT | {"Pad", "Expand"}):  # A node may do their work itself.
            return False
        broadcasts = consumer.is_any(traits.ELEMENTWISE) and not self._unclaimed(operands)
        return broadcasts or consumer.is_any(("Reshape", "Flatten")) or transposed_or_scaled.altered(consumer)

    def _clamp_dropped(self, operands: Operands) -> bool:
        """Whether one side clamps a tensor that the other side quantizes."""
        for clamped, quantized in ((operands.a, operands.b), (operands.b, operands.a)):
            clamp = clamped.root.producer
            if not (clamp and clamp.op in traits.CLAMPS and clamp.operands) or quantized is quantized.root:
                continue
            if self._made.get(clamp.operands[0].root) is quantized.root:
                return True
        return False


def _undoes(consumer: Pair, producer: Pair) -> bool:
    """Two altered nodes in a row may be one change, such as a transposition moved into a MatMul."""
    return (
        producer.is_any(traits.LAYOUT)
        and transposed_or_scaled.altered(producer)
        and transposed_or_scaled.altered(consumer)
    )


def _tensor(port: Vertex) -> Tensor:
    return (port.results or port.operands)[0]


def _before_dequantizing(tensor: Tensor) -> Tensor:
    return (
        tensor.producer.operands[0]
        if tensor.producer and tensor.producer.op == "DequantizeLinear"
        else tensor
    )


def _clash(a: TypeProto | None, b: TypeProto | None) -> bool:
    """Whether inferred types rule out that two tensors hold the same value."""
    dtypes = [types.dtype_name(element) for element in map(types.element_type, (a, b)) if element]
    if len({"float" in dtype for dtype in dtypes}) > 1:
        return True
    return types.shapes_clash(types.shape(a), types.shape(b))


def _norm_results(spelled_out: Flow, fused: Flow) -> Iterator[tuple[Tensor, Tensor]]:
    """A fused layer normalisation ends where the other model last reads its weights."""
    consumers: dict[int, list[Vertex]] = {}
    for vertex in spelled_out.vertices:
        if not vertex.pair:
            for value in _large_weights(vertex):
                consumers.setdefault(value, []).append(vertex)
    for vertex in fused.vertices:
        if not vertex.pair and vertex.op.endswith(("LayerNormalization", "RMSNormalization")):
            theirs = [consumers.get(value, []) for value in _large_weights(vertex)]
            if theirs and all(len(each) == 1 for each in theirs):
                last = max((each[0] for each in theirs), key=lambda other: other.index)
                yield from zip(last.results[:1], vertex.results[:1], strict=False)


def _large_weights(vertex: Vertex) -> set[int]:
    return {tensor.value for tensor in vertex.operands if tensor.size > 1}


def _may_have_absorbed(pair: Pair) -> bool:
    """Whether other weights may stand for a following node that only one side has."""
    consumers = (other for each in (pair.a, pair.b) for _, other in each.edges[DOWN] if not other.pair)
    return pair.reshaped or any(
        consumer.op in traits.LAYOUT or (consumer.op in traits.AFFINE and consumer.has_constants)
        for consumer in consumers
    )
