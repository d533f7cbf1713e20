"""The steps that edits are made of. Each changes a draft's protobuf in place, which outdates its index."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from onnxlab.errors import ModelError
from onnxlab.graph import walk
from onnxlab.graph.model import Model
from onnxlab.graph.ops import checks, schemas
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import external


def bodies(model: Model, proto: ModelProto) -> dict[Scope, walk.Body]:
    """For each scope of `model`, inner ones first, its body in the copy `proto`.

    Edit them in that order: a node that moves is copied, with its bodies as they are then.
    """
    functions = {(schemas.domain(f.domain), f.name, f.overload): f for f in proto.functions}
    found: dict[Scope, walk.Body] = {model.main: proto.graph}
    found |= {scope: functions[key] for key, scope in model.functions.items()}
    for scope in model.scopes:
        for node in scope.nodes:
            if node.bodies:
                found |= {node.bodies[name]: g for name, g in walk.subgraphs(found[scope].node[node.index])}
    return {scope: found[scope] for scope in reversed(model.scopes)}


def assign(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated field, also to some of its own items."""
    items = list(items)
    del field[:]
    field.extend(items)


def store(proto: ModelProto, body: walk.Body, tensors: Iterable[TensorProto]) -> list[NodeProto]:
    """Add weights as initializers. Where a body can hold no more of those, return Constant nodes for them."""
    tensors = list(tensors)
    if not all(_fits_constant(proto, tensor) for tensor in tensors):
        raise_ir_version(proto, 4)
    if isinstance(body, FunctionProto) or proto.ir_version < 4:
        return [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in tensors]
    body.initializer.extend(tensors)
    return []


def storable(proto: ModelProto, body: walk.Body, nodes: Iterable[NodeProto]) -> list[NodeProto]:
    """The nodes, but for Constants that the model's opset does not allow. Those become initializers."""
    kept = []
    for node in nodes:
        given = node.attribute[0].t if node.op_type == "Constant" and len(node.attribute) == 1 else None
        if given is None or not given.data_type or _fits_constant(proto, given):
            kept.append(node)
        else:
            tensor = deepcopy(given)
            tensor.name = node.output[0]
            kept += store(proto, body, [tensor])
    return kept


def _fits_constant(proto: ModelProto, tensor: TensorProto) -> bool:
    """Before opset 9, a Constant node holds only floats."""
    early = any(entry.version < 9 for entry in proto.opset_import if not schemas.domain(entry.domain))
    return not early or tensor.data_type in (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)


def import_opsets(proto: ModelProto | FunctionProto, opsets: Mapping[str, int]) -> None:
    """Import the domains that are missing. Raises `ModelError` if the model has one in another version."""
    imported = {schemas.domain(entry.domain): entry.version for entry in proto.opset_import}
    for domain, version in opsets.items():
        if (current := imported.get(schemas.domain(domain))) is None:
            proto.opset_import.add(domain=schemas.domain(domain), version=version)
        elif current != version and isinstance(proto, ModelProto):
            remedy = "Ask for that one" if schemas.domain(domain) else "Call upgrade_opset first"
            raise ModelError(
                f"The model uses opset {current} of {domain or 'ai.onnx'}, not {version}. {remedy}."
            )


def raise_ir_version(proto: ModelProto, version: int) -> None:
    if proto.ir_version < 4 <= version:  # from then on, a weight that is also an input is not constant
        for graph in walk.bodies(proto):
            if isinstance(graph, GraphProto):
                stored = {tensor.name for tensor in graph.initializer}
                assign(graph.input, (info for info in graph.input if info.name not in stored))
    proto.ir_version = max(proto.ir_version, version)


def prune(draft: Model, suspects: Collection[str] | None = None) -> None:
    """Sort the nodes and remove what is `unused`."""
    dead, gone = unused(draft, suspects)
    for scope in reversed(draft.scopes):
        if (kept := [node for node in scope.order if node not in dead]) != scope.nodes:
            assign(scope.proto.node, (node.proto for node in kept))
        forget(scope.proto, gone[scope])


