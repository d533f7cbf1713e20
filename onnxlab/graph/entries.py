"""A graph as a list: its inputs, weights, nodes and outputs, in the file's order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from onnx import FunctionProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto

from onnxlab.graph.model import Model
from onnxlab.graph.names import detached
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node, Scope
from onnxlab.graph.storage import weights

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {"kind": "string", "name": "string", "op": "string", "inputs": "object", "outputs": "object"}
COLUMNS |= {"dtype": "string", "shape": "object", "scope": "string"}


@dataclass(frozen=True)
class Entry:
    """One item of a `Graph`. A node's `name` is its first output, since node names are optional.

    `kind` is input, initializer, sparse initializer, node or output.
    """

    kind: str
    name: str
    _source: Any = field(repr=False, compare=False)
    _model: Model = field(repr=False, compare=False)  # It also keeps the weights' temporary file alive.
    _scope: Scope = field(repr=False, compare=False)

    @property
    def op_type(self) -> str:
        """A node's operator, such as Conv; empty for any other entry."""
        return self._source.op if self.kind == "node" else ""

    @property
    def inputs(self) -> list[str]:
        """The tensors that the entry reads: a node's inputs, or the tensor that an output returns."""
        if self.kind == "node":
            return list(self._source.proto.input)
        return [self.name] if self.kind == "output" else []

    @property
    def outputs(self) -> list[str]:
        """The tensors that the entry defines: a node's outputs, or an input or initializer itself."""
        if self.kind == "node":
            return list(self._source.proto.output)
        return [] if self.kind == "output" else [self.name]

    @property
    def is_constant(self) -> bool:
        """Whether its tensor is the same in every run, as `Graph.is_constant` tells."""
        return constants.is_constant(self._model, self.name, self._scope)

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


def entries(model: Model, scope: Scope) -> list[Entry]:
    return [Entry(kind, name, source, model, scope) for kind, name, source in _contents(scope)]


def _contents(scope: Scope) -> Iterator[tuple[str, str, Any]]:
    body = scope.proto
    if isinstance(body, FunctionProto):
        inputs, outputs = (
            [ValueInfoProto(name=name) for name in names] for names in (body.input, body.output)
        )
    else:
        inputs, outputs = list(body.input), list(body.output)
    yield from (("input", info.name, info) for info in inputs)
    if not isinstance(body, FunctionProto):
        yield from (("initializer", tensor.name, tensor) for tensor in body.initializer)
        yield from (("sparse initializer", tensor.values.name, tensor) for tensor in body.sparse_initializer)
    yield from (("node", node.id, node) for node in scope.nodes)
    yield from (("output", info.name, info) for info in outputs)


def table(model: Model, scope: Scope) -> "pd.DataFrame":
    """A row for each entry."""
    from onnxlab.views.tables import frame

    return frame((_row(model, scope, *content) for content in _contents(scope)), COLUMNS)


def _row(model: Model, scope: Scope, kind: str, name: str, source: Any) -> dict[str, Any]:
    row = {"kind": kind, "name": name, "scope": scope.path, "shape": model.shape_of(name, scope)}
    if (type_ := model.type_of(name, scope)) is not None:
        row["dtype"] = types.type_name(type_)
    if isinstance(source, Node):
        row |= {"op": source.label, "inputs": source.inputs, "outputs": source.outputs}
    return row
