"""Define many tensors anew in one edit, in time that grows with the model plus the changes."""

from collections import defaultdict
from dataclasses import dataclass, field

from onnx import FunctionProto, ModelProto, NodeProto, TensorProto

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames, rename_in_node
from onnxlab.graph.ops import schemas
from onnxlab.graph.scope import Node, Scope

BYPASS = "onnxlab bypass"  # the doc string of an Identity that should vanish if the names allow it


@dataclass
class Splice:
    """New nodes for one scope. Their outputs are fresh names, or tensors taken over from old nodes."""

    scope: Scope
    nodes: list[NodeProto] = field(default_factory=list)
    tensors: list[TensorProto] = field(default_factory=list)
    opsets: dict[str, int] = field(default_factory=dict)

    @property
    def defined(self) -> list[str]:
        """The outputs of the new nodes."""
        return [name for node in self.nodes for name in node.output if name]

    @property
    def redefined(self) -> list[str]:
        """Those of them that an old node has made so far."""
        return [name for name in self.defined if name in self.scope.producers]


def splice(model: Model, splices: list[Splice], fresh: FreshNames) -> Model:
    """Old nodes go only when nothing needs them any more. Raises `ModelError` if the result is broken."""
    proto = model.copy_proto()
    by_scope = defaultdict(list)
    suspects: set[str] = set()  # the tensors that may be left without a consumer
    for change in splices:
        by_scope[change.scope].append(change)
        suspects.update(change.defined, (tensor.name for tensor in change.tensors))
    bodies = proto_steps.bodies(model, proto)
    for scope, body in bodies.items():
        if changes := by_scope.get(scope):
            retired = {name: fresh(model, name) for change in changes for name in change.redefined}
            suspects.update(retired.values())
            _insert(proto, body, changes, retired)
            _import(proto, bodies[scope.top], {d: v for change in changes for d, v in change.opsets.items()})
    spliced = model.derive(proto)
    if faults := proto_steps.new_wiring_faults(model, spliced):
        raise ModelError(faults)
    proto_steps.prune(spliced, suspects)
    if any(node.doc_string == BYPASS for change in splices for node in change.nodes):
        for scope in reversed(model.derive(proto).scopes):
            _bypass(scope)
    consumers = (node for c in splices for name in c.redefined for node in c.scope.consumers.get(name, ()))
    return proto_steps.settle(model, proto, suspects.union(*(node.outputs for node in consumers)))


def _insert(proto: ModelProto, body: walk.Body, changes: list[Splice], retired: dict[str, str]) -> None:
    """An old node stays for now, under other output names: one of its outputs may still be needed."""
    producers = changes[0].scope.producers
    slots = [[node] for node in body.node]
    for name, spare in retired.items():
        old = slots[producers[name].index][0]
        old.output[producers[name].outputs.index(name)] = spare
    for change in changes:
        place = min(producers[name].index for name in change.redefined)
        slots[place] += proto_steps.store(proto, body, change.tensors)
        slots[place] += proto_steps.storable(proto, body, change.nodes)
    proto_steps.assign(body.node, (node for slot in slots for node in slot))


def _import(proto: ModelProto, top: walk.Body, opsets: dict[str, int]) -> None:
    imported = {schemas.domain(entry.domain) for entry in proto.opset_import}
    proto_steps.import_opsets(
        proto, {domain: version for domain, version in opsets.items() if domain not in imported}
    )
    if isinstance(top, FunctionProto):
        proto_steps.import_opsets(top, opsets)


def _bypass(scope: Scope) -> None:
    """Take the marked Identity nodes out. An output keeps its name, so there the source is renamed."""
    marked = [node for node in scope.nodes if node.op == "Identity" and node.proto.doc_string == BYPASS]
    if not marked:
        return
    sources: dict[str, str] = {}  # what the consumers of each dropped Identity will read
    renamed: dict[str, str] = {}
    dropped: set[Node] = set()
    for node in marked:
        node.proto.ClearField("doc_string")
        source, name = sources.get(node.inputs[0], node.inputs[0]), node.id
        if _both_stay(scope, source, name):
            continue
        if name not in scope.returned:
            sources[name] = source
            dropped.add(node)
        elif source not in renamed:
            renamed[source] = name
            dropped.add(node)
    renamed |= {name: renamed.get(source, source) for name, source in sources.items()}
    proto_steps.assign(scope.proto.node, (node.proto for node in scope.nodes if node not in dropped))
    proto_steps.forget(scope.proto, renamed)
    for proto in scope.proto.node:
        rename_in_node(proto, renamed)


def _both_stay(scope: Scope, source: str, name: str) -> bool:
    """Whether neither tensor can take the other's name: both are fixed, or a body would shadow one."""
    fixed = name in scope.returned and (source not in scope.producers or source in scope.returned)
    return fixed or source in scope.defined_inside or name in scope.defined_inside


def futility(change: Splice) -> str:
    """Why the splice would achieve nothing; empty if it would achieve something."""
    scope = change.scope
    # An old node may have lived on for the sake of another output, and so match again.
    if not any(name in scope.consumers or name in scope.returned for name in change.redefined):
        return "nothing reads what it would redefine"
    for node in change.nodes:
        old = scope.producers.get(node.output[0]) if node.doc_string == BYPASS else None
        same = old and (old.op, *old.inputs) == ("Identity", *node.input)
        if not same or not _both_stay(scope, node.input[0], node.output[0]):
            return ""
    return "the Identity stays, since neither name can change"
