"""onnx's checker and shape inference, made safe for models without their weights and for broken ones."""

from collections import Counter
from collections.abc import Iterator, Mapping
from copy import deepcopy

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, checker, helper, shape_inference
from onnx.defs import OpSchema

from onnxlab.graph import walk
from onnxlab.graph.ops import schemas
from onnxlab.graph.scope import Scope
from onnxlab.graph.storage import weights
from onnxlab.wording import quoted

# What onnx raises when it objects to a model or a node.
REFUSALS = (checker.ValidationError, shape_inference.InferenceError, ValueError, RuntimeError, IndexError)

_SHOWN = 3  # names in one message
_RUNTIME_DOMAIN = "onnxlab.runtime"


def checker_message(proto: ModelProto, full: bool = False, for_runtime: bool = False) -> str | None:
    """What the ONNX checker objects to, if anything.

    `full` adds strict type and shape inference. `for_runtime` allows the operators that ONNX Runtime adds to
    the default domain.
    """
    proto = deepcopy(proto)
    for tensor, _ in walk.tensors(proto):
        if weights.is_external(tensor):
            del tensor.external_data[:]
            tensor.external_data.add(key="location", value="#")  # onnx's mark for data that is held elsewhere
    message = _check(proto, full)
    if message and for_runtime and _move_runtime_operators(proto):
        return _check(proto, full)
    return message


def _check(proto: ModelProto, full: bool) -> str | None:
    try:
        checker.check_model(proto, full_check=full)
    except REFUSALS as error:
        return " ".join(str(error).split())
    return None


def _move_runtime_operators(proto: ModelProto) -> bool:
    """Put them in a domain that the checker passes over. Returns whether there were any."""
    nodes = (node for body in walk.bodies(proto) for node in body.node)
    opset = next((entry.version for entry in proto.opset_import if not schemas.domain(entry.domain)), None)
    early = {op for op in schemas.EARLY_OPERATORS if not schemas.schema("", op, opset)}
    moved = [node for node in nodes if node.op_type in schemas.RUNTIME_OPERATORS | early and not node.domain]
    for node in moved:
        node.domain = _RUNTIME_DOMAIN
    for opsets in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        opsets.add(domain=_RUNTIME_DOMAIN, version=1)
    return bool(moved)


def problems(proto: ModelProto, scopes: list[Scope]) -> list[str]:
    """The faults that the checker words badly or cannot see, then its own message."""
    found = [
        fault + (f" in {scope.path}" if scope.path else "") for scope in scopes for fault in _faults(scope)
    ]
    return [*found, message] if (message := checker_message(proto)) else found


def _faults(scope: Scope) -> Iterator[str]:
    for fault, names in wiring_faults(scope).items():
        yield f"{fault}: {quoted(names, _SHOWN)}"
    unread: dict[str, list[str]] = {}
    for name, weight in scope.weights.items():
        if (why := weights.unread(weight)) and not weights.is_withheld(weight):
            unread.setdefault(why, []).append(name)
    for why, names in unread.items():
        yield f"unread weight {quoted(names, _SHOWN)}: {why}"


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


def infer_node(
    schema: OpSchema,
    node: NodeProto,
    inputs: Mapping[str, TypeProto | None],
    data: Mapping[str, TensorProto],
    opsets: Mapping[str, int],
) -> dict[str, TypeProto]:
    """Check one node without bodies, and infer its outputs' types. Raises one of `REFUSALS` if it is invalid.

    `inputs` has the type of each input, and `data` the values of those that are small and stored.
    """
    known = {name: type_ for name, type_ in inputs.items() if type_ is not None}
    if len(known) < len(inputs) or any(attribute.ref_attr_name for attribute in node.attribute):
        checker.check_node(node, _context(schemas.DEFAULT_IR_VERSION, opsets))
        return {}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    return shape_inference.infer_node_outputs(schema, node, known, dict(data), opset_imports=imports)


def infer_types(proto: ModelProto) -> ModelProto:
    """A sorted model with all the types that can be inferred. `proto` is used up."""
    _stand_in_for_runtime_operators(proto)
    if checker_message(proto, for_runtime=True):
        _drop_malformed(proto)
    try:
        return shape_inference.infer_shapes(proto)
    except REFUSALS:
        return proto


def _stand_in_for_runtime_operators(proto: ModelProto) -> None:
    """Inference would stop at those that the rule library makes, whose results are like their inputs."""
    for node in (node for body in walk.bodies(proto) for node in body.node):
        if node.op_type in ("SimplifiedLayerNormalization", "QuickGelu") and len(node.output) == 1:
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))


def _drop_malformed(proto: ModelProto) -> None:
    """Inference trusts each node to fit its schema, and can crash the process on one that does not."""
    del proto.functions[:]
    opsets = {schemas.domain(entry.domain): entry.version for entry in proto.opset_import}
    context = _context(max(proto.ir_version, 3), opsets)
    for body in walk.bodies(proto):
        for node in body.node:
            node.domain = schemas.domain(node.domain)
            bare = deepcopy(node)
            for _, graph in walk.subgraphs(bare):  # A body is checked in its own turn.
                graph.CopyFrom(GraphProto(name="body"))
            try:
                checker.check_node(bare, context)
            except REFUSALS:
                node.op_type = f"Malformed{node.op_type}"  # Inference passes over unknown operators.


def _context(ir_version: int, opsets: Mapping[str, int]) -> "checker.C.CheckerContext":
    context = checker.C.CheckerContext()
    context.ir_version = ir_version
    # The checker takes only 32-bit versions, and a damaged file may hold any.
    context.opset_imports = {domain: version % 2**31 for domain, version in opsets.items()}
    return context
