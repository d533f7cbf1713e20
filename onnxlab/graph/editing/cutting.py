"""The one cutter: the part of a model's main graph that lies between some tensors and others."""

import dataclasses
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto, SparseTensorProto, TypeProto, ValueInfoProto, helper

from onnxlab.errors import ModelError, OptionError
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.model import Model
from onnxlab.graph.names import FreshNames, find_tensor
from onnxlab.graph.scope import Node


class Part(NamedTuple):
    """Some nodes in the file's order, and the tensors that they read but do not make."""

    nodes: list[Node]
    needs: list[str]


def upstream(model: Model, names: Iterable[str], stops: Container[str]) -> Part:
    """The nodes that compute `names` from `stops`. A name that is itself a stop is still computed."""
    producers = model.main.producers
    names = list(names)
    pending = list(dict.fromkeys(producers[name] for name in names if name in producers))
    nodes, needs = set(pending), dict.fromkeys(name for name in names if name not in producers)
    while pending:
        for name in pending.pop().reads:
            if name in stops or name not in producers:
                needs[name] = None
            elif producers[name] not in nodes:
                nodes.add(producers[name])
                pending.append(producers[name])
    return Part(sorted(nodes, key=lambda node: node.index), list(needs))


def cut(model: Model, outputs: Sequence[str], fed: Mapping[str, TypeProto]) -> ModelProto:
    """The part that computes `outputs`, in that order. The tensors in `fed` become inputs of those types.

    When a tensor is both, its consumers get the input, and the output is what its own node makes. The time
    that this takes grows with the part, not with the model.
    """
    main, source = model.main, model.proto
    part = upstream(model, outputs, fed)
    proto = ModelProto(
        ir_version=source.ir_version, opset_import=source.opset_import, functions=source.functions
    )
    graph, fresh = proto.graph, FreshNames()
    graph.name = source.graph.name or "graph"
    renamed = {}
    for name in part.needs:
        if name in fed:
            graph.input.add(name=name, type=fed[name])
            renamed[name] = fresh(model, name) if name in main.producers else name
            continue
        if name in main.inputs:
            graph.input.add(name=name, type=main.declared.get(name))
        if isinstance(weight := main.initializers.get(name), SparseTensorProto):
            graph.sparse_initializer.append(weight)
        elif weight is not None:
            graph.initializer.append(weight)
    for node in part.nodes:
        graph.node.append(node.proto)
        if not renamed.keys().isdisjoint(node.outputs):
            graph.node[-1].output[:] = [renamed.get(name, name) for name in node.proto.output]
    graph.output.extend(ValueInfoProto(name=renamed.get(name, name)) for name in outputs)
    return proto


def extract(model: Model, inputs: list[str], outputs: list[str]) -> Model:
    """A cut as a model of its own, with exactly these inputs and outputs and the original's metadata."""
    if not outputs:
        raise OptionError("There is nothing to extract. Name at least one output.")
    fed, given = ({name: _type_of(model, name) for name in names} for names in (inputs, outputs))
    computed = [name for name in given if name not in fed]
    for name in upstream(model, computed, fed).needs:
        if name not in fed and name not in model.main.initializers:
            raise OptionError(f"The outputs also need {name!r}. Add it to the inputs.")
    part = cut(model, computed, fed).graph
    proto = model.copy_proto()
    proto.ClearField("training_info")
    graph = proto.graph
    inner = {name for node in part.node for name in node.output} | {each.name for each in part.initializer}
    proto_steps.forget(graph, model.main.defined - inner)
    proto_steps.assign(graph.value_info, (info for info in graph.value_info if info.name not in given))
    for field in ("node", "initializer", "sparse_initializer"):
        proto_steps.assign(getattr(graph, field), getattr(part, field))
    defaults = [info for info in part.input if info.name not in fed]
    proto_steps.assign(graph.input, [*(helper.make_value_info(*each) for each in fed.items()), *defaults])
    proto_steps.assign(graph.output, (helper.make_value_info(*each) for each in given.items()))
    return Model(model.derive(proto).sorted_proto(), dataclasses.replace(model.origin, shell=None))


def _type_of(model: Model, name: str) -> TypeProto:
    if (type_ := model.type_of(name, find_tensor(model, name, ""))) is None:
        raise ModelError(
            f"The type of {name!r} cannot be inferred. Cut at another tensor, or declare its type."
        )
    return type_
