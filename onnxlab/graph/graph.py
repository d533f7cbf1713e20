"""`Graph`: a model to look into, edit and save."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from onnxlab.graph import entries, picture
from onnxlab.graph.editing import cutting, edits, folding
from onnxlab.graph.editing.editor import Editor, Target
from onnxlab.graph.editing.upgrade import upgrade
from onnxlab.graph.entries import Entry
from onnxlab.graph.model import Model
from onnxlab.graph.names import NodeLike, detached, find_named, find_nodes, find_scope, find_tensor, listed
from onnxlab.graph.ops import constants, types
from onnxlab.graph.scope import Node
from onnxlab.graph.storage import weights
from onnxlab.graph.storage.load import load
from onnxlab.graph.storage.save import save
from onnxlab.wording import count

if TYPE_CHECKING:
    import networkx as nx
    import pandas as pd

# A path, bytes, a ModelProto, a Graph, an onnx_ir.Model, or an object with `.model_proto`.
ModelLike = str | os.PathLike[str] | bytes | ModelProto | Any
Part = NodeProto | TensorProto | ValueInfoProto | Entry


def as_model(source: ModelLike) -> Model:
    """The model as it is now. Later edits to a `Graph` do not reach it."""
    if isinstance(source, Graph):
        return source.__model__()
    return source if isinstance(source, Model) else load(source)


class Graph:
    """An indexed, editable model. Large weights stay on disk, and the argument is never changed.

    A node is given as a `NodeProto`, by its name, or by an output's name. Names are looked up in the main
    graph, then in subgraphs and functions, unless a method's `scope` says where, as in "y/then_branch". An
    unknown name raises `OptionError`. Protobufs and arrays come out as copies. An edit that would break the
    model raises `ModelError` and changes nothing.

    Args:
        model: A path, bytes, a `ModelProto`, `GraphProto` or `FunctionProto`, another `Graph`, an
            `onnx_ir.Model`, or what `torch.onnx.export` returns.

    Raises:
        ModelError: The model cannot be read.

    Example:
        >>> graph = Graph("model.onnx")
        >>> relu = graph.node("/act/Relu")
        >>> graph.replace(relu, helper.make_node("Tanh", relu.input, relu.output))
        >>> graph.save("edited.onnx")
    """

    def __init__(self, model: ModelLike | GraphProto | FunctionProto) -> None:
        self._editor = Editor(as_model(model))

    def __model__(self) -> Model:
        """How `as_model` gets the immutable model, which is no part of the public interface."""
        return self._editor.model

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self._editor.model,)

    def __len__(self) -> int:
        return len(self._editor.places)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._editor.entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        return self._editor.entries[index]

    @property
    def inputs(self) -> list[str]:
        """The names of the inputs that a caller must feed."""
        return list(self._editor.knowing().fed_inputs)

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs."""
        return list(self._editor.knowing().main.outputs)

    @property
    def nodes(self) -> list[NodeProto]:
        """The main graph's nodes."""
        return [detached(node) for node in self._editor.model.main.nodes]

    @property
    def opsets(self) -> dict[str, int]:
        """Versions by domain; the default domain is `""`."""
        return dict(self._editor.knowing().opsets)

    @property
    def op_counts(self) -> Counter[str]:
        """How often each operator occurs, in all scopes: `Conv`, or `com.microsoft.Gelu` with a domain."""
        return Counter(node.label for scope in self._editor.model.scopes for node in scope.nodes)

    def node(self, name: str, *, scope: str | None = None) -> NodeProto:
        """The node called `name`, or else the one with that output. Raises `OptionError` if there is none.

        Example:
            >>> graph.node("/conv1/Conv").input
        """
        return detached(find_named(self._editor.knowing(name), name, scope))

    def attributes(self, node: NodeLike, *, scope: str | None = None) -> dict[str, Any]:
        """The attributes of `node` as Python values, with the schema's defaults applied.

        Example:
            >>> graph.attributes("/conv1/Conv")["group"]
            1
        """
        found = find_nodes(self._editor.knowing(node), node, scope)[0]
        return deepcopy(Node(detached(found), found.scope, found.index).attributes)

    def producer(self, name: str, *, scope: str | None = None) -> NodeProto | None:
        """The node that makes the tensor `name`; None for an input or an initializer.

        Example:
            >>> graph.producer("logits").op_type
            'Gemm'
        """
        return self._editor.producer(name, scope)

    def consumers(self, name: str, *, scope: str | None = None) -> list[NodeProto]:
        """The nodes that read the tensor `name`. An If or a Loop counts when one of its bodies does.

        Example:
            >>> [node.op_type for node in graph.consumers("images")]
            ['Conv']
        """
        return self._editor.consumers(name, scope)

    def shape(self, name: str, *, scope: str | None = None) -> types.Shape | None:
        """The declared or inferred shape of the tensor `name`; None if even its rank is unknown.

        Example:
            >>> graph.shape("images")  # None stands for a dynamic size without a name
            ('batch', 3, None, None)
        """
        model = self._editor.knowing_type(name)
        return model.shape_of(name, find_tensor(model, name, scope))

    def dtype(self, name: str, *, scope: str | None = None) -> str | None:
        """The type of the tensor `name`, which equals the NumPy dtype; None if it is unknown.

        Example:
            >>> graph.dtype("images")
            'float32'
        """
        model = self._editor.knowing_type(name)
        type_ = model.type_of(name, find_tensor(model, name, scope))
        return None if type_ is None else types.type_name(type_)

    def is_constant(self, name: str, *, scope: str | None = None) -> bool:
        """Whether the tensor `name` is stored or computed only from stored ones, and cannot be overridden.

        Example:
            >>> graph.is_constant("conv1.weight")
            True
        """
        model = self._editor.knowing_constants(name)
        return constants.is_constant(model, name, find_tensor(model, name, scope))

    def value(self, name: str, *, scope: str | None = None) -> Any:
        """The constant `name` as an array, or the default of an input that has one.

        Raises:
            ModelError: It is not constant, or computing it takes more than 10 s or 1 GiB.

        Example:
            >>> graph.value("conv1.weight").shape
            (64, 3, 7, 7)
        """
        model = self._editor.knowing_value(name)
        home = find_tensor(model, name, scope)
        if name in home.initializers:
            return weights.to_array(home.initializers[name]).copy()
        return deepcopy(constants.value(model, name, home))

    def set_value(self, name: str, value: Any, *, scope: str | None = None) -> None:
        """Give the constant `name` a new `value`, which is converted to its type.

        Raises:
            OptionError: The value does not fit the type. Floats are rounded; all else must be exact.
            ModelError: The tensor is not constant, or its consumers cannot take the new shape.

        Example:
            >>> graph.set_value("fc.bias", graph.value("fc.bias") + 1)
        """
        self._editor.set_value(name, value, scope)

    def fresh_name(self, hint: str = "t") -> str:
        """A name like `hint` for a tensor or a node, which no scope uses and was not handed out before.

        Example:
            >>> graph.fresh_name("relu"), graph.fresh_name("relu")
            ('relu', 'relu_1')
        """
        return self._editor.fresh_name(hint)

    def replace(
        self,
        old: Target | Iterable[Target],
        new: Part | Iterable[Part],
        *,
        opsets: Mapping[str, int] | None = None,
        scope: str | None = None,
    ) -> None:
        """Take some parts out, and put others in. Either list may be empty.

        Args:
            old: Nodes, inputs and initializers: each as a protobuf, a name, an entry or an entry's index.
            new: `NodeProto`s, `TensorProto`s for initializers, `ValueInfoProto`s for inputs, or entries.
            opsets: The versions of domains that the new nodes need and the model lacks.
            scope: The subgraph or function that the parts are in.

        Raises:
            OptionError: A part is unknown or an output, or the parts lie in several scopes.
            ModelError: The result would have a dangling input, a duplicate name or a cycle, or be invalid.

        Example:
            >>> graph.replace("mask", numpy_helper.from_array(np.ones((1, 8), np.int64), "mask"))
        """
        self._editor.replace(listed(old), listed(new), opsets or {}, scope)

    def remove_unused(self) -> None:
        """Remove the nodes and initializers that no output needs, in all scopes."""
        self._editor.edit(edits.remove_unused)

    def fold_constants(self) -> None:
        """Store what is computed only from constants, and remove the nodes that computed it.

        A result that would make the file larger, such as an expanded scalar or a dequantized weight, stays
        computed. So does one that fails or takes more than 10 s, with a warning.

        Example:
            >>> graph.fold_constants()
        """
        self._editor.edit(folding.fold)

    def sort(self) -> None:
        """Put producers before their consumers, and otherwise keep the order. A cycle raises `ModelError`."""
        self._editor.edit(edits.sort)

    def upgrade_opset(self, version: int) -> None:
        """Move to the opset `version` of the default domain. Functions whose operators change are inlined.

        Raises:
            OptionError: The version is earlier than the model's, or later than onnx knows.
            ModelError: An operator cannot be upgraded so that it computes the same. The message names it.

        Example:
            >>> graph.upgrade_opset(20)
        """
        self._editor.edit(upgrade, version)

    def add_function(self, function: FunctionProto) -> None:
        """Add a local `function` and the opsets that it needs. Raises `ModelError` if its name is taken.

        Example:
            >>> graph.add_function(onnx.parser.parse_function(text))
        """
        self._editor.edit(edits.add_function, function)

    def extract(self, inputs: str | Iterable[str], outputs: str | Iterable[str]) -> "Graph":
        """A new, runnable model that computes the tensors `outputs` from the tensors `inputs`.

        Raises:
            OptionError: The outputs also need an input that is not among `inputs`.
            ModelError: The type of one of the tensors cannot be inferred.

        Example:
            >>> graph.extract("images", "/layer1/Relu_output_0").save("stem.onnx")
        """
        return Graph(cutting.extract(self._editor.model, listed(inputs), listed(outputs)))

    def to_frame(self, *, scope: str = "") -> "pd.DataFrame":
        """A row for each entry of `scope`: kind, name, op, inputs, outputs, dtype, shape and scope.

        Example:
            >>> graph.to_frame().query("op == 'Conv'")
        """
        model = self._editor.model
        return entries.table(model, find_scope(model, scope))

    def to_networkx(
        self, nodes: NodeLike | Iterable[NodeLike] | None = None, *, scope: str | None = None
    ) -> "nx.DiGraph":
        """The whole graph, or some `nodes` with their neighbours.

        Example:
            >>> graph.to_networkx("/conv1/Conv").nodes
        """
        model = self._editor.model
        if nodes is None:
            return picture.whole(model, find_scope(model, scope or ""))
        return picture.neighbourhood(model, find_nodes(model, nodes, scope))

    def to_onnx(self) -> ModelProto | GraphProto | FunctionProto:
        """A new protobuf of the type that was given, with all weights in it."""
        model = self._editor.model
        proto, shell = model.to_proto(), model.origin.shell
        if not isinstance(shell, FunctionProto):
            return proto if shell is None else proto.graph
        function = deepcopy(shell)
        for field, source in (("node", proto.graph), ("value_info", proto.graph), ("opset_import", proto)):
            function.ClearField(field)
            getattr(function, field).extend(getattr(source, field))
        return function

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save at `path`, all or nothing, also over the source. Past 2 GB the weights go beside the file.

        Raises:
            ModelError: The path names a folder or another file that the model was made from, such as its
                external data; the file cannot be written; or a weight cannot be read.

        Example:
            >>> graph.save("edited.onnx")
        """
        target = save(self._editor.model, path)
        if self._editor.model.is_stale():  # It read from the file that is now replaced.
            self._editor.edit(_reload, target)

    def __repr__(self) -> str:
        return f"<Graph {self._editor.model.name!r}: {self._summary()}>"

    def _repr_html_(self) -> str:
        from onnxlab.views import tables
        from onnxlab.views.report import Section, Sentence, Table, as_html

        model = self._editor.model
        ends = [("input", name) for name in self.inputs] + [("output", name) for name in self.outputs]
        interface = tables.frame(
            [(kind, name, self.dtype(name), self.shape(name)) for kind, name in ends],
            {column: entries.COLUMNS[column] for column in ("kind", "name", "dtype", "shape")},
        )
        operators = tables.frame(self.op_counts.most_common(), {"op": "string", "count": "int64"})
        counts = Section("Operators", [Table(operators, 100)], folded=True)
        return as_html([Sentence(model.name, self._summary()), Table(interface), counts])

    def _summary(self) -> str:
        main = self._editor.model.main
        opsets = ", ".join(f"{domain!a} {v}" if domain else str(v) for domain, v in self.opsets.items())
        sizes = f"{count(len(main.nodes), 'node')}, {count(len(main.initializers), 'initializer')}"
        return f"{sizes}, opset {opsets or 'none'}"


def _reload(model: Model, path: Path) -> Model:
    saved = load(path)
    data_files = model.origin.data_files | saved.origin.data_files
    return Model(saved.proto, replace(model.origin, originals=saved.origin.originals, data_files=data_files))
