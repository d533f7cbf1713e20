"""Whether one node fits one line, and what the pattern's names then stand for."""

from collections.abc import Iterator
from typing import Any

from onnxlab.errors import PatternError
from onnxlab.graph import Model, Node
from onnxlab.graph.ops import constants, schemas
from onnxlab.patterns import spelling
from onnxlab.patterns.plan import Step
from onnxlab.patterns.spelling import Bound
from onnxlab.patterns.syntax import ABSENT, ANY, MORE, Capture, Line, Literal, Operand

BASE_STEPS, STEPS_PER_NODE = 300_000, 30
_NO_CONSTANT = "is not a constant"


class Binder:
    """Where a node does not fit, the methods give the reason, as text, in place of a binding."""

    def __init__(self, model: Model, rules: int) -> None:
        self.model = model
        self.limit = BASE_STEPS + STEPS_PER_NODE * rules * sum(len(scope.nodes) for scope in model.scopes)
        self.spent = 0

    def bind(self, step: Step, node: Node, taken: tuple[Node, ...], bound: Bound) -> Iterator[Bound | str]:
        """Each way in which a node with the right operator extends a partial match."""
        line = step.line
        self._spend(line, bound)
        if node in taken:
            yield "two lines need two nodes, and another line has this one"
        elif line.chain:
            yield from self._bind_link(step, node, bound)
        elif reason := _bind_outline(line, node, bound := bound.copy()):
            yield reason
        elif step.order_matters and node.op in schemas.COMMUTATIVE and not node.domain:
            yield from self._bind_commutative(step, node, bound)
        else:
            yield self._bind_in_order(step, node, bound) or bound

    def _bind_in_order(self, step: Step, node: Node, bound: Bound) -> str | None:
        for position, _ in step.operands:
            if reason := self._bind_input(step.line.inputs[position], node, position, bound):
                return reason
        if step.line.more_inputs:
            bound[MORE] = node.inputs[len(step.operands) :]
        return None

    def _bind_commutative(self, step: Step, node: Node, bound: Bound) -> Iterator[Bound | str]:
        line, ways = step.line, [(bound, list(range(len(node.inputs))))]
        for index, free in step.operands:
            earlier, ways, reasons = ways, [], []
            for bound, unused in earlier:
                tensors = {node.inputs[i]: i for i in ([index, *unused] if index in unused else unused)}
                for position in list(tensors.values())[: 1 if free else None]:
                    self._spend(line, bound)
                    if reason := self._bind_input(line.inputs[index], node, position, way := bound.copy()):
                        reasons.append(reason)
                    else:
                        ways.append((way, [i for i in unused if i != position]))
            if not ways:
                yield min(reasons, key=lambda reason: _NO_CONSTANT in reason)
                return
        for bound, unused in ways:
            if line.more_inputs:
                bound[MORE] = tuple(node.inputs[i] for i in unused)
            yield bound

    def _bind_input(self, operand: Operand, node: Node, position: int, bound: Bound) -> str | None:
        name, subject = node.inputs[position] if position < len(node.inputs) else "", f"input {position + 1}"
        if operand == ANY or (operand == ABSENT and not name):
            return None
        if operand == ABSENT or not name:
            return f"{subject} is {name}, not absent" if name else f"{subject} is absent"
        if isinstance(operand, str):
            known = bound.setdefault(operand, name)
            return None if known == name else f"{subject} is {name}, not {operand} ({known})"
        if (array := constants.small_value(self.model, name, node.scope)) is None:
            large = constants.is_constant(self.model, name, node.scope)
            return f"{subject} ({name}) {_NO_CONSTANT}{' that is small and readable' * large}"
        if reason := _bind_value(operand, subject, array, bound):
            return reason
        number = isinstance(operand, Literal) and not isinstance(operand.value, list)
        if number and spelling.raises_rank(self.model, node, position, array.ndim):
            return f"{subject} has the shape {list(array.shape)}, which may raise the result's rank"
        return None

    def _bind_link(self, step: Step, node: Node, bound: Bound) -> Iterator[Bound | str]:
        """A line of the chain form. A name that an earlier line defined may be defined again."""
        line, ways = step.line, [bound]
        free = {line.inputs[index] for index, any_will_do in step.operands if any_will_do}
        for name in dict.fromkeys(line.reads):
            if name in bound and bound[name] not in node.inputs:
                yield f"{name} ({bound[name]}) is not among its inputs"
                return
            if name not in bound:
                most = 1 if name in free else None
                ways = [way | {name: x} for way in ways for x in self._choices(line, node, way)[:most]]
        outputs = {
            name: tensor for name, tensor in zip(line.outputs, node.outputs, strict=False) if name != ANY
        }
        if not ways:
            yield "it has no inputs"
        elif not step.last and outputs.keys() != set(line.defines):
            yield _miscount(len(node.outputs), "output", len(line.outputs), True)
        else:
            yield from (way | outputs for way in ways)

    def _choices(self, line: Line, node: Node, bound: Bound) -> list[str]:
        """The inputs that a free name may be, those that the line has not named yet first."""
        named, tensors = {bound.get(name) for name in line.reads}, dict.fromkeys(filter(None, node.inputs))
        for _ in tensors:
            self._spend(line, bound)
        return sorted(tensors, key=named.__contains__)

    def _spend(self, line: Line, bound: Bound) -> None:
        self.spent += 1 + len(bound) // 16  # a long pattern's steps take more time and memory
        if self.spent > self.limit:
            raise PatternError(
                f"line {line.number}: matching stopped at the limit of {self.limit:,} steps, because the "
                "pattern fits this model in too many ways. Name more operators, or use fewer lines.",
                line.number,
                1,
            )


