"""A model as one graph without names: the main graph, subgraphs and functions, with every read resolved.

Besides nodes, the inputs and outputs of each body are vertices. Those of a subgraph feed its owner, so
pairing needs no special case for nesting. Weights are not vertices: they are part of what a consumer is.
"""

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.analysis import traits
from onnxlab.graph.ops import operators
from onnxlab.graph.storage.weights import Weight

UP, DOWN = 0, 1  # towards the inputs, and towards the outputs
# The levels at which vertices can be alike, from strict to loose:
EXACT = 0  # operator, attributes and weights
BUILD = 1  # operator, attributes and the weights' shapes
FORM = 2  # operator family and the main weight's shape
FAMILY = 3  # operator family

# Each neighbour comes with a tag, which is a hash of the output and the input that the edge joins.
Edges = list[tuple[int, "Vertex"]]


class Role(NamedTuple):
    """What a vertex is that is no node. Vertices of two models pair when their roles are equal."""

    kind: str  # "input" or "output" of the main graph, "body input", "body output", "trained" or "undefined"
    key: Hashable  # which one of that kind: a `Port`, a body with a position, or a name


@dataclass(slots=True, eq=False, repr=False)
class Tensor:
    """A result of a vertex, or a weight, which has no `producer`."""

    name: str
    scope: Scope
    producer: "Vertex | None" = None
    slot: int = 0  # which of its producer's outputs it is
    fixed: bool = False  # whether it depends on weights alone
    weight: Weight | None = None
    shape: tuple[int, ...] | None = None  # a weight's
    size: int = 0  # a weight's elements
    value: int = 0  # equal weights have the same number, and an unread one a negative number
    handle: str = ""  # the name by which a caller or a training step may replace the weight
    consumers: "list[Vertex]" = field(default_factory=list)
    root: "Tensor" = field(init=False)  # the tensor that this is a cast, quantized or dequantized form of

    def __post_init__(self) -> None:
        self.root = self

    @property
    def identity(self) -> Hashable:
        """Equal for two tensors that are equal weights, or the same result of paired vertices."""
        if self.producer is None:
            return self.value, self.handle
        return ("made", self.producer.pair, self.slot) if self.producer.pair else self


@dataclass(slots=True, eq=False)
class Vertex:
    """A node, or else an input or output of a body, which has a `role`."""

    scope: Scope
    owner: "Vertex | None"  # the If, Loop or Scan whose body it is in
    node: Node | None
    role: Any = None  # a `Role`
    op: str = ""
    index: int = 0  # its place in `Flow.vertices`
    operands: list[Tensor] = field(default_factory=list)
    ports: list[Hashable] = field(default_factory=list)  # the role of each operand; see `operators.ports`
    results: list[Tensor] = field(default_factory=list)
    adapter: bool = False  # whether it only hands on a tensor in another number format
    cyclic: bool = False

    # `likeness.label` sets these.
    edges: tuple[Edges, Edges] = field(default_factory=lambda: ([], []))  # UP and DOWN
    keys: tuple[int, ...] = ()  # a hash for each level
    setting: int = 0  # the same number means the same operator, attributes and set of outputs
    main_weight: Tensor | None = None  # its largest, if that can tell one layer from another

    # `pairing.pair` sets these.
    partner: "Vertex | None" = None
    pair: int = 0  # a number that it shares with its partner; 0 without one

    @property
    def is_port(self) -> bool:
        """Whether it is an input or output of the main graph."""
        return self.role is not None and self.role.kind in ("input", "output")

    @property
    def has_constants(self) -> bool:
        return any(tensor.root.producer is None for tensor in self.operands)

    def read(self, port: Hashable, tensor: Tensor) -> None:
        self.ports.append(port)
        self.operands.append(tensor)
        tensor.consumers.append(self)

    def __repr__(self) -> str:
        return repr(self.node or self.role)


