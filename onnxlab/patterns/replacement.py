"""Make the nodes that replace one match, from a rule's right side or from what a function returned."""

from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxlab.errors import RewriteError
from onnxlab.graph import Model
from onnxlab.graph.editing.splice import BYPASS, Splice
from onnxlab.graph.names import FreshNames, rename_in_node
from onnxlab.graph.ops import schemas
from onnxlab.patterns import literals
from onnxlab.patterns.inference import Inference, Unfit
from onnxlab.patterns.search import Found
from onnxlab.patterns.syntax import ANY, MORE, Capture, Line, Literal, Operand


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
    if "" in defined:
        raise Unfit("the replacement has a tensor without a name")
    if len(set(defined)) < len(defined):
        raise Unfit("the replacement defines a name twice")
    names = {name: fresh(model, name) for name in defined if name not in matched}
    inference = Inference(model, change)
    for tensor in change.tensors:
        tensor.name = names[tensor.name]
        inference.add_tensor(tensor)
    for node in change.nodes:
        rename_in_node(node, names)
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
            f"The replacement function returned a value of type {type(returned).__name__}. "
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
    for node in builder.drafts:
        builder.add(node)
    return builder.change, builder.inference.retyped


class _Builder:
    """All the nodes are drafted first, since a later line may decide the type of an earlier one's literal."""

    def __init__(self, model: Model, found: Found, fresh: FreshNames) -> None:
        self.model, self.found, self.bound, self.fresh = model, found, dict(found.bound), fresh
        self.change = Splice(found.nodes[0].scope)
        self.inference = Inference(model, self.change)
        made = {name for node in found.nodes for name in node.outputs}
        self.sources = {name for node in found.nodes for name in node.inputs} - made
        self.pending: dict[str, np.ndarray] = {}  # the literal inputs that have no type yet
        lines = found.rule.right
        redefined = [self.bound[name] for line in lines for name in line.defines if name in self.bound]
        if not redefined or not made.issuperset(redefined) or len(set(redefined)) < len(redefined):
            raise Unfit("the rule redefines the output of an optional node that is not there")
        self.last = self.change.scope.producers[redefined[-1]]
        self.drafts = [self._draft(line) for line in _ordered([(x, x.reads, x.defines) for x in lines])]

    def _draft(self, line: Line) -> NodeProto:
        domain, _, op = (line.ops or ["Identity"])[0].rpartition(".")
        domain = schemas.domain(domain) if domain else _home_of(op)
        node = NodeProto(op_type=op, domain=domain or None, doc_string=None if line.ops else BYPASS)
        if self.last.name:
            node.name = self.fresh(self.model, "/".join([*self.last.name.split("/")[:-1], op]))
        node.output.extend("" if name == ANY else self._output(name) for name in line.outputs)
        schema = self.inference.schema(node)
        for name, operand in line.attributes.items():
            if (value := self._value(operand)) is not None:
                kind = literals.attribute_kind(self.model, node, name, schema)
                node.attribute.append(literals.attribute(name, value, kind))
        node.input.extend(map(self._input, line.inputs))
        node.input.extend(self.bound.get(MORE, ()) if line.more_inputs else ())
        while node.input and not node.input[-1]:
            node.input.pop()
        return node

    def _output(self, variable: str) -> str:
        if variable not in self.bound:
            self.bound[variable] = self.fresh(self.model, f"{self.last.id}_{variable}")
        return self.bound[variable]

    def _input(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return self.bound.get(operand, "")
        if (value := self._value(operand)) is None:
            return ""
        name = self.fresh(self.model, f"{self.last.id}_constant")
        self.pending[name] = literals.as_array(value)
        return name

    def _value(self, operand: Operand) -> Any:
        assert isinstance(operand, Capture | Literal)  # the parser allows no `?` on the right
        return self.bound.get(operand.name) if isinstance(operand, Capture) else operand.value

    def add(self, node: NodeProto) -> None:
        """Fractions go first, so that `Where(c, 1, 0.5)` does not settle on integers."""
        waiting = [position for position, name in enumerate(node.input) if name in self.pending]
        for position in sorted(waiting, key=lambda i: literals.is_whole(self.pending[node.input[i]])):
            self._add_literal(node, position)
        self.inference.add_node(node)
        self.change.nodes.append(node)

    def _add_literal(self, node: NodeProto, position: int) -> None:
        name = node.input[position]
        array = self.pending.pop(name)
        wanted = self._type_for(node, position, array)
        if isinstance(wanted, str):
            self._add_tensor(array, stored := self.fresh(self.model, name))
            self.add(helper.make_node("CastLike", [stored, wanted], [name]))
        else:
            self._add_tensor(literals.converted(array, wanted), name)

    def _add_tensor(self, array: np.ndarray, name: str) -> None:
        self.change.tensors.append(tensor := numpy_helper.from_array(array, name))
        self.inference.add_tensor(tensor)

    def _type_for(self, node: NodeProto, position: int, array: np.ndarray) -> int | str:
        """An element type, or the name of a tensor whose unknown type the literal must share."""
        inference, name = self.inference, node.input[position]
        allowed = literals.allowed_types(inference.schema(node), position)
        if len(allowed) > 1 and not literals.is_text(array):
            if known := next(filter(None, map(inference.element_type, self._ties.of(name))), None):
                return known
            ready = {*node.input, *inference.types, *self.sources}.difference(self.pending)
            if like := next((other for other in self._ties.of(name) if other in ready), None):
                return like
        return literals.natural_type(array, allowed, list(map(inference.element_type, node.input)))

    @cached_property
    def _ties(self) -> literals.Ties:
        """The matched nodes count too: after a custom operator, only their constants may tell a type."""
        ties = literals.Ties()
        for draft in self.drafts:
            ties.add(draft, self.inference.schema(draft))
        for node in self.found.nodes:
            ties.add(node.proto, schemas.schema(node.domain, node.op, node.version))
        return ties


def _home_of(op: str) -> str:
    """A bare name is a standard operator, in whichever of ONNX's domains has it."""
    return min((domain for domain, ops in schemas.operators().items() if op in ops), default="")
