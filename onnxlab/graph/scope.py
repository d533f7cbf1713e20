"""The index over one graph body: who makes each tensor, and who reads it."""

import heapq
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from onnx import FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper

from onnxlab.graph import walk
from onnxlab.graph.ops import schemas
from onnxlab.graph.storage.weights import Weight


class Indexed(Protocol):
    """All that a scope needs of its model, in order to be found in a copy of it."""

    @property
    def scopes(self) -> list["Scope"]: ...


class Node:
    """A `NodeProto` with its fields read once, since protobuf access is slow. It is equal only to itself."""

    __slots__ = ("bodies", "captures", "domain", "index", "inputs", "op", "outputs", "proto", "scope")

    def __init__(self, proto: NodeProto, scope: "Scope", index: int) -> None:
        self.proto, self.scope, self.index = proto, scope, index
        self.op: str = proto.op_type
        self.domain = schemas.domain(proto.domain)
        self.inputs = _present(proto.input[:])
        self.outputs = tuple(proto.output[:])
        if "" in self.outputs and not schemas.counts_outputs(self.domain, self.op, self.version):
            self.outputs = _present(list(self.outputs))
        self.bodies: dict[str, Scope] = {}
        self.captures: tuple[str, ...] = ()  # outer tensors that the bodies read without listing them
        if proto.attribute:
            for name, graph in walk.subgraphs(proto):
                path = "/".join(filter(None, (scope.path, self.id, name)))
                self.bodies[name] = Scope(graph, path, scope.opsets, self)
            self.captures = tuple(dict.fromkeys(n for body in self.bodies.values() for n in body.captures))

    @property
    def id(self) -> str:
        """What identifies the node in tables: its first output, since node names are optional."""
        return next(filter(None, self.outputs), "")

    @property
    def name(self) -> str:
        return self.proto.name

    @property
    def label(self) -> str:
        """The operator with its domain, such as com.microsoft.Gelu."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def reads(self) -> tuple[str, ...]:
        """Every tensor that the node needs, once each."""
        return tuple(dict.fromkeys(filter(None, self.inputs + self.captures)))

    @property
    def is_commutative(self) -> bool:
        """Whether the inputs may be swapped. Before opset 7, `broadcast=1` made these operators one-sided."""
        if self.op not in schemas.COMMUTATIVE or self.domain:
            return False
        return (self.version or 7) >= 7 or not self.attributes.get("broadcast")

    def input(self, position: int | None) -> str:
        """The tensor read at a position; empty if that input is omitted."""
        return self.inputs[position] if position is not None and position < len(self.inputs) else ""

    @property
    def version(self) -> int | None:
        """The opset of the node's domain."""
        return self.scope.opsets.get(self.domain)

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes as Python values, with the schema's defaults applied."""
        given = {attribute.name: schemas.value(attribute) for attribute in self.proto.attribute}
        return schemas.defaults(self.domain, self.op, self.version) | given

    def __repr__(self) -> str:
        return f"<{self.op} {self.id!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _node_at, (self.scope, self.index)


