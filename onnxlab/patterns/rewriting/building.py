"""Make the nodes that a rule's right side puts in place of one match."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from onnx import AttributeProto, NodeProto, TensorProto, helper, numpy_helper

from onnxlab.errors import ModelError
from onnxlab.graph import Model, Node
from onnxlab.graph.editing.splice import BYPASS, Splice
from onnxlab.graph.names import FreshNames
from onnxlab.graph.ops import computing, constants, schemas
from onnxlab.patterns.language import spelling
from onnxlab.patterns.language.syntax import ANY, MORE, Capture, Line, Literal, Operand
from onnxlab.patterns.matching.functions import Tensor
from onnxlab.patterns.matching.search import Found
from onnxlab.patterns.rewriting import inheriting, literals, opsets
from onnxlab.patterns.rewriting.inference import Inference, Unfit
from onnxlab.patterns.rewriting.replacement import Replacement, ordered

# What a new node is given as an input or an attribute: a tensor's name, a value, or an old node's attribute.
_Given = str | Literal | AttributeProto
_SCALAR_INPUTS = ("min", "max", "value", "ratio")  # The other attributes that became inputs are vectors.
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def from_rule(model: Model, found: Found, fresh: FreshNames) -> Replacement:
    """Raises `Unfit` if this match cannot be replaced."""
    builder = _Builder(model, found, fresh)
    for node in builder.drafts:
        builder.add(node)
    foldable = builder.foldable()
    builder.check_range(foldable)
    return Replacement(builder.change, builder.inference.retyped, foldable)


class _Builder:
    """All the nodes are drafted first, since a later line may decide the type of an earlier one's literal."""

    def __init__(self, model: Model, found: Found, fresh: FreshNames) -> None:
        self.model, self.found, self.bound, self.fresh = model, found, dict(found.bound), fresh
        self.change = Splice(found.nodes[0].scope)
        self.inference = Inference(model, self.change)
        made = {name for node in found.nodes for name in node.outputs}
        self.sources = {name for node in found.nodes for name in node.inputs} - made
        self.pending: dict[str, np.ndarray] = {}  # the literal inputs that have no type yet
        lines = _lines_in_force(found)
        redefined = [self.bound[name] for line in lines for name in line.defines if name in self.bound]
        if not redefined or not made.issuperset(redefined) or len(set(redefined)) < len(redefined):
            raise Unfit("the rule redefines the output of an optional node that is not there")
        self.last = self.change.scope.producers[redefined[-1]]  # New names are made from this node's.
        self.drafts: list[NodeProto] = []
        for line in ordered([(line, [*line.reads, *line.captures], line.defines) for line in lines]):
            if line.outputs[0].startswith("$"):
                self.bound[line.outputs[0]] = self._computed(line)
            else:
                self.drafts.append(self._draft(line))

    def _draft(self, line: Line) -> NodeProto:
        line = self._without_cast_like(line)
        node = _empty_node(line)
        if node.domain == opsets.RUNTIME and node.op_type in schemas.EARLY_OPERATORS:
            node.ClearField("domain")
            self.inference.early.add(node.op_type)
        if self.last.name:
            node.name = self.fresh(self.model, "/".join([*self.last.name.split("/")[:-1], node.op_type]))
        node.output.extend("" if name == ANY else self._output(name) for name in line.outputs)
        schema = self.inference.schema(node)
        inputs = [self._given(operand) for operand in line.inputs]
        attributes: dict[str, _Given] = {}
        if line.more_inputs:
            inputs += self.bound.get(MORE, ())
            attributes |= inheriting.further_inputs(self.found, node) if MORE in self.bound else {}
        if line.more_attributes:
            attributes |= inheriting.other_attributes(self.found, node, inputs)
        attributes |= {name: self._given(operand) for name, operand in line.attributes.items()}
        if not node.domain and node.op_type in opsets.MOVED:
            self._respell(node.op_type, inputs, attributes)
        for name, given in attributes.items():
            if isinstance(given, AttributeProto):
                node.attribute.append(given)
            elif given and not opsets.is_implied(schema, name, value := self._value(given, name)):
                kind = literals.attribute_kind(self.model, node, name, schema)
                node.attribute.append(literals.attribute(name, value, kind))
        node.input.extend(map(self._input, inputs))
        while node.input and not node.input[-1]:
            node.input.pop()
        return node

    def _without_cast_like(self, line: Line) -> Line:
        """Before opset 15, a CastLike is written as a Cast to the type of its second input."""
        like = self._given(line.inputs[-1]) if line.ops == ("CastLike",) and len(line.inputs) == 2 else ""
        if not isinstance(like, str) or like not in self.sources:
            return line
        to = self.inference.element_type(like)
        if not to or schemas.schema("", "CastLike", self.change.scope.opsets.get("", schemas.DEFAULT_OPSET)):
            return line
        attributes = {**line.attributes, "to": Literal(to)}
        return replace(line, ops=("Cast",), inputs=line.inputs[:1], attributes=attributes)

    def _respell(self, op: str, inputs: list[_Given], attributes: dict[str, _Given]) -> None:
        """Move values between the inputs and the attributes, to where the model's opset has them."""
        names = opsets.MOVED[op].names
        inputs += [""] * (len(names) + 1 - len(inputs))
        for position, name in enumerate(names, 1):
            if not opsets.takes_inputs(op, self.change.opsets[""]):
                if inputs[position]:
                    attributes[name], inputs[position] = inputs[position], ""
            elif (given := attributes.pop(name, "")) and not inputs[position]:
                if not isinstance(given, str):
                    array = literals.as_array(self._value(given, name))
                    given = Literal(array if name in _SCALAR_INPUTS else array.reshape(-1))
                inputs[position] = given

    def _computed(self, line: Line) -> np.ndarray:
        """The value of a line such as `$both = Gather($first, $second)`."""
        node, (name,) = _empty_node(line), line.outputs
        if line.ops == ("Shape",) and line.reads:
            return self._sizes(line)
        values = [self._value(self._given(operand), name) for operand in line.inputs]
        inputs = {f"input {n}": spelling.as_array(value) for n, value in enumerate(values)}
        node.input.extend(inputs)
        node.output.append(name)
        for key, operand in line.attributes.items():
            kind = literals.attribute_kind(self.model, node, key, self.inference.schema(node))
            node.attribute.append(literals.attribute(key, self._value(self._given(operand), name), kind))
        if not line.ops:
            return literals.as_array(values[0])
        try:
            budget = computing.Budget(elements=constants.SMALL)
            return computing.compute(self.model, Node(node, self.change.scope, -1), inputs, budget)[name]
        except ModelError as error:
            raise Unfit(str(error)) from error

    def _sizes(self, line: Line) -> np.ndarray:
        """The value of a line such as `$width = Shape<start=-1>(x)`, in any opset."""
        tensor = Tensor(self.model, self.change.scope, self.bound.get(line.reads[0], ""))
        if not tensor.scope.home(tensor.name) or not line.attributes.keys() <= {"start", "end"}:
            raise Unfit(
                f"{line.outputs[0]} needs the Shape of a matched tensor, with at most a start and an end"
            )
        given = {key: self._value(self._given(operand), key) for key, operand in line.attributes.items()}
        bounds = {key: literals.attribute(key, value, AttributeProto.INT).i for key, value in given.items()}
        sizes = None if tensor.shape is None else tensor.shape[bounds.get("start") : bounds.get("end")]
        if sizes is None or not all(isinstance(size, int) for size in sizes):
            raise Unfit(f"{line.outputs[0]} needs sizes of {tensor.name!r} that are not fixed")
        return np.array(sizes, np.int64)

    def _output(self, variable: str) -> str:
        if variable not in self.bound:
            self.bound[variable] = self.fresh(self.model, f"{self.last.id}_{variable}")
        return self.bound[variable]

    def _given(self, operand: Operand) -> _Given:
        """Empty for a capture of an absent attribute, and for a name of an absent optional node."""
        if isinstance(operand, Capture):
            value = self.bound.get(operand.name)
            return "" if value is None else Literal(value)
        return self.bound.get(operand, "") if isinstance(operand, str) else operand

    def _value(self, given: _Given, purpose: str) -> Any:
        if not isinstance(given, str):
            return given.value if isinstance(given, Literal) else schemas.value(given)
        if (value := constants.small_value(self.model, given, self.change.scope)) is None:
            raise Unfit(
                f"{purpose} needs a small constant, but gets {repr(given) if given else 'an absent value'}"
            )
        return value

    def _input(self, given: _Given) -> str:
        if isinstance(given, str):
            return given
        name = self.fresh(self.model, f"{self.last.id}_constant")
        self.pending[name] = literals.as_array(self._value(given, name))
        return name

    def add(self, node: NodeProto) -> None:
        """Fractions go first, so that `Where(c, 1, 0.5)` does not settle on integers."""
        waiting = [position for position, name in enumerate(node.input) if name in self.pending]
        for position in sorted(waiting, key=lambda i: literals.is_whole(self.pending[node.input[i]])):
            self._add_literal(node, position)
        self.inference.add_node(node)
        self.change.nodes.append(node)

    def foldable(self) -> list[str]:
        """The new helper tensors that are computed from constants alone."""
        scope = self.change.scope
        found: list[str] = []
        known = {"", *(tensor.name for tensor in self.change.tensors)}
        for node in self.change.nodes:
            if any(name in scope.producers for name in node.output):
                continue
            if all(name in known or constants.is_constant(self.model, name, scope) for name in node.input):
                known.update(node.output)
                found += node.output if node.doc_string != BYPASS else ()
        return found

    def check_range(self, foldable: list[str]) -> None:
        """Raises `Unfit` if a new constant is cast to a 16-bit float whose range it lies outside."""
        for node in self.change.nodes:
            name = node.output[0]
            if node.op_type not in ("Cast", "CastLike") or name not in foldable:
                continue
            if (to := self.inference.element_type(name)) not in _HALVES:
                continue
            try:
                wide = np.asarray(self._constant(node.input[0]), np.float64)
            except ModelError:  # It will stay a node, with a warning.
                continue
            limits = ml_dtypes.finfo(helper.tensor_dtype_to_np_dtype(to))
            largest = np.abs(wide).max(initial=0, where=np.isfinite(wide))
            # A tiny matrix loses digits that a large input brings out. A tiny bias loses nothing that shows.
            is_tiny = wide.ndim > 1 and 0 < largest < float(limits.smallest_normal)
            if is_tiny or largest > float(limits.max):
                raise Unfit(f"a new weight would reach {largest:.3g}, outside the range of {limits.dtype}")

    def _constant(self, name: str) -> Any:
        """The value of a constant, which the replacement itself may compute."""
        if tensor := next((each for each in self.change.tensors if each.name == name), None):
            return numpy_helper.to_array(tensor)
        if node := next((each for each in self.change.nodes if name in each.output), None):
            inputs = {each: self._constant(each) for each in node.input if each}
            budget = computing.Budget()
            return computing.compute(self.model, Node(node, self.change.scope, -1), inputs, budget)[name]
        return constants.value(self.model, name, self.change.scope)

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


def _lines_in_force(found: Found) -> list[Line]:
    """The right side, without the stand-ins for optional inputs that are there and what only they need."""
    rule = found.rule
    definers = {name: line for line in rule.right for name in line.defines if name not in found.bound}
    outputs = {name for line in rule.lines for name in line.defines}
    needed = [line for line in rule.right if not outputs.isdisjoint(line.defines)]
    for line in needed:
        needed += filter(None, (definers.pop(name, None) for name in (*line.reads, *line.captures)))
    numbers = {line.number for line in needed}
    return [line for line in rule.right if line.number in numbers]


def _empty_node(line: Line) -> NodeProto:
    """A bare name is a standard operator, in whichever of ONNX's domains has it."""
    if not line.ops:
        return NodeProto(op_type="Identity", doc_string=BYPASS)
    domain, _, op = line.ops[0].rpartition(".")
    homes = [schemas.domain(domain)] if domain else [d for d, ops in schemas.operators().items() if op in ops]
    return NodeProto(op_type=op, domain=min(homes, default="") or None)
