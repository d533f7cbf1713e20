"""The matcher: it grows all partial matches by one line at a time."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxlab.graph import Model, Node, Scope, collector
from onnxlab.patterns.language.spelling import Bound
from onnxlab.patterns.language.syntax import ANY, Line, Rule, Variant
from onnxlab.patterns.matching import conditions
from onnxlab.patterns.matching.binding import Binder
from onnxlab.patterns.matching.plan import Step, plan

_BUSY = 8  # With this many candidates, it pays to remember which have the right operator.


class Partial(NamedTuple):
    """A match of the first few steps."""

    nodes: tuple[Node, ...]  # in the order of the steps
    bound: Bound


class Found(NamedTuple):
    """A whole match. An optional line whose node is not there is not among its `lines`."""

    rule: Rule
    lines: tuple[Line, ...]
    nodes: tuple[Node, ...]  # one for each of `lines`
    bound: Bound


@collector.paused()
def find(model: Model, rules: list[Rule]) -> list[Found]:
    """Rule by rule, and for each in the graph's order."""
    search = Search(model, rules)
    order = {scope: index for index, scope in enumerate(model.scopes)}

    def place(found: Found) -> tuple[int, list[int]]:
        return order[found.nodes[0].scope], [node.index for node in found.nodes]

    return [found for rule in rules for found in sorted(search.matches(rule), key=place)]


class Search:
    """One search of a model. Its rules share a limit on the steps."""

    def __init__(self, model: Model, rules: list[Rule]) -> None:
        self.model, self.binder = model, Binder(model, rules)

    def matches(self, rule: Rule) -> Iterator[Found]:
        """The same nodes are one match, and an optional node that is there belongs to it."""
        seen: set[frozenset[Node]] = set()
        holders: dict[Node, list[frozenset[Node]]] = {}  # the matches that each node is in
        has_optional_nodes = len(rule.variants) > 1
        for variant in rule.variants:
            for found in self._variant_matches(rule, variant):
                nodes = frozenset(found.nodes)
                if nodes in seen:
                    continue
                if has_optional_nodes:
                    if any(nodes < larger for larger in _fewest(holders, nodes)):
                        continue
                    for node in nodes:
                        holders.setdefault(node, []).append(nodes)
                seen.add(nodes)
                yield found

    def _variant_matches(self, rule: Rule, variant: Variant) -> Iterator[Found]:
        first = variant.lines[0] if variant.lines[0].chain else min(variant.lines, key=self._count)
        if not self._count(first):
            return
        steps = plan(variant, first)
        partials = [Partial((), {})]
        for step in steps:
            fitting: dict[object, list[Node]] = {}
            longer = [
                Partial((*partial.nodes, node), bound)
                for partial in partials
                for node in self._fitting(step, partial, fitting)
                for bound in self.binder.bind(step, node, partial.nodes, partial.bound)
                if not isinstance(bound, str)
            ]
            partials = distinct(step, longer) if len(longer) > len(partials) else longer
        order = sorted(range(len(steps)), key=lambda index: steps[index].line.number)
        for nodes, bound in partials:
            bound = with_aliases(variant, bound) if variant.aliases else bound
            if not variant.conditions or self._meets(variant, bound, nodes[0].scope):
                yield Found(rule, variant.lines, tuple(map(nodes.__getitem__, order)), bound)

    def _meets(self, variant: Variant, bound: Bound, scope: Scope) -> bool:
        return not any(conditions.unmet(each, bound, self.model, scope) for each in variant.conditions)

    def _count(self, line: Line) -> int:
        """How many nodes have the line's operator. Matching starts at the rarest."""
        return sum(map(len, self._indexed(line)))

    def _indexed(self, line: Line) -> Iterable[list[Node]]:
        if ANY in line.ops:
            return (scope.nodes for scope in self.model.scopes)
        return (scope.by_op.get(op, []) for scope in self.model.scopes for op in line.domains)

    def _fitting(self, step: Step, partial: Partial, known: dict[object, list[Node]]) -> Iterable[Node]:
        """The candidates with the right operator. Many partial matches may ask about one busy tensor."""
        nodes = self.candidates(step, partial)
        if len(nodes) < _BUSY or step.made or not partial.nodes:
            return filter(step.line.accepts, nodes)
        last = partial.nodes[-1]
        key = last if step.line.chain else (last.scope, _quietest(step, partial))
        if key not in known:
            known[key] = list(filter(step.line.accepts, nodes))
        return known[key]

    def candidates(self, step: Step, partial: Partial) -> list[Node]:
        """The nodes that are wired so that they could be this step's."""
        if not partial.nodes:
            return [node for nodes in self._indexed(step.line) for node in nodes]
        scope = partial.nodes[0].scope
        if step.line.chain:
            return _below(partial.nodes[-1], scope)
        if step.made:
            return [node] if (node := scope.producers.get(partial.bound[step.made])) else []
        return scope.consumers.get(_quietest(step, partial), [])


def distinct(step: Step, partials: list[Partial]) -> list[Partial]:
    """One of those that will end the same way. Otherwise twelve like lines would fit in 12! orders."""
    if not partials or len(partials[0].nodes) == 1:
        return partials
    kept: dict[object, Partial] = {}
    for partial in partials:
        needed = (partial.bound.get(name) for name in step.needed)
        key = frozenset(partial.nodes), *(x if isinstance(x, str) else id(x) for x in needed)
        kept.setdefault(key, partial)
    return list(kept.values())


def with_aliases(variant: Variant, bound: Bound) -> Bound:
    """Also bind the outputs of the optional nodes that are not there."""
    return bound | {name: bound[source] for name, source in variant.aliases.items() if source in bound}


def _fewest(holders: dict[Node, list[frozenset[Node]]], nodes: Iterable[Node]) -> list[frozenset[Node]]:
    return min((holders.get(node, []) for node in nodes), key=len)


def _quietest(step: Step, partial: Partial) -> str:
    """The step's bound input that has the fewest consumers."""
    if len(step.read) == 1:
        return partial.bound[step.read[0]]
    consumers = partial.nodes[0].scope.consumers
    return min((partial.bound[name] for name in step.read), key=lambda tensor: len(consumers.get(tensor, ())))


def _below(node: Node, scope: Scope) -> list[Node]:
    """A chain follows listed inputs only, not what a body reads."""
    consumers = (r for name in node.outputs for r in scope.consumers.get(name, ()) if name in r.inputs)
    return list(dict.fromkeys(consumers))