class Scope:
    """The main graph, a subgraph or a function. It tolerates cycles, dangling inputs and duplicate names.

    `path` names it in tables. A subgraph has the node that runs it as its `owner`; the others have a `model`.
    """

    def __init__(
        self,
        proto: walk.Body,
        path: str,
        opsets: dict[str, int],
        owner: Node | None = None,
        model: Indexed | None = None,
    ) -> None:
        self.proto, self.path, self.opsets, self.owner = proto, path, opsets, owner
        # A strong reference would make a cycle, and keep the model's temporary file until Python collects it.
        self._model = weakref.ref(model) if model else None
        self.initializers: dict[str, Weight] = {}
        if isinstance(proto, FunctionProto):
            self.inputs, self.outputs = list(proto.input), list(proto.output)
        else:
            self.inputs, self.outputs = [v.name for v in proto.input], [v.name for v in proto.output]
            self.initializers |= {tensor.name: tensor for tensor in proto.initializer}
            self.initializers |= {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        self.nodes = [Node(node, self, index) for index, node in enumerate(proto.node)]
        self.producers = {name: node for node in self.nodes for name in node.outputs if name}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle refers to the scope by its place in its model, whose index is built again."""
        if self.owner:
            return _body_at, (
                self.owner,
                next(name for name, body in self.owner.bodies.items() if body is self),
            )
        if not (model := self._model and self._model()):
            raise TypeError("A scope cannot be copied without its model.")
        return _scope_at, (model, model.scopes.index(self))

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """The nodes of this scope that read each tensor. A use inside a body counts for the body's owner."""
        found: dict[str, list[Node]] = {}
        for node in self.nodes:
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    @cached_property
    def by_op(self) -> dict[str, list[Node]]:
        return _grouped(self.nodes, "op")

    @cached_property
    def by_name(self) -> dict[str, list[Node]]:
        return _grouped(self.nodes, "name")

    @cached_property
    def defined(self) -> set[str]:
        """The scope's own tensors: its inputs, its initializers and its nodes' outputs."""
        return {*self.inputs, *self.initializers, *self.producers}

    @cached_property
    def returned(self) -> set[str]:
        """The outputs, for quick tests."""
        return set(self.outputs)

    @cached_property
    def defined_inside(self) -> set[str]:
        """The tensors that nested bodies define."""
        return {name for body in self.walk() if body is not self for name in body.defined}

    @cached_property
    def captures(self) -> list[str]:
        """Tensors that are read here and defined elsewhere, or nowhere."""
        used = dict.fromkeys([*self.consumers, *self.outputs])
        return [name for name in used if name and name not in self.defined]

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """Stored values by tensor name: initializers (overridable ones too) and Constant nodes."""
        constants = ((node.id, _constant(node)) for node in self.nodes if node.op == "Constant")
        return self.initializers | {name: weight for name, weight in constants if weight is not None}

    @cached_property
    def declared(self) -> dict[str, TypeProto]:
        """The types that the body itself states. `Model.type_of` adds inferred ones."""
        values = list(self.proto.value_info)
        if isinstance(self.proto, GraphProto):
            values += [*self.proto.output, *self.proto.input]
        return {value.name: value.type for value in values if value.type.WhichOneof("value")}

    @cached_property
    def order(self) -> list[Node]:
        """The nodes with producers first, otherwise as in the file. Nodes in or after a cycle come last."""
        return self._sorted + self.cyclic

    @cached_property
    def rank(self) -> dict[Node, int]:
        """Each node's place in `order`."""
        return {node: place for place, node in enumerate(self.order)}

    @cached_property
    def cyclic(self) -> list[Node]:
        """The nodes that can never run, because they are in a cycle or wait for one."""
        if len(self._sorted) == len(self.nodes):
            return []
        placed = set(self._sorted)
        return [node for node in self.nodes if node not in placed]

    @cached_property
    def _sorted(self) -> list[Node]:
        """Of the nodes that are ready to run, the first in the file always goes next."""
        if self.is_sorted:
            return self.nodes
        waiting = [sum(name in self.producers for name in node.reads) for node in self.nodes]
        ready = [index for index, count in enumerate(waiting) if not count]
        placed = []
        while ready:
            placed.append(node := self.nodes[heapq.heappop(ready)])
            for name in set(node.outputs):
                if self.producers.get(name) is not node:  # It is omitted, or a later node defines it again.
                    continue
                for consumer in self.consumers.get(name, ()):
                    waiting[consumer.index] -= 1
                    if not waiting[consumer.index]:
                        heapq.heappush(ready, consumer.index)
        return placed

    @cached_property
    def is_sorted(self) -> bool:
        """Whether the file lists each node after those that it reads from."""
        producers = self.producers
        for node in self.nodes:
            for name in node.inputs + node.captures:
                if name in producers and producers[name].index >= node.index:
                    return False
        return True

    @property
    def top(self) -> "Scope":
        """The main graph or the function that this scope is in."""
        return self.owner.scope.top if self.owner else self

    def home(self, name: str) -> "Scope | None":
        """The scope that defines a tensor as seen from here: this one or an enclosing one."""
        if name in self.defined:
            return self
        return self.owner.scope.home(name) if self.owner else None

    def producer(self, name: str) -> Node | None:
        """The node that makes a tensor as seen from here."""
        home = self.home(name)
        return home.producers.get(name) if home else None

    def walk(self) -> Iterator["Scope"]:
        """This scope and all that are nested in it, outer ones first."""
        yield self
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.walk()


def _node_at(scope: Scope, index: int) -> Node:
    return scope.nodes[index]


def _body_at(owner: Node, name: str) -> Scope:
    return owner.bodies[name]


def _scope_at(model: Indexed, index: int) -> Scope:
    return model.scopes[index]


def _grouped(nodes: list[Node], field: str) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for node in nodes:
        found.setdefault(getattr(node, field), []).append(node)
    return found


def _present(names: list[str]) -> tuple[str, ...]:
    """A trailing empty name and a missing one mean the same."""
    while names and not names[-1]:
        names.pop()
    return tuple(names)


_CONSTANT_TYPES = {"float": TensorProto.FLOAT, "int": TensorProto.INT64, "string": TensorProto.STRING}


def _constant(node: Node) -> Weight | None:
    """A Constant node's value, unless it is malformed or refers to its function's attribute."""
    if node.domain or len(node.proto.attribute) != 1 or len(node.outputs) != 1 or node.inputs:
        return None
    attribute = node.proto.attribute[0]
    kind = attribute.name.removeprefix("value_")  # "value", "sparse_value", or such as "int" and "floats"
    if attribute.ref_attr_name:
        return None
    if kind == "value" and attribute.HasField("t"):
        return attribute.t
    if kind == "sparse_value" and attribute.HasField("sparse_tensor"):
        return attribute.sparse_tensor
    data_type = _CONSTANT_TYPES.get(kind.removesuffix("s"))
    if data_type is None or attribute.AttributeType.Name(attribute.type).lower() != kind:
        return None
    value = helper.get_attribute_value(attribute)
    dims, values = ([len(value)], value) if isinstance(value, list) else ([], [value])
    tensor = TensorProto(name=node.id, data_type=data_type, dims=dims)
    getattr(tensor, helper.tensor_dtype_to_field(data_type)).extend(values)
    return tensor
