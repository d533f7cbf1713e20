"""Why a pattern does not match: how far each candidate gets, and what stops it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxlab.graph import Model, Node
from onnxlab.patterns import conditions
from onnxlab.patterns.plan import Step, plan
from onnxlab.patterns.search import Partial, Search, distinct, with_aliases
from onnxlab.patterns.syntax import Call, Line, Rule, Variant
from onnxlab.wording import suggest

COLUMNS = {"line": "int64", "node": "string", "reason": "string"}
_MISSES_PER_LINE = 5


class Row(NamedTuple):
    line: int
    node: str | None
    reason: str


@dataclass
class _Attempt:
    """One variant, matched from one line. A stage is a line or a condition."""

    stages: int
    counts: list[tuple[int, int]] = field(default_factory=list)  # a stage's line, and who survives it
    misses: list[list[Row]] = field(default_factory=list)  # for each stage

    @property
    def distance(self) -> int:
        return self.stages - sum(count > 0 for _, count in self.counts)

    def record(self, number: int, survivors: list[Partial], misses: list[Row]) -> None:
        self.counts.append((number, len({frozenset(partial.nodes) for partial in survivors})))
        self.misses.append(list(dict.fromkeys(misses))[:_MISSES_PER_LINE])

    def rows(self) -> Iterator[Row]:
        yield from (row for misses in reversed(self.misses) for row in misses)
        for number, count in dict(self.counts).items():
            yield Row(
                number, None, f"{count:,} candidate{' survives' if count == 1 else 's survive'} this line"
            )


def explain(model: Model, rules: list[Rule], node: Node | None) -> Iterator[Row]:
    """For each rule: the near misses, closest first, then how many candidates survive each line."""
    search = Search(model, rules)
    for rule in rules:
        found = (found for found in search.matches(rule) if node in found.nodes) if node else iter(())
        if node and (match := next(found, None)):
            yield Row(match.lines[match.nodes.index(node)].number, node.id, "it matches")
            continue
        attempts = [
            _attempt(search, variant, line, node)
            for variant in rule.variants
            for line in _roles(variant, node)
        ]
        yield from min(attempts, key=lambda attempt: attempt.distance).rows()


def _roles(variant: Variant, node: Node | None) -> list[Line]:
    """The lines that the node could be, or else the first."""
    return [line for line in variant.lines if node and line.accepts(node)] or [variant.lines[0]]


def _attempt(search: Search, variant: Variant, first: Line, node: Node | None) -> _Attempt:
    steps = plan(variant, first)
    attempt, partials = _Attempt(len(steps) + len(variant.conditions)), [Partial((), {})]
    role = next(index for index, step in enumerate(steps) if step.line is first)  # 0, except in a chain
    allowed = _above(node, role) if node else []
    for index, step in enumerate(steps):
        groups: list[list[Node] | None] = [allowed[index]] if index < len(allowed) else [None]
        if not index and not node:  # each first candidate can be a miss of its own
            groups = [
                [seed] for seed in search.candidates(step, partials[0]) if step.line.accepts(seed)
            ] or groups
        tried = [_extend(search, step, partial, group) for partial in partials for group in groups]
        partials = distinct(step, [way for result in tried if isinstance(result, list) for way in result])
        attempt.record(step.line.number, partials, [result for result in tried if isinstance(result, Row)])
        if not partials:
            return attempt
    for condition in variant.conditions:
        survivors, misses = [], []
        for partial in partials:
            bound, scope = with_aliases(variant, partial.bound), partial.nodes[0].scope
            if reason := conditions.unmet(condition, bound, search.model, scope):
                tensors = {bound[term.variable] for term in condition.terms if isinstance(term, Call)}
                near = (n for n in partial.nodes if tensors.intersection(n.inputs + n.outputs))
                misses.append(Row(condition.number, next(near, partial.nodes[0]).id, reason))
            else:
                survivors.append(partial)
        attempt.record(condition.number, partials := survivors, misses)
    return attempt


def _above(node: Node, distance: int) -> list[list[Node]]:
    """For each line of a chain down to the node's, the nodes from which it can be reached."""
    levels, producers = [[node]], node.scope.producers
    for _ in range(distance):
        above = (producers[name] for below in levels[0] for name in below.inputs if name in producers)
        levels.insert(0, list(dict.fromkeys(above)))
    return levels


def _extend(search: Search, step: Step, partial: Partial, allowed: list[Node] | None) -> list[Partial] | Row:
    """The longer partial matches or, if there are none, the nearest miss."""
    line = step.line
    nodes = _candidates(search, step, partial) if partial.nodes or allowed is None else allowed
    nodes = [node for node in nodes if allowed is None or node in allowed]
    results = [(n, way) for n in filter(line.accepts, nodes) for way in search.binder.bind(step, n, *partial)]
    if longer := [Partial((*partial.nodes, n), way) for n, way in results if not isinstance(way, str)]:
        return longer
    if fresh := [(node, reason) for node, reason in results if node not in partial.nodes]:
        return Row(line.number, fresh[0][0].id, f"{fresh[0][1]}, at {fresh[0][0].name or fresh[0][0].id}")
    expected = f"expected {'/'.join(line.ops)}"
    if other := next((node for node in nodes if node not in partial.nodes), None):
        return Row(line.number, other.id, f"{expected}, found {other.label} at {other.name or other.id}")
    if not partial.nodes:
        return Row(line.number, None, f"{expected}, {_nowhere(search.model, line, allowed is None)}")
    return Row(line.number, partial.nodes[-1].id, f"{expected}, but {_dead_end(step, partial)}")


def _candidates(search: Search, step: Step, partial: Partial) -> list[Node]:
    """A reader expects the next node below the last one, not beside it."""
    if step.read and not step.made and not step.line.chain:
        return partial.nodes[0].scope.consumers.get(_latest_read(step, partial), [])
    return search.candidates(step, partial)


def _latest_read(step: Step, partial: Partial) -> str:
    tensors = [partial.bound[name] for name in step.read]
    return next(
        (name for node in reversed(partial.nodes) for name in node.outputs if name in tensors), tensors[0]
    )


def _nowhere(model: Model, line: Line, searched_all: bool) -> str:
    if not searched_all:
        return "but too few nodes lead to the given one"
    present = sorted({node.label for scope in model.scopes for node in scope.nodes})
    return f"but the model has none.{suggest(line.ops[0], present)}".removesuffix(".")


def _dead_end(step: Step, partial: Partial) -> str:
    if step.line.chain:
        return f"no node reads {partial.nodes[-1].id}"
    if not step.made:
        return f"no other node reads {_latest_read(step, partial)}"
    tensor = partial.bound[step.made]
    if tensor in partial.nodes[0].scope.producers:
        return f"{tensor} comes from the node of another line"
    return f"no node in this scope produces {tensor}"