def unused(draft: Model, suspects: Collection[str] | None = None) -> tuple[set[Node], dict[Scope, set[str]]]:
    """The nodes and tensors that no output needs: all of them, or `suspects` and what only they need."""
    uses = Counter(use for scope in draft.scopes for use in _uses(scope, scope.nodes, scope.outputs))
    pending: list[tuple[Scope | None, str]] = [
        (scope, name)
        for scope in draft.scopes
        for name in scope.defined
        if suspects is None or name in suspects
    ]
    dead: set[Node] = set()
    gone: dict[Scope, set[str]] = {scope: set() for scope in draft.scopes}
    while pending:
        scope, name = pending.pop()
        if scope is None or uses[scope, name]:
            continue
        if (node := scope.producers.get(name)) is None:
            # Before IR version 4, a weight's place among the inputs is only a formality.
            formal = suspects is None and scope is draft.main and draft.constant(name) is not None
            if formal or name not in scope.inputs:
                gone[scope].add(name)
        elif node not in dead and not any(uses[scope, output] for output in node.outputs):
            inner = [nested for body in node.bodies.values() for nested in body.walk()]
            freed = list(_uses(scope, [node], []))
            for body in inner:
                freed += _uses(body, [n for n in body.nodes if n not in dead], body.outputs)
            dead.update([node], *(body.nodes for body in inner))
            gone[scope].update(node.outputs)
            uses.subtract(freed)
            pending += freed
    return dead, gone


def _uses(scope: Scope, nodes: list[Node], outputs: list[str]) -> Iterator[tuple[Scope | None, str]]:
    """Each reading of a tensor by these nodes and outputs, with the scope that defines it."""
    names = [*outputs, *(name for node in nodes for name in node.inputs)]
    return ((scope.home(name), name) for name in names if name)


def forget(body: walk.Body, names: Collection[str]) -> None:
    """Remove these tensors' stored values and everything that the body says about them."""
    if not names:
        return
    fields: list[tuple[Any, Any]] = [(body.value_info, lambda info: info.name)]
    if isinstance(body, GraphProto):
        fields += [
            (body.input, lambda info: info.name),
            (body.initializer, lambda tensor: tensor.name),
            (body.sparse_initializer, lambda tensor: tensor.values.name),
            (body.quantization_annotation, lambda note: note.tensor_name),
        ]
    for field, name in fields:
        # In place, since an inline weight is costly to copy and a script may hold one.
        for index in reversed([index for index, item in enumerate(field) if name(item) in names]):
            del field[index]


def settle(before: Model, proto: ModelProto, changed: Collection[str]) -> Model:
    """The edited model, sorted. Raises `ModelError` if the edit of the tensors `changed` broke it."""
    after = finished(before, proto)
    if faults := new_wiring_faults(before, after):
        raise ModelError(faults)
    if not _objection(after.proto, full=True):
        return after
    retyped = _without_stale_types(after, changed)
    if not _objection(retyped, full=True):
        return after.derive(retyped)
    original = before.sorted_proto()
    for full in (False, True):  # A fault that was there before is not the edit's.
        if (message := _objection(retyped, full)) and not _objection(original, full):
            raise ModelError(message)
    return after


def finished(before: Model, proto: ModelProto) -> Model:
    """The edited model, sorted and unchecked. New large weights go to disk, to keep later edits cheap."""
    origin = before.origin
    if spill := external.spill(proto):
        # Only a copy frees the memory that the weights took.
        proto, origin = deepcopy(proto), replace(origin, spills=(*origin.spills, spill))
    after = Model(proto, origin)
    return after if all(scope.is_sorted for scope in after.scopes) else after.derive(after.sorted_proto())


def _objection(proto: ModelProto, full: bool) -> str | None:
    return checks.checker_message(proto, full, for_runtime=True)


def new_wiring_faults(before: Model, after: Model) -> str:
    """In words, the first few cycles, dangling inputs and duplicate names that only `after` has."""
    new = list(_wiring_faults(after))
    if new:
        known = set(_wiring_faults(before))
        new = [fault for fault in new if fault not in known]
    return "; ".join(f"{fault}: {name!r}" for fault, name in new[:3])


def _wiring_faults(model: Model) -> Iterator[tuple[str, str]]:
    for scope in model.scopes:
        yield from ((fault, name) for fault, names in checks.wiring_faults(scope).items() for name in names)


def _without_stale_types(model: Model, changed: Collection[str]) -> ModelProto:
    """A copy that states no types for the inner tensors downstream of those `changed`."""
    proto, stale = model.copy_proto(), set(changed)
    for scope in model.scopes:
        for node in scope.order:
            if not stale.isdisjoint(node.reads):
                stale.update(node.outputs)
    for body in walk.bodies(proto):
        assign(body.value_info, (info for info in body.value_info if info.name not in stale))
    return proto
