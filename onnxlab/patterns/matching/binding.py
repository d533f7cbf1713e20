"""Whether one node fits one line, and what the pattern's names then stand for."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from onnxlab.errors import PatternError
from onnxlab.graph import Model, Node
from onnxlab.graph.ops import constants
from onnxlab.patterns.language import spelling
from onnxlab.patterns.language.spelling import Bound
from onnxlab.patterns.language.syntax import ABSENT, ANY, MORE, Capture, Line, Literal, Operand, Rule
from onnxlab.patterns.matching.plan import Input, Step
from onnxlab.patterns.rewriting import opsets
from onnxlab.wording import count

BASE_STEPS, STEPS_PER_NODE = 300_000, 30
_LONGEST_PLAIN = 100  # lines
_NO_CONSTANT = "is not a constant"


class Binder:
    """Fits nodes to lines, and counts the steps that this takes.

    Where a node does not fit, the methods give the reason, as text, in place of a binding.
    """

    def __init__(self, model: Model, rules: list[Rule]) -> None:
        self.model = model
        per_node = sum(STEPS_PER_NODE + _plain_cost(rule) for rule in rules)
        self.limit = BASE_STEPS + per_node * sum(len(scope.nodes) for scope in model.scopes)
        self.spent = 0

    def bind(self, step: Step, node: Node, taken: tuple[Node, ...], bound: Bound) -> Iterable[Bound | str]:
        """Each way in which a node with the right operator extends a partial match."""
        self._spend(step.line, bound)
        # Most lines are plain, and a short cut binds them. Only the long way tells why a node does not fit.
        if step.plain_names and node not in taken and (ways := _bind_plain(step, node, bound)):
            return ways
        return self._bind_any(step, node, taken, bound)

    def _bind_any(
        self, step: Step, node: Node, taken: tuple[Node, ...], bound: Bound
    ) -> Iterator[Bound | str]:
        line = step.line
        if node in taken:
            yield "two lines need two nodes, and another line has this one"
        elif line.chain:
            yield from self._bind_link(step, node, bound)
        elif node.op in opsets.MOVED and opsets.spelled_otherwise(line, node):
            yield self._bind_respelled(line, node, bound := bound.copy()) or bound
        elif reason := _bind_outline(line, node, bound := bound.copy()):
            yield reason
        elif step.order_matters and node.is_commutative:
            yield from self._bind_commutative(step, node, bound)
        else:
            yield self._bind_in_order(step, node, bound) or bound

    def _bind_respelled(self, line: Line, node: Node, bound: Bound) -> str | None:
        if isinstance(reading := opsets.reconciled(self.model, line, node), str):
            return reading
        if line.more_inputs:
            bound[MORE] = ()
        return (
            _bind_outputs(line, node, bound)
            or _bind_attributes(reading.line, reading.attributes, bound)
            or self._bind_input(line.inputs[0], node, 0, bound)
        )

    def _bind_in_order(self, step: Step, node: Node, bound: Bound) -> str | None:
        for position, _ in step.operands:
            if reason := self._bind_input(step.line.inputs[position], node, position, bound):
                return reason
        if step.line.more_inputs:
            bound[MORE] = node.inputs[len(step.operands) :]
        return None

    def _bind_commutative(self, step: Step, node: Node, bound: Bound) -> Iterator[Bound | str]:
        """Operand by operand, try each input that no earlier operand has taken."""
        line, inputs = step.line, node.inputs
        ways: list[tuple[Bound, tuple[int, ...]]] = [(bound, ())]  # each with the positions that it has taken
        for operand in step.operands:
            wanted = line.inputs[operand.position]
            earlier, ways, reasons = ways, [], []
            for bound, taken in earlier:
                known = bound.get(wanted) if isinstance(wanted, str) else None
                for position in _positions(inputs, taken, operand, known):
                    self._spend(line, bound)
                    if reason := self._bind_input(wanted, node, position, way := bound.copy()):
                        reasons.append(reason)
                    else:
                        ways.append((way, (*taken, position)))
            if not ways:
                # A constant of the wrong value says more than an input that is no constant.
                yield min(reasons, key=lambda reason: _NO_CONSTANT in reason)
                return
        for bound, taken in ways:
            if line.more_inputs:
                bound[MORE] = tuple(name for position, name in enumerate(inputs) if position not in taken)
            yield bound

    def _bind_input(self, operand: Operand, node: Node, position: int, bound: Bound) -> str | None:
        name = node.input(position)
        if not isinstance(operand, str):
            return self._bind_constant(operand, node, position, bound)
        if operand == ANY or (operand == ABSENT and not name):
            return None
        if operand == ABSENT or not name:
            return f"input {position + 1} is {f'{name}, not ' if name else ''}absent"
        known = bound.setdefault(operand, name)
        return None if known == name else f"input {position + 1} is {name}, not {operand} ({known})"

    def _bind_constant(
        self, operand: Literal | Capture, node: Node, position: int, bound: Bound
    ) -> str | None:
        name, subject = node.input(position), f"input {position + 1}"
        if not name:
            return f"{subject} is absent"
        if (array := constants.small_value(self.model, name, node.scope)) is None:
            is_large = constants.is_constant(self.model, name, node.scope)
            return f"{subject} ({name}) {_NO_CONSTANT}{' that is small and readable' if is_large else ''}"
        if reason := _bind_value(operand, subject, array, bound):
            return reason
        number = isinstance(operand, Literal) and not isinstance(operand.value, list)
        if number and spelling.raises_rank(self.model, node, position, array.ndim):
            return f"{subject} has the shape {list(array.shape)}, which may raise the result's rank"
        return None

    def _bind_link(self, step: Step, node: Node, bound: Bound) -> Iterator[Bound | str]:
        """A line of the chain form. A name that an earlier line defined may be defined again."""
        line, ways = step.line, [bound]
        free = {line.inputs[operand.position] for operand in step.operands if operand.free}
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
        self.spent += 1 + len(bound) // 16  # A long pattern's steps take more time and memory.
        if self.spent > self.limit:
            raise PatternError(
                f"line {line.number}: matching stopped at the limit of {self.limit:,} steps, because the "
                "pattern fits this model in too many ways. Name more operators, or use fewer lines.",
                line.number,
                1,
            )


def _plain_cost(rule: Rule) -> int:
    """The steps that a long pattern takes where it fits in only one way. Past a length, it gets no more."""
    lines = min(len(rule.lines), _LONGEST_PLAIN)
    return 2 * lines * (1 + lines // 16)


def _bind_plain(step: Step, node: Node, bound: Bound) -> list[Bound]:
    names, tensors = step.plain_names, node.outputs[:1] + node.inputs
    if len(tensors) != len(names) or "" in tensors or not node.outputs or node.op in opsets.MOVED:
        return []
    orders = [tensors]
    if len(tensors) == 3 and step.order_matters and node.is_commutative:
        output, left, right = tensors
        orders += [(output, right, left)] if left != right else []
    ways = []
    for order in orders:
        way = bound.copy()
        if tuple(map(way.setdefault, names, order)) == order:  # It is so unless a name is bound otherwise.
            ways.append(way)
    return ways


def _positions(
    inputs: tuple[str, ...], taken: tuple[int, ...], operand: Input, known: str | None
) -> list[int]:
    """Where a commutative node may have an operand: each tensor once, and the operand's own place first."""
    if known in inputs and (position := inputs.index(known)) not in taken:
        return [position]
    places = (operand.position, *range(len(inputs)))
    by_tensor = {inputs[place]: place for place in places if place not in taken and place < len(inputs)}
    return list(by_tensor.values())[:1] if operand.free else list(by_tensor.values())


def _bind_outline(line: Line, node: Node, bound: Bound) -> str | None:
    """Everything but what the inputs are."""
    if reason := _bind_outputs(line, node, bound):
        return reason
    if line.attributes and (
        reason := _bind_attributes(line, opsets.attributes(node, line.attributes), bound)
    ):
        return reason
    given = len(node.inputs)
    if given < line.fewest_inputs or (given > len(line.inputs) and not line.more_inputs):
        reason = _miscount(given, "input", line.fewest_inputs, line.more_inputs)
        if node.label in opsets.MOVED and given > len(line.inputs) == 1:
            name = opsets.MOVED[node.op].names[0]
            reason += f"; in this opset {name} is an input, which {node.op}<...> allows"
        return reason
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


def _bind_attributes(line: Line, attributes: Mapping[str, Any], bound: Bound) -> str | None:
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


def _miscount(found: int, what: str, expected: int, at_least: bool) -> str:
    return f"it has {count(found, what)}, not {expected}{' or more' if at_least else ''}"