class Flow:
    """One model's vertices and weights.

    `inputs` and `outputs` give each of the main graph's its port, which is the same for those that pair.
    """

    def __init__(
        self, model: Model, inputs: Mapping[str | None, Hashable], outputs: Mapping[str | None, Hashable]
    ) -> None:
        self.vertices: list[Vertex] = []  # producers first
        self.weights: list[Tensor] = []
        self._dangling: dict[str, Tensor] = {}
        main, trained = model.main, _trained_names(model)
        sources = [(name, Role("input", inputs[name])) for name in model.fed_inputs]
        sinks = [(name, Role("output", outputs[name])) for name in main.outputs]
        sinks += [(name, Role("trained", name)) for name in sorted(trained & main.defined)]
        self.tensors = self._body(main, None, ChainMap(), sources, sinks)  # the main graph's, by name
        for tensor in self.weights:
            if tensor.scope is main and (tensor.name in trained or model.constant(tensor.name) is None):
                tensor.handle = tensor.name
        for key, function in model.functions.items():
            self._body(function, None, ChainMap(), *_by_position(function, key))

    def _body(
        self,
        scope: Scope,
        owner: Vertex | None,
        outer: ChainMap[str, Tensor],
        inputs: Sequence[tuple[str, Role]],
        outputs: Sequence[tuple[str, Role]],
    ) -> dict[str, Tensor]:
        """Add the vertices of one scope and of those in it. Returns the scope's own tensors."""
        own: dict[str, Tensor] = {}
        for name, weight in scope.weights.items():
            shape = tuple(weight.dims[:])
            own[name] = Tensor(name, scope, fixed=True, weight=weight, shape=shape, size=math.prod(shape))
            self.weights.append(own[name])
        first, names = len(self.vertices), outer.new_child(own)
        for name, role in inputs:
            own[name] = self._source(name, scope, owner, role)
        # All results exist before any is read, because a node in a cycle reads a later one's.
        pending = []
        for node in scope.order:
            if node.op == "Constant" and _is_weight(node):
                continue
            pending.append(vertex := Vertex(scope, owner, node, op=node.op))
            for slot, name in enumerate(node.outputs):
                if name:
                    own[name] = tensor = Tensor(name, scope, vertex, slot)
                    vertex.results.append(tensor)
        cyclic = set(scope.cyclic)
        for vertex in pending:
            vertex.cyclic = vertex.node in cyclic or bool(owner and owner.cyclic)
            self._wire(vertex, own, names)
        for name, role in outputs:
            self._add(Vertex(scope, owner, None, role)).read(0, self._find(name, scope, names))
        if owner:
            _attach(owner, [vertex for vertex in self.vertices[first:] if vertex.scope is scope])
        return own

    def _wire(self, vertex: Vertex, own: dict[str, Tensor], names: ChainMap[str, Tensor]) -> None:
        node = vertex.node
        assert node
        for port, name in zip(operators.ports(node), node.inputs, strict=True):
            if name:
                vertex.read(port, own.get(name) or self._find(name, node.scope, names))
        for name, body in node.bodies.items():
            self._body(body, vertex, names, *_by_position(body, name))
        if vertex.results and not vertex.cyclic and (source := _adapted(vertex)):
            vertex.adapter, vertex.results[0].root = True, source.root
        if all(operand.fixed for operand in vertex.operands) and not vertex.cyclic:
            for tensor in vertex.results:
                tensor.fixed = True
        self._add(vertex)

    def _find(self, name: str, scope: Scope, names: ChainMap[str, Tensor]) -> Tensor:
        if name in names:
            return names[name]
        if name not in self._dangling:
            self._dangling[name] = self._source(name, scope, None, Role("undefined", name))
        return self._dangling[name]

    def _source(self, name: str, scope: Scope, owner: Vertex | None, role: Role) -> Tensor:
        vertex = self._add(Vertex(scope, owner, None, role))
        vertex.results.append(Tensor(name, scope, vertex))
        return vertex.results[0]

    def _add(self, vertex: Vertex) -> Vertex:
        vertex.index = len(self.vertices)
        self.vertices.append(vertex)
        return vertex


def _adapted(vertex: Vertex) -> Tensor | None:
    """The operand that a node hands on in another number format."""
    if vertex.op in traits.ADAPTERS:
        return next(iter(vertex.operands), None)
    if vertex.op in ("Add", "Mul"):
        return next((tensor for tensor in vertex.operands if _completes(vertex.op, tensor)), None)
    return None


def _completes(op: str, tensor: Tensor) -> bool:
    """Whether `op` on this tensor is part of an integer layer: adding its bias, or rescaling its result."""
    producer, origin = tensor.producer, tensor.root.producer
    if not (producer and origin):
        return False
    if op == "Add":
        return producer.op in traits.ACCUMULATORS
    is_scale = producer.op == "DynamicQuantizeLinear" and tensor.slot == 1
    return is_scale or (producer.op == "Cast" and origin.op in traits.ACCUMULATORS)


def _is_weight(node: Node) -> bool:
    """Whether a Constant node is well-formed, and the only thing that defines its tensor."""
    scope = node.scope
    return (
        node.id in scope.weights
        and node.id not in scope.initializers
        and scope.producers.get(node.id) is node
    )


def _by_position(scope: Scope, body: Hashable) -> list[list[tuple[str, Role]]]:
    """The inputs and the outputs of a subgraph or function, which pair by position."""
    sides = (("body input", scope.inputs), ("body output", scope.outputs))
    return [[(name, Role(kind, (body, n))) for n, name in enumerate(names)] for kind, names in sides]


def _attach(owner: Vertex, inside: list[Vertex]) -> None:
    """Put all of a body upstream of its owner: its inputs and outputs, and the nodes that nothing reads."""
    for vertex in inside:
        if vertex.role or not any(tensor.consumers for tensor in vertex.results):
            tag = hash(vertex.role)
            owner.edges[UP].append((tag, vertex))
            vertex.edges[DOWN].append((tag, owner))


def _trained_names(model: Model) -> set[str]:
    """The tensors that a training step may refer to by name."""
    names: set[str] = set()
    for training in model.proto.training_info:
        names.update(entry.key for entry in (*training.initialization_binding, *training.update_binding))
        names.update(Scope(training.algorithm, "", {}).captures)
    return names
