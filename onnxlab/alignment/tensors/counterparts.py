"""Which tensors of two aligned models are meant to hold the same value.

Paired nodes do not settle that: a Conv that has absorbed a BatchNormalization is still the same Conv, with
another result. A wrong link makes a false culprit and a missing one only a larger region, so doubt means no.
"""

from collections.abc import Iterator

from onnx import TypeProto

from onnxlab.alignment.nameless_graph import DOWN, Flow, Tensor, Vertex
from onnxlab.alignment.nodes.pair_differences import Operands, Pair
from onnxlab.alignment.tensors import encodings, transposed_or_scaled
from onnxlab.graph import Model
from onnxlab.graph.ops import operators, types

Link = tuple[Tensor, Tensor]

_CLAMPS = ("Relu", "Clip")  # quantisers drop these, since quantising clamps as well


class Links:
    """A link rests on what makes the two tensors, or else on what reads them."""

    def __init__(self, flow_a: Flow, flow_b: Flow, pairs: dict[Vertex, Pair]) -> None:
        self._flows, self._pairs = (flow_a, flow_b), pairs
        self._listed = [pairs[vertex] for vertex in flow_a.vertices if vertex.pair]
        self._encodings = encodings.find(flow_a) | encodings.find(flow_b)
        self._made: dict[Tensor, Tensor] = {}  # the results of pairs that agree, both ways round
        confirmed = {tensor for pair in self._listed for tensor in self._read_alike(pair)}
        for pair in self._listed:
            if pair.a.role or not confirmed.isdisjoint(pair.a.results) or self._computes_alike(pair):
                self._link_results(pair)
        self._skewed = transposed_or_scaled.find(self._listed, pairs, self._made)
        self._made = {x: y for x, y in self._made.items() if self._skewed.isdisjoint((x.maker, y.maker))}
        self._read = [link for pair in self._listed for link in self._operand_links(pair)]
        self._read += _normalised(flow_a, flow_b) + [(x, y) for y, x in _normalised(flow_b, flow_a)]

    def __iter__(self) -> Iterator[Link]:
        """Every link, those between a float tensor and its quantised form included."""
        for pair in self._listed:
            yield from ((x, self._made[x]) for x in pair.a.results if x in self._made)
        yield from self._read

    def comparable(self, a: Model, b: Model) -> list[tuple[str, str]]:
        """The computed tensors of the main graphs that compare as they are, one of A's for each of B's."""
        seen: dict[Tensor, set[Tensor]] = {}
        for x, y in self._read:
            if self._made.get(x) is y or not _clash(a.type_of(x.name), b.type_of(y.name)):
                seen.setdefault(y, set()).add(x)
        ports = {_tensor(pair.b): _tensor(pair.a) for pair in reversed(self._listed) if pair.a.is_port}
        main_a, main_b = (set(flow.tensors.values()) for flow in self._flows)
        computed = (y for vertex in self._flows[1].vertices for y in vertex.results if y in main_b)
        chosen = ((ports.get(y) or self._choose(y, seen.get(y, set())), y) for y in computed)
        return [(x.name, y.name) for x, y in chosen if x and x.maker and x in main_a]

    def _choose(self, y: Tensor, seen: set[Tensor]) -> Tensor | None:
        """`seen` is what the counterparts of y's readers read."""
        made = self._made.get(y)
        if encoding := self._encodings.get(y):  # B reads integers where A reads them dequantised
            seen = {x.maker.operands[0] if x.maker and x.maker.op == "DequantizeLinear" else x for x in seen}
        if len(seen) > 1:
            seen = {x.root for x in seen}
        # An adapter that only A has is blamed where it was. Any other such node may live on in B's reader.
        options = [x for x in seen if len(seen) == 1 and (made is None or x.root is made.root)] + [made]
        return next((x for x in options if x and self._encodings.get(x) == encoding), None)

    def _read_alike(self, reader: Pair) -> Iterator[Tensor]:
        """A's tensors that both nodes of a pair take from the same pair, which confirms that pair's place."""
        for a, b, _ in () if reader.is_any(operators.SHAPE_ONLY) else reader.operands:
            for x, y in {(a, b), (a.root, b.root)}:
                if x.maker and x.identity == y.identity and not _undoes(reader, self._pairs[x.maker]):
                    yield x

    def _computes_alike(self, pair: Pair) -> bool:
        """Whether the results agree by how they are made, when no reader confirms it."""
        if not any(tensor.readers for tensor in (*pair.a.results, *pair.b.results)):
            return True
        if pair.changed or (pair.reweighted and _may_have_absorbed(pair)):
            return False
        doubtful = [each for each in pair.operands if not (each.stored or self._agree(each))]
        landmark = bool(pair.a.main_weight) or pair.a.op in operators.ACTIVATIONS or pair.a.op == "Softmax"
        held = landmark or any(self._agree(each) for each in pair.operands)
        return not doubtful or (held and all(map(self._unclaimed, doubtful)))

    def _link_results(self, pair: Pair) -> None:
        theirs = {tensor.slot: tensor for tensor in pair.b.results}
        for x in pair.a.results:
            if y := theirs.get(x.slot):
                self._made[x], self._made[y] = y, x

    def _agree(self, operands: Operands) -> bool:
        x, y, _ = operands
        return self._made.get(x) is y or self._made.get(x.root) is y.root

    def _unclaimed(self, operands: Operands) -> bool:
        """Whether neither tensor is already known to be some other tensor's counterpart."""
        return operands.a.root not in self._made and operands.b.root not in self._made

    def _operand_links(self, reader: Pair) -> Iterator[Link]:
        for operands in reader.operands:
            x, y, _ = operands
            if not (x.root.maker and y.root.maker):
                continue
            if self._agree(operands):
                yield x, y
            elif self._expects_alike(reader, operands):
                yield x, y
                clamps = [tensor.maker.op in _CLAMPS for tensor in (x.root, y.root) if tensor.maker]
                if self._unclaimed(operands) and clamps[0] == clamps[1]:
                    yield x.root, y.root

    def _expects_alike(self, reader: Pair, operands: Operands) -> bool:
        """Whether two operands end a change, as opposed to being part of one that the reader completes."""
        if operands.through or operands.guessed or operands in reader.rewired or reader.a in self._skewed:
            return False
        if reader.a.role:
            return True
        sound = (reader.a.main_weight and reader.b.main_weight) or any(
            tensor in self._made for tensor in reader.a.results
        )
        if not sound or reader.is_any(operators.SHAPE_ONLY):
            return False
        makers = {tensor.root.maker.op for tensor in (operands.a, operands.b) if tensor.root.maker}
        if not makers.isdisjoint(operators.FRAMING) and (
            transposed_or_scaled.altered(reader)
            or reader.is_any(("Reshape", "Flatten"))
            or (reader.is_any(operators.ELEMENTWISE) and not self._unclaimed(operands))
        ):
            return False
        return not reader.differs or self._unclaimed(operands) or self._clamp_dropped(operands)

    def _clamp_dropped(self, operands: Operands) -> bool:
        return any(
            self._made.get(clamp.operands[0].root) is y.root
            for clamp, y in ((operands.a.root.maker, operands.b), (operands.b.root.maker, operands.a))
            if clamp and clamp.op in _CLAMPS and clamp.operands and y is not y.root
        )


