"""Make the nodes that replace one match, from a rule's right side or from what a function returned."""

from collections.abc import Iterable
from copy import deepcopy
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, defs, helper, numpy_helper

from onnxlab.errors import RewriteError
from onnxlab.graph import Model, schemas
from onnxlab.graph.names import FreshNames
from onnxlab.graph.splice import BYPASS, Splice, rename
from onnxlab.patterns import values
from onnxlab.patterns.inference import Inference, Unfit
from onnxlab.patterns.search import Found
from onnxlab.patterns.syntax import ANY, MORE, Capture, Line, Literal, Operand

_SCALARS = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
}
_LISTS = {
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRINGS: TensorProto.STRING,
}


def from_protos(model: Model, found: Found, returned: Any, fresh: FreshNames) -> tuple[Splice, bool]:
    """The splice, and whether it changes a type. What is not a matched node's output gets a fresh name."""
    items = list(map(deepcopy, _flattened(returned)))
    change = Splice(found.nodes[0].scope)
    change.nodes += [item for item in items if isinstance(item, NodeProto)]
    matched = {name for node in found.nodes for name in node.outputs}
    for tensor in (item for item in items if isinstance(item, TensorProto)):
        if tensor.name in matched:
            change.nodes.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            change.tensors.append(tensor)
    defined = [*change.defined, *(tensor.name for tensor in change.tensors)]
    if matched.isdisjoint(defined):
        raise Unfit("the replacement defines no output of the matched nodes")
    if len(set(defined)) < len(defined):
        raise Unfit("the replacement defines a name twice")
    names = {name: fresh(model, name) for name in defined if name not in matched}
    inference = Inference(model, change)
    for tensor in change.tensors:
        tensor.name = names[tensor.name]
        inference.add_tensor(tensor)
    for node in change.nodes:
        rename(node, names)
        if node.name and not _keeps_name(node, found):
            node.name = fresh(model, node.name)
    for node in _ordered([(node, node.input, node.output) for node in change.nodes]):
        inference.add_node(node)
    return change, inference.retyped


def _keeps_name(node: NodeProto, found: Found) -> bool:
    return any(old.name == node.name and old.outputs == tuple(node.output) for old in found.nodes)


def _flattened(returned: Any) -> Iterable[NodeProto | TensorProto]:
    if isinstance(returned, NodeProto | TensorProto):
        return [returned]
    if not isinstance(returned, list | tuple):
        raise RewriteError(
            f"The replacement function returned a {type(returned).__name__}. "
            "Return a list of NodeProtos and TensorProtos, or None to leave the match alone."
        )
    return [item for part in returned for item in _flattened(part)]