def _bind_outline(line: Line, node: Node, bound: Bound) -> str | None:
    """Everything but what the inputs are."""
    if reason := _bind_outputs(line, node, bound) or _bind_attributes(line, node, bound):
        return reason
    count = len(node.inputs)
    if count < line.fewest_inputs or (count > len(line.inputs) and not line.more_inputs):
        return _miscount(count, "input", line.fewest_inputs, line.more_inputs)
    return None


def _bind_outputs(line: Line, node: Node, bound: Bound) -> str | None:
    """One name is the first output. Several are all the outputs, unless `...` follows."""
    named, open_ended = len(line.outputs), line.more_outputs or len(line.outputs) == 1
    if len(node.outputs) < named or (len(node.outputs) > named and not open_ended):
        return _miscount(len(node.outputs), "output", named, open_ended)
    for position, (name, tensor) in enumerate(zip(line.outputs, node.outputs, strict=False), 1):
        if name != ANY and (not tensor or bound.setdefault(name, tensor) != tensor):
            return f"output {position} is {tensor or 'absent'}, not {name} ({bound.get(name, 'a tensor')})"
    return None


def _bind_attributes(line: Line, node: Node, bound: Bound) -> str | None:
    if not line.attributes:
        return None
    attributes = node.attributes
    reasons = (
        _bind_value(wanted, name, attributes.get(name), bound) for name, wanted in line.attributes.items()
    )
    return next(filter(None, reasons), None)


def _bind_value(wanted: Operand, subject: str, value: Any, bound: Bound) -> str | None:
    """A capture also takes an absent attribute, as None."""
    if isinstance(wanted, Capture):
        if (known := bound.setdefault(wanted.name, value)) is value or spelling.same(known, value):
            return None
        expected = f"{wanted.name} ({spelling.brief(subject, known)})"
    elif isinstance(wanted, Literal):
        if spelling.equals(wanted.value, value):
            return None
        expected = spelling.brief(subject, wanted.value, own_type=False)
    else:
        return f"{subject} is absent" if value is None else None
    return f"{subject} is {spelling.brief(subject, value)}, not {expected}"


def _miscount(count: int, what: str, expected: int, at_least: bool) -> str:
    return f"it has {count} {what}{'s' * (count != 1)}, not {expected}{' or more' * at_least}"
