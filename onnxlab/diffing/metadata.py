"""The fields of two models that are neither nodes, weights nor interface."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import xxhash
from google.protobuf.message import Message
from onnx import ModelProto, TensorProto

from onnxlab.alignment import attributes
from onnxlab.alignment.weight_ids import Values
from onnxlab.graph import Model, Scope, walk
from onnxlab.graph.ops import schemas
from onnxlab.graph.storage import weights

COLUMNS = {"level": "string", "field": "string", "status": "string", "a": "string", "b": "string"}

_MODEL_FIELDS = ("ir_version", "producer_name", "producer_version", "domain", "model_version", "doc_string")
_STORAGE = ["raw_data", "external_data", "data_location", "float_data", "double_data", "string_data"]
_STORAGE += ["int32_data", "int64_data", "uint64_data"]


class Field(NamedTuple):
    """A row of `Diff.metadata`."""

    level: str  # model or graph
    field: str
    status: str
    a: str | None
    b: str | None


def rows(a: Model, b: Model) -> list[Field]:
    found = []
    for level, fields in (("model", _model_fields), ("graph", _graph_fields)):
        left, right = fields(a), fields(b)
        for name in left | right:
            x, y = left.get(name), right.get(name)
            status = "added" if x is None else "removed" if y is None else "same" if x == y else "changed"
            found.append(Field(level, name, status, x, y))
    return found


def _model_fields(model: Model) -> dict[str, str]:
    proto = model.proto
    own: dict[str, Any] = {name: getattr(proto, name) for name in _MODEL_FIELDS}
    own |= {f"opset {domain or 'ai.onnx'}": version for domain, version in model.opsets.items()}
    own |= {f"property {entry.key}": entry.value for entry in proto.metadata_props}
    own |= {f"function {scope.path}": _signature(scope.proto) for scope in model.functions.values()}
    optional = {name: _brief(getattr(proto, name)) for name in ("training_info", "configuration")}
    own |= {name: text for name, text in optional.items() if text}
    return {name: str(value) for name, value in own.items()}


def _graph_fields(model: Model) -> dict[str, str]:
    graph = model.proto.graph
    own = {"name": graph.name, "doc_string": graph.doc_string}
    own |= {f"property {entry.key}": entry.value for entry in graph.metadata_props}
    optional = {name: _brief(getattr(graph, name)) for name in ("value_info", "quantization_annotation")}
    return own | {name: text for name, text in optional.items() if text}


def _brief(messages: Iterable[Message]) -> str:
    data = sorted(message.SerializeToString(deterministic=True) for message in messages)
    return f"{len(data)} entries, hash {xxhash.xxh32_hexdigest(b''.join(data))}" if data else ""


def _signature(function: Any) -> str:
    defaults = [f"{a.name}={attributes.text(a.name, schemas.value(a))}" for a in function.attribute_proto]
    settings = ", ".join(sorted([*function.attribute, *defaults]))
    versions = sorted(f"{entry.domain or 'ai.onnx'} {entry.version}" for entry in function.opset_import)
    return f"<{settings}> {len(function.input)} in, {len(function.output)} out; {', '.join(versions)}"


def differences(a: Model, b: Model, values: Values) -> list[str]:
    """How the fields differ that decide what a model computes."""
    used_a, used_b = _opsets_in_use(a), _opsets_in_use(b)
    found = [
        f"opset {domain or 'ai.onnx'} {version} → {used_b[place, domain]}"
        for (place, domain), version in used_a.items()
        if used_b.get((place, domain), version) != version
    ]
    if _declarations(a, values) != _declarations(b, values):
        found.append("functions are declared differently")
    if list(a.proto.training_info) != list(b.proto.training_info):
        found.append("training steps differ")
    return list(dict.fromkeys(found))


def _opsets_in_use(model: Model) -> dict[tuple[Hashable, str], int | None]:
    """The version of each domain that a node uses, for the main graph and for each function."""
    tops: list[tuple[Hashable, Scope]] = [("", model.main), *model.functions.items()]
    nodes = ((key, node) for key, top in tops for scope in top.walk() for node in scope.nodes)
    return {(key, node.domain): node.version for key, node in nodes}


def _declarations(model: Model, values: Values) -> set[Hashable]:
    """The name and attributes of each function."""
    # Of functions with one name, only the last is compared node by node. So then all are compared whole.
    repeated = len(model.functions) < len(model.proto.functions)
    return {
        (
            (schemas.domain(function.domain), function.name, function.overload),
            frozenset(function.attribute),
            frozenset(
                (default.name, values.key(schemas.value(default))) for default in function.attribute_proto
            ),
            repeated and (index, function.SerializeToString()),
        )
        for index, function in enumerate(model.proto.functions)
    }


def without_storage(model: Model, values: Values) -> ModelProto:
    """A copy in which each tensor's data, however it was stored, is replaced by its hash."""
    proto = model.copy_proto()
    for tensor, _ in walk.tensors(proto):
        _replace_data(tensor, values)
    return proto


def _replace_data(tensor: TensorProto, values: Values) -> None:
    if not weights.unread(tensor):
        digest = values.digest(tensor)
        for field in _STORAGE:
            tensor.ClearField(field)
        tensor.raw_data = digest.to_bytes(16)