def _ordered(steps: list[tuple[Any, Iterable[str], Iterable[str]]]) -> list[Any]:
    """Items with what they read and define, producers first."""
    definers = {name: index for index, (_, _, defined) in enumerate(steps) for name in defined if name}
    needs = {
        index: [definers[x] for x in reads if x in definers] for index, (_, reads, _) in enumerate(steps)
    }
    try:
        return [steps[index][0] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise Unfit("the replacement would make a cycle: it reads what it defines") from None


def from_rule(model: Model, found: Found, fresh: FreshNames) -> tuple[Splice, bool]:
    """The splice, and whether it changes a type."""
    builder = _Builder(model, found, fresh)
    for line in _ordered([(line, line.reads, line.defines) for line in found.rule.right]):
        builder.add(line)
    return builder.change, builder.inference.retyped


class _Builder:
    def __init__(self, model: Model, found: Found, fresh: FreshNames) -> None:
        self.model, self.bound, self.fresh = model, dict(found.bound), fresh
        self.change = Splice(found.nodes[0].scope)
        self.inference = Inference(model, self.change)
        names = [name for line in found.rule.right for name in line.defines]
        redefined = [self.bound[name] for name in names if name in self.bound]
        made = {name for node in found.nodes for name in node.outputs}
        if not redefined or not made.issuperset(redefined) or len(set(redefined)) < len(redefined):
            raise Unfit("the rule redefines the output of an optional node that is not there")
        self.last = self.change.scope.producers[redefined[-1]]

    def add(self, line: Line) -> None:
        domain, _, op = (line.ops or ["Identity"])[0].rpartition(".")
        domain = schemas.domain(domain) if domain else self._home_of(op)
        node = NodeProto(op_type=op, domain=domain or None, doc_string=None if line.ops else BYPASS)
        if self.last.name:
            node.name = self.fresh(self.model, "/".join([*self.last.name.split("/")[:-1], op]))
        node.output.extend("" if name == ANY else self._tensor(name) for name in line.outputs)
        schema = self.inference.schema(node)
        for name, operand in line.attributes.items():
            if (value := self._value(operand)) is not None:
                node.attribute.append(_attribute(name, value, schema))
        node.input.extend(self.bound.get(x, "") if isinstance(x, str) else "" for x in line.inputs)
        node.input.extend(self.bound.get(MORE, ()) if line.more_inputs else ())
        for position, operand in enumerate(line.inputs):
            if not isinstance(operand, str) and (value := self._value(operand)) is not None:
                node.input[position] = self._constant(node, position, value)
        self._append(node)

    def _home_of(self, op: str) -> str:
        """A bare name is a standard operator, in whichever of ONNX's domains has it."""
        return min((domain for domain, ops in schemas.operators().items() if op in ops), default="")

    def _tensor(self, variable: str) -> str:
        if variable not in self.bound:
            self.bound[variable] = self.fresh(self.model, f"{self.last.id}_{variable}")
        return self.bound[variable]

    def _value(self, operand: Operand) -> Any:
        assert isinstance(operand, Capture | Literal)  # the parser allows no `?` on the right
        return self.bound.get(operand.name) if isinstance(operand, Capture) else operand.value

    def _constant(self, node: NodeProto, position: int, value: Any) -> str:
        array = np.asarray(values.as_array(value) if isinstance(value, TensorProto) else value)
        wanted = self.inference.literal_type(node, position, array)
        name = self.fresh(self.model, f"{self.last.id}_constant")
        tensor = numpy_helper.from_array(
            array if isinstance(wanted, str) else _converted(array, wanted), name
        )
        self.change.tensors.append(tensor)
        self.inference.add_tensor(tensor)
        if not isinstance(wanted, str):
            return name
        self._append(helper.make_node("CastLike", [name, wanted], [cast := self.fresh(self.model, name)]))
        return cast

    def _append(self, node: NodeProto) -> None:
        while node.input and not node.input[-1]:
            node.input.pop()
        self.inference.add_node(node)
        self.change.nodes.append(node)


def _converted(array: np.ndarray, element_type: int) -> np.ndarray:
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    exact = dtype.kind == "b" or "int" in dtype.name
    if (array.dtype.kind in "OU") == (dtype.kind == "O"):
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if not exact or converted.tolist() == array.tolist():
            return converted
    raise Unfit(f"{values.spell(array)} does not fit the type {dtype.name} that its place needs")


def _attribute(name: str, value: Any, schema: defs.OpSchema | None) -> AttributeProto:
    """The schema decides between 1, 1.0 and [1]."""
    if isinstance(value, AttributeProto):  # a reference to a function's attribute
        return AttributeProto(name=name, type=value.type, ref_attr_name=value.ref_attr_name)
    declared: Any = schema.attributes.get(name) if schema else None
    kind: Any = int(declared.type) if declared else None
    try:
        if kind == AttributeProto.TENSOR and not isinstance(value, TensorProto):
            value = numpy_helper.from_array(np.asarray(values.as_array(value)))
        elif kind in _SCALARS or kind in _LISTS:
            array = np.asarray(values.as_array(value) if isinstance(value, TensorProto) else value)
            items = _converted(array, (_SCALARS | _LISTS)[kind]).reshape(-1).tolist()
            value = items[0] if kind in _SCALARS and len(items) == 1 else items
        elif isinstance(value, np.ndarray):
            value = value.tolist()
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError, OverflowError, NotImplementedError, AssertionError) as error:
        raise Unfit(f"{values.spell(value)} does not fit the attribute {name}") from error
