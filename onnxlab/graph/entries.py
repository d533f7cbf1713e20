"""A graph as a list: its inputs, weights, nodes and outputs, in the file's order."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnx import FunctionProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from onnxlab.graph.model import Model
from onnxlab.graph.names import detached
from onnxlab.graph.ops import types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {"kind": "string", "name": "string", "op": "string", "inputs": "object", "outputs": "object"}
COLUMNS |= {"dtype": "string", "shape": "object", "scope": "string"}


@dataclass(frozen=True)
class Entry:
    """`kind` is input, initializer, sparse initializer, node or output. A node goes by its first output."""

    kind: str
    name: str
    _source: Any = field(repr=False, compare=False)

    @property
    def proto(self) -> ValueInfoProto | TensorProto | SparseTensorProto | NodeProto:
        """A copy of the entry's protobuf, with its weights in it."""
        if isinstance(self._source, Node):
            return detached(self._source)
        copy = type(self._source)()
        copy.CopyFrom(self._source)
        if isinstance(copy, TensorProto):
            weights.inline(copy)
        return copy


def entries(scope: Scope) -> list[Entry]:
    body = scope.proto
    nodes = [Entry("node", node.id, node) for node in scope.nodes]
    if isinstance(body, FunctionProto):
        inputs = [Entry("input", name, ValueInfoProto(name=name)) for name in body.input]
        return [*inputs, *nodes, *(Entry("output", name, ValueInfoProto(name=name)) for name in body.output)]
    return [
        *(Entry("input", info.name, info) for info in body.input),
        *(Entry("initializer", tensor.name, tensor) for tensor in body.initializer),
        *(Entry("sparse initializer", tensor.values.name, tensor) for tensor in body.sparse_initializer),
        *nodes,
        *(Entry("output", info.name, info) for info in body.output),
    ]


def table(model: Model, scope: Scope, listed: list[Entry]) -> "pd.DataFrame":
    from onnxlab.views.tables import frame

    return frame((_row(model, scope, entry) for entry in listed), COLUMNS)


def _row(model: Model, scope: Scope, entry: Entry) -> dict[str, Any]:
    type_ = model.type_of(entry.name, scope)
    row = {
        "kind": entry.kind,
        "name": entry.name,
        "scope": scope.path,
        "shape": model.shape_of(entry.name, scope),
    }
    if type_ is not None:
        row["dtype"] = types.type_name(type_)
    if isinstance(node := entry._source, Node):
        row |= {"op": node.label, "inputs": node.inputs, "outputs": node.outputs}
    return row