def _undoes(reader: Pair, maker: Pair) -> bool:
    """Two altered nodes in a row may be one change, such as a transposition moved into a MatMul."""
    return (
        maker.is_any(operators.LAYOUT)
        and transposed_or_scaled.altered(maker)
        and transposed_or_scaled.altered(reader)
    )


def _tensor(port: Vertex) -> Tensor:
    return (port.results or port.operands)[0]


def _clash(a: TypeProto | None, b: TypeProto | None) -> bool:
    """Whether inferred types rule out that two tensors hold the same value."""
    dtypes = [types.dtype_name(element) for element in map(types.element_type, (a, b)) if element]
    if len({"float" in dtype for dtype in dtypes}) > 1:
        return True
    left, right = types.shape(a), types.shape(b)
    if left is None or right is None:
        return False
    known = ((x, y) for x, y in zip(left, right, strict=False) if isinstance(x, int) and isinstance(y, int))
    return len(left) != len(right) or any(x != y for x, y in known)


def _normalised(spelled_out: Flow, fused: Flow) -> list[Link]:
    """A fused layer normalisation ends where the other model last reads its weights."""
    readers: dict[int, list[Vertex]] = {}
    for vertex in spelled_out.vertices:
        for value in () if vertex.pair else _large_weights(vertex):
            readers.setdefault(value, []).append(vertex)
    found: list[Link] = []
    for vertex in fused.vertices:
        if not vertex.pair and vertex.op.endswith(("LayerNormalization", "RMSNormalization")):
            theirs = [readers.get(value, []) for value in _large_weights(vertex)]
            if theirs and all(len(each) == 1 for each in theirs):
                last = max((each[0] for each in theirs), key=lambda other: other.index)
                found += zip(last.results[:1], vertex.results[:1], strict=False)
    return found


def _large_weights(vertex: Vertex) -> set[int]:
    return {tensor.value for tensor in vertex.operands if tensor.size > 1}


def _may_have_absorbed(pair: Pair) -> bool:
    """Whether other weights may stand for a following node that only one side has."""
    readers = (other for each in (pair.a, pair.b) for _, other in each.edges[DOWN] if not other.pair)
    return pair.reshaped or any(
        reader.op in operators.LAYOUT or (reader.op in operators.AFFINE and reader.has_constants)
        for reader in readers
    )
