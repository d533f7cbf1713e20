"""`Graph`: a model to look into, edit and save."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnxlab.errors import ModelError
from onnxlab.graph import entries, picture
from onnxlab.graph.editing import cutting, edits
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.entries import Entry
from onnxlab.graph.model import Model
from onnxlab.graph.names import (
    FreshNames,
    NodeLike,
    detached,
    find_named,
    find_nodes,
    find_scope,
    find_tensor,
    listed,
)
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node
from onnxlab.graph.storage import weights
from onnxlab.graph.storage.load import load
from onnxlab.graph.storage.save import save

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

# A path, bytes, a ModelProto, a Graph, an onnx_ir.Model, or an object with `.model_proto`.
ModelLike = str | os.PathLike[str] | bytes | ModelProto | Any


def as_model(source: ModelLike) -> Model:
    """The model as it is now. Later edits to a `Graph` do not reach it."""
    if isinstance(source, Graph):
        return source._model
    return source if isinstance(source, Model) else load(source)


class Graph:
    """An indexed, editable model. Large weights stay on disk, and the argument is never changed.

    A node is given as a `NodeProto`, by its name, or by an output's name. Names are looked up in the main
    graph, then in subgraphs and functions, unless `scope` says where. Protobufs come out as copies. An edit
    that fails changes nothing.
    """

    def __init__(self, model: ModelLike | GraphProto | FunctionProto) -> None:
        self._model: Model = as_model(model)
        self._fresh = FreshNames()

    @cached_property
    def _entries(self) -> list[Entry]:
        return entries.entries(self._model.main)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        return self._entries[index]

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that a caller must feed."""
        return list(self._model.fed_inputs)

    @property
    def outputs(self) -> list[str]:
        return list(self._model.main.outputs)

    @property
    def nodes(self) -> list[NodeProto]:
        """The main graph's nodes."""
        return [detached(node) for node in self._model.main.nodes]

    @property
    def opsets(self) -> dict[str, int]:
        """Versions by domain; the default domain is `""`."""
        return dict(self._model.opsets)

    @property
    def op_counts(self) -> Counter[str]:
        """How often each operator occurs, in all scopes: `Conv`, or `com.microsoft.Gelu` with a domain."""
        return Counter(node.label for scope in self._model.scopes for node in scope.nodes)

    def node(self, name: str, *, scope: str | None = None) -> NodeProto:
        """The node of that name, or else the one with that output."""
        return detached(find_named(self._model, name, scope))

    def attributes(self, node: NodeLike, *, scope: str | None = None) -> dict[str, Any]:
        """A node's attributes as Python values, with the schema's defaults applied."""
        found = find_nodes(self._model, node, scope)[0]
        return deepcopy(Node(detached(found), found.scope, found.index).attributes)

    def producer(self, name: str, *, scope: str | None = None) -> NodeProto | None:
        """The node that makes a tensor; None for an input or an initializer."""
        node = find_tensor(self._model, name, scope).producers.get(name)
        return detached(node) if node else None

    def consumers(self, name: str, *, scope: str | None = None) -> list[NodeProto]:
        """The nodes that read a tensor. An If or a Loop counts when one of its bodies does."""
        return [detached(node) for node in find_tensor(self._model, name, scope).consumers.get(name, ())]

    def shape(self, name: str, *, scope: str | None = None) -> types.Shape | None:
        """Sizes, names of dynamic dimensions, and None for nameless ones. None if the rank is unknown."""
        return self._model.shape_of(name, find_tensor(self._model, name, scope))

    def dtype(self, name: str, *, scope: str | None = None) -> str | None:
        """The type's name, such as float32, which equals the NumPy dtype. None if it is unknown."""
        type_ = self._model.type_of(name, find_tensor(self._model, name, scope))
        return None if type_ is None else types.type_name(type_)

    def is_constant(self, name: str, *, scope: str | None = None) -> bool:
        """Whether a tensor is stored or computed only from stored ones, and no caller can override it."""
        return constants.is_constant(self._model, name, find_tensor(self._model, name, scope))

    def value(self, name: str, *, scope: str | None = None) -> Any:
        """A constant's value as an array, or the default of an input that has one."""
        home = find_tensor(self._model, name, scope)
        if name in home.initializers:
            return weights.to_array(home.initializers[name]).copy()
        return deepcopy(constants.value(self._model, name, home))

    def set_value(self, name: str, value: Any, *, scope: str | None = None) -> None:
        """Give a constant a new value, converted to its type."""
        self._edit(edits.set_value, name, find_tensor(self._model, name, scope), value)

    def fresh_name(self, hint: str = "t") -> str:
        """A name for a tensor or a node that no scope uses, and that was not handed out before."""
        return self._fresh(self._model, hint)

    def replace(
        self,
        old: NodeLike | Iterable[NodeLike],
        new: NodeProto | TensorProto | Iterable[NodeProto | TensorProto],
        *,
        opsets: Mapping[str, int] | None = None,
        scope: str | None = None,
    ) -> None:
        """Take the `old` nodes out, and put the `new` nodes and weights in. Either may be empty."""
        nodes = find_nodes(self._model, old, scope)
        home = nodes[0].scope if nodes else find_scope(self._model, scope or "")
        self._edit(edits.replace, home, nodes, listed(new), opsets or {})

    def remove_unused(self) -> None:
        """Remove the nodes and initializers that no output needs, in all scopes."""
        self._edit(edits.remove_unused)

    def sort(self) -> None:
        """Put producers before their consumers, and otherwise keep the order."""
        self._edit(edits.sort)

    def upgrade_opset(self, version: int) -> None:
        """Move to a later opset of the default domain. Functions whose operators change are inlined."""
        self._edit(upgrade, version)

    def add_function(self, function: FunctionProto) -> None:
        self._edit(edits.add_function, function)

    def extract(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> "Graph":
        """A new, runnable model that computes the tensors `outputs` from the tensors `inputs`."""
        return Graph(cutting.extract(self._model, listed(inputs), listed(outputs)))

    def _edit(self, change: Callable[..., Model], *arguments: Any) -> None:
        try:
            self._model = change(self._model, *arguments)
        except ModelError as error:
            raise ModelError(f"{str(error).rstrip('.')}. The graph was left as it was.") from error
        self.__dict__.pop("_entries", None)

    def to_frame(self, *, scope: str = "") -> "pd.DataFrame":
        """A row for each entry: kind, name, op, inputs, outputs, dtype, shape and scope."""
        body = find_scope(self._model, scope)
        return entries.table(self._model, body, entries.entries(body))

    def to_networkx(
        self, nodes: NodeLike | Iterable[NodeLike] | None = None, *, scope: str | None = None
    ) -> "nx.DiGraph":
        """The whole graph, or some nodes with their neighbours."""
        if nodes is None:
            return picture.whole(self._model, find_scope(self._model, scope or ""))
        return picture.neighbourhood(self._model, find_nodes(self._model, nodes, scope))

    def to_onnx(self) -> ModelProto | GraphProto | FunctionProto:
        """A new protobuf of the type that was given, with all weights in it."""
        proto, shell = self._model.to_proto(), self._model.origin.shell
        if not isinstance(shell, FunctionProto):
            return proto if shell is None else proto.graph
        function = deepcopy(shell)
        for field, source in (("node", proto.graph), ("value_info", proto.graph), ("opset_import", proto)):
            function.ClearField(field)
            getattr(function, field).extend(getattr(source, field))
        return function

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save as a model, all or nothing, also over the source. Past 2 GB the weights go beside it."""
        save(self._model, path)
        if self._model.is_stale():  # it read from the file that is now replaced
            self._edit(_reload, Path(path))

    def __repr__(self) -> str:
        return f"<Graph {self._model.name!r}: {self._summary()}>"

    def _repr_html_(self) -> str:
        from onnxlab.views import html, tables

        model = self._model
        ends = [entry for entry in self if entry.kind == "output" or entry.name in model.fed_inputs]
        interface = entries.table(model, model.main, ends)[["kind", "name", "dtype", "shape"]]
        counts = self.op_counts.most_common()
        operators = tables.frame(counts, {"op": "string", "count": "int64"})
        return html.join(
            html.verdict(model.name, self._summary(), "neutral"),
            html.table(interface),
            html.section("Operators", html.table(operators, 100), open=False),
        )

    def _summary(self) -> str:
        main = self._model.main
        opsets = ", ".join(f"{domain!a} {v}" if domain else str(v) for domain, v in self.opsets.items())
        return f"{len(main.nodes):,} nodes, {len(main.initializers):,} initializers, opset {opsets or 'none'}"


def _reload(model: Model, path: Path) -> Model:
    saved = load(path)
    return Model(saved.proto, replace(model.origin, originals=saved.origin.originals))
