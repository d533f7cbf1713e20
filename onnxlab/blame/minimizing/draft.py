"""A repro while it shrinks: graphs without the user's names, and their arrays apart from them."""

import itertools
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ModelProto, TypeProto, helper, inliner, numpy_helper

from onnxlab.blame.engines.specimen import Specimen
from onnxlab.errors import OptionError
from onnxlab.graph import Model, as_model, walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import rename
from onnxlab.graph.ops import types
from onnxlab.graph.storage import weights
from onnxlab.runners import Run, Runtime, foreign_types


@dataclass(frozen=True)
class Draft:
    """`graphs` has one model that both sides run, or A's and B's. Equal weights of the two have one name."""

    graphs: tuple[ModelProto, ...]
    arrays: Mapping[str, np.ndarray]  # the feed and the weights
    runtimes: tuple[Runtime, Runtime]

    @classmethod
    def of(cls, specimen: Specimen) -> "Draft":
        feed, graph = specimen.a.feed, specimen.a.model.proto.graph
        if not all(isinstance(value, np.ndarray) for value in feed.values()):
            raise OptionError("The faulty nodes read a sequence or a map, and a repro holds only tensors.")
        inputs = {value.name: f"x{number}" for number, value in enumerate(graph.input)}
        stored: dict[int, tuple[str, np.ndarray]] = {}
        models = dict.fromkeys((specimen.a.model, specimen.b.model))
        graphs = tuple(_anonymous(_for_numpy(model), inputs, stored) for model in models)
        arrays = {new: foreign_types.to_runtime(feed[name]) for name, new in inputs.items()} | dict(
            stored.values()
        )
        return cls(graphs, arrays, (specimen.a.runtime, specimen.b.runtime))

    @property
    def inputs(self) -> list[str]:
        return [value.name for value in self.graphs[0].graph.input]

    def reads(self, side: int) -> set[str]:
        """The tensors that one of the graphs reads, in any of its bodies."""
        bodies = [body for body in walk.bodies(self.graphs[side]) if isinstance(body, GraphProto)]
        returned = {value.name for body in bodies for value in body.output}
        return returned.union(name for body in bodies for node in body.node for name in node.input)

    def whole(self, side: int) -> ModelProto:
        """One of the graphs with its weights, and with inputs of the feed's sizes."""
        proto, read, inputs = deepcopy(self.graphs[side]), self.reads(side), self.inputs
        for value in proto.graph.input:
            for dim, size in zip(
                value.type.tensor_type.shape.dim, self.arrays[value.name].shape, strict=False
            ):
                if dim.dim_param:
                    dim.dim_param = f"size_{size}"
                else:
                    dim.dim_value = size
        proto.graph.initializer.extend(
            numpy_helper.from_array(array, name)
            for name, array in self.arrays.items()
            if name in read and name not in inputs
        )
        return proto

    def specimen(self) -> Specimen:
        models = [as_model(self.whole(side)) for side in range(len(self.graphs))]
        feed = {name: self.arrays[name] for name in self.inputs}
        return Specimen(
            Run(models[0], self.runtimes[0], feed, {}), Run(models[-1], self.runtimes[1], feed, {})
        )


def _for_numpy(model: Model) -> Model:
    """The model with Casts at each end whose type NumPy lacks, and so a plain script too."""
    given = [types.element_type(model.type_of(name)) for name in model.main.outputs]
    taken = [types.element_type(model.type_of(name)) for name in model.main.inputs]
    if foreign_types.ELEMENT_TYPES.isdisjoint([*given, *taken]):
        return model
    dtypes = [helper.tensor_dtype_to_np_dtype(each) if each else None for each in given]
    return as_model(foreign_types.with_casts(model.to_proto().SerializeToString(), dtypes))


def _anonymous(
    model: Model, inputs: Mapping[str, str], stored: dict[int, tuple[str, np.ndarray]]
) -> ModelProto:
    """The model without any text of its author's. Its weights go into `stored`, by their digests."""
    source = model.to_proto()
    interface = {name: f"y{number}" for number, name in enumerate(model.main.outputs)} | dict(inputs)
    source = inliner.inline_local_functions(source) if source.functions else source
    domains = {node.domain for body in walk.bodies(source) for node in body.node} | {"", "ai.onnx"}
    opsets = [each for each in source.opset_import if each.domain in domains]
    proto = ModelProto(ir_version=max(source.ir_version, 4), opset_import=opsets, graph=source.graph)
    # Names that no model has, so that renaming in steps cannot make two tensors one.
    apart = (f"\0{number}" for number in itertools.count())
    final: dict[str, str] = {}
    for scope in reversed(model.derive(proto).scopes):
        graph, is_main = scope.proto, scope.owner is None
        assert isinstance(graph, GraphProto)
        ordered = [*scope.inputs, *scope.initializers, *scope.producers]
        names = {name: next(apart) for name in ordered}
        for name, weight in scope.weights.items():
            if name not in scope.returned and name not in scope.inputs:
                entry = f"w{len(stored)}", weights.to_array(weight)
                final[names[name]] = stored.setdefault(weights.digest(weight), entry)[0]
        hoisted = {name for name in names if names[name] in final}
        final |= {names[name]: new for name, new in interface.items() if is_main and name in names}
        proto_steps.assign(graph.node, (node for node in graph.node if hoisted.isdisjoint(node.output)))
        proto_steps.assign(
            graph.initializer, (each for each in graph.initializer if each.name not in hoisted)
        )
        rename(graph, names)
        _strip(graph, is_main)
    inner = dict.fromkeys(name for name in _defined(proto) if name not in final)
    rename(proto.graph, final | {name: f"t{number}" for number, name in enumerate(inner)})
    return proto


def _defined(proto: ModelProto) -> Iterator[str]:
    for body in walk.bodies(proto):
        assert isinstance(body, GraphProto)
        yield from (value.name for value in body.input)
        yield from (tensor.name for tensor in body.initializer)
        yield from (name for node in body.node for name in node.output if name)


def _strip(graph: GraphProto, is_main: bool) -> None:
    graph.name = "repro" if is_main else "body"
    for field in (
        "doc_string",
        "metadata_props",
        "value_info",
        "quantization_annotation",
        "sparse_initializer",
    ):
        graph.ClearField(field)
    for node in graph.node:
        for field in ("name", "doc_string", "metadata_props", "device_configurations"):
            node.ClearField(field)
        for attribute in node.attribute:
            attribute.ClearField("doc_string")
            if attribute.HasField("t"):
                attribute.t.CopyFrom(numpy_helper.from_array(weights.to_array(attribute.t)))
    for value in (*graph.input, *graph.output):
        value.CopyFrom(
            helper.make_value_info(value.name, _without_names(value.type, "open" if is_main else None))
        )
    for value in graph.output if is_main else ():
        value.ClearField("type")  # It changes as the sizes shrink.


def _without_names(declared: TypeProto, open_size: str | None = None) -> TypeProto:
    if declared.HasField("sequence_type"):
        return helper.make_sequence_type_proto(_without_names(declared.sequence_type.elem_type))
    if declared.HasField("optional_type"):
        return helper.make_optional_type_proto(_without_names(declared.optional_type.elem_type))
    if not declared.HasField("tensor_type"):
        return declared
    tensor = declared.tensor_type
    shape = [dim.dim_value if dim.HasField("dim_value") else open_size for dim in tensor.shape.dim]
    return helper.make_tensor_type_proto(tensor.elem_type, shape if tensor.HasField("shape") else None)
