"""A model as one graph without names: the main graph, subgraphs and functions, with every read resolved.

Besides nodes, the inputs and outputs of each body are vertices. Those of a subgraph feed its owner, so
pairing needs no special case for nesting. Weights are not vertices: they are part of what a reader is.
"""

import math
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from onnxlab.alignment import attributes
from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Model, Node, Scope
from onnxlab.graph.ops import operators
from onnxlab.graph.storage.weights import Weight

UP, DOWN = 0, 1
# The levels at which vertices can be alike, from strict to loose:
EXACT = 0  # operator, attributes and weights
BUILD = 1  # operator, attributes and the weights' shapes
FORM = 2  # operator family and the main weight's shape
FAMILY = 3  # operator family

_TELLING_SIZE = 8  # elements; smaller weights recur all over a model


class Tensor:
    __slots__ = (
        "fixed",
        "handle",
        "maker",
        "name",
        "readers",
        "root",
        "scope",
        "shape",
        "slot",
        "value",
        "weight",
    )

    def __init__(self, name: str, scope: Scope, maker: "Vertex | None" = None, slot: int = 0) -> None:
        self.name, self.scope, self.maker, self.slot = name, scope, maker, slot
        self.readers: list[Vertex] = []
        self.root = self  # the tensor that this one is a cast, quantised or dequantised form of
        self.weight: Weight | None = None
        self.shape: tuple[int, ...] | None = None  # a weight's
        self.fixed = maker is None  # whether it depends on weights alone
        self.value = 0  # equal weights have the same number
        self.handle = ""  # the name by which a caller or a training step may replace the weight

    @property
    def identity(self) -> Hashable:
        """Equal for two tensors that are equal weights, or the same result of paired vertices."""
        if self.maker is None:
            return self.value, self.handle
        return ("made", self.maker.pair, self.slot) if self.maker.pair else self

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)


class Vertex:
    """A node, or an input or output of a body. `role` says which of these, and is None for a node."""

    __slots__ = (
        *("adapter", "cyclic", "edges", "index", "keys", "node", "op", "operands", "owner", "pair"),
        *("main_weight", "partner", "ports", "results", "role", "scope", "setting"),
    )

    def __init__(self, scope: Scope, owner: "Vertex | None", node: Node | None, role: Any = None) -> None:
        self.scope, self.owner, self.node, self.role = scope, owner, node, role
        self.op = node.op if node else ""
        self.operands: list[Tensor] = []
        self.ports: list[Hashable] = []
        self.results: list[Tensor] = []
        self.edges: tuple[list[tuple[int, Vertex]], ...] = ([], [])  # UP and DOWN, each with a tag
        self.keys: tuple[int, ...] = ()  # a hash for each level
        self.setting = 0  # the same number means the same operator, attributes and set of outputs
        self.main_weight: Tensor | None = None  # its largest, if that can tell one layer from another
        self.partner: Vertex | None = None
        self.index = self.pair = 0  # `pair` is shared with the partner
        self.adapter = self.cyclic = False

    @property
    def is_port(self) -> bool:
        """Whether it is an input or output of the main graph."""
        return self.role is not None and self.role[0] in ("input", "output") and self.owner is None

    @property
    def has_constants(self) -> bool:
        return any(tensor.root.maker is None for tensor in self.operands)

    def read(self, port: Hashable, tensor: Tensor) -> None:
        self.ports.append(port)
        self.operands.append(tensor)
        tensor.readers.append(self)

    def __repr__(self) -> str:
        return repr(self.node or self.role)


class Flow:
    """`roles` names the main graph's inputs and outputs, alike in both models for those that pair."""

    def __init__(self, model: Model, roles: Mapping[tuple[str, str], Hashable]) -> None:
        self.vertices: list[Vertex] = []  # producers first
        self.weights: list[Tensor] = []
        self._dangling: dict[str, Tensor] = {}
        main, trained = model.main, _trained_names(model)
        self.tensors = self._body(
            main,
            None,
            ChainMap(),
            [(name, roles["input", name]) for name in model.fed_inputs],
            [(name, roles["output", name]) for name in main.outputs]
            + [(name, ("training", name)) for name in sorted(trained & main.defined)],
        )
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
        inputs: Sequence[tuple[str, Hashable]],
        outputs: Sequence[tuple[str, Hashable]],
    ) -> dict[str, Tensor]:
        own: dict[str, Tensor] = {}
        for name, weight in scope.weights.items():
            own[name] = tensor = Tensor(name, scope)
            tensor.weight, tensor.shape = weight, tuple(weight.dims)
            self.weights.append(tensor)
        first, names = len(self.vertices), outer.new_child(own)
        for name, role in inputs:
            own[name] = self._source(name, scope, owner, role)
        pending = [
            Vertex(scope, owner, node)
            for node in scope.order
            if node.op != "Constant" or not _is_weight(node)
        ]
        for vertex in pending:
            assert vertex.node
            vertex.results = [
                Tensor(n, scope, vertex, slot) for slot, n in enumerate(vertex.node.outputs) if n
            ]
            for tensor in vertex.results:
                own[tensor.name] = tensor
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
        for tensor in vertex.results:
            tensor.fixed = all(operand.fixed for operand in vertex.operands) and not vertex.cyclic
        self._add(vertex)

    def _find(self, name: str, scope: Scope, names: ChainMap[str, Tensor]) -> Tensor:
        if name in names:
            return names[name]
        if name not in self._dangling:
            self._dangling[name] = self._source(name, scope, None, ("undefined", name))
        return self._dangling[name]

    def _source(self, name: str, scope: Scope, owner: Vertex | None, role: Hashable) -> Tensor:
        vertex = self._add(Vertex(scope, owner, None, role))
        vertex.results.append(Tensor(name, scope, vertex))
        return vertex.results[0]

    def _add(self, vertex: Vertex) -> Vertex:
        vertex.index = len(self.vertices)
        self.vertices.append(vertex)
        return vertex


