"""Why a pattern does not match: how far each candidate gets, and what stops it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from onnxlab.graph import Model, Node
from onnxlab.patterns.language.syntax import ABSENT, ANY, Call, Line, Rule, Variant
from onnxlab.patterns.matching import conditions
from onnxlab.patterns.matching.plan import Step, plan
from onnxlab.patterns.matching.search import Partial, Search, distinct, with_aliases
from onnxlab.wording import count, plain, suggest

COLUMNS = {"line": "int64", "node": "string", "reason": "string", "scope": "string", "survivors": "Int64"}
_MISSES_PER_LINE = 5
_MOST_RANKED = 2_000  # misses of one line; ranking more would hold up the next keystroke


class Row(NamedTuple):
    """A near miss, or how many candidates survive a line."""

    line: int
    node: str | None
    reason: str
    scope: str | None = None
    survivors: int | None = None


class _Miss(NamedTuple):
    """Why a partial match goes no further, and the node that was tried for the next line, if any."""

    row: Row
    partial: Partial
    tried: Node | None = None


@dataclass
class _Attempt:
    """One variant, matched from one line. A stage is a line or a condition."""

    stages: int
    counts: list[tuple[int, int]] = field(default_factory=list)  # a stage's line, and who survives it
    fits: dict[Row, int] = field(default_factory=dict)  # how many stages fit around each near miss

    @property
    def distance(self) -> int:
        return self.stages - sum(survivors > 0 for _, survivors in self.counts)

    def record(self, number: int, survivors: list[Partial], misses: Iterable[tuple[Row, int]]) -> None:
        self.counts.append((number, len({frozenset(partial.nodes) for partial in survivors})))
        best: dict[Row, int] = {}
        for row, fit in sorted(misses, key=lambda miss: -miss[1]):
            best.setdefault(row, fit)
        self.fits = dict(islice(best.items(), _MISSES_PER_LINE)) | self.fits  # later stages win a tie

    def rows(self) -> Iterator[Row]:
        yield from sorted(self.fits, key=lambda row: -self.fits[row])
        for number, survivors in dict(self.counts).items():
            reason = f"{count(survivors, 'candidate survives', 'candidates survive')} this line"
            yield Row(number, None, reason, survivors=survivors)


def explain(model: Model, rules: list[Rule], node: Node | None) -> Iterator[Row]:
    """For each rule: the near misses, closest first, then how many candidates survive each line."""
    search = Search(model, rules)
    for rule in rules:
        if node and (match := next((each for each in search.matches(rule) if node in each.nodes), None)):
            yield _row(match.lines[match.nodes.index(node)].number, node, "it matches")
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
        stopped = [result for result in tried if isinstance(result, _Miss)][:_MOST_RANKED]
        attempt.record(
            step.line.number, partials, ((each.row, _fit(search, steps, each)) for each in stopped)
        )
        if not partials:
            return attempt
    for condition in variant.conditions:
        survivors, misses = [], []
        for partial in partials:
            bound, scope = with_aliases(variant, partial.bound), partial.nodes[0].scope
            if reason := conditions.unmet(condition, bound, search.model, scope):
                tensors = {bound[term.variable] for term in condition.terms if isinstance(term, Call)}
                near = (n for n in partial.nodes if tensors.intersection(n.inputs + n.outputs))
                misses.append(
                    (_row(condition.number, next(near, partial.nodes[0]), reason), len(attempt.counts))
                )
            else:
                survivors.append(partial)
        attempt.record(condition.number, partials := survivors, misses)
    return attempt


def _fit(search: Search, steps: list[Step], miss: _Miss) -> int:
    """How many lines of the whole pattern fit, if the misses on the way are overlooked."""
    done, node = len(miss.partial.nodes), miss.tried
    if node is None:
        return done
    fit, partial = done, _forced(steps[done].line, node, miss.partial)
    for step in steps[done + 1 :]:
        if any(name and name not in partial.bound for name in (step.made, *step.read)):
            break
        nearby = search.candidates(step, partial)
        node = next((n for n in nearby[:20] if step.line.accepts(n) and n not in partial.nodes), None)
        if node is None:
            break
        way = next(iter(search.binder.bind(step, node, *partial)), "")
        if isinstance(way, str):
            partial = _forced(step.line, node, partial)
        else:
            fit, partial = fit + 1, Partial((*partial.nodes, node), way)
    return fit


def _forced(line: Line, node: Node, partial: Partial) -> Partial:
    """The partial match with a node that does not fit its line, whose names are bound by position."""
    pairs = [*zip(line.outputs, node.outputs, strict=False), *zip(line.inputs, node.inputs, strict=False)]
    names = {name: tensor for name, tensor in pairs if isinstance(name, str) and name not in (ANY, ABSENT)}
    return Partial((*partial.nodes, node), names | partial.bound)


def _row(line: int, node: Node, reason: str) -> Row:
    return Row(line, node.id, plain(reason), node.scope.path)


def _above(node: Node, distance: int) -> list[list[Node]]:
    """For each line of a chain down to the node's, the nodes from which it can be reached."""
    levels, producers = [[node]], node.scope.producers
    for _ in range(distance):
        above = (producers[name] for below in levels[0] for name in below.inputs if name in producers)
        levels.insert(0, list(dict.fromkeys(above)))
    return levels


def _extend(
    search: Search, step: Step, partial: Partial, allowed: list[Node] | None
) -> list[Partial] | _Miss:
    """The longer partial matches or, if there are none, the nearest miss."""
    line = step.line
    nodes = _candidates(search, step, partial) if partial.nodes or allowed is None else allowed
    nodes = [node for node in nodes if allowed is None or node in allowed]
    results = [(n, way) for n in filter(line.accepts, nodes) for way in search.binder.bind(step, n, *partial)]
    if longer := [Partial((*partial.nodes, n), way) for n, way in results if not isinstance(way, str)]:
        return longer
    for node, reason in results:
        if node not in partial.nodes:
            return _Miss(_row(line.number, node, f"{reason}, at {node.name or node.id}"), partial, node)
    expected = f"expected {'/'.join(line.ops)}"
    if other := next((node for node in nodes if node not in partial.nodes), None):
        reason = f"{expected}, found {other.label} at {other.name or other.id}"
        return _Miss(_row(line.number, other, reason), partial, other)
    if not partial.nodes:
        reason = f"{expected}, {_nowhere(search.model, line, allowed is None)}"
        return _Miss(Row(line.number, None, reason), partial)
    return _Miss(_row(line.number, partial.nodes[-1], f"{expected}, but {_dead_end(step, partial)}"), partial)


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
    present = sorted({node.label for node in model.nodes})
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
