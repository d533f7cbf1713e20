"""onnx's checker and shape inference, made safe for models without their weights and for broken ones."""

from collections import Counter
from collections.abc import Iterator
from copy import deepcopy

from onnx import GraphProto, ModelProto, checker, shape_inference

from onnxlab.graph import walk
from onnxlab.graph.ops import schemas
from onnxlab.graph.scope import Scope
from onnxlab.graph.storage import weights

_REFUSALS = (checker.ValidationError, shape_inference.InferenceError, ValueError, RuntimeError, IndexError)
_SHOWN = 3  # names in one message


def checker_message(proto: ModelProto, full: bool = False) -> str | None:
    """What the ONNX checker objects to, if anything. `full` adds strict type and shape inference."""
    proto = deepcopy(proto)
    for tensor, _ in walk.tensors(proto):
        if weights.is_external(tensor):
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value="#")  # onnx's mark for data that is held elsewhere
    try:
        checker.check_model(proto, full_check=full)
    except _REFUSALS as error:
        return " ".join(str(error).split())
    return None


def problems(proto: ModelProto, scopes: list[Scope]) -> list[str]:
    """The faults that the checker words badly or cannot see, then its own message."""
    found = [
        fault + (f" in {scope.path}" if scope.path else "") for scope in scopes for fault in _faults(scope)
    ]
    return [*found, message] if (message := checker_message(proto)) else found


def _faults(scope: Scope) -> Iterator[str]:
    for fault, names in wiring_faults(scope).items():
        yield f"{fault}: {_some(names)}"
    unread: dict[str, list[str]] = {}
    for name, weight in scope.weights.items():
        if why := weights.unread(weight):
            unread.setdefault(why, []).append(name)
    for why, names in unread.items():
        yield f"unread weight {_some(names)}: {why}"


def wiring_faults(scope: Scope) -> dict[str, list[str]]:
    """The tensors that make a body's wiring meaningless, by kind of fault."""
    graph = scope.proto
    stored = []
    if isinstance(graph, GraphProto):
        stored = [t.name for t in graph.initializer] + [t.values.name for t in graph.sparse_initializer]
    made = [name for node in scope.nodes for name in node.outputs if name]
    defined = Counter([*stored, *made, *(name for name in scope.inputs if name not in scope.initializers)])
    faults = {
        "a cycle blocks": [node.id for node in scope.cyclic],
        "dangling input, which nothing produces": [] if scope.owner else scope.captures,
        "duplicate name, defined more than once": [name for name, count in defined.items() if count > 1],
    }
    return {fault: names for fault, names in faults.items() if names}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(map(repr, names[:_SHOWN])) + more


def infer_types(proto: ModelProto) -> ModelProto:
    """A sorted model with all the types that can be inferred. `proto` is used up."""
    if checker_message(proto):
        _drop_malformed(proto)
    try:
        return shape_inference.infer_shapes(proto)
    except _REFUSALS:
        return proto


def _drop_malformed(proto: ModelProto) -> None:
    """Inference trusts each node to fit its schema, and can crash the process on one that does not."""
    del proto.functions[:]
    context = checker.C.CheckerContext()
    context.ir_version = max(proto.ir_version, 3)
    context.opset_imports = {schemas.domain(o.domain): o.version % 2**31 for o in proto.opset_import}
    for body in walk.bodies(proto):
        for node in body.node:
            node.domain = schemas.domain(node.domain)
            bare = deepcopy(node)
            for _, graph in walk.subgraphs(bare):  # a body is checked in its own turn
                graph.CopyFrom(GraphProto(name="body"))
            try:
                checker.check_node(bare, context)
            except _REFUSALS:
                node.op_type = f"Malformed{node.op_type}"  # inference passes over unknown operators
