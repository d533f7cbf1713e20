"""The edits that `Graph` offers. Each takes a model and returns a new one."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from onnxlab.errors import ModelError, OptionError
from onnxlab.graph import walk
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.editing.splice import Splice, splice
from onnxlab.graph.entries import Entry
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import constants, schemas, types
from onnxlab.graph.scope import Node, Scope


def replace(
    model: Model,
    scope: Scope,
    old: list[Node],
    new: list[NodeProto | TensorProto | ValueInfoProto],
    opsets: Mapping[str, int],
    sources: Collection[Entry] = (),
) -> Model:
    """Take out the nodes `old` and the inputs and initializers `sources`, and put `new` in."""
    if stray := [node.id for node in old if node.scope is not scope]:
        raise OptionError(f"The nodes are in several scopes. Replace {stray[0]!r} in a call of its own.")
    if wrong := [item for item in new if not isinstance(item, NodeProto | TensorProto | ValueInfoProto)]:
        raise OptionError(
            f"Only NodeProtos and TensorProtos can be put in, and ValueInfoProtos as inputs, "
            f"not {type(wrong[0]).__name__}."
        )
    proto = model.copy_proto()
    bodies = proto_steps.bodies(model, proto)
    body, nodes = bodies[scope], [item for item in new if isinstance(item, NodeProto)]
    removed = {node.index for node in old}
    made = {name for node in nodes for name in node.output}
    proto_steps.forget(body, {name for node in old for name in node.outputs} - made)
    inputs = [item for item in new if isinstance(item, ValueInfoProto)]
    if sources or inputs:
        _replace_sources(proto, body, sources, inputs)
    kept = [node for index, node in enumerate(body.node) if index not in removed]
    place = min(removed, default=len(kept))
    stored = proto_steps.store(proto, body, (item for item in new if isinstance(item, TensorProto)))
    proto_steps.assign(body.node, [*kept[:place], *stored, *nodes, *kept[place:]])
    proto_steps.import_opsets(proto, opsets)
    if isinstance(top := bodies[scope.top], FunctionProto):
        proto_steps.import_opsets(top, opsets)
    return proto_steps.settle(model, proto, made.union(entry.name for entry in sources))


def _replace_sources(
    proto: ModelProto, body: walk.Body, old: Collection[Entry], inputs: list[ValueInfoProto]
) -> None:
    """New inputs take the place of the first that goes, since callers may feed them by position."""
    if not isinstance(body, GraphProto):
        raise OptionError("A function's inputs cannot be replaced. Add a new function instead.")
    weights = {entry.name for entry in old if entry.kind != "input"}
    unlisted = {entry.name for entry in old if entry.kind == "input"}
    if proto.ir_version < 4:  # A weight's place among the inputs is only a formality, and goes with it.
        unlisted |= weights
    place = next((n for n, info in enumerate(body.input) if info.name in unlisted), len(body.input))
    kept = [info for info in body.input if info.name not in unlisted]
    proto_steps.assign(body.input, [*kept[:place], *inputs, *kept[place:]])
    proto_steps.assign(body.initializer, (t for t in body.initializer if t.name not in weights))
    proto_steps.assign(
        body.sparse_initializer, (t for t in body.sparse_initializer if t.values.name not in weights)
    )
    proto_steps.assign(body.value_info, (info for info in body.value_info if info.name not in weights))


def set_value(model: Model, name: str, scope: Scope, value: Any) -> Model:
    """Stored values stay where they are stored. A computed one becomes a Constant node."""
    if name not in scope.weights and not constants.is_constant(model, name, scope):
        raise ModelError(f"{name!r} is not constant, so it has no value to set.")
    tensor = as_tensor(model, name, scope, value)
    if old := scope.producers.get(name):
        if name in scope.weights:
            return replace(
                model, scope, [old], [helper.make_node("Constant", [], [name], old.name, value=tensor)], {}
            )
        node = helper.make_node("Constant", [], [name], value=tensor)
        return splice(model, [Splice(scope, [node])], FreshNames())
    proto = model.copy_proto()
    body = proto_steps.bodies(model, proto)[scope]
    assert isinstance(body, GraphProto)  # functions have no initializers
    proto_steps.assign(body.sparse_initializer, (t for t in body.sparse_initializer if t.values.name != name))
    slot = next((t for t in body.initializer if t.name == name), None) or body.initializer.add()
    slot.CopyFrom(tensor)
    for info in body.input:
        if info.name == name and proto.ir_version < 4:  # There, the input only repeats the weight's type.
            info.type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    return proto_steps.settle(model, proto, [name])


def as_tensor(model: Model, name: str, scope: Scope, value: Any) -> TensorProto:
    """A new value for a tensor. It keeps its type, since its consumers depend on that."""
    element_type = types.element_type(model.type_of(name, scope))
    try:
        given = np.asarray(value)
        return numpy_helper.from_array(types.converted(given, element_type) if element_type else given, name)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise OptionError(
            f"The value does not fit {name!r}, of type {types.dtype_name(element_type)}: {error}."
        ) from error


def remove_unused(model: Model) -> Model:
    draft = model.derive(model.copy_proto())
    proto_steps.prune(draft)
    return model.derive(draft.proto)


def sort(model: Model) -> Model:
    if blocked := [node.id for scope in model.scopes for node in scope.cyclic]:
        raise ModelError(f"The nodes have no order: a cycle blocks {blocked[0]!r}. Break it first.")
    return model.derive(model.sorted_proto())


def add_function(model: Model, function: FunctionProto) -> Model:
    if not isinstance(function, FunctionProto):
        raise OptionError(f"Pass a FunctionProto, not {type(function).__name__}.")
    domain = schemas.domain(function.domain)
    if (domain, function.name, function.overload) in model.functions:
        raise ModelError(
            f"The model has a function {function.domain}.{function.name} already. Rename the new one."
        )
    if model.origin.shell is not None:
        raise ModelError("Only a model holds functions. Make the Graph from a ModelProto.")
    proto = model.copy_proto()
    proto_steps.raise_ir_version(proto, 10 if function.overload else 8)
    proto.functions.append(function)
    needed = {schemas.domain(entry.domain): entry.version for entry in function.opset_import}
    proto_steps.import_opsets(
        proto, {d: v for d, v in ({domain: 1} | needed).items() if d not in model.opsets}
    )
    return proto_steps.settle(model, proto, [])
