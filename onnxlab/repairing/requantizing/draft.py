"""A copy of B that is being rewired."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnxlab.graph import Model, Node
from onnxlab.graph.editing import proto_steps
from onnxlab.graph.names import FreshNames
from onnxlab.graph.storage import external, scratch


class Stored(NamedTuple):
    """A new weight that many drafts may use. A large one lies in its `file`."""

    tensor: TensorProto
    file: scratch.File | None

    @classmethod
    def of(cls, array: np.ndarray) -> "Stored":
        holder = ModelProto()
        holder.graph.initializer.append(numpy_helper.from_array(array))
        file = external.spill(holder)
        return cls(TensorProto.FromString(holder.graph.initializer[0].SerializeToString()), file)


class Draft:
    """Nothing is overwritten, since other nodes may share it. What no node reads in the end is dropped."""

    def __init__(self, model: Model) -> None:
        self._model, self._proto, self._fresh = model, model.copy_proto(), FreshNames()
        self._files: list[scratch.File] = []

    def node(self, node: Node) -> NodeProto:
        return self._proto.graph.node[node.index]

    def producer(self, name: str) -> NodeProto:
        """The node that was added to make this tensor."""
        return next(node for node in reversed(self._proto.graph.node) if name in node.output)

    def wire(self, node: Node, position: int, name: str) -> None:
        inputs = self.node(node).input
        inputs.extend([""] * (position + 1 - len(inputs)))
        inputs[position] = name

    def set(self, node: Node, **attributes: int) -> None:
        kept = [each for each in self.node(node).attribute if each.name not in attributes]
        made = [helper.make_attribute(name, value) for name, value in attributes.items()]
        proto_steps.assign(self.node(node).attribute, [*kept, *made])

    def store(self, value: np.ndarray | Stored, hint: str) -> str:
        tensor, file = value if isinstance(value, Stored) else (numpy_helper.from_array(value), None)
        self._files += [file] if file else []
        self._proto.graph.initializer.append(tensor)
        self._proto.graph.initializer[-1].name = name = self._fresh(self._model, hint)
        return name

    def add(self, op: str, inputs: list[str], *hints: str, **attributes: Any) -> list[str]:
        """A new node, with an output for each of the `hints`."""
        outputs = [self._fresh(self._model, hint) for hint in hints]
        name = self._fresh(self._model, f"{outputs[0]}_{op}")
        self._proto.graph.node.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs

    def bypass(self, first: Node, last: Node) -> None:
        """Have `first` make the tensor that `last` did."""
        self.node(first).output[0] = last.id
        self.node(last).output[0] = self._fresh(self._model, last.id)
        for consumer in first.scope.consumers[first.id]:
            self.wire(consumer, 0, last.id)

    def add_to(self, node: Node, name: str) -> None:
        """Add a tensor to a node's result, for all that read it."""
        outputs = self.node(node).output
        result, outputs[0] = outputs[0], self._fresh(self._model, f"{outputs[0]}_rest")
        self.add("Add", [outputs[0], name], result)
        self._proto.graph.node[-1].output[0] = result

    def finish(self) -> Model:
        proto_steps.raise_ir_version(self._proto, 4)  # Before that, every weight had to be an input too.
        proto_steps.prune(self._model.derive(self._proto))
        origin = self._model.origin
        return Model(self._proto, replace(origin, spills=(*origin.spills, *self._files)))
