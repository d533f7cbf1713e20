"""What a pattern's text says, as data."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from onnxlab.graph import Node
from onnxlab.graph.ops import schemas

ANY, ABSENT, MORE = "?", "", "..."


@dataclass(frozen=True)
class Literal:
    """A value that is written out."""

    value: Any  # a number, a string, or a list of those in which None stands for any item


@dataclass(frozen=True)
class Capture:
    """A name for the value of an attribute or a constant."""

    name: str  # with its `$`


Operand = str | Literal | Capture  # a string is a tensor's variable, ANY or ABSENT


def is_variable(operand: object) -> bool:
    return isinstance(operand, str) and operand not in (ANY, ABSENT, MORE)


@dataclass(frozen=True)
class Line:
    """One node. On a rule's right side, a line without operators is `y = x`."""

    number: int
    ops: tuple[str, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Operand] = field(default_factory=dict)
    more_inputs: bool = False  # each `more` says whether `...` ends that list
    more_outputs: bool = False
    optional: bool = False
    chain: bool = False  # whether it is in the chain form
    more_attributes: bool = False

    @cached_property
    def reads(self) -> list[str]:
        return [name for name in self.inputs if isinstance(name, str) and is_variable(name)]

    @cached_property
    def defines(self) -> list[str]:
        return list(filter(is_variable, self.outputs))

    @cached_property
    def fewest_inputs(self) -> int:
        """An omitted input at the end need not be listed."""
        return max((count for count, x in enumerate(self.inputs, 1) if x != ABSENT), default=0)

    @cached_property
    def captures(self) -> list[str]:
        return [item.name for item in (*self.inputs, *self.attributes.values()) if isinstance(item, Capture)]

    @cached_property
    def names(self) -> list[str]:
        return [*self.reads, *self.defines, *self.captures]

    @cached_property
    def domains(self) -> dict[str, set[str]]:
        """The domains that each operator may be in. In the graph form a standard name means the standard."""
        found: dict[str, set[str]] = {}
        for text in self.ops:
            domain, dot, op = text.rpartition(".")
            standard = not self.chain and text in schemas.operators()[""]
            found.setdefault(text, set()).add("" if standard else ANY)
            if dot:
                found.setdefault(op, set()).add(schemas.domain(domain))
        return found

    def accepts(self, node: Node) -> bool:
        """Whether the operator fits. A Constant is a weight, unless the graph form asks for one by name."""
        if (domains := self.domains.get(node.op)) and (node.domain in domains or ANY in domains):
            return not (self.chain and node.op == "Constant")
        return ANY in self.domains and node.op != "Constant"


@dataclass(frozen=True)
class Call:
    """Such as `rank(x)` or `last_axes(x, $axes)`, in a condition."""

    function: str
    arguments: tuple[Operand, ...]

    @property
    def variable(self) -> str:
        """The tensor that it asks about, which is the first argument."""
        return str(self.arguments[0])


Term = Call | Literal | Capture


@dataclass(frozen=True)
class Condition:
    """One of the conditions on a `where` line."""

    number: int
    text: str
    terms: tuple[Term, ...]  # one that is true or false, or two to compare
    comparison: str = ""
    negated: bool = False

    @cached_property
    def names(self) -> list[str]:
        items = (x for term in self.terms for x in (term.arguments if isinstance(term, Call) else [term]))
        return [x if isinstance(x, str) else x.name for x in items if not isinstance(x, Literal)]


@dataclass(frozen=True)
class Variant:
    """A pattern with each optional line either required or gone."""

    lines: tuple[Line, ...]
    conditions: tuple[Condition, ...]
    aliases: Mapping[str, str]  # the output of a line that is gone, to the variable that it then is


@dataclass(frozen=True)
class Rule:
    """A pattern and, if it has one, its right side."""

    lines: tuple[Line, ...]
    conditions: tuple[Condition, ...] = ()
    right: tuple[Line, ...] = ()

    @cached_property
    def variants(self) -> list[Variant]:
        """Those with the most nodes first."""
        return list(self._variants())

    @cached_property
    def optional_inputs(self) -> set[str]:
        """The names that only optional nodes read, so that a match may lack them."""
        read = {name for line in self.lines if line.optional for name in line.reads[1:]}
        sure = (name for line in self.lines for name in (line.reads[:1] if line.optional else line.reads))
        return read.difference(sure, *(line.defines for line in self.lines))

    def _variants(self) -> Iterator[Variant]:
        optional = [line for line in self.lines if line.optional]
        for count in range(len(optional) + 1):
            for gone in itertools.combinations(optional, count):
                aliases = {line.outputs[0]: line.reads[0] for line in gone}
                for _ in gone:  # An optional node may follow another, so follow the aliases to their end.
                    aliases = {name: aliases.get(source, source) for name, source in aliases.items()}
                lines = tuple(_substituted(line, aliases) for line in self.lines if line not in gone)
                yield Variant(lines, self.conditions, aliases)


def _substituted(line: Line, aliases: Mapping[str, str]) -> Line:
    if aliases.keys().isdisjoint(line.reads):
        return line
    return replace(line, inputs=tuple(aliases.get(x, x) if isinstance(x, str) else x for x in line.inputs))
