"""Let a run of single edits share one copy of the model.

Copying and checking a model takes time in proportion to its size. But most edits can be shown to be sound
from their neighbourhood alone: they keep the order of the nodes, and the types of the tensors that others
read. Such edits are only noted here, and applied together when the whole model is next needed. Any other
edit is declined, and takes the slow way, which also finds the words for what is wrong with it.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from operator import itemgetter

from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.editing.local_edit import LocalEdit
from onnxlab.graph.model import Model
from onnxlab.graph.names import detached
from onnxlab.graph.ops import checks, schemas, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

# The values of a float tensor decide a shape only in these, and perhaps inside a body or a function.
_SIZED_BY_FLOATS = frozenset({"Resize", "Upsample", "Range", "OneHot"})
_INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
_MOST_BYTES = 1 << 28  # of new weights that wait in memory


@dataclass
class _Pending:
    """What is to change in one scope."""

    removed: set[Node] = field(default_factory=set)
    nodes: dict[int, list[NodeProto]] = field(default_factory=dict)  # by the index that they go before
    tensors: list[TensorProto] = field(default_factory=list)
    values: dict[str, TensorProto] = field(default_factory=dict)  # new ones for weights that stay
    producers: dict[str, NodeProto] = field(default_factory=dict)  # the new nodes, by their outputs
    # The new nodes by their inputs, each with the index that it goes before.
    consumers: dict[str, list[tuple[int, NodeProto]]] = field(default_factory=lambda: defaultdict(list))


class Batch:
    """The edits that wait to be applied to `model`, and which of its answers they have outdated."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.defined: set[str] = set()  # the tensors and nodes that were defined anew or removed
        self.gone: set[str] = set()  # the tensors that nothing defines any more
        self.same_shapes = True  # whether inference would still find the same types
        self.same_places = True  # whether each node and weight that was not replaced has kept its index
        self._pending: dict[Scope, _Pending] = defaultdict(_Pending)
        self._newly_read: set[str] = set()
        self._unjudged: list[LocalEdit] = []  # the edits that may have changed what is constant
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._pending)

    def replace(self, old: Sequence[Node], new: Sequence[NodeProto | TensorProto]) -> bool:
        """Note the edit and return True, or decline it."""
        if not old or not all(isinstance(item, NodeProto | TensorProto) for item in new):
            return False
        edit = LocalEdit(old, new)
        scope, kept = edit.scope, edit.kept
        if scope.owner or scope.cyclic or any(node.scope is not scope or node.bodies for node in old):
            return False
        if not (self._has_room(edit.tensors) and self._names_fit(edit) and edit.keeps_order(self.gone)):
            return False
        if not all(self._shapes_ignore_values(scope, name) for name in kept.intersection(edit.stored)):
            return False
        inferred = self._infer(edit)
        if inferred is None or not all(
            _fits(inferred[name], self.model.type_of(name, scope)) for name in kept
        ):
            return False
        self.same_shapes &= all(self._tells_the_same(scope, name, inferred[name]) for name in kept)
        self._note(edit)
        return True

    def _note(self, edit: LocalEdit) -> None:
        old, nodes, pending = edit.old, edit.nodes, self._pending[edit.scope]
        pending.removed.update(old)
        pending.nodes[edit.place] = nodes
        for node in nodes:
            pending.producers |= dict.fromkeys(filter(None, node.output), node)
            for name in set(node.input):
                pending.consumers[name].append((edit.place, node))
        self._unjudged.append(edit)
        pending.tensors += deepcopy(edit.tensors)
        self._bytes += sum(map(weights.stored_size, edit.tensors))
        self._newly_read.update(*(node.input for node in nodes))
        self.gone |= edit.before.difference(edit.after)
        self.defined.update(
            edit.before, edit.after, (node.name for node in old), (node.name for node in nodes)
        )
        self.defined.discard("")
        self.same_places &= len(old) == len(nodes) == 1 and not edit.tensors and edit.scope.is_sorted

    def set_value(self, scope: Scope, tensor: TensorProto) -> bool:
        """Note a dense weight's new value and return True, or decline it."""
        name, old = tensor.name, self.model.constant(tensor.name, scope)
        if not isinstance(old, TensorProto) or (old.data_type, old.dims) != (tensor.data_type, tensor.dims):
            return False
        if not (self._shapes_ignore_values(scope, name) and self._has_room([tensor])):
            return False
        if name in self.defined and name not in self._noted(scope).values:
            return False
        self._pending[scope].values[name] = tensor
        self._bytes += weights.stored_size(tensor)
        self.defined.add(name)
        if node := scope.producers.get(name):
            self.defined.add(node.name)
        return True

    def has_new_value(self, name: str) -> bool:
        return any(name in pending.values for pending in self._pending.values())

    def new_producer(self, name: str) -> NodeProto | None:
        """A copy of the waiting node that makes a tensor of the main graph."""
        return deepcopy(self._noted(self.model.main).producers.get(name))

    def consumers(self, scope: Scope, name: str) -> list[NodeProto]:
        """Copies of the nodes that will read one of the model's tensors."""
        pending = self._noted(scope)
        old = (node for node in scope.consumers.get(name, ()) if node not in pending.removed)
        placed = [*deepcopy(pending.consumers.get(name, [])), *((node.index, detached(node)) for node in old)]
        return [node for _, node in sorted(placed, key=itemgetter(0))]

    @property
    def same_constants(self) -> bool:
        """Whether each tensor that stays is constant just if it was. It is worked out only when asked."""
        self._unjudged = [edit for edit in self._unjudged if not edit.keeps_constants(self.model)]
        return not self._unjudged

    def apply(self) -> Model:
        """The model with all the edits."""
        proto = self.model.copy_proto()
        for scope, body in proto_steps.bodies(self.model, proto).items():
            if (pending := self._pending.get(scope)) is None:
                continue
            _set_values(scope, body, pending.values)
            proto_steps.forget(body, self.gone & scope.producers.keys())
            nodes = proto_steps.store(proto, body, pending.tensors)
            for node, copy in zip(scope.nodes, body.node, strict=True):
                nodes += pending.nodes.get(node.index, ())
                if node not in pending.removed:
                    nodes.append(copy)
            proto_steps.assign(body.node, nodes)
        return proto_steps.finished(self.model, proto)

    def _noted(self, scope: Scope) -> _Pending:
        return self._pending.get(scope) or _Pending()

    def _has_room(self, tensors: list[TensorProto]) -> bool:
        """Whether these weights are sound and in memory, and may wait there."""
        if any(weights.is_external(tensor) or weights.unread(tensor) for tensor in tensors):
            return False
        return self._bytes + sum(map(weights.stored_size, tensors)) <= _MOST_BYTES

    def _names_fit(self, edit: LocalEdit) -> bool:
        """Whether each name will be defined once, and each that is dropped has no consumer left."""
        scope, before, after = edit.scope, edit.before, edit.after
        if "" in after or len(set(after)) < len(after) or not self.defined.isdisjoint((*before, *after)):
            return False
        if any(name in self.model.names for name in after if name not in before):
            return False
        removed = self._noted(scope).removed
        for name in before.difference(after):
            if name in scope.returned or name in self._newly_read:
                return False
            if any(node not in edit.old and node not in removed for node in scope.consumers.get(name, ())):
                return False
        return True

    def _infer(self, edit: LocalEdit) -> dict[str, TypeProto | None] | None:
        """The types of what the edit defines; None unless all of its nodes are known to be valid."""
        model, scope = self.model, edit.scope
        found: dict[str, TypeProto | None] = {}
        found |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in edit.tensors}
        for node in edit.nodes:
            schema = schemas.schema(node.domain, node.op_type, scope.opsets.get(node.domain))
            is_custom = (
                node.domain in scope.opsets.keys() - schemas.operators().keys() and not model.functions
            )
            if not (schema or is_custom) or any(walk.subgraphs(node)):
                return None
            inputs = {n: found[n] if n in found else model.type_of(n, scope) for n in node.input if n}
            data = {name: tensor for name in inputs if (tensor := self._stored(edit, name)) is not None}
            try:
                results = checks.infer_node(schema, node, inputs, data, scope.opsets) if schema else {}
            except checks.REFUSALS:
                return None
            found |= {name: results.get(name) for name in node.output if name}
        return found

    def _stored(self, edit: LocalEdit, name: str) -> TensorProto | None:
        """A tensor's value, if inference would read it."""
        newer = edit.stored.get(name) or self._noted(edit.scope).values.get(name)
        weight = newer or (None if name in edit.before else self.model.constant(name, edit.scope))
        return weight if isinstance(weight, TensorProto) and not weights.belongs_on_disk(weight) else None

    def _tells_the_same(self, scope: Scope, name: str, new: TypeProto | None) -> bool:
        """Whether inference would find the same below a redefined tensor as it did."""
        if new is None or (name in scope.weights and not self._shapes_ignore_values(scope, name)):
            return False
        return types.without_made_up_names(types.shape(new)) == self.model.shape_of(name, scope)

    def _shapes_ignore_values(self, scope: Scope, name: str) -> bool:
        """Whether shape inference would come to the same with any values in this tensor."""
        if name in self._newly_read or types.element_type(self.model.type_of(name, scope)) in _INDEX_TYPES:
            return False
        consumers = scope.consumers.get(name, ())
        functions = self.model.functions
        return not any(
            node.op in _SIZED_BY_FLOATS
            or node.bodies
            or (node.domain, node.op, node.proto.overload) in functions
            for node in consumers
        )


def _fits(new: TypeProto | None, old: TypeProto | None) -> bool:
    """Whether a tensor's new type tells its consumers nothing that the old one did not."""
    if new is None:
        return True
    if not types.element_type(new) or types.element_type(new) != types.element_type(old):
        return False
    shape, old_shape = types.shape(new), types.shape(old)
    if shape is None:
        return True
    if old_shape is None or len(shape) != len(old_shape):
        return False
    return all(size == was for size, was in zip(shape, old_shape, strict=True) if isinstance(size, int))


def _set_values(scope: Scope, body: walk.Body, values: dict[str, TensorProto]) -> None:
    if isinstance(body, GraphProto):
        for tensor in body.initializer:
            if tensor.name in values:
                tensor.CopyFrom(values[tensor.name])
    for name in values.keys() & scope.producers.keys():
        constant = body.node[scope.producers[name].index]
        proto_steps.assign(constant.attribute, [helper.make_attribute("value", values[name])])
