"""Which tensors of two aligned models are meant to hold the same value.

Paired nodes do not settle that: a Conv that has absorbed a BatchNormalization is still the same Conv, with
another result. A wrong link makes a false culprit and a missing one only a larger region, so doubt means no.
"""

from collections.abc import Iterator

from onnxlab.structure import encodings, operators, skews
from onnxlab.structure.edits import Operands, Pair
from onnxlab.structure.flow import DOWN, Flow, Tensor, Vertex

Link = tuple[Tensor, Tensor]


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
        self._skewed = skews.find(self._listed, pairs, self._made)
        self._made = {x: y for x, y in self._made.items() if self._skewed.isdisjoint((x.maker, y.maker))}
        self._read = [link for pair in self._listed for link in self._operand_links(pair)]

    def __iter__(self) -> Iterator[Link]:
        """Every link, those between a float tensor and its quantised form included."""
        for pair in self._listed:
            yield from ((x, self._made[x]) for x in pair.a.results if x in self._made)
        yield from self._read

    def comparable(self) -> list[tuple[str, str]]:
        """The computed tensors of the main graphs that compare as they are, one of A's for each of B's."""
        seen: dict[Tensor, set[Tensor]] = {}
        for x, y in self._read:
            for form in _before_cast(y):
                if form is y or form not in self._made:
                    seen.setdefault(form, set()).add(x)
        ports = {_tensor(pair.b): _tensor(pair.a) for pair in reversed(self._listed) if pair.a.is_port}
        main_a, main_b = (set(flow.tensors.values()) for flow in self._flows)
        computed = (y for vertex in self._flows[1].vertices for y in vertex.results if y in main_b)
        chosen = ((ports.get(y) or self._choose(y, seen.get(y, set())), y) for y in computed)
        return [(x.name, y.name) for x, y in chosen if x and x.maker and x in main_a]

    def _choose(self, y: Tensor, seen: set[Tensor]) -> Tensor | None:
        """`seen` is what the counterparts of y's readers read."""
        made = self._made.get(y)
        if encoding := self._encodings.get(y):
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
                if x.maker and x.identity == y.identity:
                    maker = self._pairs[x.maker]
                    # Two altered nodes in a row may be one change, such as a transposition moved on.
                    if not (
                        maker.is_any(operators.LAYOUT) and skews.altered(maker) and skews.altered(reader)
                    ):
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
            if (
                x.root.maker
                and y.root.maker
                and (self._agree(operands) or self._expects_alike(reader, operands))
            ):
                yield x, y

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
            skews.altered(reader)
            or reader.is_any(("Reshape", "Flatten"))
            or (reader.is_any(operators.ELEMENTWISE) and not self._unclaimed(operands))
        ):
            return False
        return not reader.differs or self._unclaimed(operands) or self._clamp_dropped(operands)

    def _clamp_dropped(self, operands: Operands) -> bool:
        """Quantisers drop a Relu or Clip, since quantising clamps as well."""
        return any(
            self._made.get(clamp.operands[0].root) is y.root
            for clamp, y in ((operands.a.root.maker, operands.b), (operands.b.root.maker, operands.a))
            if clamp and clamp.op in ("Relu", "Clip") and clamp.operands and y is not y.root
        )


def _tensor(port: Vertex) -> Tensor:
    return (port.results or port.operands)[0]


def _before_cast(tensor: Tensor) -> Iterator[Tensor]:
    """A tensor, and what it was before an inserted Cast."""
    yield tensor
    if (cast := tensor.maker) and cast.op == "Cast" and cast.adapter and not cast.pair:
        yield cast.operands[0]


def _may_have_absorbed(pair: Pair) -> bool:
    """Whether other weights may stand for a following node that only one side has."""
    readers = (other for each in (pair.a, pair.b) for _, other in each.edges[DOWN] if not other.pair)
    return pair.reshaped or any(
        reader.op in operators.LAYOUT or (reader.op in operators.AFFINE and reader.has_constants)
        for reader in readers
    )
