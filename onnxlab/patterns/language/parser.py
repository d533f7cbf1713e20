"""Turn a text into rules, or say exactly where it is wrong."""

import re
from collections.abc import Iterator
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from onnxlab.errors import PatternError
from onnxlab.graph.ops import schemas
from onnxlab.patterns.language.grammar import SEPARATOR, LineError, Statement, parse_line
from onnxlab.patterns.language.syntax import ANY, Condition, Line, Literal, Rule
from onnxlab.patterns.matching.plan import connected
from onnxlab.wording import suggest

MAX_CHARACTERS, MAX_NODES, MAX_OPTIONAL = 100_000, 1000, 8


@lru_cache(maxsize=64)
def parse(text: str) -> list[Rule]:
    """The rules of a text, which are shared and must not be changed. Raises `PatternError`."""
    if len(text) > MAX_CHARACTERS:
        raise PatternError(
            f"A pattern has at most {MAX_CHARACTERS:,} characters, not {len(text):,}. Split it."
        )
    return _Parser(text).rules()


def unknown_operators(rules: list[Rule]) -> Iterator[str]:
    """A warning for each. Operators of other people's domains cannot be checked."""
    known = schemas.operators()
    everywhere = schemas.RUNTIME_OPERATORS.union(*known.values())
    for line in (line for rule in rules for line in (*rule.lines, *rule.right)):
        for text in line.ops:
            domain, dot, op = text.rpartition(".")
            names = known.get(schemas.domain(domain)) if dot else everywhere
            if names and op != ANY and op not in names:
                yield f"line {line.number}: ONNX has no operator {text!r}.{suggest(op, sorted(names))}"


