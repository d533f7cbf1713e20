"""The grammar of one line of a pattern."""

import json
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Transformer, Tree, UnexpectedInput, UnexpectedToken, v_args

from onnxlab.graph.ops import types
from onnxlab.patterns.language.syntax import (
    ABSENT,
    ANY,
    MORE,
    Call,
    Capture,
    Condition,
    Line,
    Literal,
    is_variable,
)
from onnxlab.patterns.matching.functions import FUNCTIONS
from onnxlab.wording import suggest

ARROW, SEPARATOR = "=>", "---"
TESTS = tuple(name for name, function in FUNCTIONS.items() if function.verdicts)
MEASURES = tuple(name for name in FUNCTIONS if name not in TESTS)

_GRAMMAR = r"""
start: [link | node | bypass | where | ARROW | SEPARATOR]

link: operators "(" slots "," slots ")" ("," | ";")?
slots: SLOT | "[" (SLOT ("," SLOT)*)? "]"

node: outputs "=" operators [ANY] [attributes] "(" operands ")" [attributes]
bypass: outputs "=" (NAME | literal | capture)
outputs: CAPTURE | (NAME | ANY) ("," (NAME | ANY | MORE))*
operators: (NAME | ANY | STRING) ("/" (NAME | ANY | STRING))*
operands: operand ("," operand)*
operand: [NAME | ANY | MORE | literal | capture]
attributes: "<" ((attribute | MORE) ("," (attribute | MORE))*)? ">"
attribute: NAME "=" (ANY | literal | capture | dtype)

where: "where" condition ("," condition)*
condition: [NOT] term [comparison term]
?term: call | literal | capture | dtype
call: NAME "(" NAME ("," (NAME | literal | capture))* ")"
!comparison: "==" | "!=" | "<" | "<=" | ">" | ">="

literal: NUMBER | STRING | items
items: "[" ((NUMBER | STRING | ANY) ("," (NUMBER | STRING | ANY))*)? "]"
capture: CAPTURE
dtype: NAME

NAME: /[^\W\d]\w*((\.|::)\w+)*/
SLOT: /\w+|\?/
CAPTURE: /\$\w+/
NUMBER.2: /[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|(inf|nan)(?!\w))/
STRING: /"([^"\\]|\\.)*"|'[^']*'/
ANY: "?"
MORE: "..."
NOT: "not"
ARROW: "=>"
SEPARATOR: /---+/
%ignore /[\s\ufeff\u200b]+/
%ignore /#.*/
"""
_WORDS = {"NAME": "a name", "SLOT": "a name or '?'", "CAPTURE": "a $capture", "NUMBER": "a number"}
_WORDS |= {"STRING": "a string", "SEPARATOR": "'---'", "$END": "the end of the line"}

Statement = Line | list[Condition] | str | None


class LineError(Exception):
    """What is wrong in one line, and where. The parser adds which line it is."""

    def __init__(self, message: str, column: int | None) -> None:
        super().__init__(message)
        self.column = column or 1


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", propagate_positions=True)


@lru_cache(maxsize=1024)
def _tree(text: str) -> Tree:
    """Rules repeat most of their lines, and so does a pattern while it is typed."""
    return _parser().parse(text)


def parse_line(text: str, number: int) -> Statement:
    try:
        tree = _tree(text)
    except UnexpectedInput as error:
        raise _unexpected(error, text) from None
    return _Builder(text, number).transform(tree)


def _unexpected(error: Any, text: str) -> LineError:
    token = error.token if isinstance(error, UnexpectedToken) else None
    found, column = repr(text[error.column - 1] if token is None else str(token)), error.column
    if token is not None and token.type == "$END":
        found, column = _WORDS["$END"], token.end_column
    if token == ARROW:
        return LineError("expected '=>' on a line of its own.", column)
    accepted = error.interactive_parser.accepts()
    *others, last = sorted(_WORDS.get(n) or repr(_parser().get_terminal(n).pattern.value) for n in accepted)
    return LineError(
        f"expected {' or '.join(filter(None, (', '.join(others), last)))}, found {found}.", column
    )


