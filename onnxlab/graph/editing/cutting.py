"""Runnable parts of a model's main graph, for looking at the tensors inside it."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy

from onnx import ModelProto, ValueInfoProto, helper

from onnxlab.errors import ModelError, OptionError
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames, find_tensor
from onnxlab.graph.scope import Node


def upstream(model: Model, names: Iterable[str], stops: Collection[str]) -> tuple[list[Node], list[str]]:
    """The nodes that compute `names` from `stops`, and the tensors that they need from outside.

    A name that is itself a stop is still computed.
    """
    producers = model.main.producers
    names = list(names)
    pending = [producers[name] for name in names if name in producers]
    nodes, needs = set(pending), dict.fromkeys(name for name in names if name not in producers)
    while pending:
        for name in pending.pop().reads:
            if name in stops or name not in producers:
                needs[name] = None
            elif producers[name] not in nodes:
                nodes.add(producers[name])
                pending.append(producers[name])
    return sorted(nodes, key=lambda node: node.index), list(needs)


def cut(model: Model, outputs: Sequence[str], fed: Mapping[str, int]) -> ModelProto:
    """The part that computes `outputs`, in that order. Tensors in `fed` become inputs of that element type.

    When a tensor is both, its consumers read the input, and the output is what its own node makes.
    """
    main, source = model.main, model.proto
    nodes, needs = upstream(model, outputs, fed)
    proto = ModelProto(
        ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions
    )
    graph, taken, needed = proto.graph, set(main.defined), set(needs)
    graph.name = source.graph.name or "graph"
    made = {name: name for node in nodes for name in node.outputs}
    made |= {name: fresh(name, taken) for name in made if name in fed and name in needed}
    for node in nodes:
        graph.node.append(node.proto)
        graph.node[-1].output[:] = [made[name] for name in node.outputs]
    graph.input.extend(helper.make_tensor_value_info(name, fed[name], None) for name in needs if name in fed)
    needed -= fed.keys()
    graph.input.extend(value for value in source.graph.input if value.name in needed)
    graph.initializer.extend(tensor for tensor in source.graph.initializer if tensor.name in needed)
    graph.sparse_initializer.extend(t for t in source.graph.sparse_initializer if t.values.name in needed)
    graph.output.extend(ValueInfoProto(name=made.get(name, name)) for name in outputs)
    return proto


def with_shapes_only(proto: ModelProto) -> ModelProto:
    """Make a cut return each output's shape in its place."""
    graph = proto.graph
    taken = {name for node in graph.node for name in node.output} | {value.name for value in graph.input}
    for value in graph.output:
        shape = fresh(value.name, taken)
        graph.node.append(helper.make_node("Shape", [value.name], [shape]))
        value.name = shape
    if not any(opset.domain in ("", "ai.onnx") for opset in proto.opset_import):
        proto.opset_import.add(domain="", version=13)
    return proto


def fresh(name: str, taken: set[str]) -> str:
    """A name like `name` that is not taken, and now is."""
    while (name := f"{name}'") in taken:
        pass
    taken.add(name)
    return name


def extract(model: Model, inputs: list[str], outputs: list[str]) -> Model:
    if not outputs:
        raise OptionError("There is nothing to extract. Name at least one output.")
    fed, given = ({name: _typed(model, name) for name in names} for names in (inputs, outputs))
    proto, fresh = model.copy_proto(), FreshNames()
    graph = proto.graph
    for name in fed:
        if node := model.main.producers.get(name):
            graph.node[node.index].output[node.outputs.index(name)] = fresh(model, name)
    proto_steps.forget(graph, fed)
    proto_steps.assign(graph.value_info, (info for info in graph.value_info if info.name not in given))
    others = list(graph.input)
    proto_steps.assign(graph.input, fed.values())
    proto_steps.assign(graph.output, given.values())
    proto.ClearField("training_info")
    proto_steps.prune(model.derive(proto))
    part = model.derive(proto).main
    if part.captures:
        raise OptionError(f"The outputs also need {part.captures[0]!r}. Add it to the inputs.")
    graph.input.extend(info for info in others if info.name in part.initializers)
    return Model(deepcopy(proto), dataclasses.replace(model.origin, shell=None))


def _typed(model: Model, name: str) -> ValueInfoProto:
    if (type_ := model.type_of(name, find_tensor(model, name, ""))) is None:
        raise ModelError(
            f"The type of {name!r} cannot be inferred. Cut at another tensor, or declare its type."
        )
    return helper.make_value_info(name, type_)