class _Parser:
    """Groups a text's lines into rules, and checks what the grammar of a single line cannot."""

    def __init__(self, text: str) -> None:
        self.texts = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))

    def rules(self) -> list[Rule]:
        parts: list[list[tuple[int, Statement]]] = [[]]
        for number, text in enumerate(self.texts, 1):
            try:
                statement = parse_line(text, number) if text.strip() else None
            except LineError as error:
                raise self.error(number, error.column, str(error)) from None
            if statement == SEPARATOR:
                parts.append([])
            elif statement is not None:
                parts[-1].append((number, statement))
        rules = [self.rule(part) for part in parts if part]
        if not rules:
            raise self.error(1, 1, "the pattern is empty; expected a node, such as y = Relu(x).")
        for rule in rules:
            if not rule.right and any(other.right for other in rules):
                raise self.error(rule.lines[-1].number, "", "expected '=>' and a right side after this line.")
        return rules

    def rule(self, statements: list[tuple[int, Statement]]) -> Rule:
        left: list[Line] = []
        right: list[Line] = []
        conditions: list[Condition] = []
        arrow = 0  # the number of the line with '=>', once it has been seen
        for number, statement in statements:
            if isinstance(statement, Line):
                (right if arrow else left).append(statement)
            elif isinstance(statement, list):
                conditions += statement
            elif arrow:
                raise self.error(number, "", "a rule has one '=>'; expected '---' before the next rule.")
            else:
                arrow = number
        if not left:
            raise self.error(statements[0][0], "", "expected a node before this line, such as y = Relu(x).")
        if arrow and not right:
            raise self.error(arrow, "", "expected a line after '=>', such as y = x.")
        rule = Rule(tuple(left), tuple(conditions), tuple(right))
        self.check_size(rule)
        self.check_form(rule)
        if not left[0].chain:
            self.check_shape(rule)
        for line in right:
            self.check_replacement(line, rule)
        self.check_names(rule)
        return rule

    def check_size(self, rule: Rule) -> None:
        if extra := (*rule.lines, *rule.right)[MAX_NODES:]:
            raise self.error(extra[0].number, "", f"a pattern has at most {MAX_NODES:,} nodes. Split it.")
        optional = [line for line in rule.lines if line.optional]
        if len(optional) > MAX_OPTIONAL:
            message = f"a pattern has at most {MAX_OPTIONAL} optional nodes."
            raise self.error(optional[MAX_OPTIONAL].number, "", message)
        if len(optional) == len(rule.lines):
            raise self.error(optional[0].number, ANY, "expected at least one node that is not optional.")

    def check_form(self, rule: Rule) -> None:
        first = rule.lines[0]
        form = "chain form, Op(inputs, outputs)" if first.chain else "graph form, outputs = Op(inputs)"
        for line in rule.lines:
            if not line.ops:
                raise self.error(line.number, "", "expected Op(inputs) after '='; y = x belongs after '=>'.")
            if not line.chain and line.outputs[0].startswith("$"):
                raise self.error(
                    line.number, "", "expected a tensor's name; a $value is computed after '=>'."
                )
            if line.chain != first.chain:
                message = f"a pattern uses one form; expected the {form}, as on line {first.number}."
                raise self.error(line.number, "", message)

    def check_shape(self, rule: Rule) -> None:
        """A pattern has no cycle, and is connected with and without its optional nodes."""
        definers = self.definers(rule.lines)
        feeds = {line.number: [definers[x] for x in line.reads if x in definers] for line in rule.lines}
        try:
            TopologicalSorter(feeds).prepare()
        except CycleError as error:
            raise self.error(min(error.args[1]), "", "this node depends on its own output.") from None
        for variant in rule.variants:
            joined = {line.number for line in connected(variant.lines, variant.lines[0])}
            if apart := [line for line in variant.lines if line.number not in joined]:
                without = " once an optional node is left out" if variant.aliases else ""
                message = f"this node is not connected to line {variant.lines[0].number}{without}"
                raise self.error(apart[0].number, "", f"{message}; expected a name that they share.")

    def definers(self, lines: tuple[Line, ...]) -> dict[str, int]:
        """The number of the line that defines each name."""
        found: dict[str, int] = {}
        for line in lines:
            for name in line.defines:
                if name in found:
                    raise self.error(line.number, name, f"{name} is already defined on line {found[name]}.")
                found[name] = line.number
        return found

    def check_replacement(self, line: Line, rule: Rule) -> None:
        values = (*line.inputs, *line.attributes.values())
        lists = [x.value for x in values if isinstance(x, Literal) and isinstance(x.value, list)]
        if line.chain:
            raise self.error(line.number, "", "after '=>' expected the graph form, outputs = Op(inputs).")
        if line.optional or ANY in (*line.ops, *values) or any(None in items for items in lists):
            raise self.error(line.number, ANY, "after '=>' expected a name or a value in place of '?'.")
        if any(len({isinstance(item, str) for item in items}) > 1 for items in lists):
            raise self.error(line.number, "[", "after '=>' expected a list of numbers or of strings.")
        if len(line.ops) > 1:
            raise self.error(line.number, "/", "after '=>' expected one operator.")
        if line.more_outputs or (not line.ops and len(line.outputs) > 1):
            raise self.error(line.number, ",", "expected a name for each output that this line gives.")
        sources = (left for left in rule.lines if left.more_attributes or {ANY, *line.ops} & {*left.ops})
        if line.more_attributes and not any(sources):
            message = "expected <...> on the line above '=>' whose attributes this node takes."
            raise self.error(line.number, "...", message)
        if line.more_inputs and sum(left.more_inputs for left in rule.lines) != 1:
            raise self.error(
                line.number, "...", "'...' stands for inputs only if one line above '=>' has it."
            )

    def check_names(self, rule: Rule) -> None:
        """Each name that is used is defined, and the right side redefines outputs and nothing else."""
        made = {name for line in rule.lines for name in line.defines}
        known = {name for line in rule.lines for name in line.names}
        new = self.definers(rule.right)
        for name, number in new.items():
            if name in known - made - rule.optional_inputs:
                raise self.error(
                    number, name, f"{name} is an input of the pattern, so it cannot be redefined."
                )
        uses = [(c.number, name, known) for c in rule.conditions for name in c.names]
        visible = known | new.keys()
        uses += [(line.number, x, visible) for line in rule.right for x in (*line.reads, *line.captures)]
        for number, name, names in uses:
            if name not in names:
                raise self.error(number, name, f"{name} is not defined.{suggest(name, sorted(names))}")
        if new.keys().isdisjoint(made) and rule.right:
            last = next((line.defines[0] for line in reversed(rule.lines) if line.defines), "an output")
            message = f"the right side redefines nothing; expected a line that defines {last}."
            raise self.error(rule.right[-1].number, "", message)

    def error(self, number: int, where: int | str, message: str) -> PatternError:
        """`where` is a column, or a word on that line; no word means the line's start."""
        text = self.texts[number - 1]
        if isinstance(where, str):
            word = rf"(?<![\w$]){re.escape(where)}(?!\w)" if where[-1:].isalnum() else re.escape(where)
            found = re.search(word or r"\S", text)
            where = found.start() + 1 if found else 1
        start = max(0, where - 100)
        shown = "".join(c if c.isprintable() else " " for c in text[start : where + 100])
        excerpt = f"  {shown}\n  {' ' * (where - 1 - start)}^"
        return PatternError(f"line {number}, column {where}: {message}\n{excerpt}", number, where)