def _adapted(vertex: Vertex) -> Tensor | None:
    """The operand that a node hands on in another number format."""
    if vertex.op in operators.ADAPTERS:
        return next(iter(vertex.operands), None)
    if vertex.op in ("Add", "Mul"):
        return next((tensor for tensor in vertex.operands if _completes(vertex.op, tensor)), None)
    return None


def _completes(op: str, tensor: Tensor) -> bool:
    """Whether `op` on this tensor is part of an integer layer: adding its bias, or rescaling its result."""
    maker, origin = tensor.maker, tensor.root.maker
    if not (maker and origin):
        return False
    if op == "Add":
        return maker.op in operators.ACCUMULATORS
    is_scale = maker.op == "DynamicQuantizeLinear" and tensor.slot == 1
    return is_scale or (maker.op == "Cast" and origin.op in operators.ACCUMULATORS)


def _is_weight(node: Node) -> bool:
    scope = node.scope
    return (
        node.id in scope.weights
        and node.id not in scope.initializers
        and scope.producers.get(node.id) is node
    )


def _by_position(scope: Scope, body: Hashable) -> list[list[tuple[str, Hashable]]]:
    sides = (("input", scope.inputs), ("output", scope.outputs))
    return [[(name, (body, kind, index)) for index, name in enumerate(names)] for kind, names in sides]


def _attach(owner: Vertex, inside: list[Vertex]) -> None:
    """Put all of a body upstream of its owner: its inputs and outputs, and the nodes that nothing reads."""
    for vertex in inside:
        if vertex.role or not any(tensor.readers for tensor in vertex.results):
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


def label(flows: Sequence[Flow], values: Values) -> None:
    """Give the vertices of both models their edges, and keys that are comparable between the two."""
    stored = [tensor for flow in flows for tensor in flow.weights]
    numbers = values.numbers([tensor.weight for tensor in stored if tensor.weight is not None])
    for tensor, number in zip(stored, numbers, strict=True):
        tensor.value = number
    settings: dict[Hashable, int] = {}
    for flow in flows:
        for vertex in flow.vertices:
            node = vertex.node
            vertex.setting = (
                _setting(node, values, settings) if node else values.number(("role", vertex.role))
            )
            _connect(vertex)


def _setting(node: Node, values: Values, known: dict[Hashable, int]) -> int:
    kind = (
        node.domain,
        node.op,
        node.proto.overload,
        tuple(map(bool, node.outputs)),
        tuple(sorted(node.bodies)),
    )
    spelled = [attribute.SerializeToString() for attribute in node.proto.attribute]
    spelling = kind, node.version, attributes.kernel(node), *spelled
    if spelling not in known:  # decoding attributes is slow, and most nodes repeat another's
        found = attributes.effective(node)
        known[spelling] = values.number((kind, *((name, values.key(found[name])) for name in sorted(found))))
    return known[spelling]


def _connect(vertex: Vertex) -> None:
    exact = shapes = int(vertex.adapter)  # sums, so that the order of swappable operands does not count
    largest = _TELLING_SIZE
    for port, tensor in zip(vertex.ports, vertex.operands, strict=True):
        root = tensor.root
        for source in (tensor,) if root is tensor or vertex.adapter else (tensor, root):
            if source.maker:
                tag = hash((source.slot, port))
                vertex.edges[UP].append((tag, source.maker))
                source.maker.edges[DOWN].append((tag, vertex))
        if root.fixed:
            exact += hash((port, root.value, root.handle))
            shapes += 0 if operators.is_parameter(port) else hash((port, root.shape))
            if root.size >= largest and not vertex.adapter:
                vertex.main_weight, largest = root, root.size + 1
    family = hash((operators.family(vertex.op) or vertex.role, vertex.adapter))
    form = hash((family, vertex.main_weight and vertex.main_weight.shape))
    vertex.keys = hash((vertex.setting, exact)), hash((vertex.setting, shapes)), form, family
