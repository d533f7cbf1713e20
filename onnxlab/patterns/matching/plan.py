"""The order in which a pattern's lines are matched."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnxlab.patterns.language.syntax import ABSENT, ANY, Line, Variant, is_variable


class Input(NamedTuple):
    """One operand of a line. It is `free` if nothing else mentions it, so that any tensor will do."""

    position: int
    free: bool


@dataclass(frozen=True)
class Step:
    """A line, and how its candidates follow from the lines before it."""

    line: Line
    made: str | None  # a bound output: the only candidate is its producer
    read: tuple[str, ...]  # otherwise bound inputs: the candidates are among their consumers
    operands: tuple[Input, ...]  # those that rule out most come first
    last: bool
    needed: tuple[str, ...]  # the names bound by now that later lines or conditions use

    @cached_property
    def order_matters(self) -> bool:
        """Whether each order of a commutative node's inputs must be tried."""
        return ABSENT not in self.line.inputs and not all(operand.free for operand in self.operands)

    @cached_property
    def plain_names(self) -> tuple[str, ...]:
        """The line's output and inputs, if it has one or two inputs and says nothing but their names."""
        line = self.line
        names = (*line.outputs, *line.inputs)
        is_open = line.more_inputs or line.more_outputs or line.more_attributes
        if line.chain or line.attributes or is_open or len(line.outputs) > 1 or len(line.inputs) > 2:
            return ()
        return tuple(map(str, names)) if all(map(is_variable, names)) else ()


def connected(lines: Sequence[Line], first: Line) -> Iterator[Line]:
    """The lines that shared names lead to. Producers come first: a tensor has one, but many consumers."""
    touching = defaultdict(list)
    for index, line in enumerate(lines):
        for name in (*line.reads, *line.defines):
            touching[name].append((name not in line.defines, index))
    pending, seen = [(False, lines.index(first))], set()
    while pending:
        _only_reads, index = heapq.heappop(pending)
        if index not in seen:
            seen.add(index)
            yield (line := lines[index])
            for name in (*line.reads, *line.defines):
                for entry in touching.pop(name, ()):
                    heapq.heappush(pending, entry)


def plan(variant: Variant, first: Line) -> list[Step]:
    """A chain is always matched from its top, since its names bind in that order."""
    lines = variant.lines
    mentions = Counter(name for line in lines for name in line.names)
    mentions.update(variant.aliases.get(name, name) for c in variant.conditions for name in c.names)
    steps, bound, later = list[Step](), set[str](), mentions.copy()
    for line in lines if first.chain else connected(lines, first):
        made = next((name for name in line.defines if name in bound), None)
        read = tuple(name for name in line.reads if name in bound)
        ranks = sorted((_rank(x, bound, mentions), index) for index, x in enumerate(line.inputs))
        operands = tuple(Input(index, rank == _FREE) for rank, index in ranks)
        bound.update(line.names)
        later.subtract(line.names)
        needed = tuple(name for name in bound if later[name])
        steps.append(Step(line, made, read, operands, len(steps) + 1 == len(lines), needed))
    return steps


# Kinds of operand, from the one that rules out most to the one that rules out nothing.
_BOUND, _VALUE, _SHARED, _FREE = range(4)


def _rank(operand: object, bound: set[str], mentions: Counter[str]) -> int:
    if not isinstance(operand, str):
        return _VALUE
    if operand in bound:
        return _BOUND
    return _FREE if operand == ANY or mentions[operand] == 1 else _SHARED