@v_args(inline=True)
class _Builder(Transformer):
    """Turns a line's tree into syntax. Each method is the grammar's rule of that name."""

    def __init__(self, text: str, number: int) -> None:
        super().__init__(visit_tokens=False)
        self._text, self._number = text, number

    def transform(self, tree: Any) -> Any:
        try:
            return super().transform(tree)
        except Exception as error:  # Lark wraps whatever a rule's method raises.
            raise getattr(error, "orig_exc", error) from None

    def start(self, statement: Any) -> Statement:
        if isinstance(statement, Token):
            return ARROW if statement.type == "ARROW" else SEPARATOR
        return statement

    def link(self, ops: tuple[str, ...], inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Line:
        return Line(self._number, ops, inputs, outputs, chain=True)

    def slots(self, *names: Token) -> tuple[str, ...]:
        return tuple(map(str, names))

    def node(self, outputs: Any, ops: Any, optional: Any, before: Any, inputs: Any, after: Any) -> Line:
        (outputs, more_outputs), (inputs, more_inputs) = outputs, inputs
        if optional and not (inputs and is_variable(inputs[0]) and is_variable(outputs[0])):
            raise LineError("an optional node needs a name for its first input and output.", optional.column)
        # ONNX's text format allows the attributes before or after the inputs.
        listed, attributes = [*(before or ()), *(after or ())], {}
        for name, value in (item for item in listed if item != MORE):
            if str(name) in attributes:
                raise LineError(f"the attribute {name} is given twice.", name.column)
            attributes[str(name)] = value
        return Line(
            self._number,
            ops,
            inputs,
            outputs,
            attributes,
            more_inputs=more_inputs,
            more_outputs=more_outputs,
            more_attributes=MORE in listed,
            optional=bool(optional),
        )

    def bypass(self, outputs: Any, source: Any) -> Line:
        names, more = outputs
        return Line(self._number, (), (_plain(source),), names, more_outputs=more)

    def outputs(self, *items: Any) -> tuple[tuple[Any, ...], bool]:
        """The items, and whether `...` ends them."""
        listed = list(items)
        more = listed[-1] == MORE and bool(listed.pop())
        if MORE in listed:
            raise LineError("'...' must come last.", listed[listed.index(MORE)].column)
        while listed and listed[-1] == ABSENT and not more:
            listed.pop()
        return tuple(map(_plain, listed)), more

    operands = outputs

    def operand(self, item: Any) -> Any:
        return ABSENT if item is None or item == Literal("") else item

    def operators(self, *names: Token) -> tuple[str, ...]:
        return tuple(_value(name) if name.type == "STRING" else str(name) for name in names)

    def attributes(self, *items: Any) -> list[Any]:
        return list(items)

    where = attributes

    def attribute(self, name: Token, value: Any) -> tuple[Token, Any]:
        return name, _plain(value)

    @v_args(inline=True, meta=True)
    def condition(self, meta: Any, negated: Any, left: Any, comparison: str | None, right: Any) -> Condition:
        terms = (left, right) if comparison else (left,)
        tests = [term for term in terms if isinstance(term, Call) and term.function in TESTS]
        if comparison and tests:
            raise LineError(f"{tests[0].function}() stands alone, or after 'not'.", meta.column)
        if not comparison and not tests:
            raise LineError("expected a comparison, such as rank(x) == 3.", meta.end_column)
        text = self._text[meta.start_pos : meta.end_pos]
        return Condition(self._number, text, terms, comparison or "", bool(negated))

    def call(self, function: Token, *arguments: Any) -> Call:
        if function not in FUNCTIONS:
            known = ", ".join(FUNCTIONS)
            raise LineError(f"expected one of {known}, found {str(function)!r}.", function.column)
        usage = FUNCTIONS[function].usage
        wants_tensor = [not part.startswith("$") for part in usage.removesuffix(", ...").split(", ")]
        if usage.endswith(MORE):
            wants_tensor += [False] * (len(arguments) - len(wants_tensor))
        if [isinstance(argument, Token) for argument in arguments] != wants_tensor:
            raise LineError(f"expected {function}({usage}).", function.column)
        return Call(str(function), tuple(map(_plain, arguments)))

    def comparison(self, sign: Token) -> str:
        return str(sign)

    def literal(self, value: Any) -> Literal:
        return Literal(value if isinstance(value, list) else _value(value))

    def items(self, *tokens: Token) -> list[Any]:
        return [None if token == ANY else _value(token) for token in tokens]

    def capture(self, name: Token) -> Capture:
        return Capture(str(name))

    def dtype(self, name: Token) -> Literal:
        if (number := types.dtypes().get(name.lower())) is None:
            hint = suggest(name, types.dtypes()) or " Text goes in quotes."
            raise LineError(f"expected a value or a type, found {str(name)!r}.{hint}", name.column)
        return Literal(number)


def _plain(item: Any) -> Any:
    return str(item) if isinstance(item, Token) else item


def _value(token: Token) -> Any:
    if token.type == "NUMBER":
        # The length is tested first, because Python refuses to convert thousands of digits.
        fits_64_bits = token.lstrip("+-").isdigit() and len(token) <= 21 and -(2**63) <= int(token) < 2**64
        return int(token) if fits_64_bits else float(token)
    try:
        return token[1:-1] if token[0] == "'" else json.loads(token, strict=False)
    except ValueError:
        raise LineError("this string has a bad escape. Write a backslash twice.", token.column) from None
